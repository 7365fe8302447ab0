"""Kernels that compute the wrong thing, and tests that cannot fail."""

import ml_dtypes
import numpy as np

from support.collection import operators as ops
from support.collection.entries import WRONG_OR_PRECISION, wrong
from support.collection.operators import F32, floats, keep_bits, loop_sum
from surekern.testing import FailureKind, sweep, tensor

ROWS = floats((8, 200))
QKV = floats((24, 16), (40, 16), (40, 8))
BYTES = tensor((8, 64), "uint8"), tensor((64, 8), "int8")


@wrong(
    ops.matmul,
    floats((5, sweep("k", 16)), ("k", 6)),
    FailureKind.WRONG,
    "passes for k = 16, 32, 64",
)
def matmul_drops_its_tail(a, b):
    whole = len(b) // 16 * 16
    return a[:, :whole] @ b[:whole]


@wrong(ops.softmax, floats((3, sweep("n", 8))), FailureKind.WRONG, "passes for n = 8, 16, 32")
def softmax_pads_with_zeros(x):
    return ops.softmax(np.pad(x, ((0, 0), (0, -x.shape[1] % 8))))[:, : x.shape[1]]


@wrong(ops.cumsum, floats((3, sweep("n", 16))), FailureKind.WRONG, "only the last 47 columns")
def scan_carries_only_one_block(x):
    y = np.concatenate([np.cumsum(x[:, i : i + 16], -1) for i in range(0, x.shape[1], 16)], -1)
    return y + np.repeat(np.pad(y[:, 15::16], ((0, 0), (1, 0))), 16, -1)[:, : x.shape[1]]


@wrong(ops.correlate, floats(100, 5), FailureKind.WRONG, "only the last element")
def convolution_repeats_its_last_sample(x, w):
    return ops.correlate(np.append(x[:-1], x[-2]), w)


@wrong(
    ops.causal_attention,
    floats((24, 16), (24, 16), (24, 8)),
    FailureKind.WRONG,
    "only the first 23 rows",
)
def attention_sees_one_step_ahead(q, k, v):
    return ops.softmax(np.where(np.tri(24, k=1, dtype=bool), q @ k.T / 4, -np.inf)) @ v


@wrong(ops.attention, QKV, FailureKind.WRONG, "output 0 is wrong")
def flash_attention_forgets_to_rescale(q, k, v):
    return ops.flash_attention(q, k, v, rescale=False)


@wrong(ops.total, floats(20_000), FailureKind.WRONG, "output 0 is wrong")
def sum_drops_one_term(x):
    return np.delete(x, 12_345).sum()


@wrong(ops.total, floats(50_000, low=1, high=2), FailureKind.WRONG, "dropped or repeated term")
def positive_sum_repeats_one_term(x):
    return x.sum() + x[777]


@wrong(
    lambda x: x.max() + np.log(np.exp(x - x.max()).sum()),
    floats(10_000),
    FailureKind.WRONG,
    "drop|is wrong",
)
def log_sum_exp_drops_one_term(x):
    return np.logaddexp.reduce(np.delete(x, 4321).astype(float)).astype(F32)


@wrong(np.mean, floats(20_000, low=0, high=1), FailureKind.WRONG, "drop")
def mean_drops_one_term(x):
    return x[1:].sum() / F32(len(x))


@wrong(ops.total, floats((4, 30_000), low=1, high=2), FailureKind.PRECISION, "rounds argument 0")
def sum_far_from_zero_rounds_to_ten_bits(x):
    return keep_bits(x, 10).sum(-1)


@wrong(ops.row_max, floats((4, 4097)), FailureKind.WRONG, "drops it|dropped")
def maximum_drops_its_last_element(x):
    return x[:, :-1].max(-1)


@wrong(np.rint, floats(1000), FailureKind.BIASED, "rounds halves up")
def rounds_by_adding_a_half(x):
    return np.floor(x + F32(0.5))


@wrong(
    ops.matmul, floats((32, 64), (64, 32), dtype="bfloat16"), FailureKind.BIASED, r"1.0\d* times"
)
def bfloat16_matmul_is_one_percent_off(a, b):
    return (F32(1.01) * (a.astype(F32) @ b.astype(F32))).astype(a.dtype)


