"""Vectors and spans as other types."""

from numba import types

from surekern.cpu.compiler import helper
from surekern.cpu.emit import IR, Code, Value, primitive, suffix
from surekern.cpu.maths import ROUNDER
from surekern.cpu.memory import read_parts, write, write_parts
from surekern.cpu.types import SpanType, Vector
from surekern.cpu.vector import splat, to_bits


def _resized(code: Code, vector: Value, element: types.Integer) -> IR:
    kind, b = code.context.get_value_type(vector.type.of(element)), code.builder
    if element.bitwidth <= vector.type.element.bitwidth:
        return b.trunc(vector.ir, kind)
    return (b.sext if vector.type.element.signed else b.zext)(vector.ir, kind)


@primitive(lambda vector, kind: vector.of(kind.instance_type))
def as_integers(code: Code, vector: Value, kind: Value) -> IR:
    """Integer lanes as another NumPy integer type. A narrower one keeps the low bits."""
    return _resized(code, vector, code.result.element)


@primitive(lambda like, span, index, count: like.of(span.element))
def load_as_wide(code: Code, like: Value, span: Value, index: Value, count: Value) -> IR:
    """As many lanes as `like` has. Those from `count` on are not read, and are 0."""
    return read_parts(code, span, [code.cast(index, types.intp)], count, code.result.lanes)[0]


@primitive(lambda span, *_: types.none if span.writable else None)
def store_integers(
    code: Code, span: Value, index: Value, vector: Value, count: Value | None = None
) -> None:
    """Like `store`, for integers of any type. A narrower span keeps their low bits."""
    start, value = code.cast(index, types.intp), _resized(code, vector, span.type.element)
    if count is None:
        write(code, span, start, value)
    else:
        write_parts(code, span, [(start, value)], count)


@primitive(lambda vector: vector.element)
def sum_of_integers(code: Code, vector: Value) -> IR:
    """The sum of the lanes, which wraps."""
    kind = vector.ir.type
    return code.call(f"llvm.vector.reduce.add.{suffix(kind)}", kind.element, vector.ir)


@primitive(lambda vector: vector.of(types.int32))
def truncated(code: Code, vector: Value) -> IR:
    """Floats that int32 can hold, rounded towards 0."""
    return code.builder.fptosi(vector.ir, code.context.get_value_type(code.result))


@helper
def nearest(x: Vector) -> Vector:
    """Floats below 2^22 in size, or 2^51 in float64, rounded to whole ones with ties to even."""
    return x + ROUNDER(x) - ROUNDER(x)


@helper
def nearest_integers(x: Vector) -> Vector:
    """float32 lanes below 2^22 in size, rounded to int32 with ties to even."""
    return to_bits(x + ROUNDER(x)) - to_bits(splat(x, ROUNDER(x)))


@primitive(lambda span: SpanType(span.storage, writable=False))
def read_only(code: Code, span: Value) -> IR:
    """An `Out` span as an `In` span, for a variable that may hold either."""
    return span.ir
