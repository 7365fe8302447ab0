"""A dense batch, taken from its arguments to its results in two compiled calls.

On short sequences the general way's Python takes several times as long as the sums. Whatever is
unusual here, such as an unknown label or a fault, gives None, for the general way to deal with.

Each function is a kernel's form `direct`. It takes a `Dense`, and the arrays of `_Arguments`
but the last.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import empty, require_shape
from surekern.core.numbers import COMPUTED_IN, INT64, Array
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.memory import load, load_like, store
from surekern.cpu.scratch import with_scratch
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out, Real, Stored
from surekern.cpu.vector import first_true, lanes_of, splat, where
from surekern.ops.crf import TRANSITIONS
from surekern.ops.crf.cpu import paths, viterbi, viterbi_lanes
from surekern.ops.crf.cpu.batch import Batch
from surekern.ops.crf.cpu.planning import choose
from surekern.ops.crf.cpu.results import Request
from surekern.ops.crf.dense import Dense
from surekern.ops.crf.indexing import fill_steps, find_bad_label
from surekern.ops.crf.problem import as_lists, terms_of


class _Arguments(NamedTuple):
    emissions: In[Stored]
    start: In[Real]
    end: In[Real]
    transitions: In[Real]
    forbidden: In[np.uint8]
    mask: In[np.uint8]
    labels: In[np.int64]
    offsets: In[np.int64]
    wide_mask: In[np.int64]
    """In place of `mask`, as tokenizers make it."""


@helper
def _list_steps(
    given: _Arguments, time_major: bool, rows: Out[np.int64], offsets: Out[np.int64]
) -> int:
    """Fill the last two and count the steps. Return 0 for a faulty mask or faulty offsets."""
    sequences = len(offsets) - 1
    if len(given.offsets):
        # The copy is what is checked, as another thread could change the caller's.
        for b in range(sequences + 1):
            offsets[b] = given.offsets[b]
            if offsets[b] < offsets[max(b - 1, 0)]:
                return 0
        for row in range(len(rows)):
            rows[row] = row
        return len(rows) if offsets[0] == 0 and offsets[sequences] == len(rows) else 0
    if len(given.wide_mask):
        return _list_masked(given.wide_mask, time_major, rows, offsets)
    return _list_masked(given.mask, time_major, rows, offsets)


@helper
def _list_masked(mask: Any, time_major: bool, rows: Out[np.int64], offsets: Out[np.int64]) -> int:
    beyond_one = splat(mask, 0)
    for k in range(0, len(mask), lanes_of(mask)):
        beyond_one |= load_like(beyond_one, mask, k) >> 1
    if first_true(where(beyond_one == 0, beyond_one, 1) > 0) < lanes_of(mask):
        return 0
    return fill_steps(mask, len(rows) // (len(offsets) - 1), time_major, rows, offsets)


@kernel
def _arrange(
    given: _Arguments,
    tags: int,
    time_major: bool,
    sweeps: int,
    scores: Out[Real],
    rows: Out[np.int64],
    offsets: Out[np.int64],
    order: Out[np.int64],
) -> tuple[int, bool, float, int]:
    """Fill the last four. Return the number of steps, or 0 for an unusual batch, and the plan."""
    lanes, sound = lanes_of(scores), True
    for part in range(TRANSITIONS + 1):
        source = (given.start, given.end, given.transitions)[part]
        size = tags * tags if part == TRANSITIONS else tags
        for k in range(0, size, lanes):
            values = load(source, k, size - k) if len(source) else splat(scores, 0)
            if len(given.forbidden):
                allowed = load_like(values, given.forbidden, part * tags + k) == 0
                values = where(allowed, values, -math.inf)
            store(scores, part * tags + k, values, size - k)
    for k in range(0, len(scores), lanes):
        values = load(scores, k, len(scores) - k)
        sound &= first_true(where(values < math.inf, splat(values, 0), 1) > 0) >= lanes
    count = _list_steps(given, time_major, rows, offsets)
    if not (sound and count) or find_bad_label(given.labels, rows[:count], tags, 0) >= 0:
        return 0, False, 0.0, 0
    batch = Batch(given.emissions, scores, rows[:count], offsets, tags)
    in_lanes, gain, workers = choose(batch, sweeps, order)
    return count, in_lanes, gain, workers


def _arranged(form: Dense, arrays: Any, sweeps: int) -> tuple[bool, Team, Any, Array] | None:
    """Return whether sequences go in the lanes, the team, the batch and its order."""
    dtype, sequences, size, tags, _, time_major, _, is_wide = form
    given = (*arrays[:5], None, *arrays[6:], arrays[5]) if is_wide else arrays + (None,)  # noqa: RUF005
    scores, order = np.empty((tags + 2, tags), COMPUTED_IN[dtype]), np.empty(sequences, INT64)
    rows, offsets = np.empty(size, INT64), np.empty(sequences + 1, INT64)
    count, in_lanes, gain, workers = _arrange[dtype](
        given, tags, time_major, sweeps, scores, rows, offsets, order
    )
    batch = arrays[0], scores, rows if count == size else rows[:count], offsets, tags
    return (in_lanes, team_for(gain, workers), batch, order) if count else None


def _summed(form: Dense, arranged: Any, request: tuple[Any, ...]) -> bool:
    """Fill what `Request` would hold, with None for empty. Say whether the results are finite."""
    in_lanes, team, batch, order = arranged
    method = paths.SCALED[in_lanes][request[4] is not None][form.dtype]
    if not (status := with_scratch(method, team, batch, request, order)):
        return True
    if type(batch[0]) is tuple:
        return False
    labels, weight, totals, loss, marginals, counts = (
        np.empty(0, batch[1].dtype) if each is None else each for each in request
    )
    # Rows follow the memory.
    emissions, marginals = (
        each.ravel("K").reshape(-1, form.tags) for each in (batch[0], marginals)
    )
    labels = labels.ravel("K") if labels.size else paths.NO_LABELS
    whole = Request(labels, weight, totals, loss, marginals, counts)
    paths.complete(Batch(emissions, *batch[1:]), whole, status)
    return bool((np.abs(totals) <= np.finfo(loss.dtype).max).all())


def _by_step(form: Dense, batch: Any, dtype: Any, skipped: int, *more: int) -> Array:
    """Return an array for a result at each step, in the emissions' order of axes and of memory."""
    result = empty(form.shape + more, dtype)
    if len(batch[2]) < form.rows:
        result.fill(skipped)
    return result.swapaxes(0, 1) if form.swapped else result


