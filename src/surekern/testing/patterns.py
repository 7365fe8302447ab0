"""Saying where in an array the errors lie."""

import numpy as np

from surekern.testing.numbers import Array


def _noun(axis: int, rank: int, count: int) -> str:
    plural = "s" * (count != 1)
    if rank == 1:
        return f"element{plural}"
    if axis >= rank - 2:
        return ("column" if axis == rank - 1 else "row") + plural
    return f"{'indices' if plural else 'index'} of axis {axis}"


def _along(hit: Array, axis: int, rank: int, chance: float) -> str | None:
    """Describe the indices of an axis that hold errors, unless `chance` errors would so fall."""
    count = int(np.count_nonzero(hit))
    if count == len(hit):
        return None
    first, last = int(hit.argmax()), len(hit) - 1 - int(hit[::-1].argmax())
    span = last - first + 1
    noun, number = _noun(axis, rank, span), f"{span} " * (span > 1)
    if count > 2 and (span - 1) % (count - 1) == 0:
        step = (span - 1) // (count - 1)
        if step > 1 and hit[first : last + 1 : step].all():
            return f"one {_noun(axis, rank, 1)} in every {step}, from {first}"
    if span == count or (span / len(hit)) ** chance < 1e-3:
        if last == len(hit) - 1:
            return f"the last {number}{noun}"
        if first == 0:
            return f"the first {number}{noun}"
        if span > 1:
            return f"{noun} {first} to {last}"
        if rank > 1 and chance > 1:
            return f"{noun} {first}" if axis >= rank - 2 else f"index {first} of axis {axis}"
    return None


def pattern(hits: list[Array], count: int) -> str:
    """Describe `count` errors from which indices of each axis hold any; "" if there is no rule."""
    found = [_along(hit, axis, len(hits), count) for axis, hit in enumerate(hits)]
    return "only " + " of ".join(filter(None, found[::-1])) if any(found) else ""


def pattern_of(wrong: Array) -> str:
    axes = range(wrong.ndim)
    hits = [np.asarray(wrong.any(tuple(a for a in axes if a != axis))) for axis in axes]
    return pattern(hits, int(np.count_nonzero(wrong)))


def index_of(flat: int | np.integer, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat, shape)))
