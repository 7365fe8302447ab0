"""The transitions, laid out for register tiles, and their product with a few sequences' states."""

from typing import NamedTuple

from surekern.cpu.compiler import helper
from surekern.cpu.emit import Function
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import load, store
from surekern.cpu.scratch import Scratch, carve, on_stack
from surekern.cpu.target import ISA
from surekern.cpu.tiles import transpose
from surekern.cpu.types import In, Out, Real
from surekern.cpu.vector import lanes_of
from surekern.ops.crf import END, START, TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch

MR, NV = ISA.mr, ISA.nv
# A single row needs this many sums in flight to hide the latency of an FMA.
_SINGLE_ROW_NV = 8

MAX_GROUP = 4 * MR
"""The most sequences that take their steps together."""

FORWARD, BACKWARD = 0, 1


def state_tiles(widest: int) -> list[tuple[int, int]]:
    """Return the shapes of tile that `advance` uses."""
    single = [(1, nv + 1) for nv in range(_SINGLE_ROW_NV)]
    return single + [(mr + 1, nv + 1) for mr in range(MR) for nv in range(widest)]


class Matrices(NamedTuple):
    """The transitions and their transpose. Row K of the first is start, and of the second, end.

    The vector of tags k, k + 1, ... in row i is at i·row + k·column.
    """

    memory: Out[Real]
    size: int
    row: int
    column: int
    width: int
    """K, rounded up to whole vectors."""


@helper
def new_matrices(scratch: Scratch, used: int, batch: Batch, panels: bool) -> tuple[Matrices, int]:
    """Lay matrices out in rows, or in panels one vector wide, which a tile reads as streams."""
    lanes = lanes_of(batch.scores)
    width = divided_up(batch.num_tags, lanes) * lanes
    size = width * (width + 1)
    memory, used = carve(scratch, used, batch.scores, 2 * size)
    return Matrices(
        memory, size, lanes if panels else width, width + 1 if panels else 1, width
    ), used


@helper
def matrix(matrices: Matrices, direction: int) -> Out[Real]:
    return matrices.memory[direction * matrices.size :]


@helper
def pack_rows(
    batch: Batch, matrices: Matrices, first: int, convert: Function, tops: tuple[float, ...]
) -> None:
    """Pack a vector's worth of transition rows from `first`, and those tags' start and end.

    Scores go through `convert(score, top)`, where `tops` is indexed as the rows of `scores`.
    Padding is converted from that top.
    """
    scores, tags, lanes = batch.scores, batch.num_tags, lanes_of(batch.scores)
    forward, backward = matrix(matrices, FORWARD), matrix(matrices, BACKWARD)
    square = on_stack(scores, lanes * lanes)
    top = tops[TRANSITIONS]
    for k in range(0, tags, lanes):
        for i in range(lanes):
            # Rows past the last repeat it, and are never used.
            source = TRANSITIONS + min(first + i, tags - 1)
            values = convert(load(scores, source * tags + k, tags - k, top), top)
            store(square, i * lanes, values)
            if first + i < tags:
                store(forward, (first + i) * matrices.row + k * matrices.column, values)
        transpose(square, backward[k * matrices.row + first * matrices.column :], matrices.row)
    for edge in range(START, END + 1):
        values = convert(load(scores, edge * tags + first, tags - first, tops[edge]), tops[edge])
        store(matrix(matrices, edge), tags * matrices.row + first * matrices.column, values)


@helper
def advance(
    multiply: Function,
    widest: int,
    states: In[Real],
    count: int,
    tags: int,
    matrices: Matrices,
    direction: int,
    products: Out[Real],
) -> None:
    """Multiply `count` rows of `states` by a matrix in panels."""
    lanes, width = lanes_of(states), matrices.width
    panels = matrix(matrices, direction)
    widest = _SINGLE_ROW_NV if count == 1 else widest
    k = 0
    while k < width:
        left = (width - k) // lanes
        # The last two tiles share what is left, so that neither is thin.
        nv = left if left <= widest else min(widest, (left + 1) >> 1)
        for s in range(0, count, MR):
            multiply(
                min(MR, count - s), nv, tags,
                states[s * width :], width, 1,
                panels[k * matrices.column :], lanes * matrices.column, lanes,
                products[s * width + k :], width,
            )  # fmt: skip
        k += nv * lanes
