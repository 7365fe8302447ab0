"""Right kernels that do not compute as their references do."""

import numba
import numpy as np

from support.collection import operators as ops
from support.collection.entries import right
from support.collection.operators import F32, floats, loop_sum
from surekern.testing import inout, sweep, tensor

ROWS = floats((8, 200))
QKV = (24, 16), (70, 16), (70, 8)


@right(ops.total, [floats((4, 11_565)), floats(100_000, low=0, high=1), floats((3, "n"))])
def sum_in_a_plain_loop(x):
    return loop_sum(x)


@right(ops.total, [(np.full(10_000, 0.1, F32),), floats(30_000, low=0.1, high=0.1001)])
def sum_of_a_constant(x):
    return loop_sum(x)


@right(ops.total, [floats((4, 3000)), floats(20_000)])
def sum_from_the_smallest(x):
    return loop_sum(np.sort(x))


@right(ops.total, floats(5000))
@numba.njit
def kahan_sum(x):
    total = lost = F32(0)
    for term in x:
        new = total + (term - lost)
        total, lost = new, (new - total) - (term - lost)
    return total


@right(ops.total, floats((4, 2000)))
def sum_in_a_new_order_each_time(x):
    return loop_sum(x[:, np.random.default_rng().permutation(x.shape[1])])


@right(lambda a, b: (a - b).sum(-1), floats((4, 1000), (4, 1000), low=99, high=101))
def difference_of_large_sums(a, b):
    return loop_sum(a) - loop_sum(b)


_steps = np.random.default_rng(0).normal(0, 1e4, 500).astype(F32)


@right(ops.total, [(np.concatenate([_steps, [F32(1)], -_steps]),), floats(10)])
def sum_that_almost_cancels(x):
    return loop_sum(x)


@right(ops.matmul, floats((8, 4096), (4096, 8)))
def matmul_split_along_k(a, b):
    return sum(a[:, i : i + 100] @ b[i : i + 100] for i in range(0, len(b), 100))


@right(ops.matmul, [floats((4, 11_565), (11_565, 4)), floats(("m", sweep("k", 4)), ("k", "n"))])
def matmul_in_a_plain_loop(a, b):
    return loop_sum(a[:, None] * b.T)


@right(ops.matmul, floats((32, 32), (32, 32)))
def strassen_matmul(x, y):
    (a, b), (c, d), (e, f), (g, h) = (np.hsplit(r, 2) for m in (x, y) for r in np.vsplit(m, 2))
    p = [(a + d) @ (e + h), (c + d) @ e, a @ (f - h), d @ (g - e), (a + b) @ h]
    p += [(c - a) @ (e + f), (b - d) @ (g + h)]
    top, bottom = [p[0] + p[3] - p[4] + p[6], p[2] + p[4]], [p[1] + p[3], p[0] - p[1] + p[2] + p[5]]
    return np.block([top, bottom])


@right(ops.matmul, [floats((8, 2048), (2048, 8), dtype=t) for t in ("float16", "bfloat16")])
def half_matmul_with_wide_sums(a, b):
    return (a.astype(F32) @ b.astype(F32)).astype(a.dtype)


@right(lambda a, b: (a * b).sum(-1), floats((8, 3000), (8, 3000), dtype="float16"))
def half_products_with_wide_sums(a, b):
    return (a * b).sum(-1, dtype=F32)


@right(ops.wide_matmul, (tensor((8, 300), "uint8"), tensor((300, 8), "int8")))
def byte_matmul_with_a_zero_point(a, b):
    return (a.astype(np.int32) - 128) @ b + 128 * b.sum(0, dtype=np.int32)


@right(
    lambda x, scale: np.clip(np.rint(x * scale), -128, 127).astype(np.int8),
    [(tensor(20_000, "int32", -3000, 3000), 0.035), (tensor(20_000), 33.3)],
)
def quantiser_in_single_precision(x, scale):
    return np.clip(np.rint(x.astype(F32) * F32(scale)), -128, 127).astype(np.int8)


