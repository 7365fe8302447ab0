"""Batch norm in plain NumPy and float64."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def _along(values: Array | None, x: Array, absent: float = 0.0) -> Any:
    """Return per-channel values that broadcast against x."""
    if values is None:
        return absent
    return values.astype(np.float64).reshape((-1,) + (1,) * (x.ndim - 2))


def _masked(values: Array, mask: Array | None) -> Array:
    return values if mask is None else np.where(mask[:, None], values, 0)


def _total(values: Array, mask: Array | None) -> Array:
    # Only along a contiguous axis does NumPy add in pairs, which keeps long sums accurate.
    rows = np.moveaxis(_masked(values, mask), 1, 0)
    return np.ascontiguousarray(rows).sum(axis=tuple(range(1, values.ndim)))


def _mix(share: Any, a: Any, b: Any) -> Array:
    return np.where(share == 0, 0, share * a) + np.where(share == 1, 0, (1 - share) * b)


def _moments(x: Array, mask: Array | None) -> tuple[Array, Array, Array]:
    m = _total(np.ones(x.shape), mask)
    mu = _total(x, mask) / m
    mu += _total(x - _along(mu, x), mask) / m
    return mu, _total((x - _along(mu, x)) ** 2, mask) / m, m


@np.errstate(all="ignore")
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_spread: Array | None,
    batches: Array | None,
    mask: Array | None,
    residual: Array | None,
    momentum: float,
    blend: float,
    eps: float,
    inverse: bool,
    relu: bool,
    moments: Array | None,
    *,
    out: tuple[Array | None, Array | None],
) -> None:
    largest = np.finfo(np.float64 if x.dtype == np.float64 else np.float32).max
    x, zeros = x.astype(np.float64), np.zeros(x.shape[1])
    mean = zeros if running_mean is None else running_mean.astype(np.float64)
    spread = zeros if running_spread is None else running_spread.astype(np.float64)
    if momentum == 0 and blend == 1:
        saved = np.array([mean, spread if inverse else (spread + eps) ** -0.5, mean, *[zeros] * 4])
    else:
        mu, v, m = _moments(x, mask) if moments is None else moments
        s, unbiased = (v + eps) ** -0.5, v * m / np.maximum(m - 1, 1)
        finite = (np.abs(mu) <= largest) & (unbiased <= largest)
        step = np.where(finite & (m >= 2), momentum, 0)
        mean, spread = _mix(step, mu, mean), _mix(step, s if inverse else unbiased, spread)
        if running_mean is not None and running_spread is not None:
            running_mean[...], running_spread[...] = mean, spread
        if batches is not None:
            batches += (m[:1] >= 2).sum()

        r = spread if inverse else (spread + eps) ** -0.5
        inv_std, c = _mix(blend, r, s), _mix(blend, step, 1)
        through_r = _mix(step, s**3 / m if inverse else r**3 / (m - 1), 0)
        slope = np.where(inv_std == 0, 0, _mix(blend, through_r, s**3 / m) / inv_std)
        saved = np.array([_mix(blend, mean, mu), inv_std, mu, v, m, c / m, slope])
        saved = np.where(m == 0, 0, np.where(finite, saved, np.nan))
        saved[4] = m

    if out[0] is not None:
        y = _along(weight, x, 1) * (x - _along(saved[0], x)) * _along(saved[1], x) + _along(bias, x)
        y = y if residual is None else y + residual.astype(np.float64)
        out[0][...] = _masked(np.where(y < 0, 0, y) if relu else y, mask)
    if out[1] is not None:
        out[1][...] = saved


@np.errstate(all="ignore")
def batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    saved: Array,
    mask: Array | None,
    y: Array | None,
    add_to: Array | None,
    training: bool,
    totals: Array | None,
    *,
    out: tuple[Array | None, ...],
) -> None:
    mean, inv_std, mu, _, _, share, slope = (_along(row, x) for row in saved)
    x, g = x.astype(np.float64), dy.astype(np.float64)
    g = _masked(g if y is None else np.where(y <= 0, 0, g), mask)
    sums = _total(g * (x - mean) * inv_std, mask), _total(g, mask)
    d_weight, d_bias = (_along(each, x) for each in (sums if totals is None else totals))
    dx = inv_std * (g - share * d_bias) - slope * d_weight * (x - mu) if training else inv_std * g
    dx = _masked(_along(weight, x, 1) * dx, mask)
    dx = dx if add_to is None else dx + add_to.astype(np.float64)
    for buffer, result in zip(out, (dx, *sums, g), strict=True):
        if buffer is not None:
            buffer[...] = result
