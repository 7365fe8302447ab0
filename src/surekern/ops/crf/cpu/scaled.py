"""What the two kernels on rescaled probabilities share: their formulas and error bound.

Both work on E = exp(x - max x) and M = exp(w - max w). After each step the state is multiplied by
the power of two that brings its sum into [1, 2), which is exact and needs no logarithm.

    forward     u[t] = p[t]·E[t]     p[t+1] = (u[t] @ M)·scale
    backward    v[t] = q[t]·E[t]     q[t-1] = (M @ v[t] + floor)·scale
    marginals   u[t]·q[t] / z[t]     z[t] = sum u[t]·q[t]

Underflow, in E, in M or in a product, takes less than floor = 8·K·tiny from an entry of u @ M or
M @ v. Adding the floor makes q an upper bound, so a state that the forward pass lost cannot hide
from it. The share of Z that either pass has wrong at step t is then at most 2·floor / z[t]. A
sequence is trusted if these sum to under eps/4. Without a backward pass it is trusted if the floor
is as small beside every entry of every u @ M. A doubtful sequence gets NaN for log Z.
"""

import math

import numpy as np

from surekern.cpu.compiler import helper
from surekern.cpu.maths import EPSILON, TINY, exp, inverse_power_of_two, log
from surekern.cpu.types import Vector
from surekern.cpu.vector import widen
from surekern.ops.crf import END, START, TRANSITIONS
from surekern.ops.crf.cpu.batch import Batch, largest

_LN2 = math.log(2)


@helper
def largest_scores(batch: Batch) -> tuple[float, float, float]:
    scores, tags = batch.scores, batch.num_tags
    return (
        largest(scores, START * tags, tags)[0],
        largest(scores, END * tags, tags)[0],
        largest(scores, TRANSITIONS * tags, tags * tags)[0],
    )


@helper
def factor(score: Vector, top: float) -> Vector:
    return exp(score - top)


@helper
def floor_of(batch: Batch) -> float:
    return 8 * batch.num_tags * TINY(batch.scores)


@helper
def scale_for(total: Vector, floor: Vector) -> Vector:
    return inverse_power_of_two(total + floor)


@helper
def least_trusted(batch: Batch, steps: int, weight: float) -> float:
    """The smallest z that passes. A huge weight raises it, or weight / z could overflow."""
    return 16 * steps * floor_of(batch) / EPSILON(batch.scores) * max(1.0, abs(weight) / 2**20)


@helper
def log_partition(
    z: Vector, doublings: Vector, shift: Vector, steps: Vector, tops: tuple[float, ...]
) -> Vector:
    """Undo the scales and shifts of a forward pass whose paths summed to z.

    The doublings, shift and steps are float64 vectors, or numbers for all lanes.
    """
    shifts = shift + (steps - 1) * np.float64(tops[TRANSITIONS]) + tops[START] + tops[END]
    return shifts + (log(widen(z)) - doublings * _LN2)
