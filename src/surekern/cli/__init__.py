"""The `surekern` command."""

import typer

from surekern.cli import bench, check, listing, warmup
from surekern.cli.streams import escape_unencodable_output

app = typer.Typer(
    help="List, check, time and compile surekern's kernels on this machine.",
    callback=escape_unencodable_output,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("list")(listing.list_kernels)
app.command()(check.check)
app.command()(bench.bench)
app.command()(warmup.warmup)
