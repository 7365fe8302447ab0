"""surekern bench."""

from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surekern.cli import schema
from surekern.cli.check import passed, print_checks
from surekern.cli.common import (
    AsJson,
    HtmlFile,
    Op,
    Seed,
    console,
    family,
    one_of,
    print_json,
    print_table,
    progress,
    times,
)
from surekern.cli.page import write_page
from surekern.cli.running import run_checks
from surekern.cli.streams import divert_stdout
from surekern.core.registry import Kernel
from surekern.ops import folder_of

if TYPE_CHECKING:
    from surekern.bench.sweep import Gap, Growth
    from surekern.bench.verdicts import Verdict
    from surekern.bench.workload import Measurement


_GAPS_SHOWN, _GAPS_OF_A_WORK = 30, 2
_PEERS = {"torchcrf": "pytorch-crf"} | {
    name: name for name in ("torch", "jax", "onnx", "onnxruntime", "openvino")
}
"""Each module's package."""


def _print_measurements(rows: "list[Measurement]") -> None:
    for target in dict.fromkeys(row.target for row in rows):
        group = [row for row in rows if row.target == target]
        others = list(
            dict.fromkeys(name for row in group for name in row.peers_us | row.plugins_us)
        )
        table = [
            (
                row.shape,
                ("fresh" if row.fresh else "listed") + ", tiny" * row.tiny,
                *(
                    t and f"{t:,.1f}"
                    for t in (row.ours_us, *map((row.peers_us | row.plugins_us).get, others))
                ),
                times(row.speed_up),
                row.share_of_limit and f"{row.share_of_limit:.0%}",
                row.allowed_bytes
                and f"{(row.work_bytes or 0) >> 10:,} of {row.allowed_bytes >> 10:,}",
            )
            for row in group
        ]
        headings = "shape", "", "surekern", *others, "speed-up", "of limit", "work KiB"
        print_table(headings, table, f"{target.work} (µs)")


def _print_verdicts(verdicts: "list[Verdict]") -> None:
    headings = "work", "listed", "fresh", "mean", "least", "target mean", "target floor"
    print_table(headings, ((v.work, *map(times, v[1:-1])) for v in verdicts), "Speed-ups")
    for verdict in verdicts:
        for miss in verdict.misses:
            console().print(f"Missed: {verdict.work}: {miss}")


def _print_sweep(gaps: "dict[str, list[Gap]]", growths: "list[Growth]") -> None:
    for name, ranked in gaps.items():
        seen: Counter[str] = Counter()
        shown = []
        for gap in ranked:
            seen[gap.work] += 1
            shown += [gap] * (seen[gap.work] <= _GAPS_OF_A_WORK)
        table = [
            (gap.work, gap.shape, f"{gap.ours_us:,.1f}", f"{gap.bar_us:,.1f}", times(gap.ratio))
            for gap in shown[:_GAPS_SHOWN]
        ]
        print_table(("work", "shape", "surekern", name, "gap"), table, f"Gaps to the {name} (µs)")
    headings = "work", "shapes", "job", "limit", "time", "memory", ""
    rows = ((*g[:2], *map(times, g[2:-1]), "" if g.ok else "Missed") for g in growths)
    print_table(headings, rows, "Growth")


def _measured(
    timed: list[Kernel], seed: int, places: range, sweeping: bool
) -> "tuple[list[Measurement], list[Growth], dict[str, Any]]":
    from surekern.bench import sweep, workload
    from surekern.bench.limits import machine

    on_gpu, rows = timed[0].target == "cuda", []
    growths: list[Growth] = []
    package = import_module("surekern.bench.gpu" if on_gpu else "surekern.bench")
    measured_on = package.machine() if on_gpu else machine()
    with progress() as bar, workload.at_pace(workload.BRISK if sweeping else workload.THOROUGH):
        task = bar.add_task("", total=None)
        for folder in dict.fromkeys(folder_of(kernel.op) for kernel in timed):
            own = [kernel for kernel in timed if folder_of(kernel.op) == folder]
            # What is not always the default is also timed by name.
            others = {k.name: None for k in own if k.default_from or not _is_ours(k)}
            operator = import_module(f".{folder}", package.__name__)
            for each in (
                sweep.workloads(operator, seed, places)
                if sweeping
                else operator.workloads(seed, len(places))
            ):
                title = f"{each.target.work} {each.shape}"
                bar.update(task, description=title, advance=1, refresh=True)
                rows.append(workload.measure(each, [*others, *["plain"] * on_gpu]))
            if sweeping and places.start == 0:
                growths += sweep.growths(operator)
    return rows, growths, measured_on


