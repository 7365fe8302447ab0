"""What every CRF kernel is checked on."""

from typing import NamedTuple

import numpy as np

from surekern.core.numbers import COMPUTED_IN, DType
from surekern.ops.crf import UNKNOWN
from surekern.testing import Case, tensor

_N_BEST = 4


class _Recipe(NamedTuple):
    sequences: int
    steps: int
    tags: int
    spread: float = 1
    masked: bool = False
    constrained: bool = False
    unknown: bool = False
    lopsided: bool = False
    """Some steps have only hugely negative scores, and one a huge score for a forbidden tag."""

    def __str__(self) -> str:
        options = [
            name for name in ("masked", "constrained", "unknown", "lopsided") if getattr(self, name)
        ]
        return " ".join([str(self[:3]), f"spread {self.spread:g}", *options])


_QUICK = [
    *[_Recipe(1, 6, tags) for tags in (1, 2, 7, 8, 9, 16, 17, 33, 70, 130)],
    *[_Recipe(sequences, 5, 19, masked=True) for sequences in (2, 3, 7)],
    *[_Recipe(33, 6, tags, masked=tags % 2 == 1) for tags in (1, 2, 5, 8, 13, 16, 25, 64, 65)],
    *[
        _Recipe(sequences, 7, 9, spread, masked=True, constrained=constrained, unknown=unknown)
        for sequences in (2, 32)
        for spread, constrained, unknown in [(1, True, True), (30, True, False), (1e4, False, True)]
    ],
    *[_Recipe(sequences, 6, 5, unknown=True, lopsided=True) for sequences in (2, 32)],
    _Recipe(0, 3, 4),
    _Recipe(3, 0, 4),
    _Recipe(40, 1, 4),
    _Recipe(1, 400, 5),
    _Recipe(16, 70, 3),
]
_FULL = [
    _Recipe(32, 50, 9),
    _Recipe(32, 128, 17, masked=True, constrained=True),
    _Recipe(32, 512, 9, unknown=True),
    _Recipe(64, 128, 48),
    _Recipe(32, 64, 200),
    _Recipe(1500, 4, 6, masked=True),
]


def _case(op: str, recipe: _Recipe, dtype: DType, rng: np.random.Generator) -> Case:
    sequences, steps, tags = recipe[:3]
    real, size = COMPUTED_IN[dtype], sequences * steps
    emissions, scores = (rng.normal(0, recipe.spread, (rows, tags)) for rows in (size, tags + 2))
    if op in ("crf_decode", "crf_n_best"):
        # On a grid every sum is exact, so ties are real and their order is checked.
        emissions, scores = np.round(emissions * 4) / 4, np.round(scores * 4) / 4
    on = rng.random((sequences, steps)) < (
        rng.uniform(-0.1, 1.5, (sequences, 1)) if recipe.masked else 1
    )
    rows, offsets = np.flatnonzero(on), np.concatenate([[0], np.cumsum(on.sum(axis=1))])
    labels = rng.integers(0, tags, size)
    if recipe.constrained:
        # The labels keep to the even tags, which stay open.
        labels -= labels % 2
        scores[:, 1::2][rng.random(scores[:, 1::2].shape) < 0.5] = -np.inf
        emissions[:, 1::2][rng.random(emissions[:, 1::2].shape) < 0.2] = -np.inf
    if recipe.lopsided:
        huge = 2.0 ** (15 if dtype.name == "float16" else 30)
        emissions[::steps, 1], scores[0, 1], labels[::steps] = huge, -np.inf, 0
        emissions[2::steps] = -(huge if dtype.name == "float16" else 2.0**100)
    if recipe.unknown:
        labels[rng.random(size) < 0.2] = UNKNOWN
    emissions[~on.ravel()], labels[~on.ravel()] = np.nan, 1 << 40
    weight = rng.uniform(-1, 1, sequences).astype(real)

    batch = emissions.astype(dtype), scores.astype(real), rows, offsets
    loss, log_z = tensor(sequences, real), tensor(sequences, np.float64)
    marginals, counts = tensor((size, tags), real), tensor(scores.shape, real)
    paths, totals = tensor((_N_BEST, size), np.int64), tensor((_N_BEST, sequences), np.float64)
    gradient = np.where(on.reshape(-1, 1), rng.standard_normal((size, tags)), np.nan).astype(real)
    further, out = {
        "crf": ((labels,), (loss,)),
        "crf_backward": ((labels, weight), (loss, marginals, counts)),
        "crf_partition": ((), (log_z,)),
        "crf_marginals": ((), (log_z, marginals)),
        "crf_marginals_backward": ((gradient,), (marginals, counts)),
        "crf_decode": ((), (tensor(size, np.int64), log_z)),
        "crf_n_best": ((), (paths, totals)),
    }[op]
    return Case((*batch, *further), str(recipe), out)


def cases(op: str, dtype: DType, layout: str, full: bool, seed: int) -> list[Case]:
    return [
        _case(op, recipe, dtype, np.random.default_rng([seed, number]))
        for number, recipe in enumerate(_QUICK + _FULL * full)
    ]
