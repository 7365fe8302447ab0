"""The references, which work in whatever type they are given, and what kernels share."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from surekern.testing import tensor

F32 = np.float32


def floats(*shapes, dtype="float32", **limits):
    return tuple(tensor(shape, dtype, **limits) for shape in shapes)


def loop_sum(x):
    """Add along the last axis, one term after another."""
    return np.cumsum(x, axis=-1, dtype=x.dtype)[..., -1]


def keep_bits(x, bits):
    """Round float32 to so many bits after the point."""
    drop = 23 - bits
    return ((np.array(x).view(np.uint32) + (1 << drop - 1)) >> drop << drop).view(F32)


def triple(x):
    return 3 * x


def total(x):
    return x.sum(-1)


def row_max(x):
    return x.max(-1)


def variance(x):
    return x.var(-1)


def matmul(a, b):
    return a @ b


def wide_matmul(a, b):
    return a.astype(np.int64) @ b.astype(np.int64)


def cumsum(x):
    return np.cumsum(x, -1)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def gelu(x):
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def correlate(x, w):
    return sliding_window_view(x, len(w)) @ w


def correlate_2d(x, w):
    return np.einsum("chwij,cij->hw", sliding_window_view(x, w.shape[1:], (1, 2)), w)


def attention(q, k, v):
    return softmax(q @ k.T / math.sqrt(q.shape[-1])) @ v


def causal_attention(q, k, v):
    scores = q @ k.T / math.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(len(q), dtype=bool), scores, -np.inf)) @ v


def max_pool(x):
    return x.reshape(len(x), -1, 4).max(-1)


def flash_attention(q, k, v, rescale=True, stored=None):
    q, k, v = (each.astype(F32) for each in (q, k, v))
    top, weight = np.full((len(q), 1), -np.inf, F32), np.zeros((len(q), 1), F32)
    y = np.zeros((len(q), v.shape[1]), F32)
    for i in range(0, len(k), 16):
        scores = q @ k[i : i + 16].T * F32(1.4426950408889634 / math.sqrt(q.shape[1]))
        higher = np.maximum(top, scores.max(-1, keepdims=True))
        fade, p = np.exp2(top - higher), np.exp2(scores - higher)
        weight = weight * fade + p.sum(-1, keepdims=True)
        y = y * (fade if rescale else 1) + p.astype(stored or F32).astype(F32) @ v[i : i + 16]
        top = higher
    return (y / weight).astype(stored or F32)


def polynomial_exp(x, degree):
    x = np.clip(x, -104, 89)
    k = np.rint(x * F32(1.442695))
    r = x - k * F32(0.693359375) + k * F32(2.12194440e-4)
    y = np.zeros_like(x)
    for power in range(degree, -1, -1):
        y = y * r + F32(1 / math.factorial(power))
    return np.ldexp(y, k.astype(np.int32))
