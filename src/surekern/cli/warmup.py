"""surekern warmup."""

import os
from collections.abc import Iterable
from concurrent.futures import as_completed
from pathlib import Path
from typing import Annotated, Any

import typer

from surekern.cli.common import (
    AsJson,
    Jobs,
    console,
    exit_with_error,
    family,
    most_jobs,
    one_of,
    print_json,
    processes,
    progress,
)
from surekern.cli.streams import divert_stdout
from surekern.core.loading import imported
from surekern.core.numbers import INTEGER_PRECISIONS, PRECISIONS, DType, dtype_named
from surekern.core.registry import Kernel, operators
from surekern.ops import folder_of


def entry_points(op: str, precision: str) -> dict[Path, tuple[Any, DType]]:
    """Return all the compiled code that a call can reach, by its file in the cache."""
    list_entry_points = imported(f"surekern.ops.{folder_of(op)}.warmup:entry_points")
    pairs = list_entry_points(op, dtype_named(precision))
    return {kernel.get_cache_path(stored): (kernel, stored) for kernel, stored in pairs}


def _list_entries(ops: Iterable[str], precisions: list[str]) -> dict[Path, tuple[str, str]]:
    """Return an operator and precision that reach each selected entry."""
    return {
        path: (kernel.op, kernel.precision)
        for op in ops
        for kernel in family(op, "reference")
        if not precisions or _is_selected(kernel, precisions)
        for path in entry_points(kernel.op, kernel.precision)
    }


def _is_selected(kernel: Kernel, precisions: list[str]) -> bool:
    # An int8 layer is registered under the float types of x.
    return kernel.precision in precisions or kernel.op.rpartition("_")[2] in precisions


def _compile(op: str, precision: str, path: Path) -> None:
    kernel, stored = entry_points(op, precision)[path]
    imported("surekern.cpu.cache").save_entry(path, kernel.compile(stored))


def _compile_all(missing: dict[Path, tuple[str, str]], jobs: int) -> None:
    with processes(jobs) as pool:
        futures = [pool.submit(_compile, *call, path) for path, call in missing.items()]
        with progress() as bar:
            task = bar.add_task("Compiling", total=len(futures))
            bar.refresh()
            for future in as_completed(futures):
                future.result()
                bar.update(task, advance=1, refresh=True)


def _prepare_directory(disk: Any) -> None:
    disk.make_directory()
    if not os.access(directory := disk.get_directory(), os.W_OK):
        raise PermissionError(f"{directory} is not a writable directory")


def _each_one_of(allowed: Any) -> Any:
    return lambda values: list(map(one_of(allowed), values or ()))


def warmup(
    ops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP]...",
            help="Operators, each with its other passes; all by default.",
            callback=_each_one_of(operators),
        ),
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(
            help="A type of x, of the emissions or of int8 weights; all by default. Repeatable.",
            callback=_each_one_of(lambda: PRECISIONS + INTEGER_PRECISIONS),
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compile nothing, and exit 1 if a call could have to.")
    ] = False,
    jobs: Jobs = None,
    as_json: AsJson = False,
) -> None:
    """Compile the CPU kernels into the disk cache, so that no call on this kind of CPU does."""
    disk = imported("surekern.cpu.cache")
    try:
        directory = disk.get_directory()
        with divert_stdout():
            entries = _list_entries(ops or operators(), precision or [])
            if not entries:
                message = "these operators take no such type"
                raise typer.BadParameter(message, param_hint="--precision")
            missing = {path: call for path, call in entries.items() if not disk.read_entry(path)}
            if missing and not check:
                _prepare_directory(disk)
                _compile_all(missing, jobs or most_jobs())
    except OSError as error:
        message = f"kernels cannot be cached (see SUREKERN_CACHE_DIR): {error}"
        exit_with_error(message, 1 if check else 2)
    absent = sum(disk.read_entry(path) is None for path in entries)
    compiled = 0 if check else len(missing)
    if as_json:
        counts = {"entries": len(entries), "compiled": compiled, "missing": absent}
        print_json({"ok": not absent, "directory": str(directory)} | counts)
    else:
        text = f"{len(entries) - absent} of {len(entries)} entries are ready in {directory}."
        console().print(f"Compiled {compiled}. " * bool(compiled) + text, soft_wrap=True)
    raise typer.Exit(1 if absent else 0)
