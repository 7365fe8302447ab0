"""Kernels that misuse memory, or keep state."""

import ctypes
import itertools

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from support.collection import operators as ops
from support.collection.entries import wrong
from support.collection.operators import F32, floats
from surekern.testing import FailureKind, inout, sweep, tensor

ROW, ROWS = floats(100), floats((6, 50))
SWEPT = floats((4, sweep("n", 8)))


def longer(array, by=1):
    return as_strided(array, (array.size + by,), (array.itemsize,))


@wrong(ops.triple, ROW, FailureKind.BOUNDS, "output 0 was written past its end")
def stores_a_whole_last_vector(x, out):
    longer(out, 4)[:] = np.append(3 * x, np.zeros(4))


@wrong(ops.cumsum, ROW, FailureKind.BOUNDS, "output 0 was written before its start")
def scan_seeds_the_element_before(x, out):
    as_strided(out, (2,), (-4,))[1] = 0
    out[:] = np.cumsum(x)


@wrong(
    ops.softmax, ROWS, FailureKind.BOUNDS, "output 0 was written past its end, out of bounds by 50"
)
def softmax_clears_one_row_too_many(x, out):
    longer(out, 50)[:] = 0
    out[:] = ops.softmax(x)


@wrong(ops.triple, ROW, FailureKind.BOUNDS, "argument 0 was written past its end")
def puts_a_sentinel_after_its_input(x):
    longer(x)[-1] = 0
    return 3 * x


@wrong(ops.total, ROW, FailureKind.BOUNDS, "reads past an input")
def masks_an_overread_by_multiplying(x):
    return (longer(x, 4) * (np.arange(104) < 100).astype(F32)).sum()


@wrong(ops.row_max, ROW, FailureKind.CRASH, "reads past")
def maximum_reads_one_too_many(x):
    return np.fmax.reduce(longer(x))


@wrong(ops.triple, ROW, FailureKind.CRASH, "reads past the end.*protected page")
def loads_a_vector_that_it_discards(x):
    return (3 * longer(x, 4))[:-4]


@wrong(ops.cumsum, ROW, FailureKind.CRASH, "reads before the start.*protected page")
def loads_the_element_before(x):
    return np.cumsum(x) + 0 * np.isnan(as_strided(x, (2,), (-4,)).copy()[1])


@wrong(ops.triple, ROW, FailureKind.CRASH, "crashed.*SIGSEGV")
def follows_a_null_pointer(x):
    return 3 * x + ctypes.c_float.from_address(0).value


@wrong(ops.triple, ROW, FailureKind.HANG, "hung", timeout=1)
def steps_over_its_end(x):
    for i in itertools.count(0, 8):
        if i == len(x):
            return 3 * x


@wrong(ops.softmax, SWEPT, FailureKind.EXCEPTION, "raised ValueError.*passes for n = 8, 16, 32")
def softmax_takes_whole_tiles(x):
    return ops.softmax(x.reshape(len(x), -1, 8).reshape(x.shape))


@wrong(ops.layer_norm, SWEPT, FailureKind.UNWRITTEN, "left unwritten, only the last 7 columns")
def layer_norm_skips_its_tail(x, out):
    whole = x.shape[1] // 8 * 8
    out[:, :whole] = ops.layer_norm(x)[:, :whole]


@wrong(lambda x: np.maximum(x, 0), ROW, FailureKind.UNWRITTEN, "left unwritten")
@numba.njit
def relu_takes_its_output_for_zeroed(x, out):
    for i in range(len(x)):
        if x[i] > 0:
            out[i] = x[i]


@wrong(
    ops.matmul, floats((5, 9), (9, 7)), FailureKind.READS_OUTPUT, "reads its output before writing"
)
def matmul_scales_its_output_by_zero(a, b, out):
    out[:] = a @ b + 0 * out


@wrong(ops.correlate, floats(64, 5), FailureKind.READS_OUTPUT, "reads its output before writing")
def convolution_adds_to_its_output(x, w, out):
    for j in range(len(w)):
        out += w[j] * x[j : j + len(out)]


@wrong(ops.softmax, ROWS, FailureKind.CHANGED_INPUT, "argument 0 was changed")
def softmax_shifts_its_input(x):
    x -= x.max(-1, keepdims=True)
    return ops.softmax(x)


@wrong(lambda x: np.median(x), ROW, FailureKind.CHANGED_INPUT, "argument 0 was changed")
def median_sorts_its_input(x):
    x.sort()
    return np.median(x)


_packed = {}


@wrong(ops.matmul, floats((5, 9), (9, 7)), FailureKind.REMEMBERS, "remembered")
def matmul_remembers_by_shape(a, b):
    return _packed.setdefault(a.shape, a @ b)


@wrong(
    ops.matmul,
    floats((6, 9), (9, 7)),
    FailureKind.REMEMBERS,
    "argument 1 change nothing.*remembered",
)
def matmul_packs_weights_by_address(a, b):
    return a @ _packed.setdefault((b.ctypes.data, b.shape), b.copy())


_calls = itertools.count()


@wrong(ops.total, ROWS, FailureKind.VARIES, "vary from run to run")
def sum_sometimes_loses_an_update(x):
    halves = x[:, :25].sum(-1), x[:, 25:].sum(-1)
    return halves[0] + halves[1] * (np.arange(6) != next(_calls) % 18)


@wrong(ops.total, ROW, FailureKind.ALIGNMENT, "assumes aligned memory")
def rounds_its_pointer_up(x):
    return x[-x.ctypes.data % 16 // 4 :].sum()


@wrong(ops.softmax, ROWS, FailureKind.STRIDES, "strided views", strided=True)
def softmax_ignores_strides(x):
    return ops.softmax(as_strided(x, x.shape, (4 * x.shape[1], 4)))


@wrong(
    ops.triple, (tensor((2, 3, 4), order="channels_last"),), FailureKind.WRONG, "output 0 is wrong"
)
def takes_channels_last_for_first(x):
    return 3 * x.ravel("K").reshape(x.shape)


def accumulate(x, gradient):
    gradient += 3 * x


@wrong(
    accumulate,
    (tensor(100), inout(tensor(100))),
    FailureKind.REMEMBERS,
    "argument 1 change nothing.*overwrites",
)
def overwrites_where_it_should_add(x, gradient):
    gradient[:] = 3 * x
