"""What every fully connected kernel is checked on. A shape is x's batch axes, then K, then N."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from surekern.core.numbers import COMPUTED_IN, DType
from surekern.testing import Case, tensor

_QUICK = [
    (1, 10),
    (3, 1, 1, 1, 10),
    (0, 5, 3),
    (3, 0, 5),
    (2, 3, 0),
    # Each height of tile meets each width, whole and ragged, for any vector size.
    *[(rows, 33 + rows, 96 + 5 * rows) for rows in range(1, 7)],
    (7, 64, 16),
    (13, 3, 65),
    (25, 17, 33),
    (2, 15, 67, 9),
    # Few outputs, and depths that are cut.
    (8, 257, 1),
    (27, 263, 7),
    (2, 4099, 18),
    (26, 1030, 17),
    (270, 5, 20),
    (2, 3, 1100),
]
_FULL = [
    *[(*batch, 1, 10) for batch in ((3,), (3, 1, 1))],
    *[(*batch, 315, 271) for batch in ((), (3,), (2, 3))],
    *[(*batch, 201, 529) for batch in ((), (3,))],
    *[(*batch, 3127, 989) for batch in ((), (2,))],
    *[(*batch, 11565, 2123) for batch in ((), (3, 2))],
    (1100, 70, 130),
]
_ACTIVATIONS = None, "relu", None, "gelu", "relu6"
_FEW_FILLS_FROM = 1 << 20


def _float_case(op: str, shape: tuple[int, ...], dtype: DType, turn: int, **range_: Any) -> Case:
    *batch, k, n = shape
    x, y = tensor((*batch, k), dtype, **range_), tensor((*batch, n), dtype)
    weights = tensor((n, k), dtype, order="F" if turn % 3 == 2 else "C", **range_)
    bias = None if turn % 4 == 3 else tensor(n, COMPUTED_IN[dtype])
    name = f"{shape}{' positive' * bool(range_)}"
    fills = () if n * k > _FEW_FILLS_FROM else None
    if op == "fully_connected_backward":
        out = [tensor(each, dtype) for each in (x.shape, (n, k), n)]
        wanted = tuple(None if turn % 8 == i else each for i, each in enumerate(out))
        return Case((tensor(y.shape, dtype, **range_), x, weights), name, wanted, fills)
    activation = _ACTIVATIONS[turn % len(_ACTIVATIONS)]
    if op == "fully_connected_int8":
        steps, scales = tensor((n, k), "int8", -127, 127), tensor(n, "float32", 1e-4, 1e-2)
        return Case((x, steps, scales, bias, activation), f"{name} {activation}", (y,), fills)
    return Case((x, weights, bias, activation), f"{name} {activation}", (y,), fills)


def _quantized_case(shape: tuple[int, ...], dtype: DType, turn: int, rng: Any) -> Case:
    (*batch, k, n), kind = shape, np.dtype(("int8", "uint8")[turn % 2])
    rounding = (None, "nearest_even", "gemmlowp")[turn % 3]
    result = np.dtype(("uint8", "int8")[turn // 3 % 2] if rounding else "int32")

    def draw(of: DType, size: int | None = None) -> Any:
        return rng.integers(np.iinfo(of).min, np.iinfo(of).max + 1, size)

    # Over a small range few results saturate, even with multipliers above 1.
    small = turn % 4 == 1
    ends, size = ((0, 3), 1) if small else ((), 3e-3 / np.sqrt(k + 1))
    zero_points = (draw(kind, n) % 3 if small else draw(kind, n)).astype(np.int32)
    multipliers = (size * 2 ** rng.uniform(-5, 2, n)).astype(np.float32)
    multipliers[::3] = 2 ** np.rint(np.log2(multipliers[::3]))
    y_zero, info = int(draw(result)) if rounding else 0, np.iinfo(result)
    low = y_zero if turn % 5 == 4 else int(info.min)
    stage = 1 if small else int(draw(dtype)), y_zero, low, int(info.max), rounding
    x, weights = tensor((*batch, k), dtype, *ends), tensor((n, k), kind, *ends)
    bias = tensor(n, "int32", *((-9, 9) if small else (-30000, 30000)))
    arguments = x, weights, zero_points, bias, multipliers, stage
    return Case(arguments, f"{shape} {kind} {rounding}", (tensor((*batch, n), result),), ())


def _fixed_point_case(shape: tuple[int, ...], dtype: DType, turn: int, small: bool) -> Case:
    (*batch, k, n), info = shape, np.iinfo(dtype)
    bits = 1 + turn % (info.bits - 1)
    # Over the whole range nearly every sum saturates, which hides the rounding.
    reach = min(int(2 + np.sqrt(2**bits * info.max / np.sqrt(k + 1))), info.max)
    ends = (-reach, reach) if small else ()
    arrays = [tensor(each, dtype, *ends) for each in ((*batch, k), (n, k), n)]
    stage = bits, 0 if turn % 5 == 4 else int(info.min), int(info.max)
    name = f"{shape} p={bits}{' small' * small}"
    return Case((*arrays, *stage), name, (tensor((*batch, n), dtype),), ())


def _cases(op: str, dtype: DType, full: bool, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    for turn, shape in zip(count(seed), _QUICK + _FULL * full, strict=False):
        if op == "fully_connected_quantized":
            for each in range(turn, turn + (3 if full else 1)):
                yield _quantized_case(shape, dtype, each, rng)
        elif op == "fully_connected_fixed_point":
            for small in (False, True) if full else (turn % 2 == 0,):
                yield _fixed_point_case(shape, dtype, turn, small)
        else:
            yield _float_case(op, shape, dtype, turn)
            if full or shape[-2] > 4000:
                yield _float_case(op, shape, dtype, turn + 1, low=0.5, high=1)


def cases(op: str, dtype: DType, layout: str, full: bool, seed: int) -> list[Case]:
    return list(_cases(op, dtype, full, seed))
