"""The HTML page, as a browser sees it."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

import surekern
from surekern.cli import app
from surekern.cli.page import write_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "<script>document.title='run'</script><img src=x>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        quiet = "gpu", "quic", "background-networking", "component-update", "sync"
        command = [CHROMIUM, "--headless", "--no-first-run", *(f"--disable-{x}" for x in quiet)]
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command += [f"--user-data-dir={path.parent / 'profile'}", "--dump-dom", path.as_uri()]
        self.feed(
            subprocess.run(command, capture_output=True, timeout=120, check=True).stdout.decode()
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def is_inert(self):
        fetches = any("src" in attributes or "href" in attributes for _, attributes in self.tags)
        return not fetches and not self.all("script")


@pytest.mark.usefixtures("scratch_registry")
def test_the_map_shows_where_the_errors_lie(tmp_path):
    def declines(call):
        return None if call.shape == (2, 3, 17) else HOSTILE

    @surekern.register_kernel("axpy", precision="float16", name=HOSTILE, declines=declines)
    def clears_the_last_column(scale, x, bias, *, out):
        out[0][...] = scale[:, :, None].astype(float) * x + bias
        out[0][..., -1] = 100

    path = tmp_path / "check.html"
    arguments = ["check", "axpy", "--target", "cpu", "--precision", "float16", "--html", str(path)]
    assert CliRunner().invoke(app, arguments).exit_code == 1
    page = Page(path)
    assert page.is_inert()
    assert "surekern check: failed" in page.text
    assert HOSTILE in page.text
    assert "only the last column" in page.text
    assert {cell["x"] for cell in page.all("rect") if "over" in cell["class"]} == {"16"}


def test_bars_show_speed_against_peers_and_the_limit(tmp_path):
    row = {"work": HOSTILE, "shape": "(8, 8)", "fresh": True, "speed_up": 2, "ours_us": 10}
    row |= {"peers_us": {HOSTILE: 20}, "plugins_us": {}, "share_of_limit": 0.8}
    verdict = dict.fromkeys(["mean", "least", "target_mean", "target_floor"], 2)
    summary = {"ok": True, "seed": 0, "kernels": [], "measurements": [row]}
    summary["verdicts"] = [verdict | {"work": HOSTILE, "misses": [HOSTILE]}]
    write_page(path := tmp_path / "bench.html", "bench", summary)
    page = Page(path)
    assert page.is_inert()
    assert page.text.count(HOSTILE) == 5
    widths = {each["class"]: each["style"] for each in page.all("div") if "style" in each}
    assert widths == {
        "bar ours": "width: 80.0%",
        "bar peer": "width: 40.0%",
        "bar limit": "width: 100.0%",
    }
