"""A batch as compiled code sees it."""

import math
from typing import NamedTuple

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.memory import load
from surekern.cpu.types import In, Real, Stored, Vector
from surekern.cpu.vector import lanes_of, max_across, maximum, splat
from surekern.ops.crf import END, START, TRANSITIONS


class Batch(NamedTuple):
    """The arguments that every CRF kernel starts with. A *step* is an index into `rows`."""

    emissions: In[Stored]
    scores: In[Real]
    rows: In[np.int64]
    offsets: In[np.int64]
    num_tags: int

    def in_float64(self) -> "Batch":
        emissions, scores = (
            a.astype(np.float64, copy=False) for a in (self.emissions, self.scores)
        )
        return self._replace(emissions=emissions, scores=scores)


@helper
def length(batch: Batch, sequence: int) -> int:
    return batch.offsets[sequence + 1] - batch.offsets[sequence]


@helper
def rows_of(batch: Batch, sequence: int) -> In[np.int64]:
    return batch.rows[batch.offsets[sequence] : batch.offsets[sequence + 1]]


@helper
def count_longer(batch: Batch, group: In[np.int64], steps: int, guess: int) -> int:
    """Count the sequences of a longest-first group that have more than `steps` steps."""
    count = guess
    while count > 0 and length(batch, group[count - 1]) <= steps:
        count -= 1
    while count < len(group) and length(batch, group[count]) > steps:
        count += 1
    return count


@helper
def largest(values: In[Real], first: int, count: int) -> Vector:
    top = splat(values, -math.inf)
    for k in range(0, count, lanes_of(values)):
        top = maximum(load(values, first + k, count - k, -math.inf), top)
    return max_across(top)


@helper
def path_score(batch: Batch, sequence: int, path: In[np.int64]) -> tuple[float, bool]:
    """The float64 score of a sequence's tags in `path`, and whether all of them are known."""
    rows, tags = rows_of(batch, sequence), batch.num_tags
    total, moves, tag = 0.0, START, 0
    for t in range(len(rows)):
        tag = path[rows[t]]
        if tag < 0:
            return 0.0, False
        emission = np.float64(batch.emissions[rows[t] * tags + tag])
        total += emission + batch.scores[moves * tags + tag]
        moves = TRANSITIONS + tag
    return (total + batch.scores[END * tags + tag] if len(rows) else 0.0), True
