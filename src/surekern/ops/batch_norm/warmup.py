"""What `surekern warmup` compiles."""

from surekern.core.numbers import FLOAT32, FLOAT64, DType
from surekern.cpu.checksum import hash_words
from surekern.cpu.compiler import CompiledKernel, kernels_in
from surekern.ops.batch_norm import cpu
from surekern.ops.batch_norm.cpu import halves, scaling


def entry_points(op: str, stored: DType) -> list[tuple[CompiledKernel, DType]]:
    unused = [] if stored.itemsize == 2 else [kernel.function for kernel in kernels_in(halves)]
    found = [(kernel, stored) for kernel in kernels_in(cpu) if kernel.function not in unused]
    return [*found, *((kernel, FLOAT64) for kernel in kernels_in(scaling)), (hash_words, FLOAT32)]
