"""The CPU that Numba compiles for, and the vector sizes that suit it."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core.registry import cpu_target


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    mr: int
    """Rows of a product's register tile."""
    nv: int
    """Vectors in a row of that tile. mr·nv sums, nv operands and one broadcast fit in registers."""


INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", 64, 6, 4),
        InstructionSet("avx2", 32, 4, 3),
        InstructionSet("neon", 16, 6, 4),
        InstructionSet("portable", 16, 4, 2),
    )
}

MACHINE: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
"""LLVM's triple, CPU name and feature list."""

IS_X86 = MACHINE[0].startswith("x86_64")
IS_ARM = MACHINE[0].startswith(("aarch64", "arm64"))

_SUM_OF_BYTES = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @sum_of_bytes(<16 x i8> %bytes) {
  %words = sext <16 x i8> %bytes to <16 x i32>
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %words)
  ret i32 %sum
}"""


def _emits_sdot() -> bool:
    """LLVM never lists this feature for the host, and knows it from the CPU's name."""
    machine = cpu_target.target_context.codegen()._tm
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_SUM_OF_BYTES))


_FEATURES = {*MACHINE[2].split(","), *["+dotprod"] * (IS_ARM and _emits_sdot())}


def _has(*features: str) -> bool:
    return all(f"+{feature}" in _FEATURES for feature in features)


def _native() -> str:
    if _has("avx512f", "avx512vl", "avx512bw"):
        return "avx512"
    if _has("avx2", "fma"):
        return "avx2"
    return "neon" if IS_ARM else "portable"


NATIVE = _native()

# LLVM splits or widens any vector to fit the CPU, so one machine can test every set's sizes.
ISA = INSTRUCTION_SETS[os.environ.get("SUREKERN_VECTOR_SIZES") or NATIVE]

HAS_FMA = NATIVE != "portable"
CONVERTS_FLOAT16 = IS_ARM or _has("f16c")

# AVX2 has a masked store too, but it is microcoded on AMD cores.
MASKS_STORES = NATIVE == "avx512"


def masks_loads(bits: int) -> bool:
    """Say whether one instruction loads the leading lanes of a vector of such elements."""
    return NATIVE == "avx512" or (NATIVE == "avx2" and bits >= 32)


REGISTERS = 32 if ISA.name in ("avx512", "neon") else 16
"""How many vector registers a tile may fill."""


def has_vectors(vector_bytes: int, *features: str) -> bool:
    """Say whether kernels use vectors of this size, and the CPU has these features."""
    return ISA.vector_bytes == vector_bytes and _has(*features)


def _byte_product() -> str:
    if ISA.name != NATIVE:
        return {"avx512": "vnni", "neon": "sdot"}.get(ISA.name, "widening")
    if has_vectors(64, "avx512vnni") or has_vectors(32, "avxvnni"):
        return "vnni"
    return "sdot" if _has("dotprod") else "widening"


# Where these name an instruction that the CPU lacks, cpu/arithmetic.py emulates it.
BYTE_PRODUCT = os.environ.get("SUREKERN_BYTE_PRODUCT") or _byte_product()
# Only AMD cores have SSE4a. On Intel's, two FMAs are as fast as one `vdpbf16ps`, or twice as fast.
PAIRS_BFLOAT16 = ISA.name == "avx512" and (NATIVE != "avx512" or _has("avx512bf16", "sse4a"))
