"""The HTML page of `check` and `bench`, made from what `--json` prints."""

import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from surekern.cli.common import exit_with_error, times, title_of


def _shade(excess: float) -> str:
    """Return a class for an error over its bound: blue within it, and ever darker red beyond."""
    if excess <= 1:
        return "within" if excess > 0.1 else "exact"
    return f"over{min(int(math.log10(excess) // 2), 2)}"


def _bars(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each side's speed as a share of the fastest, which may be the machine's limit."""
    sides = [("surekern", "ours", row["ours_us"])]
    sides += [(name, "peer", us) for name, us in (row["peers_us"] | row["plugins_us"]).items()]
    if row["share_of_limit"]:
        sides.append(("machine's limit", "limit", row["ours_us"] * row["share_of_limit"]))
    least = min(us for _, _, us in sides)
    return [{"name": n, "kind": kind, "us": us, "share": least / us} for n, kind, us in sides]


def write_page(path: Path, command: str, summary: dict[str, Any]) -> None:
    import jinja2

    # Names and messages may come from other packages, so all of them are escaped.
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shade": _shade, "bars": _bars, "times": times, "title_of": title_of}
    template = files("surekern.cli").joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(summary, command=command)
    try:
        path.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        exit_with_error(f"--html: {path} was not written: {error.strerror}")
