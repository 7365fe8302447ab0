"""What `surekern warmup` compiles."""

from surekern.core.numbers import FLOAT32, FLOAT64, DType, dtype_named
from surekern.cpu.compiler import CompiledKernel
from surekern.ops.fully_connected.cpu import floats, integers, rounding


def entry_points(op: str, stored: DType) -> list[tuple[CompiledKernel, DType]]:
    """Also return the conversions that users apply to a layer's inputs and outputs."""
    if op == "fully_connected_int8":
        return [(integers.int8_product, stored)]
    quantizers: list[tuple[CompiledKernel, DType]]
    quantizers = [(rounding.rounding, FLOAT32), (rounding.rounding, FLOAT64)]
    if op == "fully_connected_quantized":
        # y has either byte type, whichever x has.
        dequantizers = [(rounding.widening, dtype_named(name)) for name in ("int8", "uint8")]
        return [(integers.quantized_product, FLOAT32), *quantizers, *dequantizers]
    if op == "fully_connected_fixed_point":
        gemm = integers.fixed_point_format(stored)[1]
        return [(gemm, stored), *quantizers, (rounding.widening, stored)]
    usual = floats.packed if op == "fully_connected_packed" else floats.general
    gemms = [(form(stored)[1], stored) for form in (usual, floats.dotted)]
    if op == "fully_connected_packed" and stored == FLOAT64:
        # An int8 layer converts a float64 x to float32.
        gemms.append((integers.int8_product, FLOAT32))
    return gemms
