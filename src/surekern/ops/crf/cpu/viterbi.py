"""The best path, with tags in the vector lanes.

A step is the forward pass's matrix product with (max, +) for (+, ×). It keeps no back pointers:
finding the one that the best path uses afterwards takes K additions, not K².

To keep precision, each step's largest lattice value is taken off the next step. If values along
the best path are still large, float32 may have chosen wrongly. A sequence's score is then NaN, as
it is if its lattice holds NaN, and the kernel returns the number of scores that are not finite.
float64 is the last resort, so it also raises a step whose emissions are all negative.
"""

import math
from typing import NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import load, store
from surekern.cpu.scratch import Scratch, carve, on_stack
from surekern.cpu.team import Team
from surekern.cpu.tiles import tile_product
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import (
    first_true,
    lanes_of,
    max_across,
    maximum,
    minimum,
    per_type,
    splat,
    sum_across,
)
from surekern.ops.crf.cpu.batch import Batch, count_longer, largest, length, path_score
from surekern.ops.crf.cpu.matrices import (
    BACKWARD,
    FORWARD,
    MAX_GROUP,
    NV,
    Matrices,
    advance,
    matrix,
    new_matrices,
    pack_rows,
    state_tiles,
)

# A sum needs a register of its own before the maximum, so the tile is narrower.
_WIDEST = NV - 1
_max_plus = tile_product(state_tiles(_WIDEST), max_plus=True)

IS_LAST_RESORT = per_type(lambda info: int(info.bits == 64))
TRUSTED_SIZE = per_type(lambda info: 256.0 if info.bits == 32 else math.inf)


class Lattice(NamedTuple):
    best: Out[Real]
    """For each step and tag, the best score of a path to it, less a constant for the step."""
    matrices: Matrices
    private: Out[Real]
    """A group's states and products, for each worker."""


@kernel
def decode(
    scratch: Scratch,
    team: Team,
    batch: Batch,
    order: In[np.int64],
    path: Out[np.int64],
    score: Out[np.float64],
) -> int:
    lattice, used = new_lattice(scratch, team, batch)
    if used > len(scratch):
        return -used
    search(team, batch, lattice, order, path, score)
    return count_failures(score)


@helper
def count_failures(score: In[np.float64]) -> int:
    count = 0
    for b in range(len(score)):
        count += not math.isfinite(score[b])
    return count


@helper
def new_lattice(scratch: Scratch, team: Team, batch: Batch) -> tuple[Lattice, int]:
    matrices, used = new_matrices(scratch, 0, batch, True)
    best, used = carve(scratch, used, batch.scores, len(batch.rows) * batch.num_tags)
    private, used = carve(scratch, used, best, workers_of(team) * 2 * MAX_GROUP * matrices.width)
    return Lattice(best, matrices, private), used


@helper
def _unchanged(score: Vector, top: float) -> Vector:
    return score


@helper
def pack_scores(batch: Batch, matrices: Matrices) -> None:
    for first in range(0, batch.num_tags, lanes_of(batch.scores)):
        pack_rows(batch, matrices, first, _unchanged, (0.0, 0.0, 0.0))


@helper
def search(
    team: Team,
    batch: Batch,
    lattice: Lattice,
    order: In[np.int64],
    path: Out[np.int64],
    score: Out[np.float64],
) -> None:
    """Fill the lattice, and write each step's tag and each sequence's score."""
    pack_scores(batch, lattice.matrices)
    # Two groups a worker even out ragged lengths.
    groups = workers_of(team) * (1 + (len(order) > MAX_GROUP))
    size = max(1, min(MAX_GROUP, divided_up(len(order), groups)))
    launch(
        team, _search_group, divided_up(len(order), size), batch, lattice, order, size, path, score
    )


@helper
def _search_group(
    task: int,
    worker: int,
    batch: Batch,
    lattice: Lattice,
    order: In[np.int64],
    size: int,
    path: Out[np.int64],
    score: Out[np.float64],
) -> None:
    group = order[task * size : (task + 1) * size]
    states = lattice.private[worker * 2 * MAX_GROUP * lattice.matrices.width :]
    sound, tags = _fill_lattice(batch, lattice, group, states) < math.inf, batch.num_tags
    # The sequences step back together, which hides each search's latency.
    following, live = on_stack(np.int64, MAX_GROUP), 0
    for s in range(len(group)):
        following[s] = tags
    for t in range(length(batch, group[0]) - 1, -1, -1):
        live = count_longer(batch, group, t, live)
        for s in range(live):
            n = batch.offsets[group[s]] + t
            tag, arriving = best_predecessor(lattice, tags, n, following[s])
            path[batch.rows[n]] = following[s] = tag
            sound &= abs(arriving) + abs(lattice.best[n * tags + tag]) <= TRUSTED_SIZE(states)
    for s in range(len(group)):
        total, _ = path_score(batch, group[s], path)
        score[group[s]] = total if sound else math.nan


@helper
def _fill_lattice(batch: Batch, lattice: Lattice, group: In[np.int64], states: Out[Real]) -> float:
    """Fill a group's part of the lattice. Return NaN if it holds one, which maxima drop."""
    tags, lanes, matrices = batch.num_tags, lanes_of(states), lattice.matrices
    products, tops = states[len(group) * matrices.width :], on_stack(states, MAX_GROUP)
    for s in range(len(group)):
        tops[s] = 0
        for k in range(0, tags, lanes):
            start = load(matrix(matrices, FORWARD), tags * lanes + k * matrices.column)
            store(products, s * matrices.width + k, start)
    live, fault = len(group), splat(states, -math.inf)
    for t in range(length(batch, group[0])):
        live = count_longer(batch, group, t, live)
        if t > 0:
            advance(_max_plus, _WIDEST, states, live, tags, matrices, FORWARD, products)
        for s in range(live):
            n = batch.offsets[group[s]] + t
            at, top = batch.rows[n] * tags, splat(states, -math.inf)
            offset = splat(states, 0)
            if IS_LAST_RESORT(states):
                offset = minimum(largest(batch.emissions, at, tags), 0)
            for k in range(0, tags, lanes):
                emission = load(batch.emissions, at + k, tags - k, -math.inf) - offset
                best = load(products, s * matrices.width + k) - tops[s] + emission
                store(states, s * matrices.width + k, best)
                store(lattice.best, n * tags + k, best, tags - k)
                top = maximum(best, top)
                fault += best
            tops[s] = max_across(top)[0]
    return sum_across(fault)[0]


@helper
def _arriving(lattice: Lattice, tags: int, step: int, following: int, k: int) -> Vector:
    matrices = lattice.matrices
    moves = load(matrix(matrices, BACKWARD), following * matrices.row + k * matrices.column)
    return load(lattice.best, step * tags + k, tags - k, -math.inf) + moves


@helper
def best_predecessor(lattice: Lattice, tags: int, step: int, following: int) -> tuple[int, float]:
    """A step's lowest best tag and its score, given the next step's tag, or K at the end."""
    lanes, top = lanes_of(lattice.best), splat(lattice.best, -math.inf)
    for k in range(0, tags, lanes):
        top = maximum(_arriving(lattice, tags, step, following, k), top)
    top, tag = max_across(top), 0
    for k in range(lattice.matrices.width - lanes, -1, -lanes):
        lane = first_true(_arriving(lattice, tags, step, following, k) == top)
        tag = k + lane if lane < lanes else tag
    # Only NaN could lead to a padding lane.
    return min(tag, tags - 1), top[0]
