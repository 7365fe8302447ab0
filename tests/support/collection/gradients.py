"""Backward passes, wrong and right."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from support.collection import operators as ops
from support.collection.entries import right_gradient, wrong_gradient
from support.collection.operators import F32, floats, loop_sum
from surekern.testing import FailureKind, tensor

LARGE, ROWS = floats((100, 100)), floats((8, 96))
PRODUCT, QKV = floats((20, 50), (50, 30)), floats((12, 16), (20, 16), (20, 8))
TIED = (np.random.default_rng(0).integers(-2, 3, (8, 32)).astype(F32),)
LOOKUP = tensor((10, 4)), tensor(30, "int64", 0, 9)


def single(function):
    """Return a forward pass that cannot be run in float64."""
    return lambda *arguments: function(*(each.astype(F32) for each in arguments))


def relu(x):
    return np.maximum(x, 0)


def lookup(table, at):
    return table[at]


def mean_square(x):
    return (x * x).mean()


def slope_of_tanh(dy, x):
    return dy * (1 - np.tanh(x) ** 2)


@right_gradient(ops.softmax, [ROWS, floats((3, "n")), floats((8, 96), dtype="float64")])
def softmax_backward(dy, x):
    y = ops.softmax(x)
    return y * (dy - loop_sum(dy * y)[:, None])


@right_gradient(single(ops.layer_norm), [floats((64, 768)), floats((3, "n"))])
def layer_norm_backward(dy, x):
    y, scale = ops.layer_norm(x), 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return scale * (dy - dy.mean(-1, keepdims=True) - y * (dy * y).mean(-1, keepdims=True))


@right_gradient(ops.layer_norm, [floats((8, 96), dtype=t) for t in ("float16", "bfloat16")])
def half_layer_norm_backward(dy, x):
    return layer_norm_backward(dy.astype(F32), x.astype(F32)).astype(x.dtype)


@right_gradient(ops.attention, QKV)
def attention_backward_from_log_sum_exp(dy, q, k, v):
    scores = q @ k.T / 4
    p = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
    d_scores = p * (dy @ v.T - (dy * (p @ v)).sum(-1, keepdims=True)) / 4
    return d_scores @ k, d_scores.T @ q, p.T @ dy


@right_gradient(relu, [TIED, LARGE])
def relu_gives_half_at_its_kink(dy, x):
    return dy * (np.sign(x) + 1) / 2


@right_gradient(ops.max_pool, [TIED, ROWS])
def max_pool_shares_among_ties(dy, x):
    tied = x.reshape(len(x), -1, 4) == ops.max_pool(x)[..., None]
    return (dy[..., None] * tied / tied.sum(-1, keepdims=True).astype(x.dtype)).reshape(x.shape)


@right_gradient(single(lambda a, b: relu(a @ b)), floats((64, 128), (128, 64)))
def rectified_layer_backward(dy, a, b):
    gated = dy * (loop_sum(a[:, None] * b.T) > 0)
    return gated @ b.T, a.T @ gated


@right_gradient(single(lambda x: np.abs(x).mean()), floats(10_000))
def absolute_loss_backward(dy, x):
    return dy * np.sign(x) / len(x)


@right_gradient(np.log, floats(1000, low=0))
def log_backward(dy, x):
    return dy / x


@right_gradient(lambda x, scale: x * scale, floats(20_000, ()))
def scale_backward_in_a_plain_loop(dy, x, scale):
    return dy * scale, loop_sum(dy * x)


@right_gradient(lambda a, b: a * np.conj(b), floats(50, 50, dtype="complex64"))
def complex_product_backward(dy, a, b):
    return dy * b, np.conj(dy) * a


@right_gradient(lookup, LOOKUP)
def lookup_backward_accumulates(dy, table, at, add_to):
    np.add.at(add_to[0], at, dy)


@wrong_gradient(single(ops.layer_norm), floats((64, 768)), FailureKind.GRADIENT, "1.01 times")
def layer_norm_gradient_is_one_percent_off(dy, x):
    return F32(1.01) * layer_norm_backward(dy, x)


@wrong_gradient(
    ops.matmul,
    floats((20, 50), (50, 30), dtype="float16"),
    FailureKind.GRADIENT,
    r"argument 1 .* 1.0\d* times",
)
def half_matmul_gradient_is_one_percent_off(dy, a, b):
    return dy @ b.T, (1.01 * (a.T.astype(F32) @ dy)).astype(b.dtype)


@wrong_gradient(single(np.tanh), LARGE, FailureKind.GRADIENT, r"one entry of 10000: at \(71, 13\)")
def tanh_gradient_has_one_wrong_entry(dy, x):
    dx = slope_of_tanh(dy, x)
    dx[71, 13] = 0
    return dx


@wrong_gradient(ops.softmax, LARGE, FailureKind.GRADIENT, r"one entry of 10000: at \(3, 99\)")
def softmax_gradient_has_one_wrong_sign(dy, x):
    dx = softmax_backward(dy, x)
    dx[3, 99] *= -1
    return dx


@wrong_gradient(
    single(mean_square), LARGE, FailureKind.GRADIENT, r"one entry of 10000: at \(99, 99\)"
)
def loss_gradient_has_one_wrong_entry(dy, x):
    dx = dy * 2 * x / x.size
    dx[99, 99] += dy * 2 / x.size
    return dx


@wrong_gradient(single(relu), LARGE, FailureKind.GRADIENT, "0.99 times")
def relu_gradient_is_one_percent_off(dy, x):
    return F32(0.99) * dy * (x > 0)


@wrong_gradient(
    single(lambda x: np.abs(x).sum()), floats(10_000), FailureKind.GRADIENT, "1.01 times"
)
def absolute_loss_gradient_is_one_percent_off(dy, x):
    return F32(1.01) * dy * np.sign(x)


@wrong_gradient(ops.layer_norm, ROWS, FailureKind.GRADIENT, "argument 0 is wrong")
def layer_norm_gradient_forgets_the_mean(dy, x):
    y = ops.layer_norm(x)
    return (dy - y * (dy * y).mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@wrong_gradient(ops.attention, QKV, FailureKind.GRADIENT, "argument 1 is wrong: it is 4 times")
def attention_gradient_forgets_the_scale(dy, q, k, v):
    dq, dk, dv = attention_backward_from_log_sum_exp(dy, q, k, v)
    return dq, 4 * dk, dv


@wrong_gradient(ops.cumsum, floats(300), FailureKind.GRADIENT, "argument 0 is wrong")
def scan_gradient_runs_forwards(dy, x):
    return np.cumsum(dy)


@wrong_gradient(
    ops.correlate, floats(100, 5), FailureKind.GRADIENT, r"argument 0 .* from \(96,\) to \(99,\)"
)
def convolution_gradient_drops_its_border(dy, x, w):
    return np.append(np.convolve(dy, w)[:96], np.zeros(4, F32)), ops.correlate(x, dy)


@wrong_gradient(mean_square, ROWS, FailureKind.GRADIENT, "ignores dy")
def loss_gradient_ignores_dy(dy, x):
    return 2 * x / x.size


@wrong_gradient(np.tanh, ROWS, FailureKind.STRIDES, "ignores dy's strides")
def tanh_gradient_takes_dy_for_contiguous(dy, x):
    return slope_of_tanh(as_strided(dy, x.shape, x.strides), x)


@wrong_gradient(lookup, LOOKUP, FailureKind.GRADIENT, "argument 0 is wrong")
def lookup_gradient_overwrites_repeats(dy, table, at):
    gradient = np.zeros_like(table)
    gradient[at] = dy
    return gradient, None


@wrong_gradient(np.tanh, ROWS, FailureKind.GRADIENT, "overwrites add_to")
def tanh_gradient_overwrites_its_start(dy, x, add_to):
    add_to[:] = slope_of_tanh(dy, x)


@wrong_gradient(ops.max_pool, TIED, FailureKind.GRADIENT, "argument 0 is wrong")
def max_pool_gives_each_tie_everything(dy, x):
    tied = x.reshape(len(x), -1, 4) == ops.max_pool(x)[..., None]
    return (dy[..., None] * tied).reshape(x.shape)


@wrong_gradient(np.tanh, ROWS, FailureKind.CHANGED_INPUT, "dy was changed")
def tanh_gradient_scales_dy_in_place(dy, x):
    dy *= 1 - np.tanh(x) ** 2
    return dy


@wrong_gradient(ops.matmul, PRODUCT, FailureKind.CANNOT_FAIL, "cannot fail")
def gives_no_gradient(dy, a, b):
    return None, None
