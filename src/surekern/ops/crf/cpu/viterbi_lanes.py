"""The best path with sequences in the vector lanes, by the same arithmetic as viterbi.py."""

import math
from typing import NamedTuple

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import leading, load, store
from surekern.cpu.scratch import Scratch, carve, on_stack, padded
from surekern.cpu.team import Team
from surekern.cpu.tiles import gather_columns, tile_product
from surekern.cpu.types import In, Out, Real, Vector
from surekern.cpu.vector import lanes_of, maximum, splat, where
from surekern.ops.crf.cpu.batch import Batch, count_longer, length, path_score
from surekern.ops.crf.cpu.lanes import (
    LANE_TILES,
    MAX_TAGS,
    advance_lanes,
    locate,
    read_step,
    shift_step,
    step_size,
    tile_rows,
)
from surekern.ops.crf.cpu.matrices import BACKWARD, FORWARD, Matrices, matrix, new_matrices
from surekern.ops.crf.cpu.viterbi import IS_LAST_RESORT, TRUSTED_SIZE, count_failures, pack_scores

_max_plus = tile_product(LANE_TILES, max_plus=True)


class _Private(NamedTuple):
    """A lattice, and what `locate` fills, for each worker."""

    lattices: Out[Real]
    lattice_size: int
    starts: Out[np.int64]
    starts_size: int


@kernel
def decode(
    scratch: Scratch,
    team: Team,
    batch: Batch,
    order: In[np.int64],
    path: Out[np.int64],
    score: Out[np.float64],
) -> int:
    lanes = lanes_of(batch.scores)
    matrices, used = new_matrices(scratch, 0, batch, False)
    size = padded(batch.scores, length(batch, order[0]) * step_size(batch) + lanes * lanes)
    private, used = carve(scratch, used, batch.scores, workers_of(team) * size)
    starts_size = padded(order, length(batch, order[0]) * lanes)
    starts, used = carve(scratch, used, np.int64, workers_of(team) * starts_size)
    if used > len(scratch):
        return -used
    pack_scores(batch, matrices)
    groups = divided_up(len(order), lanes)
    launch(
        team,
        _decode_group,
        groups,
        batch,
        matrices,
        order,
        _Private(private, size, starts, starts_size),
        path,
        score,
    )
    return count_failures(score)


@helper
def _decode_group(
    task: int,
    worker: int,
    batch: Batch,
    matrices: Matrices,
    order: In[np.int64],
    private: _Private,
    path: Out[np.int64],
    score: Out[np.float64],
) -> None:
    lattice = private.lattices[worker * private.lattice_size :][: private.lattice_size]
    starts = private.starts[worker * private.starts_size :][: private.starts_size]
    group = order[task * lanes_of(lattice) :][: lanes_of(lattice)]
    locate(batch, group, starts)
    fault = _fill_lattice(batch, matrices, group, starts, lattice)
    sizes = _trace_back(batch, matrices, group, lattice, path)
    for lane in range(len(group)):
        total, _ = path_score(batch, group[lane], path)
        sound = fault[lane] < math.inf and sizes[lane] <= TRUSTED_SIZE(lattice)
        score[group[lane]] = total if sound else math.nan


@helper
def _fill_lattice(
    batch: Batch, matrices: Matrices, group: In[np.int64], starts: In[np.int64], lattice: Out[Real]
) -> Vector:
    """Return NaN in the lanes whose lattice holds one, which a maximum would drop."""
    tags, lanes, step = batch.num_tags, lanes_of(lattice), step_size(batch)
    products = on_stack(lattice, MAX_TAGS * lanes)
    start = matrix(matrices, FORWARD)[tags * matrices.width :]
    for k in range(tags):
        store(products, k * lanes, splat(lattice, start[k]))
    live, rows, top, fault = len(group), tile_rows(tags), splat(lattice, 0), splat(lattice, 0)
    for t in range(length(batch, group[0])):
        here, live = lattice[t * step :], count_longer(batch, group, t, live)
        read_step(batch, starts[t * lanes :], here)
        if IS_LAST_RESORT(lattice):
            shift_step(here, tags, 0.0)
        if t > 0:
            advance_lanes(
                _max_plus, rows, tags, matrices, FORWARD, lattice[(t - 1) * step :], products
            )
        previous, top, total = top, splat(lattice, -math.inf), splat(lattice, -math.inf)
        for k in range(0, tags * lanes, lanes):
            best = load(products, k) - previous + load(here, k)
            store(here, k, best)
            top = maximum(best, top)
            total += best
        fault += where(leading(top, live), total, 0)
    return fault


@helper
def _trace_back(
    batch: Batch, matrices: Matrices, group: In[np.int64], lattice: In[Real], path: Out[np.int64]
) -> Vector:
    """Write the paths, and return how large the values along each have been."""
    tags, lanes, step = batch.num_tags, lanes_of(lattice), step_size(batch)
    moves, following = on_stack(lattice, MAX_TAGS * lanes), on_stack(np.int64, lanes)
    chosen, live, sizes = on_stack(lattice, lanes), 0, splat(lattice, 0)
    for lane in range(lanes):
        following[lane] = tags * matrices.width
    for t in range(length(batch, group[0]) - 1, -1, -1):
        live = count_longer(batch, group, t, live)
        for k in range(0, tags, lanes):
            gather_columns(matrix(matrices, BACKWARD)[k:], following, lanes, moves[k * lanes :])
        top = splat(lattice, -math.inf)
        tag = own = number = splat(lattice, 0)
        for k in range(0, tags * lanes, lanes):
            value = load(lattice, t * step + k)
            arriving = value + load(moves, k)
            better, top = arriving > top, maximum(arriving, top)
            tag, own = where(better, number, tag), where(better, value, own)
            number += 1
        size = maximum(top, 0 - top) + maximum(own, 0 - own)
        sizes = where(leading(sizes, live), maximum(size, sizes), sizes)
        store(chosen, 0, tag)
        for lane in range(live):
            best = int(chosen[lane])
            path[batch.rows[batch.offsets[group[lane]] + t]] = best
            following[lane] = best * matrices.width
    return sizes
