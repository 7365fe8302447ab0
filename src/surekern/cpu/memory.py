"""Reading and writing spans: `len(s)`, `s[i]`, `s[i] = x`, `s[i:]`, and vector loads and stores.

Indices do not wrap and are not checked, unless SUREKERN_CHECK_BOUNDS is set. No access assumes
alignment, and a partial load or store touches no memory beyond its `count` elements.
"""

import operator
import os
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from surekern.cpu import target
from surekern.cpu.emit import IR, Code, Value, define, primitive, suffix
from surekern.cpu.halves import narrow_pairs, narrow_to_half, widen_half, widen_pairs
from surekern.cpu.types import I8, I32, I64, SpanType, VectorType

CHECK_BOUNDS = bool(os.environ.get("SUREKERN_CHECK_BOUNDS"))

BUNDLE = 4


def address(code: Code, span: Value, index: IR, count: IR) -> IR:
    """Return the address of `count` elements from `index`."""
    b = code.builder
    if CHECK_BOUNDS:
        past_end = b.icmp_signed(">", b.add(index, count), b.extract_value(span.ir, 1))
        negative = b.icmp_signed("<", b.or_(index, count), I64(0))
        with cgutils.if_unlikely(b, b.or_(past_end, negative)):
            code.context.call_conv.return_user_exc(b, IndexError, ("access outside a span",))
    return b.gep(b.extract_value(span.ir, 0), [index])


def read(code: Code, span: Value, index: IR, lanes: int) -> IR:
    """Return `lanes` elements as a vector of the span's computing type."""
    return _widened(code, span, _load(code, address(code, span, index, I64(lanes)), lanes))


def write(code: Code, span: Value, index: IR, vector: IR, any_order: Value | None = None) -> IR:
    """Write a whole vector, and return the instruction. `load_bundle` explains `any_order`."""
    pointer, stored = (
        address(code, span, index, I64(vector.type.count)),
        _narrowed(code, span, vector),
    )
    if any_order and span.type.storage.name == "bfloat16":
        stored = code.builder.select(any_order.ir, narrow_pairs(code, vector), stored)
    return _store(code, pointer, stored)


def _load(code: Code, pointer: IR, lanes: int) -> IR:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return code.builder.load(code.builder.bitcast(pointer, vector.as_pointer()), align=1)


def _store(code: Code, pointer: IR, vector: IR) -> IR:
    pointer = code.builder.bitcast(pointer, vector.type.as_pointer())
    return code.builder.store(vector, pointer, align=1)


def _widened(code: Code, span: Value, stored: IR) -> IR:
    return widen_half(code, stored, span.type.storage) if span.type.is_half else stored


def _narrowed(code: Code, span: Value, vector: IR) -> IR:
    return narrow_to_half(code, vector, span.type.storage) if span.type.is_half else vector


def _at_most(code: Code, count: Value, lanes: int) -> IR:
    return code.call("llvm.smin.i64", I64, code.cast(count, types.intp), I64(lanes))


def _leading_lanes(code: Code, count: IR, lanes: int) -> IR:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return code.builder.icmp_signed("<", numbers, code.splat(code.builder.trunc(count, I32), lanes))


def read_parts(
    code: Code, span: Value, indices: Sequence[IR], count: Value, lanes: int
) -> list[IR]:
    """Return the first `count` elements at each index as a vector, with 0 in the other lanes."""
    b, used = code.builder, _at_most(code, count, lanes)
    pointers = [address(code, span, index, used) for index in indices]
    kind = ir.VectorType(pointers[0].type.pointee, lanes)
    if target.masks_loads(span.type.storage.itemsize * 8):
        name, zeros = f"llvm.masked.load.{suffix(kind)}.p0", ir.Constant(kind, None)
        mask = _leading_lanes(code, used, lanes)
        return [_widened(code, span, code.call(name, kind, p, mask, zeros)) for p in pointers]
    results = [cgutils.alloca_once(b, kind) for _ in pointers]
    with b.if_else(b.icmp_signed("==", used, I64(lanes))) as (whole, part):
        with whole:
            for pointer, result in zip(pointers, results, strict=True):
                b.store(_load(code, pointer, lanes), result)
        with part:
            vectors = _load_by_digits(code, pointers, used, lanes)
            for vector, result in zip(vectors, results, strict=True):
                b.store(vector, result)
    return [_widened(code, span, b.load(result)) for result in results]


