"""Finding, once a result is not finite, the sequence and step to blame."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from surekern.core.numbers import Array
from surekern.ops.crf import END, START, TRANSITIONS, UNKNOWN

UNORDERED_SCORES = "transitions, start or end hold NaN or +inf, so no path is the best"


def _dead_end(open_tags: Array, allowed: Array) -> tuple[int, str] | None:
    """Return the first step past which no path goes, and why."""
    reachable, previous = allowed[START], None
    for step, candidates in enumerate(open_tags):
        here = reachable & candidates
        if not candidates.any():
            return step, "the emissions there are -inf"
        if not here.any():
            what = _name(candidates)
            return step, f"{what} cannot {'start' if step == 0 else f'follow {_name(previous)}'}"
        reachable, previous = allowed[TRANSITIONS:][here].any(axis=0), here
    if previous is not None and not (previous & allowed[END]).any():
        return len(open_tags) - 1, f"{_name(previous)} cannot end"
    return None


def _name(tags: Any) -> str:
    return f"tag {tags.argmax()}" if tags.sum() == 1 else "the possible tags"


def raise_if_illegal(
    emissions: Array,
    scores: Array,
    rows: Array,
    offsets: Array,
    tags: Array | None,
    suspects: Array,
    position: Callable[[int], str],
) -> None:
    """Raise for the first suspect that has no legal path, or none that agrees with its tags."""
    allowed = scores != -np.inf
    for sequence in suspects:
        steps = rows[offsets[sequence] : offsets[sequence + 1]]
        open_tags = emissions[steps].astype(scores.dtype) != -np.inf
        if allowed.all() and open_tags.all():
            continue
        trials = [("emissions and constraints leave no legal path", open_tags)]
        if tags is not None:
            labels = tags[steps, None]
            agreeing = (labels == UNKNOWN) | (labels == np.arange(scores.shape[1]))
            trials.append(("tags break a constraint", open_tags & agreeing))
        for complaint, candidates in trials:
            if fault := _dead_end(candidates, allowed):
                step, reason = fault
                raise ValueError(f"{complaint} at {position(offsets[sequence] + step)}: {reason}")


def raise_unordered(emissions: Array, rows: Array, position: Callable[[int], str]) -> NoReturn:
    """Explain why legal sequences have no best path."""
    with np.errstate(all="ignore"):
        unordered = np.flatnonzero(~(emissions[rows] < np.inf).all(axis=1))
    if unordered.size:
        where = position(unordered[0])
        raise ValueError(f"emissions hold NaN or +inf at {where}, so no path is the best")
    raise ValueError("sums of the emissions and transitions overflow; use -inf to forbid a tag")
