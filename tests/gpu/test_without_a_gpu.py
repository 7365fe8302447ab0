"""The Triton kernels in the interpreter, and through the compiler. Both need a new process."""

from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")
HERE = Path(__file__).parent

# The interpreter takes a millisecond an operation, so each kernel gets a share of the small cases.
CHECK = """
import itertools, math, sys, surekern
from surekern.ops import checking

def is_small(case):
    sizes = [spec.shape for spec in case.tensors.values()]
    return sizes[0][0] <= 21 if "spread" in case.name else max(map(math.prod, sizes)) <= 80_000

kernels = [k for k in surekern.kernels(target="cuda") if k.op.startswith(sys.argv[1])]
for number, kernel in enumerate(kernels):
    turns = itertools.count(number)
    select = lambda case: is_small(case) and next(turns) % 4 == 0
    report = checking.check(kernel, select=select, isolate=False, runs=1)
    report.raise_if_failed()
    print(report.cases)
"""


@pytest.mark.parametrize(("family", "kernels"), [("axpy", 16), ("batch_norm", 16), ("crf", 20)])
def test_every_kernel_passes_the_checker_in_the_interpreter(python, family, kernels):
    cases = python("-c", CHECK, family, TRITON_INTERPRET=1).split()
    assert len(cases) == kernels
    assert min(map(int, cases)) >= 4


def test_the_modules_in_the_interpreter(python):
    files = HERE / "test_crf.py", HERE / "test_channels.py"
    output = python("-m", "pytest", "--quiet", "--exitfirst", *files, TRITON_INTERPRET=1)
    assert " passed" in output


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(python, architecture):
    lines = [line.split() for line in python(HERE / "compile.py", architecture).splitlines()]
    assert {name for name, *_ in lines} == {
        *("_scale_channels", "_add_partials", "forward", "backward"),
        *("_pack", "prepare", "sum_paths", "decode"),
    }
    for name, target, shared_bytes, wide_loads in lines:
        assert target.removesuffix("a") == f"sm_{architecture}"
        # The most that the smaller GPUs of these generations have.
        assert int(shared_bytes) <= 99 << 10
        assert int(wide_loads) or name not in ("_scale_channels", "backward")
