import json
import os
import sys
import zipfile
from importlib import import_module

import numpy as np
import pytest
from typer.testing import CliRunner

import surekern
from surekern.bench import axpy, batch_norm, crf, fully_connected, workload
from surekern.bench.sweep import gaps_to_limit, gaps_to_peers
from surekern.bench.verdicts import verdicts
from surekern.bench.workload import Measurement, Target
from surekern.cli import app, check


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def path_with(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def brief(monkeypatch):
    """Make the benchmark short. Its figures then mean nothing."""
    for name in "THOROUGH", "BRISK":
        monkeypatch.setattr(workload, name, workload.Pace(1, 0, 0))
    monkeypatch.setattr(
        axpy, "_LISTED", [axpy.Shape((2, 8, 4, 4)), axpy.Shape((2, 8, 4, 4), True, "bfloat16")]
    )
    monkeypatch.setattr(crf, "_LISTED", [crf.Shape(4, 20, 5, ragged=True, trained=True)])


def test_list():
    listed = json.loads(run("list", "--json").stdout)
    assert [(k["op"], k["name"]) for k in listed] == [(k.op, k.name) for k in surekern.kernels()]
    assert "crf" not in run("list", "axpy").stdout
    assert "must be one of axpy" in run("list", "conv", status=2).output


@pytest.mark.slow
def test_check():
    result = json.loads(run("check", "axpy_backward", "--json", "--seed", "5").stdout)
    assert result["ok"]
    assert sum(kernel["status"] == "passed" for kernel in result["kernels"]) >= 8


@pytest.mark.slow
def test_check_takes_filters_and_fails_if_nothing_is_left():
    arguments = "check", "--target", "cpu", "--precision", "float16", "--layout", "channels_last"
    kernels = json.loads(run(*arguments, "axpy", "--json", "--jobs", "2").stdout)["kernels"]
    assert [(k["op"], k["target"], k["precision"], k["layout"]) for k in kernels] == [
        (op, "cpu", "float16", "channels_last") for op in ("axpy", "axpy_backward")
    ]
    assert not check.passed([])
    assert not check.passed([{"status": "skipped"}])
    assert "must be one of float32" in run("check", "--precision", "int4", status=2).output
    assert "--html" in run("check", "--html", "no/such/folder.html", status=2).output


MINE = """
def right(scale, x, bias):
    return scale.reshape(scale.shape + (1,) * (x.ndim - 2)) * x + bias

def wrong(scale, x, bias, *, out):
    print("this must not spoil the JSON")
    out[0][..., :16] = right(scale, x, bias)[..., :16]
"""


def test_check_a_users_function(python, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)

    def command(*arguments, status):
        return python("-m", "surekern", *arguments, status=status, PYTHONPATH=path_with(tmp_path))

    assert "1 kernels passed" in command("check", "mine:right", "--op", "axpy", status=0)
    output = command("check", "mine:wrong", "--op", "axpy", status=1)
    assert "(2, 3, 17): 6 of the 102 elements of output 0 were left unwritten" in output
    replay = output.partition("Replay: surekern ")[2].splitlines()[0].split()
    (kernel,) = json.loads(command(*replay, "--json", status=1).partition("this must")[0])[
        "kernels"
    ]
    assert kernel["failures"][0]["kind"] == "unwritten"
    assert " ".join(kernel["failures"][0]) == "kind case fill message error_map"
    assert "--op" in run("check", "mine:right", status=2).output
    assert "cannot be imported" in run("check", "not_there:f", "--op", "axpy", status=2).output


NOISY_MODULE = """
import atexit, ctypes, os
print("from Python")
os.write(1, b"from the descriptor")
ctypes.CDLL(None).puts(b"from C")
atexit.register(print, "at exit")
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "noisy:right", "--op", "axpy"),
        ("list",),
        ("warmup", "axpy", "--precision", "float32"),
    ],
)
def test_json_is_valid_when_a_module_prints(python, tmp_path, arguments):
    (tmp_path / "noisy.py").write_text(NOISY_MODULE + MINE)
    (metadata := tmp_path / "noisy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: noisy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[surekern.kernels]\nnoisy = noisy\n")
    output = python("-m", "surekern", *arguments, "--json", PYTHONPATH=path_with(tmp_path))
    assert json.loads(output)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("check", "axpy_backward", "--target", "cpu", "--precision", "float32"), "kernels passed"),
        (("bench", "axpy", "--fresh", "0"), "Speed-ups"),
    ],
)
@pytest.mark.slow
def test_results_are_printed_when_the_html_file_cannot_be_written(tmp_path, arguments, expected):
    (page := tmp_path / "page.html").symlink_to("/dev/full")
    result = run(*arguments, "--html", str(page), status=2)
    assert expected in result.stdout
    assert "page.html was not written: No space left on device" in result.stderr


@pytest.mark.usefixtures("brief")
@pytest.mark.slow
def test_results_are_printed_to_an_ascii_stream():
    arguments = "bench", "axpy", "--fresh", "0"
    result = CliRunner(charset="ascii").invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert "(us)" in result.stdout


def test_check_finds_an_installed_package(python, tmp_path):
    register = "import surekern\nsurekern.register_kernel('axpy', precision='float64')(wrong)"
    files = {
        "mine.py": MINE + register,
        "mine-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: mine\nVersion: 1\n",
        "mine-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "mine-1.dist-info/entry_points.txt": "[surekern.kernels]\nmine = mine\n",
        "mine-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(wheel := tmp_path / "mine-1-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    python("-m", "pip", "install", "--no-index", "--target", tmp_path / "site", wheel)
    arguments = "-m", "surekern", "check", "axpy", "--target", "cpu", "--precision", "float64"
    output = python(*arguments, status=1, PYTHONPATH=path_with(tmp_path / "site"))
    assert "FAILED axpy cpu float64 any wrong" in output
    assert "4 kernels passed and 1 failed" in output


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize("op", ["axpy", "crf"])
@pytest.mark.slow
def test_bench(op, tmp_path):
    page = tmp_path / "bench.html"
    result = json.loads(run("bench", op, "--json", "--fresh", "0", "--html", str(page)).stdout)
    assert page.read_text("utf-8").count('"bar ours"') == len(result["measurements"])
    assert result["ok"]
    assert " ".join(result) == "ok seed machine missing_peers kernels measurements verdicts"
    assert " ".join(result["measurements"][0]) == (
        "work speed_up shape fresh tiny ours_us peers_us plugins_us share_of_limit work_bytes "
        "allowed_bytes"
    )
    assert " ".join(result["verdicts"][0]) == (
        "work listed_mean fresh_mean mean least target_mean target_floor misses"
    )
    assert all(op in row["work"].lower() and row["ours_us"] > 0 for row in result["measurements"])


@pytest.mark.usefixtures("brief", "scratch_registry")
@pytest.mark.slow
def test_bench_times_other_kernels_but_not_wrong_ones():
    (reference,) = surekern.kernels("axpy", target="reference", precision="float32")
    surekern.register_kernel("axpy", precision="float32", name="borrowed")(reference.function)
    assert "borrowed" in run("bench", "axpy", "--fresh", "1").stdout
    surekern.register_kernel("axpy", precision="float32", name="idle")(lambda *arguments, out: None)
    output = run("bench", "axpy", status=1).stdout
    assert "FAILED axpy cpu float32 any idle" in output
    assert "speed-up" not in output


@pytest.mark.usefixtures("brief")
def test_sweep_in_pieces(monkeypatch):
    for name, skipped in ("run_checks", lambda *_, **__: []), ("passed", lambda checks: True):
        monkeypatch.setattr(import_module("surekern.cli.bench"), name, skipped)
    small, large = axpy.Shape((2, 8, 16)), axpy.Shape((2, 8, 1 << 14))
    monkeypatch.setattr(axpy, "growth", lambda: [(small, [(large, 2)])])
    monkeypatch.setattr(axpy, "drawn", lambda place, rng: axpy.Shape((2, 3, rng.integers(1, 99))))
    whole, rest = (
        json.loads(run("bench", "axpy", "--sweep", "--json", *piece).stdout)
        for piece in (("--fresh", "2"), ("--fresh", "1", "--skip", "1"))
    )
    assert " ".join(whole["gaps"]["floor"][0]) == "work shape ours_us bar_us"
    assert " ".join(whole["growth"][0]) == "work shape job limit time memory ok"
    shapes = [row["shape"] for row in whole["measurements"]]
    assert [row["shape"] for row in rest["measurements"]] == shapes[len(shapes) // 2 :]
    # The larger shape is far more than the twice the job that it claims to be.
    assert [row["ok"] for row in whole["growth"]] == [False] * (len(shapes) // 2)
    assert "Missed" in run("bench", "axpy", "--sweep", "--fresh", "0", "--targets", status=1).stdout
    assert "needs --sweep" in run("bench", "--skip", "1", status=2).output


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (batch_norm, batch_norm.Shape((4, 3, 5), True)),
        (crf, crf.Shape(4, 20, 5, ragged=True, layout="packed")),
        (fully_connected, fully_connected._Shape(5, 70, 40, layout="interleaved")),
    ],
)
def test_every_swept_call_passes_its_check(operator, shape):
    for each in operator.swept(shape, np.random.default_rng(0)):
        each.verify(each.ours())
    drawn = [operator.drawn(place, np.random.default_rng(place)) for place in range(5)]
    assert len({each.precision for each in drawn}) == 4


def test_gaps_are_ranked():
    def row(shape, ours, peer, share, tiny=False):
        return Measurement(
            Target("w", 4, 2, 3), shape, True, tiny, ours, {"p": peer}, {}, share, None, None
        )

    rows = [row("met", 100, 400, 0.5), row("slow", 900, 600, 0.1), row("tiny", 8, 1, 0.01, True)]
    to_peers, to_limit = (
        [(gap.shape, gap.ratio) for gap in rank(rows)] for rank in (gaps_to_peers, gaps_to_limit)
    )
    assert to_peers == [("slow", 3), ("tiny", 2), ("met", 0.5)]
    assert to_limit == [("slow", 10), ("met", 2)]


def test_bench_names_the_peers_that_are_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr("surekern.cli.bench.run_checks", lambda *a, **k: [])
    assert "Not installed: torch" in run("bench", "batch_norm", status=1).stdout


def test_verdicts():
    def misses(ours, peer, tiny=False, share=0.5, work=10):
        row = Measurement(
            Target("w", 4, 2, 3),
            "s",
            False,
            tiny,
            ours,
            {"slow": 1e9, "fast": peer},
            {},
            share,
            work,
            10,
        )
        return verdicts([row])[0].misses

    assert misses(100, 400) == misses(5, 2.5, tiny=True) == []
    assert misses(100, 300) == ["the mean is 3×, under 4×"]
    assert misses(100, 150) == ["s: 1.5×, under the floor of 2×", "the mean is 1.5×, under 4×"]
    assert misses(100, 150, share=0.95) == ["the mean is 1.5×, under 4×"]
    assert misses(6, 2.5, tiny=True) == ["s: 3.5 µs more than the peer, over 3"]
    assert misses(100, 400, work=11) == ["s: 11 bytes of work space, over 10"]
