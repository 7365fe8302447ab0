"""The CRF on NumPy arrays."""

import array
import math
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from surekern.core.arrays import Form, as_array, float_array, is_float, require_shape, rounded
from surekern.core.choices import choices
from surekern.core.dispatch import forced_rules
from surekern.core.numbers import INT64, Array
from surekern.core.storage import VersionedState
from surekern.ops.crf import END, START, TRANSITIONS, UNKNOWN
from surekern.ops.crf.constraints import Constraints, check_constraints
from surekern.ops.crf.dense import direct_entry
from surekern.ops.crf.problem import Problem, paths_to_find

_HUGE_SCORE = 1e8
_PLAIN = np.ndarray, type(None)
_form = attrgetter(*Form._fields)


class CRFGradients(NamedTuple):
    """Each sequence's loss, and the gradients of their sum."""

    loss: Array
    emissions: Array
    weight: Array
    packed: Array
    """(K + 2, K), of which `start`, `end` and `transitions` are views."""

    @property
    def start(self) -> Array:
        return self.packed[START]

    @property
    def end(self) -> Array:
        return self.packed[END]

    @property
    def transitions(self) -> Array:
        return self.packed[TRANSITIONS:]


class Decoded(NamedTuple):
    """The best path of each sequence."""

    tags: Array
    """The emissions' shape without its last axis, and -1 where the mask is off."""
    score: Array
    log_prob: Array


class Path(NamedTuple):
    """One path of one sequence."""

    tags: Array
    """The sequence's part of what `Decoded.tags` would hold."""
    score: float
    log_prob: float


def _parameter(name: str, value: Any) -> Array:
    """Return a view of the caller's array, in its byte order, so that updates to it are seen."""
    checked = float_array(name, value)
    if isinstance(value, list | tuple):
        return checked
    # A DataFrame, for one, may share its memory now and replace it at an update in place.
    if not (hasattr(value, "__dlpack__") or isinstance(value, memoryview | array.array)):
        raise TypeError(
            f"{name} must be a NumPy array, as it is read at each call; got a "
            f"{type(value).__name__}, whose updates would not be seen. Convert it with np.array"
        )
    return np.asarray(value)


def _entry(op: str, *given: Any) -> tuple[Any, ...] | None:
    """Return what `direct_entry` does, and the order to which mask and tags must be converted."""
    *others, mask, tags, offsets = forms = [each and Form(*each) for each in given]
    if op in ("crf", "crf_backward") and not tags:
        return None
    if entry := direct_entry(op, False, *forms):
        return *entry, None
    entry = direct_entry(op, False, *others, None, None, offsets)
    fits = all(each.shape == others[0].shape[:-1] for each in (mask, tags) if each)
    types = (not mask or mask.dtype == bool) and (not tags or tags.dtype.kind == "i")
    if entry and fits and types and not (mask and offsets):
        return *entry, "F" if entry[1].swapped else "C"
    return None


def _checked_weight(weight: Any, problem: Problem) -> Array:
    weight = as_array("weight", weight)
    if weight.dtype.kind not in "biu" and not is_float(weight.dtype):
        raise TypeError(f"weight must hold real numbers, got {weight.dtype}")
    require_shape("weight", weight, (problem.sequences,))
    weight = rounded(weight, problem.real)
    if not np.isfinite(weight).all():
        at = np.isfinite(weight).argmin()
        raise ValueError(f"weight must be finite, got {weight[at]} for sequence {at}")
    return weight


@np.errstate(all="ignore")
def _apply_weight(weight: Array | float, loss: Array) -> Array:
    return weight * loss


def _log_probs(problem: Problem, tags: Array, scores: Array) -> Array:
    """Return the log probabilities of ranked paths, which is their loss, negated."""
    exists = scores > -np.inf
    if np.abs(scores[exists]).max(initial=0) < _HUGE_SCORE:
        return scores - scores[0] - problem.loss(tags[0])
    # The differences of such scores are lost to rounding.
    return -np.stack([problem.loss(np.where(path < 0, UNKNOWN, path)) for path in tags])