def _loss_of(labels: Any, form: Dense, arranged: Any) -> Array | None:
    loss = np.empty(form.sequences, COMPUTED_IN[form.dtype])
    request = labels, None, np.empty(form.sequences), loss, None, None
    return loss if _summed(form, arranged, request) else None


def loss(form: Dense, arrays: Any) -> Array | None:
    arranged = _arranged(form, arrays, 1)
    return _loss_of(arrays[6], form, arranged) if arranged else None


def log_partition(form: Dense, arrays: Any) -> Array | None:
    log_z = np.empty(form.sequences)
    request = None, None, log_z, None, None, None
    if (arranged := _arranged(form, arrays, 1)) and _summed(form, arranged, request):
        return log_z.astype(COMPUTED_IN[form.dtype])
    return None


def marginals(form: Dense, arrays: Any) -> Array | None:
    if not (arranged := _arranged(form, arrays, 2)):
        return None
    found = _by_step(form, arranged[2], COMPUTED_IN[form.dtype], 0, form.tags)
    request = None, None, np.empty(form.sequences), None, found, None
    return found if _summed(form, arranged, request) else None


def gradients(form: Dense, arrays: Any, reduction: Any = "sum") -> tuple[Any, ...] | None:
    """Return the reduction's weight, and what `Problem.gradients` does.

    `reduction` is a name, or an array of a weight for each sequence.
    """
    if not (arranged := _arranged(form, arrays, 2)):
        return None
    batch, sequences, tags, real = arranged[2], form.sequences, form.tags, COMPUTED_IN[form.dtype]
    weight, weights = 1.0, None
    if type(reduction) is not str:
        require_shape("weight", weights := np.ascontiguousarray(reduction, real), (sequences,))
    elif reduction != "sum":
        weights = np.empty(sequences, real)
        weights.fill(weight := 1 / terms_of(reduction, sequences, len(batch[2])))
    d_x, d_scores = _by_step(form, batch, real, 0, tags), np.empty((tags + 2, tags), real)
    loss = np.empty(sequences, real)
    request = arrays[6], weights, np.empty(sequences), loss, d_x, d_scores
    return (weight, loss, d_x, d_scores) if _summed(form, arranged, request) else None


def decode(form: Dense, arrays: Any, result: str) -> Any:
    """Return "lists" of tags, "tags" as an array, or "scored" tags with their score and loss."""
    if not (arranged := _arranged(form, arrays, 1)):
        return None
    in_lanes, team, batch, order = arranged
    path = np.empty(form.rows, INT64) if result == "lists" else _by_step(form, batch, INT64, -1)
    method, score = (viterbi_lanes if in_lanes else viterbi).decode, np.empty(form.sequences)
    if with_scratch(method[form.dtype], team, batch, order, path, score):
        return None
    if result == "scored":
        loss = _loss_of(path, form, arranged)
        return None if loss is None else (path, score, loss)
    return path if result == "tags" else as_lists(path.take(batch[2]), batch[3].tolist(), form.tags)
