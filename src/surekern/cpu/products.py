"""The register tiles of large matrix products.

Both kinds are called alike, and return how many of the `columns` they did:

    multiply(rows, columns, depth, a, a_row, b, b_column, b_step, sums, shift, ahead, share)

    sums[r·nr + c] = the sum over d < depth of a[r·a_row + d]·(item d of b's column c)

Terms are taken in an order that depends on `depth` alone. While it works, a tile fetches `share`
256ths as much as it reads of b, from `b[ahead]` on. That may be outside the span.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from surekern.cpu.arithmetic import Arithmetic
from surekern.cpu.emit import IR, Code, Function, Value, nothing, primitive
from surekern.cpu.memory import address, read, write
from surekern.cpu.target import REGISTERS
from surekern.cpu.types import I8, I32, I64, VectorType

WHOLE_SHARE = 256

_WIDTHS = 4, 2, 1
_LINE = 64
# LLVM's names for the caches.
_NEAREST, _SECOND_LEVEL = 3, 2


class Tile(NamedTuple):
    multiply: Function
    mr: int
    """The most rows that it takes."""
    nr: int
    """The most columns that it takes, and the length of a row of `sums`."""
    load_row: Function
    """(span, index) -> a vector of `nr` lanes."""


class _Call(NamedTuple):
    rows: Value
    columns: Value
    depth: Value
    a: Value
    a_row: Value
    b: Value
    b_column: Value
    b_step: Value
    sums: Value
    shift: Value
    ahead: Value
    share: Value


def _row_loader(nr: int) -> Function:
    @primitive(lambda span, index: VectorType(span.element, nr))
    def load_row(code: Code, span: Value, index: Value) -> IR:
        return read(code, span, code.cast(index, types.intp), nr)

    return load_row


def _fits(rows: int, vectors: int, spare: int) -> bool:
    """Beside the sums, the shorter side's operands stay in registers, and the other's pass."""
    return rows * vectors + min(rows, vectors) + 1 + spare <= REGISTERS


def _of_any_shape(
    mr: int, spare: int, unit: int, slack: int, emit: Callable[[Code, _Call, int, int], None]
) -> Function:
    """Make a primitive that runs the widest shape for its rows that wastes at most `slack`."""

    @primitive(lambda *_: types.intp)
    def multiply(code: Code, *arguments: Value) -> IR:
        call, b = _Call(*arguments), code.builder
        result, done = cgutils.alloca_once_value(b, call.columns.ir), b.append_basic_block()
        cases = b.switch(call.rows.ir, done)
        for rows in range(1, mr + 1):
            cases.add_case(I64(rows), block := b.append_basic_block())
            b.position_at_end(block)
            for vectors in (each for each in _WIDTHS if _fits(rows, each, spare)):
                with b.if_then(b.icmp_signed(">=", call.columns.ir, I64(vectors * unit - slack))):
                    emit(code, call, rows, vectors)
                    b.store(I64(vectors * unit), result)
                    b.branch(done)
            b.branch(done)
        b.position_at_end(done)
        return code.call("llvm.smin.i64", I64, b.load(result), call.columns.ir)

    return multiply


def _prefetch(code: Code, span: Value, index: IR, more_bytes: IR, level: int) -> None:
    b = code.builder
    start = b.bitcast(b.gep(b.extract_value(span.ir, 0), [index]), I8.as_pointer())
    pointer = b.gep(start, [more_bytes])
    # For writing, it also takes the line from any other core that last had it.
    to_write = I32(int(span.type.writable))
    code.call("llvm.prefetch.p0", ir.VoidType(), pointer, to_write, I32(level), I32(1))


@contextmanager
def _steps(code: Code, call: _Call, count: IR, items_read: int) -> Iterator[IR]:
    """Loop over a tile's steps, each of which reads so many items of b and fetches its share."""
    b, size = code.builder, items_read * call.b.type.storage.itemsize
    pace = b.udiv(b.add(b.mul(call.share.ir, I64(size)), I64(WHOLE_SHARE - 1)), I64(WHOLE_SHARE))
    with cgutils.for_range(b, count) as loop:
        # That covers a share of a half. Of a larger one, the CPU fetches the lines between.
        for line in range(0, size // 2, _LINE):
            further = b.add(b.mul(loop.index, pace), I64(line))
            _prefetch(code, call.b, call.ahead.ir, further, _SECOND_LEVEL)
        yield loop.index


@primitive(nothing)
def fetch(code: Code, span: Value, index: Value, like: Value) -> None:
    """Start to fetch the items that a vector like this covers. They may be outside the span."""
    for line in range(0, like.type.lanes * span.type.storage.itemsize, _LINE):
        _prefetch(code, span, index.ir, I64(line), _NEAREST)


def _zeros(code: Code, call: _Call, rows: int, vectors: int) -> dict[tuple[int, int], IR]:
    zero = ir.Constant(code.context.get_value_type(call.sums.type.vector), None)
    cells = product(range(rows), range(vectors))
    return {cell: cgutils.alloca_once_value(code.builder, zero) for cell in cells}


def _add_products(
    code: Code,
    sums: dict[tuple[int, int], IR],
    left: Callable[[int], IR],
    right: Callable[[int], IR],
    add_terms: Callable[[IR, IR, IR], IR],
) -> None:
    """Update each sum, loading operands in the order that `_fits` counts on."""
    last_row, last_vector = max(sums)
    lefts: dict[int, IR] = {}
    rights: dict[int, IR] = {}
    for r, v in sorted(sums, key=lambda cell: cell[::-1] if last_row < last_vector else cell):
        if v not in rights:
            rights[v] = right(v)
        if r not in lefts:
            lefts[r] = left(r)
        total = add_terms(code.builder.load(sums[r, v]), lefts[r], rights[v])
        code.builder.store(total, sums[r, v])


def _opaque(code: Code, value: IR) -> IR:
    """Return a value, of whose origin LLVM then knows nothing."""
    prototype = ir.FunctionType(value.type, [value.type])
    return code.builder.asm(prototype, "", "=r,0", [value], side_effect=False)


def _lines(code: Code, span: Value, stride: IR, count: int) -> list[Value]:
    """Return spans that start `stride` apart, each with an address register of its own.

    LLVM would rather add the strides up again at every step.
    """
    b, size, lines = code.builder, code.builder.extract_value(span.ir, 1), []
    for line in range(count):
        start = b.mul(I64(line), stride)
        data = _opaque(code, address(code, span, start, I64(0)))
        lines.append(Value(span.type, cgutils.make_anonymous_struct(b, [data, b.sub(size, start)])))
    return lines


def _raw(code: Code, span: Value, index: IR, count: int, kind: Any) -> IR:
    pointer = code.builder.bitcast(address(code, span, index, I64(count)), kind.as_pointer())
    return code.builder.load(pointer, align=1)


def strip_tile(arithmetic: Arithmetic, *, fetches: bool = True) -> Tile:
    """Make a tile that broadcasts items of a, and has a column of b in each lane.

    b is in whole *strips* of `lanes` columns. Step t of strip s is [lanes][group], and starts at
    s·lanes·b_column + t·b_step. Both operands must be padded with zeros to a whole group.
    """
    lanes, group = arithmetic.lanes, arithmetic.group
    nr = max(_WIDTHS) * lanes

    def emit(code: Code, call: _Call, rows: int, vectors: int) -> None:
        b, sums = code.builder, _zeros(code, call, rows, vectors)
        left_type, right_type = (
            ir.VectorType(span.ir.type.elements[0].pointee, lanes * group)
            for span in (call.a, call.b)
        )
        word = left_type.element if group == 1 else I32
        count = b.udiv(b.add(call.depth.ir, I64(group - 1)), I64(group))
        lines = _lines(code, call.a, call.a_row.ir, rows)
        strips = _lines(code, call.b, b.mul(I64(lanes), call.b_column.ir), vectors)
        with _steps(code, call, count, vectors * lanes * group * fetches) as step:
            d, at = b.mul(step, I64(group)), b.mul(step, call.b_step.ir)

            def left(r: int) -> IR:
                items = _raw(code, lines[r], d, group, word)
                return b.bitcast(code.factor(items, lanes), left_type)

            def right(v: int) -> IR:
                return arithmetic.widen(code, _raw(code, strips[v], at, lanes * group, right_type))

            def add_terms(total: IR, x: IR, y: IR) -> IR:
                return arithmetic.add_terms(code, total, x, y, call.shift.ir)

            _add_products(code, sums, left, right, add_terms)
        for (r, v), total in sums.items():
            write(code, call.sums, I64(r * nr + v * lanes), b.load(total))

    mr = max(rows for rows in range(1, 7) if _fits(rows, 2, arithmetic.spare))
    return Tile(
        _of_any_shape(mr, arithmetic.spare, lanes, lanes - 1, emit), mr, nr, _row_loader(nr)
    )


def _sum_each(code: Code, vectors: list[IR]) -> IR:
    """Return the sum of each vector's lanes, added in halves."""
    size = vectors[0].type.count
    while len(vectors) > 1:
        picks = range(2 * vectors[0].type.count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [code.shuffle(first, picks, second) for first, second in pairs]
    (joined,) = vectors
    while size := size // 2:
        low = [lane for lane in range(joined.type.count) if not lane & size]
        high = [lane + size for lane in low]
        joined = code.builder.fadd(code.shuffle(joined, low), code.shuffle(joined, high))
    return joined


def dot_tile(arithmetic: Arithmetic) -> Tile:
    """Make a tile of floats whose vectors run along the depth, so neither operand is packed.

    Column c of b starts at c·b_column, and b_step is unused. The depth must be at least one vector.
    """
    lanes, nr = arithmetic.lanes, max(_WIDTHS)

    def emit(code: Code, call: _Call, rows: int, columns: int) -> None:
        b, sums = code.builder, _zeros(code, call, rows, columns)
        lefts = _lines(code, call.a, call.a_row.ir, rows)
        rights = _lines(code, call.b, call.b_column.ir, columns)

        def add_vectors(d: IR, kept: Callable[[IR], IR]) -> None:
            def reader(lines: list[Value]) -> Callable[[int], IR]:
                return lambda i: kept(read(code, lines[i], d, lanes))

            left, right = reader(lefts), reader(rights)
            _add_products(code, sums, left, right, lambda total, x, y: code.fma(x, y, total))

        with _steps(code, call, b.udiv(call.depth.ir, I64(lanes)), columns * lanes) as step:
            add_vectors(b.mul(step, I64(lanes)), lambda vector: vector)
        rest = b.trunc(b.urem(call.depth.ir, I64(lanes)), I32)
        with b.if_then(cgutils.is_not_null(b, rest)):
            # The last vector overlaps the one before, so only its trailing lanes count.
            from_end = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))[::-1])
            new = b.icmp_signed("<", from_end, code.splat(rest, lanes))
            last = b.sub(call.depth.ir, I64(lanes))
            add_vectors(last, lambda vector: b.select(new, vector, ir.Constant(vector.type, None)))
        for r in range(rows):
            row = [b.load(sums[r, c]) for c in range(columns)]
            write(code, call.sums, I64(r * nr), _sum_each(code, row))

    mr = max(rows for rows in range(1, 7) if _fits(rows, nr, arithmetic.spare))
    return Tile(_of_any_shape(mr, arithmetic.spare, 1, 0, emit), mr, nr, _row_loader(nr))