class LinearChainCRF(VersionedState):
    """A linear-chain conditional random field over K tags.

    `transitions[i, j]` scores tag j after tag i; `start` and `end` score the first and last tag.
    They stay the caller's arrays and are read at each call.

    Emissions are padded, (B, T, K) with an optional `mask`, or packed, (rows, K) with `offsets` of
    length B + 1. A step whose mask is off does not exist. The label -100 means unknown.
    """

    # Pickles name the public path, so the class can move.
    __module__ = "surekern"

    def __init__(
        self,
        transitions: Any,
        start: Any = None,
        end: Any = None,
        *,
        constraints: Constraints | None = None,
    ) -> None:
        self.transitions = transitions
        self.start = start
        self.end = end
        self.constraints = constraints

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transitions":
            value = _parameter(name, value)
            if value.ndim != 2 or value.shape[0] != value.shape[1] or value.size == 0:
                raise ValueError(f"transitions must have shape (K, K), K > 0, got {value.shape}")
            require_shape(name, value, getattr(self, name, value).shape)
        elif name in ("start", "end") and value is not None:
            value = _parameter(name, value)
            require_shape(name, value, (self.num_tags,))
        elif name == "constraints":
            check_constraints(value, self.num_tags)
        super().__setattr__(name, value)

    @classmethod
    def from_packed(cls, packed: Any, *, constraints: Constraints | None = None) -> Self:
        """Use a (K + 2, K) array whose rows are start, end, then the transitions."""
        packed = _parameter("packed", packed)
        if packed.ndim != 2 or packed.shape[0] != packed.shape[1] + 2:
            raise ValueError(f"packed must have shape (K + 2, K), got {packed.shape}")
        return cls(packed[TRANSITIONS:], packed[START], packed[END], constraints=constraints)

    @property
    def num_tags(self) -> int:
        return len(self.transitions)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_tags={self.num_tags})"

    def _problem(self, emissions: Any, mask: Any, offsets: Any) -> Problem:
        parameters = self.start, self.end, self.transitions
        forbidden = None if self.constraints is None else self.constraints.forbidden
        return Problem(parameters, forbidden, emissions, mask, offsets)

    def _directly(
        self, op: str, emissions: Any, mask: Any, offsets: Any, tags: Any, *more: Any
    ) -> Any:
        """Return what the kernel's form `direct` does, or None if the general way is needed."""
        if type(emissions) is not np.ndarray or not (
            type(mask) in _PLAIN and type(offsets) in _PLAIN and type(tags) in _PLAIN
        ):
            return None
        start, end, transitions = self.start, self.end, self.transitions
        forbidden = None if self.constraints is None else self.constraints.forbidden
        entry = choices[
            _entry, forced_rules(), op, _form(emissions),
            None if start is None else _form(start),
            None if end is None else _form(end),
            _form(transitions),
            None if forbidden is None else _form(forbidden),
            None if mask is None else _form(mask),
            None if tags is None else _form(tags),
            None if offsets is None else _form(offsets),
        ]  # fmt: skip
        if not entry:
            return None
        run, form, order = entry
        if order:
            mask = None if mask is None else np.asarray(mask, order=order)
            tags = None if tags is None else np.asarray(tags, INT64, order)
        return run(
            form, (emissions, start, end, transitions, forbidden, mask, tags, offsets), *more
        )

    def loss(
        self,
        emissions: Any,
        tags: Any,
        *,
        mask: Any = None,
        offsets: Any = None,
        weight: Any = None,
    ) -> Array:
        """Return each sequence's negative log likelihood, times its weight."""
        if weight is None:
            found = self._directly("crf", emissions, mask, offsets, tags)
            return self._problem(emissions, mask, offsets).loss(tags) if found is None else found
        problem = self._problem(emissions, mask, offsets)
        return _apply_weight(_checked_weight(weight, problem), problem.loss(tags))

    def loss_and_grad(
        self,
        emissions: Any,
        tags: Any,
        *,
        mask: Any = None,
        offsets: Any = None,
        weight: Any = None,
    ) -> CRFGradients:
        """Return what `loss` does, with the gradients of its sum."""
        found = weight is None and self._directly("crf_backward", emissions, mask, offsets, tags)
        if found:
            _, loss, d_emissions, d_scores = found
            return CRFGradients(loss.copy(), d_emissions, loss, d_scores)
        problem = self._problem(emissions, mask, offsets)
        factor = 1.0 if weight is None else _checked_weight(weight, problem)
        loss, d_emissions, d_scores = problem.gradients(tags, factor)
        return CRFGradients(_apply_weight(factor, loss), d_emissions, loss, d_scores)

    def log_partition(self, emissions: Any, *, mask: Any = None, offsets: Any = None) -> Array:
        """Return the log of the sum of exp(score) over each sequence's paths."""
        if (found := self._directly("crf_partition", emissions, mask, offsets, None)) is not None:
            return found
        problem = self._problem(emissions, mask, offsets)
        return problem.rounded(problem.log_partition())

    def marginals(self, emissions: Any, *, mask: Any = None, offsets: Any = None) -> Array:
        """Return the probability of each tag at each step, and 0 where the mask is off."""
        found = self._directly("crf_marginals", emissions, mask, offsets, None)
        return self._problem(emissions, mask, offsets).marginals() if found is None else found

    def decode(self, emissions: Any, *, mask: Any = None, offsets: Any = None) -> Decoded:
        """Return the best paths. Ties go to the lowest last tag, then the lowest predecessor."""
        if found := self._directly("crf_decode", emissions, mask, offsets, None, "scored"):
            tags, score, loss = found
            return Decoded(tags, rounded(score, loss.dtype), 0 - loss)
        problem = self._problem(emissions, mask, offsets)
        tags, score = problem.decode()
        return Decoded(tags, problem.rounded(score), 0 - problem.loss(tags))

    def n_best(
        self, emissions: Any, n: int, *, mask: Any = None, offsets: Any = None
    ) -> list[list[Path]]:
        """Return each sequence's n best paths, best first, or all of them if it has fewer."""
        problem = self._problem(emissions, mask, offsets)
        longest, rows = int(np.diff(problem.offsets).max(initial=0)), math.prod(problem.shape)
        tags, scores = problem.search(
            paths_to_find(n, self.num_tags, longest, max(rows, problem.sequences))
        )
        ranked = (
            tags.swapaxes(0, 1) if offsets is None else np.split(tags, problem.offsets[1:-1], 1)
        )
        found = (scores > -np.inf).sum(axis=0).tolist()
        columns = zip(
            found,
            ranked,
            scores.T.tolist(),
            _log_probs(problem, tags, scores).T.tolist(),
            strict=False,
        )
        return [list(map(Path, paths[:count], *numbers)) for count, paths, *numbers in columns]