def _load_by_digits(code: Code, pointers: list[IR], count: IR, lanes: int) -> list[IR]:
    """One load for each binary digit of a count below `lanes`. LLVM would take one a lane."""
    b, size, count = code.builder, 1, code.call("llvm.smax.i64", I64, count, I64(0))
    tails = [ir.Constant(ir.VectorType(pointer.type.pointee, 1), None) for pointer in pointers]
    while size < lanes:
        both, zeros = range(2 * size), ir.Constant(tails[0].type, None)
        longer = [cgutils.alloca_once_value(b, code.shuffle(tail, both, zeros)) for tail in tails]
        with b.if_then(cgutils.is_not_null(b, b.and_(count, I64(size)))):
            start = b.and_(count, I64(-2 * size))
            for pointer, tail, result in zip(pointers, tails, longer, strict=True):
                head = _load(code, b.gep(pointer, [start]), size)
                b.store(code.shuffle(head, both, tail), result)
        tails, size = [b.load(result) for result in longer], 2 * size
    return tails


def write_parts(code: Code, span: Value, vectors: Sequence[tuple[IR, IR]], count: Value) -> None:
    """Write the first `count` lanes of each (index, vector), in order."""
    b, lanes = code.builder, vectors[0][1].type.count
    used = _at_most(code, count, lanes)
    parts = [(address(code, span, at, used), _narrowed(code, span, v)) for at, v in vectors]
    if target.MASKS_STORES:
        for pointer, vector in parts:
            name = f"llvm.masked.store.{suffix(vector.type)}.p0"
            code.call(name, ir.VoidType(), vector, pointer, _leading_lanes(code, used, lanes))
        return
    with b.if_else(b.icmp_signed("==", used, I64(lanes))) as (whole, part):
        with whole:
            for pointer, vector in parts:
                _store(code, pointer, vector)
        with part:
            # One store for each binary digit of the count.
            while lanes := lanes // 2:
                digit = b.and_(used, I64(lanes))
                rests = [
                    cgutils.alloca_once_value(b, code.shuffle(v, range(lanes))) for _, v in parts
                ]
                with b.if_then(cgutils.is_not_null(b, digit)):
                    for (pointer, vector), rest in zip(parts, rests, strict=True):
                        _store(code, pointer, b.load(rest))
                        b.store(code.shuffle(vector, range(lanes, 2 * lanes)), rest)
                parts = [
                    (b.gep(p, [digit]), b.load(r)) for (p, _), r in zip(parts, rests, strict=True)
                ]


def _if_writable(span: Any, *_: Any) -> Any:
    return types.none if isinstance(span, SpanType) and span.writable else None


@primitive(lambda span, *_: span.vector)
def load(
    code: Code, span: Value, index: Value, count: Value | None = None, fill: Value | None = None
) -> IR:
    """The vector at `index`. Lanes from `count` on are not read, and hold `fill` or 0."""
    start, lanes = code.cast(index, types.intp), code.result.lanes
    if count is None:
        return read(code, span, start, lanes)
    (vector,) = read_parts(code, span, [start], count, lanes)
    if fill is None:
        return vector
    mask = _leading_lanes(code, _at_most(code, count, lanes), lanes)
    return code.builder.select(mask, vector, code.cast(fill, code.result))


@primitive(lambda span, *_: VectorType(span.element, BUNDLE * span.vector.lanes))
def load_bundle(code: Code, span: Value, index: Value, any_order: Value | None = None) -> IR:
    """`BUNDLE` vectors as one. Their instructions interleave, which hides latency.

    With `any_order`, a constant, the lanes come in the order that is quickest for the span's type.
    `store_whole` can take them so. bfloat16 is then twice as fast.
    """
    lanes = code.result.lanes
    stored = _load(code, address(code, span, code.cast(index, types.intp), I64(lanes)), lanes)
    in_order = _widened(code, span, stored)
    if any_order and span.type.storage.name == "bfloat16":
        return code.builder.select(any_order.ir, widen_pairs(code, stored), in_order)
    return in_order


@primitive(lambda like, span, index: like.of(span.element))
def load_like(code: Code, like: Value, span: Value, index: Value) -> IR:
    """As many lanes as `like` has, from `index`. Those past the span's end are not read, and are 0.

    Where spare lanes may hold anything, this is quicker than a load with a count.
    """
    b, start, lanes = code.builder, code.cast(index, types.intp), code.result.lanes
    left, pointer = b.sub(b.extract_value(span.ir, 1), start), address(code, span, start, I64(0))
    with b.goto_entry_block():
        # Numba's alloca_once would zero it at every load.
        padded = b.alloca(ir.VectorType(pointer.type.pointee, lanes))
    source = cgutils.alloca_once_value(b, pointer)
    with cgutils.if_unlikely(b, b.icmp_signed("<", left, I64(lanes))):
        # Atomic, or LLVM would call memcpy, and the caller's vectors would have to leave registers.
        to, start = (b.bitcast(each, I8.as_pointer()) for each in (padded, pointer))
        size = b.mul(left, I64(span.type.storage.itemsize))
        with cgutils.for_range(b, I64(lanes * span.type.storage.itemsize)) as loop:
            b.store_atomic(I8(0), b.gep(to, [loop.index]), "monotonic", 1)
            with b.if_then(b.icmp_signed("<", loop.index, size)):
                b.store(b.load(b.gep(start, [loop.index])), b.gep(to, [loop.index]))
        b.store(b.bitcast(padded, pointer.type), source)
    return _widened(code, span, _load(code, b.load(source), lanes))


