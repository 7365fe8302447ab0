"""The CRF in plain NumPy and float64, one sequence at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Out: TypeAlias = tuple[Array, ...]

_quietly = np.errstate(all="ignore")


def _log_sum_exp(values: Array, axis: int | None = None) -> Any:
    top = values.max(axis, keepdims=True)
    top[top == -np.inf] = 0
    return np.log(np.exp(values - top).sum(axis)) + top.squeeze(axis)


def _sequences(
    emissions: Array, rows: Array, offsets: Array
) -> Iterator[tuple[int, Array, Array, float]]:
    """Yield each sequence's number, rows and emissions, and the offset taken out of those."""
    for b, (first, last) in enumerate(pairwise(offsets)):
        x = emissions[rows[first:last]].astype(np.float64)
        lowest = x.min(axis=1, where=x > -np.inf, initial=np.inf)
        nearest_zero = np.minimum(np.maximum(lowest, 0), x.max(axis=1))
        yield b, rows[first:last], x - nearest_zero[:, None], nearest_zero.sum()


def _normalised(log_weights: Array) -> Array:
    return log_weights - _log_sum_exp(log_weights)


def _forward_backward(x: Array, scores: Array) -> tuple[float, Array, Array]:
    """Return log Z and its gradients for x and for the scores."""
    counts, marginals = np.zeros(scores.shape), np.empty_like(x)
    if len(x) == 0:
        return 0.0, marginals, counts
    start, end, w = scores[0], scores[1], scores[2:]
    alpha, log_z, arriving = np.empty_like(x), 0.0, start
    for t in range(len(x)):
        log_z += _log_sum_exp(arriving + x[t])
        alpha[t] = _normalised(arriving + x[t])
        arriving = _log_sum_exp(alpha[t, :, None] + w, axis=0)
    beta = end
    for t in reversed(range(len(x))):
        marginals[t] = np.exp(_normalised(alpha[t] + beta))
        if t > 0:
            counts[2:] += np.exp(_normalised(alpha[t - 1, :, None] + w + x[t] + beta))
            beta = _normalised(_log_sum_exp(w + x[t] + beta, axis=1))
    counts[0], counts[1] = marginals[0], marginals[-1]
    return log_z + _log_sum_exp(alpha[-1] + end), marginals, counts


@_quietly
def crf_marginals(
    emissions: Array, scores: Array, rows: Array, offsets: Array, *, out: Out
) -> None:
    log_z, marginals = out
    marginals[:] = 0
    for b, steps, x, offset in _sequences(emissions, rows, offsets):
        log_z[b], marginals[steps], _ = _forward_backward(x, scores)
        log_z[b] += offset


def crf_partition(emissions: Array, *batch: Array, out: Out) -> None:
    crf_marginals(emissions, *batch, out=(*out, np.empty(emissions.shape)))


@_quietly
def crf_backward(
    emissions: Array,
    scores: Array,
    rows: Array,
    offsets: Array,
    tags: Array,
    weight: Array,
    *,
    out: Out,
) -> None:
    loss, d_emissions, d_scores = out
    d_emissions[:] = 0
    total = np.zeros(scores.shape)
    for b, steps, x, _ in _sequences(emissions, rows, offsets):
        labels = tags[steps, None]
        agrees = (labels < 0) | (labels == np.arange(x.shape[1]))
        free = _forward_backward(x, scores)
        labelled = _forward_backward(np.where(agrees, x, -np.inf), scores)
        loss[b] = np.maximum(free[0] - labelled[0], 0)
        d_emissions[steps] = weight[b] * (free[1] - labelled[1])
        total += weight[b] * (free[2] - labelled[2])
    d_scores[:] = total


def crf(
    emissions: Array, scores: Array, rows: Array, offsets: Array, tags: Array, *, out: Out
) -> None:
    unused, weight = (np.empty(emissions.shape), np.empty(scores.shape)), np.ones(len(offsets) - 1)
    crf_backward(emissions, scores, rows, offsets, tags, weight, out=(*out, *unused))


