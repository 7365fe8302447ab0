"""The GELU activation, x·Φ(x), on vectors."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from surekern.cpu.compiler import helper
from surekern.cpu.maths import exp
from surekern.cpu.types import Vector
from surekern.cpu.vector import maximum, polynomial, where

_KNEE = 5.0


def _tail_series(info: Any) -> list[float]:
    """Fit Φ(-z)·exp(z²/2) / t in 2t - 1, where t = knee / (knee + z), until exp(-z²/2) is tiny."""
    least = _KNEE / (_KNEE + math.sqrt(-2 * math.log(info.tiny)) - 0.5)
    nodes = least + (1 - least) * (chebyshev.chebpts1(200) + 1) / 2
    # With 24 bits, a node's square is exact.
    halves = (_KNEE * (1 / nodes - 1) * math.sqrt(0.5)).astype(np.float32).astype(np.float64)
    t = _KNEE / (_KNEE + halves * math.sqrt(2))
    values = np.array([math.erfc(h) * math.exp(h * h) / 2 for h in halves]) / t
    series = np.zeros(10 if info.bits == 32 else 23)
    # The second round fits what the first one's rounding left.
    for _ in range(2):
        rest = values - np.polynomial.polynomial.polyval(2 * t - 1, series)
        series += chebyshev.cheb2poly(chebyshev.chebfit(2 * t - 1, rest, len(series) - 1))
    return series.tolist()


_TAIL_SERIES = polynomial(_tail_series)


@helper
def gelu(x: Vector) -> Vector:
    """x·Φ(x), within 16 + x² ULP. Below -13 in float32, or -37 in float64, it may be 0."""
    t = _KNEE / (maximum(0 - x, x) + _KNEE)
    tail = _TAIL_SERIES(t + t - 1) * t * exp(x * x * -0.5)
    return x * where(x < 0, tail, 1 - tail)