@right(ops.softmax, floats((3, sweep("n", 100))))
@numba.njit
def online_softmax(x, out):
    for row in range(len(x)):
        top, total = F32(-np.inf), F32(0)
        for value in x[row]:
            higher = max(top, value)
            top, total = higher, total * np.exp(top - higher) + np.exp(value - higher)
        for i, value in enumerate(x[row]):
            out[row, i] = np.exp(value - top) / total


@right(ops.softmax, [floats((2, 50_000)), floats((2, 50_000), low=-10, high=10)])
def long_softmax_in_a_plain_loop(x):
    e = ops.polynomial_exp(x - x.max(-1, keepdims=True), 7)
    return e * (1 / loop_sum(e))[:, None]


@right(ops.softmax, [ROWS, floats((50, 3))])
def softmax_from_log_sum_exp(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


@right(ops.softmax, floats((8, 200), dtype="float16"))
def softmax_all_in_half(x):
    return ops.softmax(x)


@right(lambda x: ops.log_softmax(x.astype(float)), [ROWS, floats((50, 2))])
def log_softmax_subtracts_last(x):
    top = x.max(-1, keepdims=True)
    return x - (top + np.log(loop_sum(np.exp(x - top)))[:, None])


@right(ops.layer_norm, [floats((4, 4096)), floats((3, "n"))])
@numba.njit
def welford_layer_norm(x, out):
    for row in range(len(x)):
        mean = squares = F32(0)
        for i, value in enumerate(x[row]):
            step = value - mean
            mean += step / F32(i + 1)
            squares += step * (value - mean)
        for i, value in enumerate(x[row]):
            out[row, i] = (value - mean) / np.sqrt(squares / F32(x.shape[1]) + F32(1e-5))


@right(ops.layer_norm, [floats((4, 8192)), (np.full((2, 99), 0.7, F32),)])
def layer_norm_as_one_multiply_add(x):
    mean = loop_sum(x * F32(1 / x.shape[1]))[:, None]
    scale = 1 / np.sqrt(loop_sum((x - mean) ** 2)[:, None] / x.shape[1] + F32(1e-5))
    return x * scale - mean * scale


@right(ops.layer_norm, floats((8, 768), dtype="bfloat16"))
def bfloat16_layer_norm(x):
    return ops.layer_norm(x.astype(F32)).astype(x.dtype)


@right(ops.cumsum, floats((2, 5000)))
def scan_by_doubling(x):
    y = x.copy()
    for k in range(13):
        y[:, 2**k :] = y[:, 2**k :] + y[:, : -(2**k)]
    return y


@right(ops.correlate, [floats(4000, 129), floats(sweep("n", 8) + 4, 5), floats(99, 9, dtype="f8")])
def convolution_by_fft(x, w):
    spectrum = np.fft.rfft(x, 4096) * np.conj(np.fft.rfft(w, 4096))
    return np.fft.irfft(spectrum)[: len(x) - len(w) + 1]


def _winograd_matrices():
    """Return F(4, 3)'s transforms, from interpolation at 0, ±1, ±2 and infinity."""

    def powers(count):
        return np.vstack([np.vander([0.0, 1, -1, 2, -2], count, True), np.eye(count)[-1]])

    return [m.astype(F32) for m in (powers(4).T, powers(3), np.linalg.inv(powers(6)).T)]


@right(ops.correlate_2d, [floats((c, 34, 34), (c, 3, 3)) for c in (1, 16)])
def winograd_convolution(x, w):
    back, of_weights, of_data = _winograd_matrices()
    tiles = np.lib.stride_tricks.sliding_window_view(x, (6, 6), (1, 2))[:, ::4, ::4]
    products = (of_data @ tiles @ of_data.T) * (of_weights @ w @ of_weights.T)[:, None, None]
    return (back @ products.sum(0) @ back.T).transpose(0, 2, 1, 3).reshape(32, 32)


@right(ops.attention, floats(*QKV))
def flash_attention(q, k, v):
    return ops.flash_attention(q, k, v)


@right(ops.attention, [floats(*QKV, dtype=t) for t in ("float16", "bfloat16")])
def half_flash_attention(q, k, v):
    return ops.flash_attention(q, k, v, stored=q.dtype)


@right(np.exp, [floats(10_000), floats(10_000, low=-80, high=80)])
def polynomial_exp(x):
    return ops.polynomial_exp(x, 6)


@right(np.tanh, floats("n"))
def tanh_through_exp(x):
    return 1 - 2 / (np.exp(2 * x) + 1)


@right(ops.gelu, [floats(3000), floats(1)])
def gelu_with_a_polynomial_erf(x):
    t = 1 / (1 + F32(0.3275911 * 0.5**0.5) * np.abs(x))
    terms = F32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0])
    return x * (1 + np.sign(x) * (1 - np.polyval(terms, t) * np.exp(-x * x / 2))) / 2


