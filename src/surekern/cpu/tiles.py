"""Register tiles: blocks of vectors that stay in registers through a loop."""

import math
from collections.abc import Iterable
from functools import reduce
from itertools import product

from numba import types
from numba.core import cgutils

from surekern.cpu.emit import IR, Code, Function, Value, constant, nothing, primitive, suffix
from surekern.cpu.memory import address, read, read_parts, write, write_parts
from surekern.cpu.target import HAS_FMA, IS_ARM
from surekern.cpu.types import I32, I64


def tile_product(
    shapes: Iterable[tuple[int, int]], *, max_plus: bool = False, lanewise: bool = False
) -> Function:
    """Make a primitive that computes one tile of a matrix product.

        multiply(rows, vectors, depth, a, a_row, a_step, b, b_vector, b_step, c, c_row)

        c[r·c_row + v·lanes] = sum over d < depth of a[r·a_row + d·a_step]·b[v·b_vector + d·b_step]

    for r < rows and v < vectors, where (rows, vectors) must be one of `shapes`. Items of b and c
    are vectors. Items of a are numbers, or vectors if `lanewise`. `max_plus` takes the maximum of
    sums instead, and may drop a NaN. Terms are taken in order of d, so a result's bits do not
    depend on the shape.
    """
    known = sorted(set(shapes))

    @primitive(nothing)
    def multiply(code: Code, *arguments: Value) -> None:
        rows, vectors, depth, a, a_row, a_step, b, b_vector, b_step, c, c_row = arguments
        builder, lanes = code.builder, c.type.vector.lanes
        initial = constant(code.context.get_value_type(c.type.vector), -math.inf if max_plus else 0)

        def times(index: IR, stride: Value) -> IR:
            return builder.mul(index, code.cast(stride, types.intp))

        def from_a(r: int, d: IR) -> IR:
            index = builder.add(times(I64(r), a_row), times(d, a_step))
            if lanewise:
                return read(code, a, index, lanes)
            number = builder.extract_element(read(code, a, index, 1), I32(0))
            return (code.splat if max_plus else code.factor)(number, lanes)

        def from_b(v: int, d: IR) -> IR:
            return read(code, b, builder.add(times(I64(v), b_vector), times(d, b_step)), lanes)

        def with_term(total: IR, left: IR, right: IR) -> IR:
            if not max_plus:
                return code.fma(left, right, total)
            if IS_ARM:
                # One instruction, where `code.maximum` is two.
                name = f"llvm.maximum.{suffix(total.type)}"
                return code.call(name, total.type, total, builder.fadd(left, right))
            # AMD cores add and take maxima on the same two pipes, and have two more for FMAs. The
            # fence hides that the factor is 1.
            one = code.fenced(constant(left.type, 1))
            return code.maximum(
                total, code.fma(left, one, right) if HAS_FMA else builder.fadd(left, right)
            )

        def emit_shape(mr: int, nv: int) -> None:
            cells = list(product(range(mr), range(nv)))
            sums = {cell: cgutils.alloca_once_value(builder, initial) for cell in cells}
            with cgutils.for_range(builder, depth.ir) as loop:
                right = [from_b(v, loop.index) for v in range(nv)]
                for r in range(mr):
                    left = from_a(r, loop.index)
                    for v in range(nv):
                        total = builder.load(sums[r, v])
                        builder.store(with_term(total, left, right[v]), sums[r, v])
            for r, v in cells:
                index = builder.add(times(I64(r), c_row), I64(v * lanes))
                write(code, c, index, builder.load(sums[r, v]))

        spacing = max(nv for _, nv in known)
        done = builder.append_basic_block()
        cases = builder.switch(builder.add(times(I64(spacing), rows), vectors.ir), done)
        for mr, nv in known:
            block = builder.append_basic_block()
            cases.add_case(I64(mr * spacing + nv), block)
            builder.position_at_end(block)
            emit_shape(mr, nv)
            builder.branch(done)
        builder.position_at_end(done)

    return multiply


def _transposed(code: Code, rows: list[IR]) -> list[IR]:
    lanes = digit = len(rows)
    # Each round exchanges one binary digit of the row number with that digit of the lane number.
    while digit := digit // 2:
        low = [lanes + i - digit if i & digit else i for i in range(lanes)]
        high = [pick + digit for pick in low]
        for r in (r for r in range(lanes) if not r & digit):
            first, second = rows[r], rows[r + digit]
            rows[r], rows[r + digit] = (code.shuffle(first, p, second) for p in (low, high))
    return rows


def _columns(code: Code, square: Value) -> list[IR]:
    lanes = square.type.vector.lanes
    return _transposed(code, [read(code, square, I64(r * lanes), lanes) for r in range(lanes)])


def _starts(code: Code, starts: Value, lanes: int) -> list[IR]:
    return [code.builder.load(address(code, starts, I64(r), I64(1))) for r in range(lanes)]


# A *square* is as many consecutive vectors as a vector has lanes.


@primitive(nothing)
def transpose(code: Code, square: Value, to: Value, to_row: Value) -> None:
    """Write a square's columns to rows that are `to_row` apart."""
    for r, row in enumerate(_columns(code, square)):
        write(code, to, code.builder.mul(I64(r), to_row.ir), row)


@primitive(lambda square: square.vector)
def sum_each(code: Code, square: Value) -> IR:
    """The vector whose lane r is the sum of a square's vector r."""
    return reduce(code.builder.fadd, _columns(code, square))


@primitive(nothing)
def gather_columns(code: Code, source: Value, starts: Value, count: Value, square: Value) -> None:
    """Fill column r of a square with the first `count` elements at source[starts[r]], then 0."""
    lanes = square.type.vector.lanes
    rows = read_parts(code, source, _starts(code, starts, lanes), count, lanes)
    for r, row in enumerate(_transposed(code, rows)):
        write(code, square, I64(r * lanes), row)


@primitive(nothing)
def scatter_columns(code: Code, square: Value, to: Value, starts: Value, count: Value) -> None:
    """Undo `gather_columns`. Where starts are equal, the lowest column is the one that stays."""
    rows = _columns(code, square)
    write_parts(
        code, to, list(zip(_starts(code, starts, len(rows)), rows, strict=True))[::-1], count
    )


@primitive(nothing)
def copy_transposed(
    code: Code,
    source: Value,
    source_row: Value,
    rows: Value,
    count: Value,
    to: Value,
    to_row: Value,
) -> None:
    """Write a whole square, with rows `to_row` apart, whose corner is `rows` by `count` of source.

    That corner is transposed. The rest of the square holds zeros, or repeats the last row.
    """
    b, lanes = code.builder, to.type.vector.lanes
    last = b.sub(rows.ir, I64(1))
    numbers = [code.call("llvm.smin.i64", I64, I64(r), last) for r in range(lanes)]
    vectors = read_parts(code, source, [b.mul(r, source_row.ir) for r in numbers], count, lanes)
    for r, row in enumerate(_transposed(code, vectors)):
        write(code, to, b.mul(I64(r), to_row.ir), row)