@primitive(lambda span, *_: span.vector)
def load_strided(code: Code, span: Value, index: Value, step: Value, count: Value) -> IR:
    """The vector of elements `step` apart. Lanes from `count` on repeat the last of them."""
    b, lanes = code.builder, code.result.lanes
    last = b.sub(code.cast(count, types.intp), I64(1))
    vector = ir.Constant(ir.VectorType(span.ir.type.elements[0].pointee, lanes), None)
    for lane in range(lanes):
        offset = b.mul(code.call("llvm.smin.i64", I64, I64(lane), last), step.ir)
        item = b.load(address(code, span, b.add(index.ir, offset), I64(1)), align=1)
        vector = b.insert_element(vector, item, I32(lane))
    return _widened(code, span, vector)


@primitive(lambda span: VectorType(span.element, BUNDLE * span.vector.lanes))
def zero_bundle(code: Code, span: Value) -> IR:
    """Zeros, of the type that `load_bundle` gives."""
    return ir.Constant(code.context.get_value_type(code.result), None)


@primitive(lambda bundle: VectorType(bundle.element, bundle.lanes // BUNDLE))
def fold(code: Code, bundle: Value) -> IR:
    """The sum of a bundle's vectors, added in pairs."""
    vector = bundle.ir
    while (lanes := vector.type.count) > code.result.lanes:
        low, high = (code.shuffle(vector, range(i, i + lanes // 2)) for i in (0, lanes // 2))
        vector = code.builder.fadd(low, high)
    return vector


@primitive(lambda vector, count: vector.of(types.boolean))
def leading(code: Code, like: Value, count: Value) -> IR:
    """The mask of a vector's first `count` lanes."""
    return _leading_lanes(code, _at_most(code, count, like.type.lanes), like.type.lanes)


@primitive(_if_writable)
def store(code: Code, span: Value, index: Value, vector: Value, count: Value | None = None) -> None:
    """Write a vector at `index`, rounded to the span's type. Lanes from `count` on are left out."""
    start, value = code.cast(index, types.intp), vector.ir
    if vector.type.element != span.type.element:
        convert = code.builder.fpext if span.type.element == types.float64 else code.builder.fptrunc
        value = convert(value, code.context.get_value_type(vector.type.of(span.type.element)))
    if count is None:
        write(code, span, start, value)
    else:
        write_parts(code, span, [(start, value)], count)


@primitive(_if_writable)
def accumulate(code: Code, totals: Value, index: Value, vector: Value, count: Value) -> None:
    """Add the first `count` lanes of a vector to a float64 span."""
    start, lanes = code.cast(index, types.intp), vector.type.lanes
    (before,) = read_parts(code, totals, [start], count, lanes)
    after = code.builder.fadd(before, code.builder.fpext(vector.ir, before.type))
    write_parts(code, totals, [(start, after)], count)


@primitive(lambda first, second: types.boolean)
def same_start(code: Code, first: Value, second: Value) -> IR:
    """Whether two spans of one type start at the same address."""
    starts = (code.builder.extract_value(span.ir, 0) for span in (first, second))
    return code.builder.icmp_unsigned("==", *starts)


def _item_type(span: Any, key: Any) -> Any:
    if not isinstance(span, SpanType):
        return None
    return span if key == types.slice2_type else span.element


def _get_item(code: Code, span: Value, key: Value) -> IR:
    b = code.builder
    if key.type != types.slice2_type:
        return b.extract_element(read(code, span, code.cast(key, types.intp), 1), I32(0))
    start, stop = b.extract_value(key.ir, 0), b.extract_value(key.ir, 1)
    size = b.sub(code.call("llvm.smin.i64", I64, stop, b.extract_value(span.ir, 1)), start)
    rest = b.insert_value(span.ir, address(code, span, start, I64(0)), 0)
    return b.insert_value(rest, size, 1)


def _set_item(code: Code, span: Value, index: Value, number: Value) -> None:
    lane = code.splat(code.cast(number, span.type.element), 1)
    write(code, span, code.cast(index, types.intp), lane)


define(operator.getitem, _item_type, _get_item, (SpanType, types.Any))
define(operator.setitem, _if_writable, _set_item, (SpanType, types.Integer, types.Any))
define(
    len,
    lambda span: types.intp if isinstance(span, SpanType) else None,
    lambda code, span: code.builder.extract_value(span.ir, 1),
    (SpanType,),
)
