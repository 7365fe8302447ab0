"""Arithmetic on vectors.

Operators work lane by lane, and a number stands for a vector of that number. Nothing is reordered
or fused unless the source says so. Comparisons give masks, which `where` and `first_true` take.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from surekern.cpu.emit import IR, Code, Function, Value, constant, define, primitive, suffix
from surekern.cpu.types import I1, I64, SpanType, VectorType


def _shared(*arguments: Any) -> VectorType | None:
    """Return the one vector type among the arguments, if the rest are numbers."""
    others = {kind for kind in arguments if not isinstance(kind, types.Number)}
    only = others.pop() if len(others) == 1 else None
    return only if isinstance(only, VectorType) else None


def _vector_of(like: Any, *_: Any) -> VectorType:
    return like.vector if isinstance(like, SpanType) else like


def _operands(code: Code, *values: Value) -> list[IR]:
    shared = _shared(*(value.type for value in values))
    return [code.cast(value, shared) for value in values]


_EITHER_SIDE = ((VectorType, types.Any), (types.Number, VectorType))


def _define_arithmetic(name: str, for_floats: str | None, for_integers: str | None) -> None:
    def instruction(vector: VectorType) -> str | None:
        return for_floats if isinstance(vector.element, types.Float) else for_integers

    def returns(a: Any, b: Any) -> VectorType | None:
        shared = _shared(a, b)
        return shared if shared and instruction(shared) else None

    def emit(code: Code, a: Value, b: Value) -> IR:
        return getattr(code.builder, str(instruction(code.result)))(*_operands(code, a, b))

    for spelling in (f"__{name}__", f"__i{name}__"):
        define(getattr(operator, spelling), returns, emit, *_EITHER_SIDE)


def _define_comparison(key: Function, symbol: str) -> None:
    def returns(a: Any, b: Any) -> VectorType | None:
        shared = _shared(a, b)
        return shared and shared.of(types.boolean)

    def emit(code: Code, a: Value, b: Value) -> IR:
        left, right = _operands(code, a, b)
        if isinstance(left.type.element, ir.IntType):
            return code.builder.icmp_signed(symbol, left, right)
        return code.builder.fcmp_ordered(symbol, left, right)

    define(key, returns, emit, *_EITHER_SIDE)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", None)
_define_arithmetic("and", None, "and_")
_define_arithmetic("or", None, "or_")
_define_arithmetic("xor", None, "xor")
_define_arithmetic("lshift", None, "shl")
_define_arithmetic("rshift", None, "ashr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
define(
    operator.getitem,
    lambda vector, lane: vector.element if isinstance(vector, VectorType) else None,
    lambda code, vector, lane: code.builder.extract_element(vector.ir, lane.ir),
    (VectorType, types.Integer),
)


@primitive(lambda like: types.intp)
def lanes_of(code: Code, like: Value) -> IR:
    """The number of lanes in a vector, or in a vector loaded from a span: a constant."""
    return I64(_vector_of(like.type).lanes)


@primitive(_vector_of)
def splat(code: Code, like: Value, number: Value) -> IR:
    """A vector with `number` in every lane, of the type of a vector or a span."""
    return code.cast(number, code.result)


@primitive(_vector_of)
def lane_numbers(code: Code, like: Value) -> IR:
    """The vector 0, 1, 2, ... of the type of a vector or a span."""
    return ir.Constant(code.context.get_value_type(code.result), list(range(code.result.lanes)))


@primitive(_shared)
def fma(code: Code, a: Value, b: Value, c: Value) -> IR:
    """a·b + c, rounded once where the CPU can."""
    return code.fma(*_operands(code, a, b, c))


@primitive(_shared)
def maximum(code: Code, a: Value, b: Value) -> IR:
    """The larger in each lane, or b where either is NaN."""
    return code.maximum(*_operands(code, a, b))


@primitive(_shared)
def minimum(code: Code, a: Value, b: Value) -> IR:
    """The smaller in each lane, or b where either is NaN."""
    left, right = _operands(code, a, b)
    return code.builder.select(code.builder.fcmp_ordered("<", left, right), left, right)


@primitive(_vector_of)
def sqrt(code: Code, vector: Value) -> IR:
    """The square root of each lane, correctly rounded."""
    return code.call(f"llvm.sqrt.{suffix(vector.ir.type)}", vector.ir.type, vector.ir)


@primitive(lambda mask, a, b: _shared(a, b))
def where(code: Code, mask: Value, a: Value, b: Value) -> IR:
    """a in the lanes where the mask is on, and b in the rest."""
    return code.builder.select(mask.ir, *_operands(code, a, b))


@primitive(lambda mask: types.intp)
def first_true(code: Code, mask: Value) -> IR:
    """The lowest lane in which the mask is on, or the number of lanes."""
    bits = code.builder.bitcast(mask.ir, ir.IntType(mask.type.lanes))
    return code.builder.zext(code.builder.cttz(bits, I1(0)), I64)


def _across(code: Code, vector: IR, combine: Function) -> IR:
    lanes = vector.type.count
    distance = lanes // 2
    while distance:
        vector = combine(vector, code.shuffle(vector, [i ^ distance for i in range(lanes)]))
        distance //= 2
    return vector


@primitive(_vector_of)
def sum_across(code: Code, vector: Value) -> IR:
    """The sum of the lanes, added in halves, in every lane."""
    return _across(code, vector.ir, code.builder.fadd)


@primitive(_vector_of)
def max_across(code: Code, vector: Value) -> IR:
    """The largest lane, in every lane. It may pass over a NaN."""
    return _across(code, vector.ir, code.maximum)


@primitive(lambda vector: vector.of(types.float64))
def widen(code: Code, vector: Value) -> IR:
    """The same lanes as float64, in as many registers as that takes."""
    return code.builder.fpext(vector.ir, code.context.get_value_type(code.result))


@primitive(lambda vector, span: vector.of(span.element))
def convert(code: Code, vector: Value, span: Value) -> IR:
    """float64 lanes, rounded to the type that a span is computed in."""
    return code.builder.fptrunc(vector.ir, code.context.get_value_type(code.result))


def _reinterpret(code: Code, vector: Value) -> IR:
    return code.builder.bitcast(vector.ir, code.context.get_value_type(code.result))


@primitive(lambda vector: vector.of(getattr(types, f"int{vector.element.bitwidth}")))
def to_bits(code: Code, vector: Value) -> IR:
    """Floats' bits as signed integers."""
    return _reinterpret(code, vector)


