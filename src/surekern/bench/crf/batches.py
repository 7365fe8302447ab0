"""The batches that the CRF is timed on, and the checks of its results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import surekern
from surekern.bench.limits import multiply_adds_per_second
from surekern.bench.shapes import named
from surekern.core.numbers import COMPUTED_IN, Array, dtype_named

# What the peers, which have no hard constraints, are given for a forbidden move.
_PENALTY = -1e4


class Shape(NamedTuple):
    sequences: int
    steps: int
    tags: int
    ragged: bool = False
    trained: bool = False
    """Confident scores under BIO constraints, in place of N(0, 1)."""
    precision: str = "float32"
    layout: str = ""
    """Of the arrays, if they are not padded and batch first."""

    def __str__(self) -> str:
        kind = f"{self[:3]}{' ragged' * self.ragged}{' trained' * self.trained} {self.layout}"
        return named(kind.rstrip(), self.precision)


class Batch(NamedTuple):
    emissions: Array
    tags: Array
    mask: Array | None
    packed: Array
    constraints: surekern.Constraints | None

    @property
    def is_tiny(self) -> bool:
        return self.tags.size < 64

    @property
    def first(self) -> "Batch":
        """The first sequence, in float64."""
        mask = None if self.mask is None else self.mask[:1]
        return self._replace(
            emissions=self.emissions[:1].astype(float), tags=self.tags[:1], mask=mask
        )

    @property
    def penalised(self) -> Array:
        forbidden = False if self.constraints is None else self.constraints.forbidden
        return np.where(forbidden, np.float32(_PENALTY), self.packed)


def draw(shape: Shape, rng: np.random.Generator) -> Batch:
    sequences, steps, count = shape[:3]
    emissions, packed = (
        rng.standard_normal(size, np.float32) for size in (shape[:3], (count + 2, count))
    )
    tags, mask, constraints = rng.integers(0, count, (sequences, steps)), None, None
    if shape.ragged:
        lengths = rng.integers(1, steps + 1, sequences)
        lengths[rng.integers(sequences)] = steps
        mask = np.arange(steps) < lengths[:, None]
    if shape.trained:
        names = ["O", *(f"{prefix}-{kind}" for kind in range(count // 2) for prefix in "BI")]
        constraints = surekern.tagging_constraints(names, "BIO")
        tags = (
            surekern.LinearChainCRF.from_packed(packed, constraints=constraints)
            .decode(emissions)
            .tags
        )
        # It is sure of every tag, and wrong about one in twenty.
        believed = np.where(rng.random(tags.shape) < 0.05, rng.integers(0, count, tags.shape), tags)
        emissions = 3 * emissions + np.float32(20) * (believed[..., None] == np.arange(count))
    dtype = dtype_named(shape.precision)
    return Batch(
        emissions.astype(dtype), tags, mask, packed.astype(COMPUTED_IN[dtype]), constraints
    )


def verifiers(batch: Batch) -> tuple[Callable[[Any], None], Callable[[Any], None]]:
    """Return checks of the first sequence's emissions' gradient, and of the decoded lists."""
    crf = surekern.LinearChainCRF.from_packed(batch.packed, constraints=batch.constraints)
    first, tags, mask, _, _ = batch.first
    with surekern.force_kernel("reference"):
        gradient = crf.loss_and_grad(first, tags, mask=mask).emissions[0]
        path = crf.decode(first, mask=mask).tags[0]

    def verify(d_emissions: Array) -> None:
        rounding = float(np.spacing(d_emissions.dtype.type(1)))
        found = d_emissions.astype(np.float64)
        np.testing.assert_allclose(found, gradient[: len(found)], rtol=rounding, atol=1e-5)

    return verify, lambda paths: np.testing.assert_array_equal(paths[0], path[path >= 0])


def laid_out(batch: Batch, layout: str) -> tuple[Array, Array, dict[str, Any]]:
    """Return the emissions, the tags, and the keywords that say which steps exist."""
    emissions, tags, mask = batch[:3]
    if layout == "packed":
        on = np.ones(tags.shape, bool) if mask is None else mask
        return emissions[on], tags[on], {"offsets": np.append(0, on.sum(1).cumsum())}
    if layout == "time first":
        emissions, tags = (a.swapaxes(0, 1).copy().swapaxes(0, 1) for a in (emissions, tags))
    return emissions, tags, {"mask": mask}


def least_seconds(batch: Batch, products: int) -> float:
    """Return the time for so many products of a vector and the transitions at each step."""
    steps = batch.tags.size if batch.mask is None else int(batch.mask.sum())
    terms = products * steps * batch.packed.shape[1] ** 2
    return terms * batch.packed.itemsize / 4 / multiply_adds_per_second()
