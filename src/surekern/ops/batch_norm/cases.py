"""What every batch norm kernel is checked on.

A case is a shape and some words, which its name repeats. "moments", "totals" and "local" mark the
calls of a batch that is spread over processes.
"""

import math
import zlib
from itertools import cycle, product
from typing import Any

import numpy as np

from surekern.core.arrays import dense
from surekern.core.numbers import COMPUTED_IN, Array, DType
from surekern.ops.batch_norm import MOMENTS, ROWS, reference
from surekern.testing import Case, inout, tensor

_QUICK = [
    ((8, 2), ""),
    ((13, 17), "bare"),
    ((62, 126), "blend=0.25 inverse"),
    ((6, 1100), "momentum=1"),
    ((700, 3), "residual"),
    ((33, 40), "mask nan relu"),
    ((8, 2, 2, 2), "blend=1"),
    ((3, 300, 2, 2), "relu"),
    ((11, 13, 7, 7), "blend=0.25"),
    ((2, 5, 3, 4, 5), "inverse residual relu"),
    ((3, 19, 130), "mask nan residual relu blend=0.25"),
    ((2, 2, 4201), ""),
    ((5, 33, 11), "mask"),
    ((10, 410, 3), "mask nan relu"),
    ((9, 1, 3, 5), "mask"),
    ((4, 3, 40), "inference"),
    ((1, 70, 101), "inference inverse residual relu"),
    ((3, 4, 9), "inference mask nan"),
    ((6, 5, 37), "overflow"),
    ((5, 4, 67), "offset"),
    ((3, 2, 300), "outlier"),
    ((3, 4, 5), "mask none"),
    ((0, 3, 4), ""),
    ((2, 0, 4), ""),
    ((4, 9, 5), "local mask"),
    ((4, 9, 5), "moments totals relu"),
]
LISTED_SHAPES = [
    *product((6, 13, 62, 512), (6, 17, 126, 2048)),
    *product((2, 11, 64), (2, 13, 32), (2, 11, 16), (2, 11, 16)),
    (64, 2048, 2, 2),
    (2, 2048, 2, 2),
    (8, 2),
    (8, 8),
    (8, 2, 2, 2),
]
MOMENTA_AND_BLENDS = [f"momentum={m} blend={b}" for m, b in product((1, 0.1), (0, 0.25, 1))]
_FULL = [
    *zip(LISTED_SHAPES, cycle(MOMENTA_AND_BLENDS), strict=False),
    ((64, 64, 56, 56), "lean"),
    ((1, 65, 100, 100), "lean"),
    ((140000, 1), ""),
    ((2, 70000), ""),
    ((8, 40, 30, 31), "mask residual relu"),
]


def case_for(
    op: str, shape: tuple[int, ...], words: str, dtype: DType, layout: str, seed: int
) -> Case:
    has = dict(word.partition("=")[::2] for word in words.split())
    rng = np.random.default_rng([seed, zlib.crc32(f"{shape} {words}".encode())])
    real, channels, positions = COMPUTED_IN[dtype], shape[1], (shape[0], *shape[2:])
    like_x, per_channel = tensor(shape, dtype, order=layout), tensor(channels, real)
    mask = rng.random(positions) < (0 if "none" in has else 0.7) if "mask" in has else None

    def given(values: Array) -> Array:
        if "nan" in has and mask is not None:
            values = np.where(mask[:, None], values, np.nan)
        return dense(values.astype(dtype), layout)

    def another() -> Any:
        return given(rng.standard_normal(shape)) if "nan" in has else like_x

    def only_if(wanted: bool, value: Any) -> Any:
        return value if wanted else None

    sample = given(_sample(shape, has, dtype, rng))
    x = sample if has.keys() & {"nan", "overflow", "offset", "outlier"} else like_x
    weight = only_if("bare" not in has, per_channel)
    momentum, blend = float(has.get("momentum", 0.1)), float(has.get("blend", 0))
    momentum, blend = (0.0, 1.0) if "inference" in has else (momentum, blend)
    options = momentum, blend, 1e-5, "inverse" in has, "relu" in has
    name, fills = f"{layout} {shape} {words}".strip(), () if "lean" in has else None

    def saved_for(values: Array) -> Array:
        saved, running = np.empty((ROWS, channels)), rng.uniform(0.5, 2, (2, channels))
        arguments: tuple[Any, ...] = values, None, None, *running, None, mask, None, *options, None
        reference.batch_norm(*arguments, out=(None, saved))
        return saved

    if op == "batch_norm":
        state = per_channel, tensor(channels, real, 0.25, 4), np.array(7)
        updated = state if "inference" in has else map(inout, state)
        running = [only_if("bare" not in has, each) for each in updated]
        moments = saved_for(sample)[MOMENTS] if "moments" in has else None
        residual = only_if("residual" in has, another())
        out = only_if("local" not in has, like_x), tensor((ROWS, channels), "float64")
        return Case(
            (x, weight, weight, *running, mask, residual, *options, moments), name, out, fills
        )

    y = given(rng.standard_normal(shape).clip(0)) if "relu" in has else None
    totals = rng.standard_normal((2, channels)) if "totals" in has else None
    add_to, training = only_if("residual" in has, like_x), "inference" not in has
    sums = [only_if(totals is None, per_channel)] * 2
    out_all = only_if("local" not in has, like_x), *sums, add_to
    arguments = another(), sample, weight, saved_for(sample), mask, y, add_to, training, totals
    return Case(arguments, name, out_all, fills)


def _sample(
    shape: tuple[int, ...], has: dict[str, str], dtype: DType, rng: np.random.Generator
) -> Array:
    values, is_half = rng.standard_normal(shape), dtype.itemsize == 2
    if "overflow" in has:
        values[1, 1, 1], values[2, 3, 0] = math.inf, math.nan
    if "offset" in has:
        values += 100 if is_half else 1e4
        values[:, 1] = 1e4 if is_half else 1e10 / 3
    if "outlier" in has:
        # In the first place, and in the middle, where a kernel might look for a typical value.
        values[0, 0, 0] = values[1, 1, 150] = 6e4 if is_half else 1e6
    return values


def cases(op: str, dtype: DType, layout: str, full: bool, seed: int) -> list[Case]:
    return [case_for(op, *each, dtype, layout, seed) for each in _QUICK + _FULL * full]
