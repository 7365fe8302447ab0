"""The CRF beside pytorch-crf and a jitted JAX scan."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

import surekern
from surekern.bench.crf import other_calls
from surekern.bench.crf.batches import Batch, Shape, draw, laid_out, least_seconds, verifiers
from surekern.bench.crf.peers import jax_peer, module_jobs, pytorch_crf
from surekern.bench.shapes import GROWTH, drawn_sizes, each_grown, precision_at
from surekern.bench.workload import Target, Workload

ARRAYS = Target("LinearChainCRF.loss_and_grad", 5, 2, 3)
TRAINING = Target("nn.CRF, loss and backward", 100, 25, 15, passes=2)
DECODING = Target("nn.CRF.decode", 100, 25, 15)
_LAYOUTS = "", "time first", "packed"

# Enough for the Python objects of a call, and for a block of steps.
_SMALL_CHANGE = 32 << 10


_LISTED = [
    Shape(32, 50, 9),
    Shape(32, 128, 17),
    Shape(32, 512, 9),
    Shape(64, 128, 48),
    Shape(32, 64, 200),
    Shape(32, 128, 17, trained=True),
    Shape(1, 10, 9),
]


def _fresh(place: int, rng: np.random.Generator) -> Shape:
    sequences, steps, tags = (
        np.exp(rng.uniform(np.log([2, 16, 3]), np.log([128, 512, 128]))).astype(int).tolist()
    )
    trained = place % 3 == 2
    return Shape(1 if place % 4 == 0 else sequences, steps, tags | trained, place % 2 == 1, trained)


def _workloads(shape: Shape, fresh: bool, batch: Batch) -> Iterator[Workload]:
    (emissions, tags, steps), packed = laid_out(batch, shape.layout), batch.packed
    crf = surekern.LinearChainCRF.from_packed(packed, constraints=batch.constraints)
    verify, verify_paths = verifiers(batch)
    tiny, size = batch.is_tiny, emissions.size * packed.itemsize
    first = slice(steps["offsets"][1]) if "offsets" in steps else 0
    yield Workload(
        ARRAYS,
        str(shape),
        fresh,
        lambda: crf.loss_and_grad(emissions, tags, **steps),
        lambda result: verify(result.emissions[first]),
        jax_peer(batch, True),
        partial(least_seconds, batch, 3),
        tiny,
        size + packed.nbytes,
        3 * size + 4 * packed.nbytes * surekern.get_num_threads() + _SMALL_CHANGE,
    )
    if not find_spec("torch"):
        return
    from surekern.core.tensors import to_array
    from surekern.nn import CRF

    train, decode = module_jobs(CRF(shape.tags, constraints=batch.constraints), batch, packed)
    peers, label = pytorch_crf(batch), str(shape._replace(layout=""))
    yield Workload(
        TRAINING,
        label,
        fresh,
        train,
        lambda d_x: verify(to_array(d_x[:, 0])),
        peers[0],
        partial(least_seconds, batch, 3),
        tiny,
    )
    yield Workload(
        DECODING,
        label,
        fresh,
        decode,
        verify_paths,
        peers[1],
        partial(least_seconds, batch, 1),
        tiny,
    )


def shapes(seed: int, fresh: int) -> list[tuple[Shape, bool]]:
    """Return the shapes, and whether each is fresh."""
    rng = np.random.default_rng(seed)
    return [(s, False) for s in _LISTED] + [(_fresh(place, rng), True) for place in range(fresh)]


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    rng = np.random.default_rng(seed)
    for shape, is_fresh in shapes(seed, fresh):
        yield from _workloads(shape, is_fresh, draw(shape, rng))


def drawn(place: int, rng: np.random.Generator) -> Shape:
    """Draw up to ten times the scores of (32, 128, 17)."""
    sequences, steps, tags = drawn_sizes(rng, (512, 1024, 256), (100, 7e5))
    ragged, trained = (bool(each) for each in rng.integers(2, size=2))
    tags = tags + 1 | trained
    return Shape(sequences, steps, tags, ragged, trained, precision_at(place), _LAYOUTS[place % 3])


def swept(shape: Shape, rng: np.random.Generator) -> Iterator[Workload]:
    batch = draw(shape, rng)
    yield from _workloads(shape, True, batch)
    yield from other_calls.on_arrays(shape, batch)
    yield from other_calls.on_tensors(shape, batch)


def growth() -> Iterator[tuple[Shape, list[tuple[Shape, float]]]]:
    small = Shape(24, 100, 15)
    larger = [Shape(b, t, k) for b, t, k in each_grown(small[:3])]
    yield small, list(zip(larger, (GROWTH, GROWTH, GROWTH**2), strict=True))
