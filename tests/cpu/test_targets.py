"""A short form of `surekern check` on each target. docs/cpus.md has the whole ones."""

import platform
from pathlib import Path

import pytest

import surekern
from surekern.cpu.target import NATIVE

ROOT = Path(__file__).parents[2]

CHECK = """
import re, sys, surekern
from surekern.ops import checking

def is_plain(case):
    "Other CRF cases reach so many kernels that an emulator would compile for minutes."
    return "spread" not in case.name or re.fullmatch(r"\\(\\d, .* spread 1( masked)?", case.name)

select = is_plain if sys.argv[1] == "plain" else None
for name in sys.argv[2:]:
    op, precision, layout = [*name.split(), None][:3]
    assert (kernels := surekern.kernels(op, target="cpu", precision=precision, layout=layout))
    for kernel in kernels:
        report = checking.check(kernel, seed=1, select=select)
        report.raise_if_failed()
        assert report.cases > 10 and not report.notes, report.notes
from surekern.cpu.target import BYTE_PRODUCT, NATIVE
print(NATIVE, BYTE_PRODUCT)
"""
INTEGERS = (
    *("fully_connected_quantized uint8", "fully_connected_quantized int8"),
    *("fully_connected_fixed_point int8", "fully_connected_fixed_point int16"),
)


def every_operator(precision):
    ops = {kernel.op for kernel in surekern.kernels(target="cpu", precision=precision)}
    return [*(f"{op} {precision}" for op in sorted(ops)), *INTEGERS]


@pytest.mark.skipif(NATIVE not in ("avx2", "avx512"), reason="this CPU lacks AVX2")
def test_avx2_with_bounds_checked(python):
    forced = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    kernels = every_operator("float32")
    output = python("-c", CHECK, "all", *kernels, SUREKERN_CHECK_BOUNDS=1, **forced)
    assert output == "avx2 widening\n"


def test_the_baseline_cpu(python):
    output = python("-c", CHECK, "all", *every_operator("float16"), NUMBA_CPU_NAME="generic")
    assert output == f"{'portable' if platform.machine() == 'x86_64' else 'neon'} widening\n"


# Only products of bytes differ between the two, so they share out the other operators.
ON_ARM = {
    ("neoverse-n1", "sdot"): [
        *("axpy float16", "batch_norm float32"),
        *(f"crf{kind} float32" for kind in ("", "_backward", "_partition", "_marginals")),
        "crf_marginals_backward float32",
        *("fully_connected_packed float32", "fully_connected_int8 float32"),
    ],
    ("cortex-a72", "widening"): [
        *("axpy_backward float32", "batch_norm_backward bfloat16 channels_last"),
        *("crf_decode float64", "crf_n_best float64"),
        *("fully_connected float32", "fully_connected_backward float32"),
        *("fully_connected_quantized uint8", "fully_connected_fixed_point int8"),
    ],
}


def test_every_operator_has_its_turn_on_arm():
    ops = {name.split()[0] for names in ON_ARM.values() for name in names}
    assert ops == {kernel.op for kernel in surekern.kernels(target="cpu")}


@pytest.mark.skipif(
    not (ROOT / "build" / "arm" / "installed").exists(), reason="needs `scripts/arm setup`"
)
@pytest.mark.isa
@pytest.mark.parametrize(("cpu", "product"), ON_ARM)
def test_arm_under_emulation(python, cpu, product):
    emulated = ROOT / "scripts" / "arm", cpu
    output = python("-c", CHECK, "plain", *ON_ARM[cpu, product], interpreter=emulated)
    assert output == f"neon {product}\n"
