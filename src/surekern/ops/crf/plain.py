"""The CRF in plain PyTorch: any device, any transform, any order of derivative.

Emissions are (B, T, K), the mask is (B, T), and scores are packed. Nothing here reads a value, so
nothing raises: an illegal label, mask or sequence gives a result that is not finite.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surekern.core.numbers import Array
from surekern.ops.crf import END, START, SURE, TRANSITIONS, UNKNOWN


class Chains(NamedTuple):
    """A batch, widened, with the emissions of masked steps at 0."""

    x: Tensor
    on: Tensor
    scores: Tensor
    offset: Tensor | float
    """What has been taken from each sequence's emissions, lest it swamp their differences."""


def chains(emissions: Tensor, mask: Tensor | None, scores: Tensor) -> Chains:
    wide = torch.float32 if emissions.is_mps else torch.float64
    x = emissions.to(wide)
    on = torch.ones_like(x[:, :, 0], dtype=torch.bool) if mask is None else mask.bool()
    if mask is not None and mask.dtype != torch.bool:
        x = torch.where((mask == 1)[:, :, None], x, math.nan)
    x = torch.where(on[:, :, None], x, 0)
    lowest = torch.where(x == -math.inf, math.inf, x.detach()).amin(2, keepdim=True)
    nearest_zero = torch.minimum(
        torch.where(lowest > 0, lowest, 0), x.detach().amax(2, keepdim=True)
    )
    return Chains(x - nearest_zero, on, scores.to(wide), nearest_zero.sum((1, 2)))


def _log_sum_exp(values: Tensor, dim: int) -> Tensor:
    """Unlike PyTorch's, its gradient is 0, not NaN, where every value is -inf."""
    impossible = values.detach().amax(dim, keepdim=True) == -math.inf
    total = torch.where(impossible, 0, values).logsumexp(dim)
    return torch.where(impossible.squeeze(dim), -math.inf, total)


def _steps(batch: Chains) -> list[tuple[Tensor, Tensor]]:
    # A trace of unbind fails at any other length, where one of indexing would be silently wrong.
    return list(zip(batch.x.unbind(1), batch.on[:, :, None].unbind(1), strict=True))


class _Sweep(NamedTuple):
    """Log sums over paths, with one entry more than there are steps."""

    into: list[Tensor]
    """Into each step, before its emissions."""
    before: list[Tensor]
    """Out of the last step that exists before each, less its largest so as to keep precision."""
    shift: Tensor
    """The sum of what was taken off."""


def _sweep(batch: Chains, first: Tensor, moves: Tensor, reverse: bool) -> _Sweep:
    into = [torch.zeros_like(batch.x.sum(1)) + first]
    before, shift = [torch.full_like(into[0], -math.inf)], torch.zeros_like(into[0][:, :1])
    for x, on in _steps(batch)[:: -1 if reverse else 1]:
        alpha = into[-1] + x
        top = torch.where(on, alpha.detach().amax(1, keepdim=True), 0)
        shift = shift + top
        before.append(torch.where(on, alpha - top, before[-1]))
        into.append(torch.where(on, _log_sum_exp(before[-1][:, :, None] + moves, 1), into[-1]))
    return _Sweep(into, before, shift[:, 0])


def log_partition(batch: Chains) -> Tensor:
    sweep = _sweep(batch, batch.scores[START], batch.scores[TRANSITIONS:], False)
    total = batch.offset + sweep.shift + _log_sum_exp(sweep.before[-1] + batch.scores[END], 1)
    return torch.where(batch.on.any(1), total, 0)


class _Posterior(NamedTuple):
    forward: _Sweep
    backward: _Sweep
    ahead: Tensor
    """The log sum over each step's emissions and all that follows, less log Z."""
    marginals: Tensor


def _stacked(by_step: list[Tensor], reverse: bool) -> Tensor:
    """Return a sweep's entries as (B, T, K), in order of time."""
    return torch.stack(by_step[::-1], 1)[:, 1:] if reverse else torch.stack(by_step, 1)[:, :-1]


