"""Shapes of (N, C, ...) inputs, and the drawing of shapes that nobody tuned to."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surekern.core.numbers import Array, dtype_named

GROWTH = 8
"""How many times longer the check of growth makes an axis."""

# Five, so that each meets each layout of a cycle of two, three or four.
_PRECISIONS = "float32", "float64", "float16", "float32", "bfloat16"


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    channels_last: bool = False
    precision: str = "float32"

    def __str__(self) -> str:
        return named(f"{self.sizes}{' last' * self.channels_last}", self.precision)

    def normal(self, rng: np.random.Generator) -> Array:
        samples, channels, *plane = self.sizes
        sizes = (samples, *plane, channels) if self.channels_last else self.sizes
        values = rng.standard_normal(sizes, np.float32).astype(dtype_named(self.precision))
        return np.moveaxis(values, -1, 1) if self.channels_last else values


def named(shape: str, precision: str) -> str:
    return f"{shape} {precision}".removesuffix(" float32")


def precision_at(place: int) -> str:
    return _PRECISIONS[place % len(_PRECISIONS)]


def drawn_sizes(
    rng: np.random.Generator, most: Sequence[int], products: tuple[float, float]
) -> tuple[int, ...]:
    """Return sizes up to `most`, whose product is equally likely in each decade of a range."""
    wanted = rng.uniform(*np.log([products[0], min(products[1], math.prod(most) / 4)]))
    while True:
        sizes = np.exp(rng.uniform(0, np.log(most))).astype(int).tolist()
        if abs(math.log(math.prod(sizes)) - wanted) < 0.2:
            return tuple(sizes)


def drawn_shape(place: int, rng: np.random.Generator, ranks: Sequence[int]) -> Shape:
    """Draw up to ten times the elements of a layer such as (32, 128, 28, 28)."""
    rank = int(rng.choice(ranks))
    plane = {2: [], 3: [16384], 4: [512, 512], 5: [64, 128, 128]}[rank]
    sizes = drawn_sizes(rng, [512 if plane else 200_000, 4096, *plane], (300, 3e7))
    return Shape(sizes, rank > 2 and place % 2 == 1, precision_at(place))


def each_grown(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for axis, size in enumerate(sizes):
        yield *sizes[:axis], GROWTH * size, *sizes[axis + 1 :]


def growth() -> Iterator[tuple[Shape, list[tuple[Shape, float]]]]:
    for last in False, True:
        # With its results it outgrows the caches already, so that speed has less to lose.
        sizes = 20, 100, 1500
        yield Shape(sizes, last), [(Shape(each, last), GROWTH) for each in each_grown(sizes)]
