"""The innermost step of a matrix product, in each number format and instruction set.

A step adds `group` terms to each lane of a vector of sums. An instruction that only some CPUs have
is confined to one function here, beside a portable form with the same result.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from surekern.core.numbers import COMPUTED_IN, FLOAT32, DType, dtype_named
from surekern.cpu import target
from surekern.cpu.emit import IR, Code, constant, suffix
from surekern.cpu.halves import widen_half
from surekern.cpu.types import I8, I16, I32

_INT8, _UINT8, _INT16, _INT32 = map(np.dtype, (np.int8, np.uint8, np.int16, np.int32))


class Arithmetic(NamedTuple):
    name: str
    left: DType
    """The type of the operand that is broadcast, `group` items at a time."""
    right: DType
    """The type of the operand that is loaded as vectors, with `group` items for each lane."""
    total: DType
    group: int
    add_terms: Callable[[Code, IR, IR, IR, IR], IR]
    """Takes the sums, the left and right vectors, and the shift of fixed point."""
    widen: Callable[[Code, IR], IR] = lambda code, right: right
    """Readies a right vector for `add_terms`."""
    spare: int = 0
    """The registers that `add_terms` needs for itself."""

    @property
    def lanes(self) -> int:
        return target.ISA.vector_bytes // self.total.itemsize


def _vector(element: ir.Type, like: IR) -> ir.VectorType:
    """Return the type of a vector of such elements that is as wide as `like`."""
    return ir.VectorType(element, like.type.count * like.type.element.width // element.width)


def _extended(code: Code, vector: IR, element: ir.Type, signed: bool = True) -> IR:
    extend = code.builder.sext if signed else code.builder.zext
    return extend(vector, ir.VectorType(element, vector.type.count))


def _add_groups(code: Code, total: IR, products: IR) -> IR:
    size = products.type.count
    group = size // total.type.count
    parts = [code.shuffle(products, range(first, size, group)) for first in range(group)]
    return code.builder.add(total, reduce(code.builder.add, parts))


def floats(stored: DType) -> Arithmetic:
    """Fused multiply-adds. The right operand has the stored type."""
    real = COMPUTED_IN[stored]

    def add_terms(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
        return code.fma(left, right, total)

    def widen(code: Code, right: IR) -> IR:
        return right if stored == real else widen_half(code, right, stored)

    return Arithmetic(stored.name, real, stored, real, 1, add_terms, widen, int(not target.HAS_FMA))


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite lacks."""

    width = 16

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _flushed(code: Code, floats: IR) -> IR:
    size = code.call(f"llvm.fabs.{suffix(floats.type)}", floats.type, floats)
    subnormal = code.builder.fcmp_ordered("<", size, constant(floats.type, 2.0**-126))
    return code.builder.select(subnormal, constant(floats.type, 0), floats)


def _dpbf16ps(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
    if target.has_vectors(64, "avx512bf16"):
        pairs = (code.builder.bitcast(each, _vector(_BFloat(), each)) for each in (left, right))
        return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)
    for first in 1, 0:
        halves = (code.shuffle(each, range(first, each.type.count, 2)) for each in (left, right))
        a, b = (_flushed(code, widen_half(code, each, dtype_named("bfloat16"))) for each in halves)
        total = _flushed(code, code.fma(a, b, total))
    return total


def bfloat16_pairs() -> Arithmetic:
    """AVX-512's dot product, which takes subnormal numbers as 0."""
    stored = dtype_named("bfloat16")
    return Arithmetic("dpbf16ps", stored, stored, FLOAT32, 2, _dpbf16ps)


def _dpbusd(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
    if target.has_vectors(64, "avx512vnni") or target.has_vectors(32, "avxvnni"):
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}"
        return code.call(name, total.type, total, left, right)
    unsigned, signed = _extended(code, left, I32, signed=False), _extended(code, right, I32)
    return _add_groups(code, total, code.builder.mul(unsigned, signed))


def _signed_products(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
    products = code.builder.mul(_extended(code, left, I32), _extended(code, right, I32))
    return _add_groups(code, total, products)


def _sdot(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
    if target.has_vectors(16, "dotprod"):
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, right, left)
    return _signed_products(code, total, left, right, shift)


def _pmaddwd(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
    if target.has_vectors(64, "avx512bw"):
        name = "llvm.x86.avx512.pmaddw.d.512"
    elif target.has_vectors(32, "avx2"):
        name = "llvm.x86.avx2.pmadd.wd"
    elif target.has_vectors(16) and target.IS_X86:
        name = "llvm.x86.sse2.pmadd.wd"
    else:
        return _signed_products(code, total, left, right, shift)
    return code.builder.add(total, code.call(name, total.type, left, right))


def _to_words(code: Code, right: IR) -> IR:
    return _extended(code, right, I16)


# AVX2's product of bytes saturates at 16 bits, so without a dot product the bytes are widened.
# x86 adds the products in pairs, and NEON's `smlal` singly.
_WIDENING = (
    Arithmetic("widening", _INT16, _INT8, _INT32, 1, _signed_products, _to_words)
    if target.ISA.name == "neon"
    else Arithmetic("widening", _INT16, _INT8, _INT32, 2, _pmaddwd, _to_words, 1)
)
BYTES = {
    "vnni": Arithmetic("vnni", _UINT8, _INT8, _INT32, 4, _dpbusd),
    "sdot": Arithmetic("sdot", _INT8, _INT8, _INT32, 4, _sdot),
    "widening": _WIDENING,
}[target.BYTE_PRODUCT]
"""Products of bytes, whose sums wrap at 32 bits."""


def fixed_point(stored: DType) -> Arithmetic:
    """Rounded, shifted products, added with saturation in twice the stored width."""
    wide, element = (_INT16, I16) if stored.itemsize == I8.width // 8 else (_INT32, I32)

    def add_terms(code: Code, total: IR, left: IR, right: IR, shift: IR) -> IR:
        b = code.builder
        bits = code.splat(b.trunc(shift, element), total.type.count)
        if target.has_vectors(16) and target.IS_ARM:
            name = f"llvm.aarch64.neon.srshl.{suffix(total.type)}"
            term = code.call(name, total.type, b.mul(left, right), b.neg(bits))
        else:
            half = b.lshr(b.shl(constant(total.type, 1), bits), constant(total.type, 1))
            term = b.ashr(b.add(b.mul(left, right), half), bits)
        return code.call(f"llvm.sadd.sat.{suffix(total.type)}", total.type, total, term)

    def widen(code: Code, right: IR) -> IR:
        return _extended(code, right, element)

    spare = 7 if target.REGISTERS == 16 else 8
    return Arithmetic(f"fixed_{stored.name}", wide, stored, wide, 1, add_terms, widen, spare)