@wrong(
    ops.matmul, (tensor((4, 256)), tensor((256, 8), "bfloat16")), FailureKind.PRECISION, "precision"
)
def rounds_activations_to_its_weights_type(x, w):
    return x.astype(w.dtype).astype(F32) @ w.astype(F32)


@wrong(
    lambda x: np.linalg.norm(x.astype(float), axis=-1),
    floats((4, 64), dtype="float16"),
    FailureKind.WRONG,
    "inf",
)
def half_norm_squares_in_half(x):
    return np.sqrt((x * x).sum(-1, dtype=F32)).astype(x.dtype)


@wrong(np.exp, floats(1000), FailureKind.WRONG, "wider range")
def exp_clamps_too_early(x):
    return np.exp(np.clip(x, -30, 30))


@wrong(
    ops.matmul,
    floats((4, 4096), (4096, 4), dtype="bfloat16"),
    WRONG_OR_PRECISION,
    "dropped or repeated term|wrong",
)
def bfloat16_matmul_drops_one_term(a, b):
    return (a[:, 1:].astype(F32) @ b[1:].astype(F32)).astype(a.dtype)


@wrong(ops.matmul, floats((8, 11_565), (11_565, 8)), FailureKind.PRECISION, "loses precision")
def matmul_rounds_to_ten_bits(a, b):
    return keep_bits(a, 10) @ keep_bits(b, 10)


_given = np.random.default_rng(0).standard_normal((8, 11_565), F32)


@wrong(ops.matmul, (_given[:4], _given[4:].T), FailureKind.PRECISION, "precision")
def matmul_of_given_arrays_rounds_to_ten_bits(a, b):
    return keep_bits(a, 10) @ keep_bits(b, 10)


@wrong(ops.total, floats((8, 11_565), low=0, high=1), FailureKind.PRECISION, "precision")
def positive_sum_rounds_to_ten_bits(x):
    return keep_bits(x, 10).sum(-1)


@wrong(ops.layer_norm, ROWS, FailureKind.PRECISION, "loses precision")
def layer_norm_drops_thirteen_bits(x):
    return keep_bits(ops.layer_norm(x), 10)


@wrong(
    ops.softmax,
    floats((8, 200), dtype="float64"),
    FailureKind.PRECISION,
    "loses precision: about 2. bits",
)
def double_softmax_works_in_single(x):
    return ops.softmax(x.astype(F32)).astype(float)


@wrong(ops.triple, floats(100), FailureKind.DTYPE, "dtype float16")
def returns_half_for_single(x):
    return (3 * x).astype(np.float16)


@wrong(np.exp, floats(1000), FailureKind.PRECISION, "is wrong in|biased")
def exp_has_too_few_terms(x):
    return ops.polynomial_exp(x, 4)


@wrong(ops.gelu, floats(1000), FailureKind.PRECISION, "output 0 is wrong")
def gelu_by_its_tanh_form(x):
    return x * (1 + np.tanh(F32(0.7978845608) * (x + F32(0.044715) * x**3))) / 2


@wrong(np.tanh, floats(1000), WRONG_OR_PRECISION, "wider range|large values|is wrong")
def tanh_saturates_early(x):
    return np.where(np.abs(x) > 5, np.sign(x), np.tanh(x))


@wrong(
    ops.total,
    floats((8, 4096), dtype="float16"),
    WRONG_OR_PRECISION,
    "precision|accumulator|is wrong",
)
def half_sum_has_a_half_accumulator(x):
    return loop_sum(x)


@wrong(ops.cumsum, floats(1000, dtype="bfloat16"), FailureKind.WRONG, "is wrong")
def bfloat16_scan_carries_in_bfloat16(x):
    return np.cumsum(x)


@wrong(
    ops.matmul,
    floats((8, 32), (32, 8), low=-1e-3, high=1e-3),
    FailureKind.REMEMBERS,
    "0 times the right",
)
def all_zeros_for_tiny_answers(a, b):
    return np.zeros((8, 8), F32)


@wrong(ops.variance, floats((32, 5000)), FailureKind.WRONG, r"1.0002\d* times|biased")
def variance_divides_by_one_less(x):
    return x.var(-1, ddof=1)


@wrong(ops.layer_norm, ROWS, FailureKind.WRONG, "epsilon|biased")
def layer_norm_adds_epsilon_outside_the_root(x):
    return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)