def posterior(batch: Chains) -> _Posterior:
    forward = _sweep(batch, batch.scores[START], batch.scores[TRANSITIONS:], False)
    backward = _sweep(batch, batch.scores[END], batch.scores[TRANSITIONS:].T, True)
    arriving, ahead = _stacked(forward.into, False), batch.x + _stacked(backward.into, True)
    ahead = ahead - _log_sum_exp(arriving + ahead, 2)[:, :, None]
    ahead = torch.where(batch.on[:, :, None], ahead, -math.inf)
    return _Posterior(forward, backward, ahead, (arriving + ahead).exp())


def _counts(batch: Chains, found: _Posterior, d_x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return packed counts, weighting the move from i to j into step t by left[t, i] + right[t, j].

    The start and end are counted from `d_x`, the marginals with their own weights.
    """
    moves, place = batch.scores[TRANSITIONS:], batch.on.cumsum(1)
    pairs = torch.zeros_like(moves)
    steps = found.forward.before, found.ahead.unbind(1), left.unbind(1), right.unbind(1)
    for source, target, i, j in zip(*steps, strict=False):
        probability = (source[:, :, None] + moves + target[:, None]).exp()
        pairs = pairs + (probability * (i[:, :, None] + j[:, None])).sum(0)
    ends = [(d_x * at[:, :, None]).sum((0, 1))[None] for at in (place == 1, place == place[:, -1:])]
    return torch.cat([*ends, pairs])


def _expected_sums(
    batch: Chains, sweep: _Sweep, values: Tensor, moves: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Return a path's expected sum of values so far, given its tag as in `into` and `before`."""
    into, before = [torch.zeros_like(sweep.into[0])], [torch.zeros_like(sweep.into[0])]
    steps = _steps(batch._replace(x=values))[:: -1 if reverse else 1]
    for (value, on), sources, total in zip(steps, sweep.before[1:], sweep.into[1:], strict=True):
        before.append(torch.where(on, into[-1] + value, before[-1]))
        total = torch.where(total == -math.inf, 0, total)
        shares = (sources[:, :, None] + moves - total[:, None]).exp()
        into.append((shares * before[-1][:, :, None]).sum(1))
    return _stacked(into, reverse), _stacked(before, reverse)


def marginals_gradients(batch: Chains, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of sum(marginals·gradient) for emissions and scores, in B·T·K memory.

    They are the covariances of each score's use with the sum of `gradient` along the path.
    """
    found, moves = posterior(batch), batch.scores[TRANSITIONS:]
    values = torch.where(batch.on[:, :, None], gradient, 0).to(batch.x.dtype)
    # A step's constant changes no covariance. These keep the sums small, and exact for sure tags.
    sure = found.marginals > SURE
    shares = torch.where(sure.any(2, keepdim=True), sure, found.marginals)
    values = values - (shares * values).sum(2, keepdim=True)
    past, left = _expected_sums(batch, found.forward, values, moves, False)
    future, _ = _expected_sums(batch, found.backward, values, moves.T, True)
    right = values + future - (found.marginals * values).sum((1, 2), keepdim=True)
    d_x = found.marginals * (past + right)
    d_x = torch.where(sure, -torch.where(sure, 0, d_x).sum(2, keepdim=True), d_x)
    return d_x, _counts(batch, found, d_x, left, right)


def _free_and_labelled(batch: Chains, tags: Tensor) -> Chains:
    """Return the batch followed by a copy that has only the paths that agree with the tags."""
    labels = tags.long()[:, :, None]
    numbers = torch.arange(batch.x.shape[2], device=tags.device)
    agrees = (labels == numbers) | (labels == UNKNOWN) | ~batch.on[:, :, None]
    x = torch.cat([batch.x, torch.where(agrees, batch.x, -math.inf)])
    return Chains(x, torch.cat([batch.on, batch.on]), batch.scores, 0.0)


def loss(batch: Chains, tags: Tensor) -> Tensor:
    free, labelled = log_partition(_free_and_labelled(batch, tags)).chunk(2)
    return free - labelled


def gradients(batch: Chains, tags: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted loss's gradients for emissions and packed scores, in B·T·K memory."""
    both = _free_and_labelled(batch, tags)
    found, nothing = posterior(both), torch.zeros_like(both.x)
    weights = torch.cat([weight, -weight])[:, None, None] + nothing
    d_x = found.marginals * weights
    free, labelled = d_x.chunk(2)
    return free + labelled, _counts(both, found, d_x, nothing, weights)


def _top(values: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return the n largest along the last axis, earliest first among equals, and their places."""
    if n == 1:
        largest, places = values.max(-1, keepdim=True)
        return largest, places
    ranked, places = values.sort(dim=-1, descending=True, stable=True)
    return ranked[..., :n], places[..., :n]


def n_best(batch: Chains, n: int) -> tuple[Tensor, Tensor]:
    """Return paths (n, B, T) and scores (n, B). A missing path is -1 with score -inf."""
    x, on, scores, offset = batch
    only_first = torch.where(torch.arange(n, device=x.device) == 0, 0, -math.inf)
    # Ways are (B, K, n); way j·n + r is the r-th best to tag j.
    into = (torch.zeros_like(x.sum(1)) + scores[START])[:, :, None] + only_first
    best, sources, steps = into, [torch.zeros_like(into, dtype=torch.long)], _steps(batch)
    for emission, exists in steps:
        best = torch.where(exists[:, :, None], into + emission[:, :, None], best)
        ways, source = _top((best[:, None] + scores[TRANSITIONS:].T[:, :, None]).flatten(2), n)
        into = torch.where(exists[:, :, None], ways, into)
        sources.append(torch.where(exists[:, :, None], source, sources[-1]))
    total, way = _top((best + scores[END][:, None]).flatten(1), n)
    total = torch.where(on.any(1, keepdim=True), total, only_first)
    path = [way]
    for (_, exists), source in zip(steps[::-1], sources[-2::-1], strict=True):
        path.append(torch.where(exists & total.isfinite(), way // n, -1))
        way = torch.where(exists, source.flatten(1).gather(1, way), way)
    return torch.stack(path[::-1], 2)[:, :, :-1].transpose(0, 1), total.T + offset


class _Padded:
    """The registry's packed arguments as a padded batch."""

    def __init__(self, emissions: Array, scores: Array, rows: Array, offsets: Array) -> None:
        lengths = np.diff(offsets)
        self.rows, self.on = rows, np.arange(lengths.max(initial=0)) < lengths[:, None]
        x = self.pad(emissions.astype(np.float64))
        self.batch = chains(x, torch.from_numpy(self.on), torch.tensor(scores))

    def pad(self, by_row: Array) -> Tensor:
        padded = np.zeros(self.on.shape + by_row.shape[1:], by_row.dtype)
        padded[self.on] = by_row[self.rows]
        return torch.from_numpy(padded)

    def unpad(self, padded: Tensor, by_row: Array, fill: int) -> None:
        by_row[:] = fill
        by_row[self.rows] = padded.numpy()[self.on]


@np.errstate(all="ignore")
def crf(*arguments: Array, out: tuple[Array, ...]) -> None:
    padded = _Padded(*arguments[:4])
    out[0][:] = loss(padded.batch, padded.pad(arguments[4])).clamp(min=0).numpy()


def crf_backward(*arguments: Array, out: tuple[Array, Array, Array]) -> None:
    crf(*arguments, out=out)
    padded = _Padded(*arguments[:4])
    d_x, d_scores = gradients(padded.batch, padded.pad(arguments[4]), torch.tensor(arguments[5]))
    padded.unpad(d_x, out[1], 0)
    out[2][:] = d_scores.numpy()


def crf_partition(*arguments: Array, out: tuple[Array, ...]) -> None:
    out[0][:] = log_partition(_Padded(*arguments).batch).numpy()


def crf_marginals(*arguments: Array, out: tuple[Array, Array]) -> None:
    crf_partition(*arguments, out=out)
    padded = _Padded(*arguments)
    padded.unpad(posterior(padded.batch).marginals, out[1], 0)


def crf_marginals_backward(*arguments: Array, out: tuple[Array, Array]) -> None:
    padded = _Padded(*arguments[:4])
    d_x, d_scores = marginals_gradients(padded.batch, padded.pad(arguments[4]))
    padded.unpad(d_x, out[0], 0)
    out[1][:] = d_scores.numpy()


def crf_n_best(*arguments: Array, out: tuple[Array, ...]) -> None:
    padded = _Padded(*arguments)
    paths, scores = n_best(padded.batch, len(out[0]))
    padded.unpad(paths.permute(1, 2, 0), out[0].T, -1)
    out[1][:] = scores.numpy()


def crf_decode(*arguments: Array, out: tuple[Array, Array]) -> None:
    crf_n_best(*arguments, out=tuple(result[None] for result in out))
