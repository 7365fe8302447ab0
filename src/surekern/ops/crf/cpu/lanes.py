"""Steps of a group of sequences, one in each vector lane, laid out as [step][tag][lane]."""

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.emit import Function
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import load, store
from surekern.cpu.tiles import gather_columns
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import lanes_of, maximum, minimum
from surekern.ops.crf.cpu.batch import Batch, length, rows_of
from surekern.ops.crf.cpu.matrices import MR, NV, Matrices, matrix

MAX_TAGS = 64

_TALLEST_TILE = min(MR * NV, 12)
LANE_TILES = [(mr + 1, 1) for mr in range(_TALLEST_TILE)]


@helper
def step_size(batch: Batch) -> int:
    # Steps a large power of two apart would compete for the same few cache sets.
    return (batch.num_tags + (batch.num_tags & 7 == 0)) * lanes_of(batch.scores)


@helper
def tile_rows(tags: int) -> int:
    """The height of the fewest, most even tiles that cover the tags."""
    return divided_up(tags, divided_up(tags, _TALLEST_TILE))


@helper
def advance_lanes(
    multiply: Function,
    rows: int,
    tags: int,
    matrices: Matrices,
    direction: int,
    state: In[Real],
    product: Out[Real],
) -> None:
    """Multiply a step's state by a matrix in rows. `multiply` has `LANE_TILES`."""
    moves, lanes = matrix(matrices, direction), lanes_of(state)
    j = 0
    while j < tags:
        multiply(
            min(rows, tags - j), 1, tags,
            moves[j:], 1, matrices.width,
            state, 0, lanes,
            product[j * lanes :], lanes,
        )  # fmt: skip
        j += rows


@helper
def locate(batch: Batch, group: In[np.int64], starts: Out[np.int64]) -> None:
    """Fill [step][lane] with where its row begins in the emissions. Idle lanes get the first's."""
    lanes, steps = lanes_of(batch.scores), length(batch, group[0])
    for lane in range(lanes):
        rows = rows_of(batch, group[lane]) if lane < len(group) else batch.rows[:0]
        for t in range(len(rows)):
            starts[t * lanes + lane] = rows[t] * batch.num_tags
        for t in range(len(rows), steps):
            starts[t * lanes + lane] = starts[t * lanes]


@helper
def read_step(batch: Batch, starts: In[np.int64], step: Out[Real]) -> None:
    """Fill a step, and up to a square beyond, with the emissions at `starts`."""
    for k in range(0, batch.num_tags, lanes_of(step)):
        gather_columns(batch.emissions[k:], starts, batch.num_tags - k, step[k * lanes_of(step) :])


@helper
def shift_step(step: Out[Real], tags: int, cap: float) -> Vector:
    """Take a step's largest value from it, or `cap` if that is lower, and return what was taken."""
    lanes, top = lanes_of(step), load(step, 0)
    for k in range(1, tags):
        top = maximum(load(step, k * lanes), top)
    top = minimum(top, cap)
    for k in range(tags):
        store(step, k * lanes, load(step, k * lanes) - top)
    return top
