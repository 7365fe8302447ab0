"""Arguments and output that the commands share."""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeAlias

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from surekern.core.registry import Kernel, in_family, kernels, operators
from surekern.core.threads import get_num_threads

_MOST_JOBS = 8


def one_of(allowed: Callable[[], Iterable[str]]) -> Callable[[str | None], str | None]:
    def checked(value: str | None) -> str | None:
        if value is not None and value not in allowed():
            raise typer.BadParameter(f"it must be one of {', '.join(allowed())}")
        return value

    return checked


def _in_a_folder(path: Path | None) -> Path | None:
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"{path.parent} is not a writable directory")
    return path


Op: TypeAlias = Annotated[
    str | None,
    typer.Argument(
        help="An operator, with its other passes; all by default.", callback=one_of(operators)
    ),
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HtmlFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(help="Write the results as one page.", dir_okay=False, callback=_in_a_folder),
]
Jobs: TypeAlias = Annotated[
    int | None, typer.Option(min=1, help="Processes to use; by default up to one a core.")
]
Seed: TypeAlias = Annotated[int, typer.Option(min=0, help="Seeds the inputs.")]


def console(*, stderr: bool = False) -> Console:
    """Names and messages may come from other packages, so nothing is read as markup."""
    output = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 200
    return output


def exit_with_error(message: str, exit_status: int = 2) -> NoReturn:
    """The default status is that of a usage error, as 1 means that a check failed."""
    console(stderr=True).print(f"Error: {message}", soft_wrap=True)
    raise typer.Exit(exit_status)


def progress() -> Progress:
    """It is redrawn only when told to, as a thread that drew it would disturb timings."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    errors = console(stderr=True)
    return Progress(
        *columns, console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal
    )


@contextmanager
def processes(jobs: int) -> Iterator[ProcessPoolExecutor]:
    """After an error or Ctrl-C, work that has not started is dropped."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def most_jobs() -> int:
    return min(get_num_threads(), _MOST_JOBS)


def family(
    op: str | None,
    target: str | None = None,
    precision: str | None = None,
    layout: str | None = None,
) -> list[Kernel]:
    found = kernels(target=target, precision=precision, layout=layout)
    return [kernel for kernel in found if in_family(kernel.op, op)]


def title_of(kernel: dict[str, Any]) -> str:
    return " ".join(kernel[field] for field in ("op", "target", "precision", "layout", "name"))


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headings: Iterable[str], rows: Iterable[Iterable[Any]], title: str | None = None
) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    console().print(table)
