"""Parameters and running values that have x's half type, on their way to and from the kernels."""

import math

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.memory import load, store
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import first_true, lanes_of, maximum, where


@kernel
def widen_rows(
    weight: In[Stored], bias: In[Stored], mean: In[Stored], var: In[Stored], rows: Out[Real]
) -> None:
    """Fill (4, C) rows, but for those that are empty."""
    channels = len(rows) // 4
    for row in range(4):
        values = (weight, bias, mean, var)[row]
        for c in range(0, len(values), lanes_of(rows)):
            store(rows, row * channels + c, load(values, c, channels - c), channels - c)


@kernel
def narrow_running(rows: In[Real], mean: Out[Stored], var: Out[Stored]) -> bool:
    """Copy the last two rows back. A channel whose values would overflow keeps its old ones.

    Say whether there is one.
    """
    channels, lanes, overflows = len(mean), lanes_of(rows), False
    for c in range(0, channels, lanes):
        count = channels - c
        old = load(mean, c, count), load(var, c, count)
        new = load(rows, 2 * channels + c, count), load(rows, 3 * channels + c, count)
        store(mean, c, new[0], count)
        store(var, c, new[1], count)
        lost = _is_lost(new[0], load(mean, c, count)) | _is_lost(new[1], load(var, c, count))
        if first_true(lost) < lanes:
            store(mean, c, where(lost, old[0], new[0]), count)
            store(var, c, where(lost, old[1], new[1]), count)
            overflows = True
    return overflows


@helper
def _is_lost(exact: Vector, rounded: Vector) -> Vector:
    return (maximum(exact, 0 - exact) < math.inf) & (maximum(rounded, 0 - rounded) == math.inf)
