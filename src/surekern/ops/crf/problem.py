"""One call's arguments, checked and put in the form that kernels take."""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from surekern.core.arrays import (
    as_array,
    empty,
    float_array,
    integer_array,
    is_float,
    require_shape,
    rounded,
)
from surekern.core.dispatch import dispatch
from surekern.core.loading import imported
from surekern.core.numbers import COMPUTED_IN, FLOAT32, INT64, Array
from surekern.core.scalars import whole_number
from surekern.ops.crf import END, START, TRANSITIONS, UNKNOWN, faults

MAX_N_BEST_TAGS = 1 << 27
"""The most tags, n times the rows of the emissions, that `n_best` returns."""

_ALL_ON = np.empty(0, bool)


# Imported at first use, as it brings in Numba.
_indexing = partial(imported, "surekern.ops.crf.indexing")


def _checked_mask(mask: Any, shape: tuple[int, ...], time_first: bool) -> Array:
    mask = as_array("mask", mask)
    require_shape("mask", mask, shape)
    if mask.dtype is _ALL_ON.dtype:
        return mask
    if mask.dtype.kind not in "biu" and not is_float(mask.dtype):
        raise TypeError(f"mask must be bool, integer or float, got {mask.dtype}")
    on = mask == 1
    if np.count_nonzero(on) != np.count_nonzero(mask):
        mask = mask.T if time_first else mask
        sequence, step = np.argwhere((mask != 1) & (mask != 0))[0]
        raise ValueError(
            "mask must hold only 0 and 1 (it is not added to the scores), "
            f"got {mask[sequence, step]} at sequence {sequence}, step {step}"
        )
    return on


def _checked_offsets(offsets: Any, rows: int) -> Array:
    offsets = integer_array("offsets", offsets).copy()
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(f"offsets must have shape (B + 1,), got {offsets.shape}")
    if offsets[0] != 0 or offsets[-1] != rows:
        raise ValueError(
            f"offsets must run from 0 to the {rows} rows of emissions, "
            f"got {offsets[0]} to {offsets[-1]}"
        )
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        at = falls.argmax() + 1
        raise ValueError(
            f"offsets must not decrease, but offsets[{at}] is {offsets[at]} after {offsets[at - 1]}"
        )
    return offsets