@primitive(lambda vector: vector.of(getattr(types, f"float{vector.element.bitwidth}")))
def from_bits(code: Code, vector: Value) -> IR:
    """The floats that have these bits."""
    return _reinterpret(code, vector)


@primitive(lambda vector: vector.of(getattr(types, f"float{vector.element.bitwidth}")))
def to_float(code: Code, vector: Value) -> IR:
    """Integers' values as floats of the same width."""
    return code.builder.sitofp(vector.ir, code.context.get_value_type(code.result))


def per_type(formula: Function) -> Function:
    """Make a constant that depends on the float type, from a formula on its `numpy.finfo`.

    Compiled code gets it by passing a vector or span: `TINY = per_type(...)`, then `TINY(x)`.
    """

    def value(like: Any) -> int | float:
        number = formula(np.finfo(_vector_of(like).element.name))
        return number if isinstance(number, int) else float(number)

    @primitive(lambda like: types.intp if isinstance(value(like), int) else types.float64)
    def number(code: Code, like: Value) -> IR:
        return code.context.get_constant(code.result, value(like.type))

    return number


def polynomial(coefficients: Function) -> Function:
    """Make a polynomial of a vector. Its coefficients, lowest first, come from `numpy.finfo`."""

    @primitive(_vector_of)
    def evaluate(code: Code, x: Value) -> IR:
        terms = [constant(x.ir.type, c) for c in coefficients(np.finfo(x.type.element.name))]
        total = terms.pop()
        for term in reversed(terms):
            total = code.fma(total, x.ir, term)
        return total

    return evaluate