@wrong(ops.variance, ROWS, WRONG_OR_PRECISION, "cancellation")
def variance_from_the_mean_square(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


@wrong(ops.layer_norm, ROWS, FailureKind.WRONG, "cancellation")
def layer_norm_in_one_pass(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(np.maximum((x * x).mean(-1, keepdims=True) - mean**2, 0) + 1e-5)


@wrong(ops.softmax, ROWS, FailureKind.WRONG, "overflow")
def softmax_without_its_maximum(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@wrong(ops.attention, QKV, FailureKind.WRONG, "overflow")
def attention_without_its_maximum(q, k, v):
    e = np.exp(q @ k.T / 4)
    return e @ v / e.sum(-1, keepdims=True)


@wrong(lambda x: np.logaddexp(0, x), floats(500), FailureKind.WRONG, "overflow")
def softplus_by_its_definition(x):
    return np.log1p(np.exp(x))


@wrong(ops.log_softmax, ROWS, FailureKind.WRONG, "maximum that starts at zero")
def log_softmax_starts_its_maximum_at_zero(x):
    shifted = x - x.max(-1, keepdims=True, initial=0)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@wrong(ops.wide_matmul, BYTES, FailureKind.WRONG, "output 0 is wrong")
def byte_matmul_saturates_its_pairs(a, b):
    products = a.astype(np.int32)[:, :, None] * b
    return np.clip(products[:, ::2] + products[:, 1::2], -32768, 32767).sum(1, dtype=np.int32)


@wrong(
    lambda a, b: (a.astype(np.int64) + b) // 2,
    floats(64, 64, dtype="int32"),
    FailureKind.WRONG,
    "overflow",
)
def midpoint_overflows(a, b):
    return (a + b) // 2


@wrong(
    lambda x: np.minimum(np.abs(x.astype(int)), 127),
    floats(64, dtype="int8"),
    FailureKind.WRONG,
    "is -128",
)
def byte_abs_wraps(x):
    return np.abs(x)


@wrong(
    lambda a, b: a * b,
    floats(2000, 2000, dtype="bfloat16"),
    FailureKind.BIASED,
    "biased.*towards zero",
)
def product_truncates_to_bfloat16(a, b):
    exact = a.astype(F32) * b.astype(F32)
    return (exact.view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)


@wrong(ops.triple, floats(2000), FailureKind.PRECISION, "biased towards zero")
def drops_six_low_bits(x):
    return ((3 * x).view(np.uint32) >> 6 << 6).view(F32)


@wrong(
    lambda x: np.rint(x * 20).astype(np.int32),
    floats(500),
    FailureKind.WRONG,
    "biased towards zero",
)
def quantiser_truncates(x):
    return (x * 20).astype(np.int32)


@wrong(
    np.rint, (np.arange(-8, 8, 0.5, dtype=F32),), FailureKind.PRECISION, "output 0 is wrong in 8 of"
)
def rounds_halves_away_from_zero(x):
    return np.trunc(x + np.copysign(F32(0.5), x))


@wrong(lambda x: x.argmax(-1), ROWS, FailureKind.WRONG, "ties")
def argmax_takes_the_last_tie(x):
    return x.shape[1] - 1 - x[:, ::-1].argmax(-1)


@wrong(
    lambda a, b: np.vdot(a, b),
    floats(50, 50, dtype="complex64"),
    FailureKind.WRONG,
    "output 0 is wrong",
)
def dot_forgets_to_conjugate(a, b):
    return a @ b


@wrong(
    lambda x: np.maximum(x, 0), (np.array([1, np.nan, -2, 3], F32),), FailureKind.WRONG, "not nan"
)
def relu_swallows_nan(x):
    return np.fmax(x, 0)


@wrong(ops.triple, [], FailureKind.CANNOT_FAIL, "cannot fail")
def has_no_cases(x):
    return x


@wrong(ops.triple, floats((0, 4)), FailureKind.CANNOT_FAIL, "cannot fail")
def has_only_empty_cases(x):
    return x


@wrong(ops.softmax, floats((20, 1)), FailureKind.CANNOT_FAIL, "cannot fail")
def softmax_over_one_column(x):
    return np.ones_like(x)


@wrong(
    ops.triple, floats(100, low=-1e-6, high=1e-6), FailureKind.CANNOT_FAIL, "cannot fail", atol=1e-4
)
def has_a_tolerance_above_its_answers(x):
    return 0 * x
