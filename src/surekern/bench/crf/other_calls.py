"""The calls that only the sweep times."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import numpy as np

import surekern
from surekern.bench.crf.batches import Batch, Shape, laid_out, least_seconds
from surekern.bench.crf.peers import jax_peer, module_inputs, pytorch_crf
from surekern.bench.workload import Target, Workload

_ON_ARRAYS = {
    name: Target(f"LinearChainCRF.{name}", None, None, 3)
    for name in ("loss", "log_partition", "marginals", "decode", "n_best")
}


def on_arrays(shape: Shape, batch: Batch) -> Iterator[Workload]:
    crf = surekern.LinearChainCRF.from_packed(batch.packed, constraints=batch.constraints)
    emissions, tags, steps = laid_out(batch, shape.layout)

    def workload(name: str, call: Any, pick: Any, products: int, peers: Any) -> Workload:
        """`pick` takes the first sequence's numbers from a result of `call`."""

        def verify(result: Any) -> None:
            x, labels, keywords = laid_out(batch.first, shape.layout)
            with surekern.force_kernel("reference"):
                expected = pick(call(x, labels, keywords))
            np.testing.assert_allclose(pick(result), expected, rtol=1e-5, atol=1e-4)

        ours, limit = partial(call, emissions, tags, steps), partial(least_seconds, batch, products)
        return Workload(
            _ON_ARRAYS[name], str(shape), True, ours, verify, peers, limit, batch.is_tiny
        )

    head, sums = itemgetter(0), jax_peer(batch, False)
    yield workload("loss", lambda x, y, k: crf.loss(x, y, **k), head, 1, sums)
    yield workload("log_partition", lambda x, _, k: crf.log_partition(x, **k), head, 1, sums)
    yield workload(
        "marginals",
        lambda x, _, k: crf.marginals(x, **k),
        lambda found: found.reshape(-1, shape.tags)[0],
        2,
        jax_peer(batch, True),
    )
    decoders = pytorch_crf(batch)[1]
    yield workload("decode", lambda x, _, k: crf.decode(x, **k), lambda r: r.score[0], 2, decoders)
    yield workload("n_best", lambda x, _, k: crf.n_best(x, 5, **k), lambda r: r[0][0].score, 2, {})


def on_tensors(shape: Shape, batch: Batch) -> Iterator[Workload]:
    if not find_spec("torch"):
        return
    import torch

    from surekern.nn import CRF

    first = shape.layout != "time first"
    module = CRF(shape.tags, first, constraints=batch.constraints)
    label = str(shape._replace(layout="") if first else shape)
    inputs = module_inputs(module, batch, batch.packed)

    def gradient(result: Any, x: Any) -> Any:
        return torch.autograd.grad(result.square().sum(), (x, *module.parameters()))[0]

    def workload(name: str, call: Any, passes: int, peers: Any, axis: int = 1 - first) -> Workload:
        """The sequences lie along `axis` of the result of `call(x, tags, mask)`."""
        call = torch.set_grad_enabled(passes == 2)(call)

        def verify(result: Any) -> None:
            with surekern.force_kernel("reference"):
                expected = call(*(each.narrow(1 - first, 0, 1) for each in inputs)).double()
            unit = torch.finfo(result.dtype).eps if result.is_floating_point() else 0
            allowed = max(2 * unit, 1e-4) * max(expected.abs().max().item(), 1)
            error = (result.narrow(axis, 0, 1) - expected).abs().max()
            assert error <= allowed, "the CRF's result is wrong"

        target, ours = Target(f"nn.CRF{name}", None, None, 15, passes), partial(call, *inputs)
        return Workload(target, label, True, ours, verify, peers, tiny=batch.is_tiny)

    training, decoding = pytorch_crf(batch)
    each, marginals = partial(module, reduction="none"), module.marginals
    yield workload(", unreduced, and backward", lambda x, *y: gradient(each(x, *y), x), 2, training)
    yield workload(", loss alone", each, 1, jax_peer(batch, False), 0)
    yield workload(".marginals", lambda x, _, on: marginals(x, on), 1, jax_peer(batch, True))
    yield workload(".marginals and backward", lambda x, _, on: gradient(marginals(x, on), x), 2, {})
    yield workload(".decode_padded", lambda x, _, on: module.decode_padded(x, on), 1, decoding)
    yield workload(".n_best", lambda x, _, on: module.n_best(x, 5, on).scores[0], 1, {}, 0)
