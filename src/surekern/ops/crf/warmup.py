"""What `surekern warmup` compiles."""

from surekern.core.numbers import COMPUTED_IN, FLOAT32, FLOAT64, DType
from surekern.cpu.compiler import CompiledKernel, kernels_in
from surekern.ops.crf import cpu, indexing
from surekern.ops.crf.cpu import log_space, ranking


def entry_points(op: str, stored: DType) -> list[tuple[CompiledKernel, DType]]:
    """The passes call one another, and redo doubtful sequences in the wider types."""
    only_wide = {kernel.function for kernel in kernels_in(log_space) + kernels_in(ranking)}
    return [(kernel, FLOAT32) for kernel in kernels_in(indexing)] + [
        (kernel, FLOAT64 if kernel.function in only_wide else dtype)
        for kernel in kernels_in(cpu)
        for dtype in (stored, COMPUTED_IN[stored], FLOAT64)
    ]
