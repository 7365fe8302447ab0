"""surekern check."""

import sys
from collections import Counter
from pkgutil import resolve_name
from typing import Annotated, Any

import typer

from surekern.cli.common import (
    AsJson,
    HtmlFile,
    Jobs,
    Seed,
    console,
    family,
    one_of,
    print_json,
    title_of,
)
from surekern.cli.page import write_page
from surekern.cli.running import run_checks
from surekern.cli.streams import divert_stdout
from surekern.core.arrays import ANY_LAYOUT, LAYOUTS
from surekern.core.numbers import INTEGER_PRECISIONS, PRECISIONS
from surekern.core.registry import TARGETS, Kernel, operators


def print_checks(results: list[dict[str, Any]], seed: int) -> None:
    output = console()
    for result in results:
        for failure in result["failures"]:
            text = f"FAILED {title_of(result)}, {failure['case']}: {failure['message']}"
            output.print(text, style="red", soft_wrap=True)
        if result["failures"]:
            output.print(f"  Replay: {result['replay']}", soft_wrap=True)
        for note in result.get("notes", ()):
            output.print(f"Note on {title_of(result)}: {note}")
    for reason, count in Counter(r["reason"] for r in results if r["status"] == "skipped").items():
        output.print(f"Skipped {count} kernels: {reason}")
    counts, cases = Counter(r["status"] for r in results), sum(r["cases"] for r in results)
    output.print(
        f"{counts['passed']} kernels passed and {counts['failed']} failed, "
        f"on {cases} cases with seed {seed}."
    )


def passed(results: list[dict[str, Any]]) -> bool:
    """A run that checked nothing has not passed."""
    return {result["status"] for result in results} - {"skipped"} == {"passed"}


def _users_kernel(source: str, op: str | None, target: str, precision: str, layout: str) -> Kernel:
    if op is None:
        raise typer.BadParameter("it is needed with module:function", param_hint="--op")
    # As `python -m` does, so that a file in this folder is found.
    sys.path.insert(0, "")
    try:
        function = resolve_name(source)
    except Exception as error:
        raise typer.BadParameter(f"{source} cannot be imported: {error!r}") from None
    if not callable(function):
        raise typer.BadParameter(f"{source} is not a function")
    return Kernel(op, target, precision, layout, source, 0, source, None, None)


def _option(text: str, allowed: Any) -> Any:
    return typer.Option(help=text, callback=one_of(allowed), show_default=False)


def check(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="[OP | MODULE:FUNCTION]",
            help="An operator, with its other passes, or your own kernel; all by default.",
        ),
    ] = None,
    op: Annotated[str | None, _option("The operator that your kernel computes.", operators)] = None,
    target: Annotated[str | None, _option("cpu, cuda or torch.", lambda: TARGETS[:-1])] = None,
    precision: Annotated[
        str | None, _option("A number type.", lambda: PRECISIONS + INTEGER_PRECISIONS)
    ] = None,
    layout: Annotated[str | None, _option("A memory layout.", lambda: LAYOUTS)] = None,
    full: Annotated[bool, typer.Option("--full", help="Use every shape and fill.")] = False,
    seed: Seed = 0,
    jobs: Jobs = None,
    as_json: AsJson = False,
    html: HtmlFile = None,
) -> None:
    """Check every kernel that this machine can run against its reference. Exit 1 on a failure."""
    with divert_stdout():
        if what and ":" in what:
            details = target or "cpu", precision or "float32", layout or ANY_LAYOUT
            kernels = [_users_kernel(what, op, *details)]
        elif what and op and what != op:
            raise typer.BadParameter("it goes only with module:function", param_hint="--op")
        else:
            chosen = family(one_of(operators)(what or op), target, precision, layout)
            kernels = [kernel for kernel in chosen if kernel.target != "reference"]
        results = run_checks(kernels, full=full, seed=seed, jobs=jobs)
    summary = {"ok": passed(results), "seed": seed, "kernels": results}
    if as_json:
        print_json(summary)
    else:
        print_checks(results, seed)
    if html:
        write_page(html, "check", summary)
    raise typer.Exit(0 if summary["ok"] else 1)
