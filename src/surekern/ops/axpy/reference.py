"""Axpy in plain NumPy and float64."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def _per_channel(scale: Array, x: Array) -> Array:
    return scale.astype(np.float64).reshape(scale.shape + (1,) * (x.ndim - 2))


@np.errstate(all="ignore")
def axpy(scale: Array, x: Array, bias: Array, *, out: tuple[Array]) -> None:
    out[0][...] = _per_channel(scale, x) * x + bias


@np.errstate(all="ignore")
def axpy_backward(dy: Array, scale: Array, x: Array, *, out: tuple[Array, Array]) -> None:
    out[0][...] = (dy.astype(np.float64) * x).sum(axis=tuple(range(2, x.ndim)))
    out[1][...] = _per_channel(scale, x) * dy