class Problem:
    """A batch with its scores. Results come back in the shape and memory order of the emissions."""

    __slots__ = "batch", "offsets", "real", "sequences", "shape", "steps", "swapped", "time_first"

    def __init__(
        self,
        parameters: tuple[Array | None, Array | None, Array],
        forbidden: Array | None,
        emissions: Any,
        mask: Any = None,
        offsets: Any = None,
        *,
        time_first: bool = False,
    ) -> None:
        start, end, transitions = parameters
        tags = len(transitions) if transitions.ndim else 0
        for each in start, end:
            if transitions.shape != (tags, tags) or (each is not None and each.shape != (tags,)):
                raise ValueError("transitions must have shape (K, K), and start and end (K,)")
        emissions = float_array("emissions", emissions)
        if emissions.ndim != (3 if offsets is None else 2) or emissions.shape[-1] != tags:
            raise ValueError(
                f"emissions must have shape (B, T, {tags}), or (rows, {tags}) with offsets, "
                f"got {emissions.shape} {'without' if offsets is None else 'with'} offsets"
            )
        self.shape: tuple[int, ...] = emissions.shape[:-1]
        self.real = COMPUTED_IN[emissions.dtype]
        # Rows follow the emissions' memory, so a transposed view needs no copy.
        self.swapped = (
            offsets is None
            and not emissions.flags.c_contiguous
            and emissions.swapaxes(0, 1).flags.c_contiguous
        )
        self.time_first = time_first
        if offsets is None:
            rows, offsets = self._list_steps(mask)
        elif mask is None:
            rows, offsets = np.arange(len(emissions)), _checked_offsets(offsets, len(emissions))
        else:
            raise ValueError("give mask with padded emissions or offsets with packed, not both")
        scores = np.empty((tags + 2, tags), self.real)
        with np.errstate(all="ignore"):
            scores[START] = 0 if start is None else start
            scores[END] = 0 if end is None else end
            scores[TRANSITIONS:] = transitions
        if forbidden is not None:
            np.putmask(scores, forbidden, -np.inf)
        self.offsets, self.sequences, self.steps = offsets, len(offsets) - 1, len(rows)
        self.batch = self._by_row(emissions).reshape(-1, tags), scores, rows, offsets

    def _by_row(self, array: Array) -> Array:
        return np.ascontiguousarray(array.swapaxes(0, 1) if self.swapped else array)

    def _shaped(self, by_row: Array) -> Array:
        if self.swapped:
            return by_row.reshape(self.shape[::-1] + by_row.shape[1:]).swapaxes(0, 1)
        return by_row.reshape(self.shape + by_row.shape[1:])

    def _list_steps(self, mask: Any) -> tuple[Array, Array]:
        sequences, steps = self.shape[::-1] if self.time_first else self.shape
        on = (
            _ALL_ON
            if mask is None
            else self._by_row(_checked_mask(mask, self.shape, self.time_first))
        )
        rows, offsets = np.empty(sequences * steps, INT64), np.empty(sequences + 1, INT64)
        count = _indexing().list_steps[FLOAT32](
            on, steps, self.swapped != self.time_first, rows, offsets
        )
        return rows[:count], offsets

    def rounded(self, totals: Array) -> Array:
        """Return float64 totals in the results' type, where they may be infinite."""
        return rounded(totals, self.real)

    def position(self, step: int) -> str:
        """Name an index into `rows` as the user would."""
        _, _, rows, offsets = self.batch
        sequence = int(np.searchsorted(offsets, step, "right")) - 1
        if len(self.shape) == 1:
            return f"sequence {sequence}, step {step - offsets[sequence]} (row {step})"
        time_major, steps = self.swapped != self.time_first, self.shape[not self.time_first]
        time = rows[step] // self.sequences if time_major else rows[step] % steps
        return f"sequence {sequence}, step {time}"

    def _checked_tags(self, tags: Any) -> Array:
        tags = integer_array("tags", tags)
        require_shape("tags", tags, self.shape)
        tags, (_, scores, rows, _) = self._by_row(tags).ravel(), self.batch
        bad = _indexing().first_bad_label[FLOAT32](tags, rows, scores.shape[1], UNKNOWN)
        if bad >= 0:
            raise ValueError(
                f"tags has {tags[rows[bad]]} at {self.position(bad)}, but a label must be from 0 "
                f"to {scores.shape[1] - 1}, or {UNKNOWN} for unknown"
            )
        return tags

    def _check_result(self, result: Array, tags: Array | None = None) -> bool:
        """Raise if an illegal sequence has made a result infinite. Say whether all are finite."""
        if math.isfinite(np.vdot(result, result)):
            return True
        suspects = np.flatnonzero(~np.isfinite(result))
        faults.raise_if_illegal(*self.batch, tags, suspects, self.position)
        return suspects.size == 0

    def loss(self, tags: Any) -> Array:
        tags, loss = self._checked_tags(tags), np.empty(self.sequences, self.real)
        dispatch("crf", self.batch[0])(*self.batch, tags, out=(loss,))
        self._check_result(loss, tags)
        return loss

    def gradients(self, tags: Any, weight: Array | float) -> tuple[Array, Array, Array]:
        """Return the unweighted loss, and the weighted gradients of emissions and packed scores."""
        tags, (emissions, scores, _, _) = self._checked_tags(tags), self.batch
        loss = np.empty(self.sequences, self.real)
        if isinstance(weight, float):
            weights = np.empty(self.sequences, self.real)
            weights.fill(weight)
        else:
            weights = np.ascontiguousarray(weight, self.real)
        out = loss, empty(emissions.shape, self.real), np.empty(scores.shape, self.real)
        dispatch("crf_backward", emissions)(*self.batch, tags, weights, out=out)
        self._check_result(loss, tags)
        return loss, self._shaped(out[1]), out[2]

    def log_partition(self) -> Array:
        """Return log Z in float64."""
        log_z = np.empty(self.sequences)
        dispatch("crf_partition", self.batch[0])(*self.batch, out=(log_z,))
        self._check_result(log_z)
        return log_z

    def marginals(self) -> Array:
        log_z, marginals = np.empty(self.sequences), empty(self.batch[0].shape, self.real)
        dispatch("crf_marginals", self.batch[0])(*self.batch, out=(log_z, marginals))
        self._check_result(log_z)
        return self._shaped(marginals)

    def marginals_gradients(self, gradient: Array) -> tuple[Array, Array]:
        """Return the gradients of sum(marginals·gradient) for the emissions and packed scores."""
        emissions, scores, _, _ = self.batch
        require_shape("the marginals' gradient", gradient, (*self.shape, len(scores[0])))
        by_row = self._by_row(rounded(gradient, self.real)).reshape(emissions.shape)
        out = empty(emissions.shape, self.real), np.empty(scores.shape, self.real)
        dispatch("crf_marginals_backward", emissions)(*self.batch, by_row, out=out)
        return self._shaped(out[0]), out[1]

    def _find_paths(self, op: str, tags: Array, score: Array) -> None:
        emissions, scores, rows, _ = self.batch
        if not scores.item(scores.argmax()) < math.inf:
            raise ValueError(faults.UNORDERED_SCORES)
        dispatch(op, emissions)(*self.batch, out=(tags, score))
        if not self._check_result(score if score.ndim == 1 else score[0]):
            faults.raise_unordered(emissions, rows, self.position)

    def _decode_rows(self) -> tuple[Array, Array]:
        tags, score = np.empty(len(self.batch[0]), INT64), np.empty(self.sequences)
        self._find_paths("crf_decode", tags, score)
        return tags, score

    def decode(self) -> tuple[Array, Array]:
        """Return the best paths, and their scores in float64."""
        tags, score = self._decode_rows()
        return self._shaped(tags), score

    def decode_to_lists(self) -> list[list[int]]:
        (_, scores, rows, offsets), tags = self.batch, self._decode_rows()[0]
        return as_lists(tags.take(rows), offsets.tolist(), scores.shape[1])

    def search(self, n: int) -> tuple[Array, Array]:
        """Return paths and float64 scores by rank. `paths_to_find` gives n."""
        tags, score = np.empty((n, len(self.batch[0])), INT64), np.empty((n, self.sequences))
        self._find_paths("crf_n_best", tags, score)
        return np.moveaxis(self._shaped(tags.T), -1, 0), score


def terms_of(reduction: str, sequences: int, steps: int) -> int:
    """Return what a reduction divides the sum by."""
    return (1 if reduction == "sum" else sequences if reduction == "mean" else steps) or 1


def as_lists(tags: Array, offsets: list[int], num_tags: int) -> list[list[int]]:
    # Lists are made twice as fast from bytes.
    values = tags.astype(np.uint8).tobytes() if num_tags <= 256 else tags.tolist()
    return [list(values[first:end]) for first, end in pairwise(offsets)]


def paths_to_find(n: Any, num_tags: int, longest: int, rows: int) -> int:
    """Check n-best's `n`, and cut it to the number of paths that can exist."""
    count = min(whole_number("n", n, 1), num_tags ** min(longest, 64))
    if count > 1 and count * rows > MAX_N_BEST_TAGS:
        raise ValueError(f"n is too large: {n} paths of {rows} steps exceed {MAX_N_BEST_TAGS} tags")
    return count
