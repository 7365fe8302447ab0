"""The n best paths, read lazily off Viterbi's lattice in time n·T·K.

A *way* is a path from the start to a tag at some step, and its *regret* is how far it falls short
of the best such way. The next way to a tag extends, for one predecessor, the first way to that
predecessor that the tag has not used. So each new path needs at most one new way at each step.
Way t·K + j is the best to tag j at step t, and way T·K the best to the end.
"""

import math
from typing import NamedTuple

import numpy as np

from surekern.core.numbers import FLOAT64, Array
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import launch, workers_of
from surekern.cpu.memory import store
from surekern.cpu.scratch import Scratch, carve, with_scratch
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out
from surekern.cpu.vector import lane_numbers, lanes_of, splat
from surekern.ops.crf import END, TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, length, path_score
from surekern.ops.crf.cpu.planning import plan
from surekern.ops.crf.cpu.viterbi import Lattice, best_predecessor, new_lattice, search

_NONE, _NOT_YET_KNOWN = -1, -2


class _Ways(NamedTuple):
    """Each array has an equal share for each worker."""

    regret: Out[np.float64]
    tag: Out[np.int64]
    back: Out[np.int64]
    """The way that this one extends."""
    next: Out[np.int64]
    """The next best way to the same tag and step."""
    queue: Out[np.int64]
    """Where that tag and step's K unused ways begin in `unused`."""
    unused: Out[np.int64]
    chain: Out[np.int64]
    """The way at each step of the latest path."""
    ran_out: Out[np.int64]
    """One flag, which the workers share."""


def n_best(batch: Batch, paths: Array, scores: Array) -> None:
    """Fill in the paths that exist."""
    # Lesser paths may pass through scores that would swamp float32.
    order, batch, n, tags = plan(batch, 1)[2], batch.in_float64(), len(paths), batch.num_tags
    team = team_for(len(batch.rows) * (n + tags / 20) * (20 + tags), len(order))
    # Paths mostly share their ways, so few of the T·K possible queues are ever needed.
    queues = 2 * int(np.diff(batch.offsets).max(initial=0)) + 4 * n
    while with_scratch(_n_best[FLOAT64], team, batch, order, n, queues, paths, scores):
        queues *= 4


@kernel
def _n_best(
    scratch: Scratch,
    team: Team,
    batch: Batch,
    order: In[np.int64],
    n: int,
    queues: int,
    paths: Out[np.int64],
    scores: Out[np.float64],
) -> int:
    """Return 1 if a sequence needs more than `queues` queues."""
    tags, workers = batch.num_tags, workers_of(team)
    steps = 1 + (length(batch, order[0]) if len(order) else 0)
    size = workers * steps * (tags + n)
    lattice, used = new_lattice(scratch, team, batch)
    regret, used = carve(scratch, used, np.float64, size)
    tag, used = carve(scratch, used, np.int64, size)
    back, used = carve(scratch, used, np.int64, size)
    following, used = carve(scratch, used, np.int64, size)
    queue, used = carve(scratch, used, np.int64, size)
    unused, used = carve(scratch, used, np.int64, workers * queues * tags)
    chain, used = carve(scratch, used, np.int64, workers * steps)
    ran_out, used = carve(scratch, used, np.int64, 1)
    if used > len(scratch):
        return -used
    search(team, batch, lattice, order, paths, scores)
    ways = _Ways(regret, tag, back, following, queue, unused, chain, ran_out)
    ran_out[0] = 0
    launch(team, _enumerate_sequence, len(order), workers, batch, lattice, ways, n, paths, scores)
    return ran_out[0]


@helper
def _enumerate_sequence(
    b: int,
    worker: int,
    workers: int,
    batch: Batch,
    lattice: Lattice,
    ways: _Ways,
    n: int,
    paths: Out[np.int64],
    scores: Out[np.float64],
) -> None:
    tags, first, steps = batch.num_tags, batch.offsets[b], length(batch, b)
    if steps == 0 or not abs(scores[b]) < math.inf:
        return
    base, spare_queue = len(ways.tag) // workers * worker, len(ways.unused) // workers * worker
    chain, spare = ways.chain[len(ways.chain) // workers * worker :], base + steps * tags + 1
    for t in range(steps + 1):
        for k in range(0, tags if t < steps else 1, lanes_of(ways.tag)):
            at, count = base + t * tags + k, tags - k if t < steps else 1
            unknown = splat(ways.tag, _NOT_YET_KNOWN)
            store(ways.regret, at, splat(ways.regret, 0), count)
            store(ways.tag, at, lane_numbers(unknown) + k, count)
            store(ways.back, at, unknown, count)
            store(ways.queue, at, unknown, count)
            store(ways.next, at, unknown if t else splat(unknown, _NONE), count)
    way, score = spare - 1, math.inf
    ways.tag[way] = tags

    for rank in range(n):
        chain[steps], path = way, paths[rank * (len(paths) // n) :]
        for t in range(steps - 1, -1, -1):
            later = chain[t + 1]
            if ways.back[later] == _NOT_YET_KNOWN:
                tag, _ = best_predecessor(lattice, tags, first + t, ways.tag[later])
                ways.back[later] = base + t * tags + tag
            chain[t] = ways.back[later]
            path[batch.rows[first + t]] = ways.tag[chain[t]]
        # Paths within rounding of each other may come in either order; their scores never rise.
        exact, _ = path_score(batch, b, path)
        score = scores[rank * (len(scores) // n) + b] = min(score, exact)
        for t in range(1, steps + 1 if rank < n - 1 else 0):
            if ways.next[chain[t]] != _NOT_YET_KNOWN:
                continue
            if ways.queue[chain[t]] == _NOT_YET_KNOWN:
                if spare_queue == len(ways.unused) // workers * (worker + 1):
                    ways.ran_out[0] = 1
                    return
                ways.queue[chain[t]] = spare_queue
                for i in range(tags):
                    ways.unused[spare_queue + i] = base + (t - 1) * tags + i
                spare_queue += tags
            _find_next(batch, lattice, ways, first + t - 1, chain[t], spare)
            spare += 1
        way = ways.next[chain[steps]]
        if way < 0:
            return


@helper
def _find_next(batch: Batch, lattice: Lattice, ways: _Ways, step: int, way: int, new: int) -> None:
    """Make `new` the way that follows `way`, which leaves `step`, if there is one."""
    tags, tag = batch.num_tags, ways.tag[way]
    unused, used = ways.unused[ways.queue[way] :], ways.back[way]
    unused[ways.tag[used]] = ways.next[used]
    top, chosen, choice = -math.inf, -math.inf, _NONE
    for i in range(tags):
        move = END * tags + i if tag == tags else (TRANSITIONS + i) * tags + tag
        arriving = lattice.best[step * tags + i] + batch.scores[move]
        top = arriving if arriving > top else top
        if unused[i] != _NONE and arriving - ways.regret[unused[i]] > chosen:
            chosen, choice = arriving - ways.regret[unused[i]], unused[i]
    ways.next[way] = _NONE if choice == _NONE else new
    ways.regret[new], ways.tag[new], ways.back[new] = top - chosen, tag, choice
    ways.next[new], ways.queue[new] = _NOT_YET_KNOWN, ways.queue[way]