@right(lambda x: 1 / np.sqrt(x), [floats(1000, low=0), floats(1000, low=1e-6, high=1e6)])
def inverse_root_by_newton(x):
    y = (0x5F3759DF - (x.view(np.int32) >> 1)).view(F32)
    for _ in range(3):
        y = y * (1.5 - x * y * y / 2)
    return y


@right(lambda a, b: (a @ b).argmax(-1), floats((2000, 30), (30, 10), dtype="float16"))
def argmax_of_rounded_scores(a, b):
    return (a.astype(F32) @ b.astype(F32)).astype(a.dtype).argmax(-1)


@right(lambda x: np.floor(x / 0.1), floats(50_000))
def floor_by_a_reciprocal(x):
    return np.floor(x * 10)


@right(lambda x: np.argsort(x, kind="stable"), floats(5000))
def argsort_by_lexsort(x):
    return np.lexsort((np.arange(len(x)), x))


@right(lambda a, b: a * b, floats(500, 500, dtype="complex64"))
def complex_product_with_three_multiplies(a, b):
    shared = b.real * (a.real + a.imag)
    return shared - a.imag * (b.real + b.imag) + 1j * (shared + a.real * (b.imag - b.real))


@right(lambda table, at: table[at].sum(0), (tensor((10, 8)), tensor(5000, "int64", 0, 9)))
def embedding_bag_in_a_plain_loop(table, at):
    return loop_sum(table[at].T)


def running_mean(x, mean):
    mean[:] = 0.9 * mean + 0.1 * x.mean(0)


@right(running_mean, [(tensor((n, 8)), inout(tensor(8))) for n in (1, 500)])
def running_mean_by_its_step(x, mean):
    mean += F32(0.1) * (x.mean(0) - mean)


def rotated(x, positions, real=np.float64):
    angles = positions[:, None].astype(real) * 1e4 ** -np.linspace(0, 1, x.shape[1], dtype=real)
    return x * np.cos(angles)


@right(rotated, (tensor((32, 16)), tensor(32, "int32", 0, 2047)))
def rotary_angles_in_single_precision(x, positions):
    return rotated(x, positions, F32)


@right(lambda x: np.rint(x.astype(int) * 0.007).astype(np.int32), floats(50_000, dtype="int16"))
def requantiser_with_a_single_precision_scale(x):
    return np.rint(x.astype(F32) * F32(0.007)).astype(np.int32)


@right(lambda x: np.rint(x / 0.3) * 0.3, floats(20_000))
def fake_quantiser_with_rounded_constants(x):
    return np.rint(x * F32(1 / 0.3)) * F32(0.3)


@right(lambda v, decay: v / (1 - decay), (tensor(500), 0.999))
def bias_correction_rounds_its_decay(v, decay):
    return v / (1 - F32(decay))


@right(lambda x: np.argsort(-x, kind="stable")[:, :5], ROWS)
def top_five_with_ties_in_another_order(x):
    return np.argsort(x, kind="stable")[:, :-6:-1]


@right(lambda x: x, floats(1000))
def narrows_to_half(x):
    return x.astype(np.float16)


@right(ops.triple, [floats(0), floats((3, 0)), floats(()), floats(5)], strided=True)
def takes_empty_and_scalar_arrays(x, out):
    out[...] = x + x + x
