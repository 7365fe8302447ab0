"""Each operator's hot loops, as compiled for CPUs that this machine may not have."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.isa

AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw"
# As LLVM reports them for a host: it never lists Arm's dot product.
FEATURES = {
    "generic": "",
    "haswell": AVX2,
    "alderlake": f"{AVX2},+avxvnni",
    "skylake-avx512": AVX512,
    "sapphirerapids": f"{AVX512},+avx512vnni,+avx512bf16",
    "znver5": f"{AVX512},+avx512vnni,+avx512bf16,+sse4a",
    "cortex-a72": "+neon",
    "neoverse-n1": "+neon",
    "neoverse-v2": "+neon,+sve,+sve2",
}

STREAMS = (
    *("axpy.cpu:_forward", "axpy.cpu:_backward"),
    *("batch_norm.cpu.forward:forward_planes", "batch_norm.cpu.backward:backward_rows"),
)
CRF_TAGS, CRF_SEQUENCES = "crf.cpu.tag_lanes:sum_paths", "crf.cpu.sequence_lanes:sum_paths"
VITERBI = "crf.cpu.viterbi:decode"
PACKED, DOTTED, GENERAL = (
    f"fully_connected.cpu.floats:{name}" for name in ("packed", "dotted", "general")
)
BFLOAT16 = f"{PACKED} bfloat16"
INT8, STATIC = (f"fully_connected.cpu.integers:{name}_product" for name in ("int8", "quantized"))
FIXED = "fully_connected.cpu.integers:fixed_point_format int8"

SSE_MULTIPLY, YMM_FMA, ZMM_FMA = r"\tmulps\t", r"vfmadd\d+ps\t.*%ymm", r"vfmadd\d+ps\t.*%zmm"
NEON_FMA = r"fmla\tv\d+\.4s"
# NEON's tiles take their factor from a lane, with no broadcast.
FMA_BY_LANE, SDOT_BY_LANE = rf"{NEON_FMA}.*\[\d\]", r"sdot\t.*\.4b\[\d\]"

# For each CPU: the kernels, the instruction, and how many of it the largest tile has.
TILES = {
    "generic": [
        ((PACKED, GENERAL), SSE_MULTIPLY, 12),
        ((DOTTED, CRF_TAGS, CRF_SEQUENCES), SSE_MULTIPLY, 8),
        ((VITERBI,), r"\tmaxps\t", 8),
        ((INT8, STATIC), r"\tpmaddwd\t", 12),
        ((FIXED,), r"\tpaddsw\t", 6),
    ],
    "haswell": [
        ((PACKED, GENERAL, DOTTED, CRF_TAGS, CRF_SEQUENCES), YMM_FMA, 12),
        ((VITERBI,), r"vmaxps\t.*%ymm", 8),
        ((INT8, STATIC), r"vpmaddwd\t.*%ymm", 12),
        ((FIXED,), r"vpaddsw\t.*%ymm", 6),
    ],
    "alderlake": [((INT8,), r"\{vex\}\s+vpdpbusd\t.*%ymm", 12)],
    "skylake-avx512": [((PACKED,), ZMM_FMA, 24), ((INT8,), r"vpmaddwd\t.*%zmm", 24)],
    "sapphirerapids": [((BFLOAT16,), ZMM_FMA, 24), ((INT8,), r"vpdpbusd\t.*%zmm", 24)],
    "znver5": [
        ((PACKED, GENERAL, DOTTED, CRF_TAGS, CRF_SEQUENCES), ZMM_FMA, 24),
        ((VITERBI,), r"vmaxps\t.*%zmm", 18),
        ((BFLOAT16,), r"vdpbf16ps\t.*%zmm", 24),
        ((INT8, STATIC), r"vpdpbusd\t.*%zmm", 24),
        ((FIXED,), r"vpaddsw\t.*%zmm", 16),
    ],
    "cortex-a72": [((INT8,), r"smlal\tv\d+\.4s", 24)],
    "neoverse-n1": [
        ((PACKED, GENERAL, CRF_TAGS), FMA_BY_LANE, 24),
        ((DOTTED, CRF_SEQUENCES), NEON_FMA, 24),
        ((VITERBI,), r"fmax\tv\d+\.4s", 18),
        ((INT8, STATIC), SDOT_BY_LANE, 24),
        ((FIXED,), r"sqadd\tv\d+\.8h", 16),
    ],
    "neoverse-v2": [((PACKED,), FMA_BY_LANE, 24), ((INT8,), SDOT_BY_LANE, 24)],
}

VECTOR_SPILL = r"(16|32|64)-byte (Folded )?(Spill|Reload)"
# A tile stores nothing and holds no constants, which tells it from a polynomial.
NOT_IN_A_TILE = r"%[xyz]mm\d+, \S*\(.*\)( \{.*\})?$|\tst\w*\t.*\]$|sub[ps][sd]\t|fsub\t"
SCALAR_ARITHMETIC = r"\tv?(mul|add|sub|fmadd\d+)ss\t|\tf(mul|add|sub|madd)\ts\d|\t(callq|blr?)\t"


@pytest.fixture
def loops_of(python):
    def compiled(cpu, kernels):
        triple = f"{'aarch64' if 'neon' in FEATURES[cpu] else 'x86_64'}-unknown-linux-gnu"
        script = Path(__file__).with_name("inner_loops.py")
        variables = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": FEATURES[cpu]}
        return json.loads(python(script, triple, *kernels, **variables))

    return compiled


@pytest.mark.parametrize("cpu", TILES)
def test_tiles_use_their_instruction_and_spill_nothing(loops_of, cpu):
    loops = loops_of(cpu, [kernel for kernels, _, _ in TILES[cpu] for kernel in kernels])
    for kernels, instruction, size in TILES[cpu]:
        for kernel in kernels:
            tiles = [
                (count, loop)
                for loop in loops[kernel]
                if (count := len(re.findall(instruction, loop)))
                and not re.search(NOT_IN_A_TILE, loop, re.M)
            ]
            assert max((count for count, _ in tiles), default=0) == size, kernel
            for _, loop in tiles:
                assert not re.search(f"{VECTOR_SPILL}|{SCALAR_ARITHMETIC}", loop), kernel + loop


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("generic", SSE_MULTIPLY),
        ("haswell", YMM_FMA),
        ("sapphirerapids", ZMM_FMA),
        ("neoverse-n1", NEON_FMA),
    ],
    ids=lambda value: value if value in FEATURES else "",
)
def test_loops_over_memory_take_several_whole_vectors_at_a_time(loops_of, cpu, instruction):
    for kernel, loops in loops_of(cpu, STREAMS).items():
        wide = [loop for loop in loops if len(re.findall(instruction, loop)) >= 2]
        assert wide, kernel
        for loop in wide:
            assert not re.search(SCALAR_ARITHMETIC, loop), kernel + loop