def _covariances(x: Array, scores: Array, g: Array) -> tuple[Array, Array]:
    """Return the covariances of a path's sum of g with its use of each emission and each score."""
    marginals, counts, w = _forward_backward(x, scores)[1], np.zeros(scores.shape), scores[2:]

    def moves(ahead: Array) -> Array:
        """Return the probability of each tag, given the previous one."""
        totals = _log_sum_exp(w + ahead, axis=1)
        return np.exp(w + ahead - np.where(totals == -np.inf, 0, totals)[:, None])

    # A step's constant changes no covariance. These keep the sums small, and exact for sure tags.
    sure = marginals > 0.75
    g = g - (np.where(sure.any(1, keepdims=True), sure, marginals) * g).sum(1, keepdims=True)
    # `future` is the mean of the later terms, given the tag, less the mean of them all.
    ahead, future = x + scores[1], np.zeros_like(x) - (marginals * g).sum()
    for t in reversed(range(1, len(x))):
        future[t - 1] = moves(ahead[t]) @ (g[t] + future[t])
        ahead[t - 1] = x[t - 1] + _normalised(_log_sum_exp(w + ahead[t], axis=1))
    past = marginals * g
    for t in range(1, len(x)):
        step = moves(ahead[t])
        counts[2:] += step * (past[t - 1, :, None] + np.outer(marginals[t - 1], g[t] + future[t]))
        past[t] += past[t - 1] @ step
    d_x = past + marginals * future
    # A step's entries sum to 0, which gives a sure tag's without cancellation.
    d_x = np.where(sure, -np.where(sure, 0, d_x).sum(1, keepdims=True), d_x)
    counts[0], counts[1] = d_x[:1].sum(0), d_x[-1:].sum(0)
    return d_x, counts


@_quietly
def crf_marginals_backward(
    emissions: Array, scores: Array, rows: Array, offsets: Array, gradient: Array, *, out: Out
) -> None:
    (d_emissions, d_scores), total = out, np.zeros(scores.shape)
    d_emissions[:] = 0
    for _, steps, x, _ in _sequences(emissions, rows, offsets):
        d_emissions[steps], counts = _covariances(x, scores, gradient[steps].astype(np.float64))
        total += counts
    d_scores[:] = total


def _best_paths(x: Array, scores: Array, n: int) -> tuple[Array, Array]:
    """Return the n best scores and their paths, keeping the n best ways to reach each tag."""
    if len(x) == 0:
        return np.zeros(1), np.zeros((1, 0))
    best, ways = (scores[0] + x[0])[:, None], []
    for emission in x[1:]:
        arriving = (best + scores[2:].T[:, :, None]).reshape(len(emission), -1)
        order = np.argsort(-arriving, axis=1, kind="stable")[:, :n]
        ways.append(np.divmod(order, best.shape[1]))
        best = np.take_along_axis(arriving, order, axis=1) + emission[:, None]
    totals = (best + scores[1][:, None]).ravel()
    order = np.argsort(-totals, kind="stable")[: min(n, np.sum(totals > -np.inf))]
    tag, rank = np.divmod(order, best.shape[1])
    path = [tag]
    for previous_tag, previous_rank in reversed(ways):
        tag, rank = previous_tag[tag, rank], previous_rank[tag, rank]
        path.append(tag)
    return totals[order], np.stack(path[::-1], axis=1)


@_quietly
def crf_n_best(emissions: Array, scores: Array, rows: Array, offsets: Array, *, out: Out) -> None:
    tags, score = out
    tags[:], score[:] = -1, -np.inf
    for b, steps, x, offset in _sequences(emissions, rows, offsets):
        if (x < np.inf).all():
            totals, paths = _best_paths(x, scores, len(tags))
            score[: len(totals), b], tags[: len(totals), steps] = totals + offset, paths


def crf_decode(*batch: Array, out: Out) -> None:
    crf_n_best(*batch, out=tuple(result[None] for result in out))