def _is_ours(kernel: Kernel) -> bool:
    return isinstance(kernel.source, str) and kernel.source.startswith("surekern.")


def bench(
    op: Op = None,
    target: Annotated[
        str, typer.Option(help="cpu or cuda.", callback=one_of(lambda: ("cpu", "cuda")))
    ] = "cpu",
    seed: Seed = 0,
    fresh: Annotated[
        int | None,
        typer.Option(min=0, help="Shapes to draw for each operator: 12, or 60 in a sweep."),
    ] = None,
    sweeping: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Time every call briefly, on drawn shapes of each type, layout and size. "
            "Rank the gaps, and check how time and memory grow.",
        ),
    ] = False,
    skip: Annotated[
        int, typer.Option(min=0, help="Go on with a sweep after this many shapes.")
    ] = 0,
    targets: Annotated[
        bool, typer.Option("--targets", help="Exit 1 if a target is missed.")
    ] = False,
    as_json: AsJson = False,
    html: HtmlFile = None,
) -> None:
    """Check a target's kernels, then time them beside the peers that are installed."""
    # These bring in Numba, which the other commands can start without.
    from surekern.bench.sweep import gaps_to_limit, gaps_to_peers
    from surekern.bench.verdicts import verdicts

    if sweeping and target != "cpu":
        raise typer.BadParameter("--sweep is for the CPU")
    if skip and not sweeping:
        raise typer.BadParameter("--skip needs --sweep")
    places = range(skip, skip + ((60 if sweeping else 12) if fresh is None else fresh))
    with divert_stdout():
        timed = family(None if op is None else folder_of(op), target)
        if not timed:
            raise typer.BadParameter(f"{op} has no {target} kernel")
        checks = run_checks(timed, full=False, seed=seed)
    absent = [package for module, package in _PEERS.items() if not find_spec(module)]
    if not as_json:
        print_checks(checks, seed)
    if absent and not as_json:
        console().print(
            f"Not installed: {', '.join(absent)}. Timings that need them are left out. "
            "surekern's extra [bench] brings them."
        )
    with divert_stdout():
        rows, growths, machine = (
            _measured(timed, seed, places, sweeping) if passed(checks) else ([], [], {})
        )
    judged, gaps = verdicts(rows), {"floor": gaps_to_peers(rows), "limit": gaps_to_limit(rows)}
    summary = {
        "ok": passed(checks),
        "seed": seed,
        "machine": machine,
        "missing_peers": absent,
        "kernels": checks,
        "measurements": list(map(schema.serialize_measurement, rows)),
        "verdicts": list(map(schema.serialize_verdict, judged)),
    }
    if sweeping:
        summary["gaps"] = {name: list(map(schema.serialize_gap, gaps[name])) for name in gaps}
        summary["growth"] = list(map(schema.serialize_growth, growths))
    if as_json:
        print_json(summary)
    elif machine:
        console().print(", ".join(f"{name} {value}" for name, value in machine.items()), end="\n\n")
        if sweeping:
            _print_sweep(gaps, growths)
        else:
            _print_measurements(rows)
        _print_verdicts(judged)
    if html:
        write_page(html, "bench", summary)
    missed = not rows or any(v.misses for v in judged) or not all(each.ok for each in growths)
    raise typer.Exit(0 if passed(checks) and not (targets and missed) else 1)
