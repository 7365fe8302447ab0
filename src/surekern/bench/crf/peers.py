"""pytorch-crf and a jitted JAX scan."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from surekern.bench.crf.batches import Batch
from surekern.bench.workload import Job
from surekern.core.numbers import Array


@cache
def _jax_scan(gradients: bool) -> Any:
    """Return log Z, perhaps with its gradients: a scan of rescaled products over (T, B, K)."""
    import jax
    import jax.numpy as jnp

    def total(emissions: Any, transitions: Any) -> Any:
        factors = jnp.exp(transitions)

        def advance(alpha: Any, scores: Any) -> tuple[Any, None]:
            shift = jax.lax.stop_gradient(jnp.max(alpha, axis=1, keepdims=True))
            return scores + shift + jnp.log(jnp.exp(alpha - shift) @ factors), None

        last, _ = jax.lax.scan(advance, emissions[0], emissions[1:])
        return jnp.sum(jax.nn.logsumexp(last, axis=1))

    return jax.jit(jax.value_and_grad(total, argnums=(0, 1)) if gradients else total)


def jax_peer(batch: Batch, gradients: bool) -> dict[str, Job]:
    """The scan has no labels, mask, start or end, all of which would slow it."""
    if not find_spec("jax"):
        return {}
    import jax

    scan, real = _jax_scan(gradients), batch.packed.dtype
    arrays = batch.emissions.swapaxes(0, 1).astype(real, order="C"), batch.penalised[2:]
    with jax.enable_x64(True):
        arguments = jax.device_put(arrays, jax.devices("cpu")[0])

    def job() -> Any:
        return jax.block_until_ready(scan(*arguments))

    return {"JAX": jax.enable_x64(True)(job) if real.itemsize == 8 else job}


def module_inputs(module: Any, batch: Batch, packed: Array) -> tuple[Any, ...]:
    """Load a module's scores, and return the emissions, tags and mask in its layout."""
    import torch

    from surekern.core.tensors import to_tensor

    module.to(to_tensor(batch.packed).dtype)
    names = "start_transitions", "end_transitions", "transitions"
    module.load_state_dict(
        dict(zip(names, map(torch.tensor, (*packed[:2], packed[2:])), strict=True))
    )
    mask = np.ones(batch.tags.shape, bool) if batch.mask is None else batch.mask
    emissions, tags, on = (
        to_tensor(a if module.batch_first else a.swapaxes(0, 1).copy()).to(
            module.transitions.device
        )
        for a in (batch.emissions, batch.tags, mask)
    )
    return emissions.requires_grad_(), tags, on


def module_jobs(module: Any, batch: Batch, packed: Array) -> tuple[Job, Job]:
    """Return a training step and a decode."""
    import torch

    emissions, tags, on = module_inputs(module, batch, packed)
    leaves = [emissions, *module.parameters()]

    def train() -> Any:
        for leaf in leaves:
            leaf.grad = None
        (-module(emissions, tags, on)).backward()
        return emissions.grad

    def decode() -> Any:
        with torch.no_grad():
            return module.decode(emissions, on)

    return train, decode


def pytorch_crf(batch: Batch, device: str = "cpu") -> list[dict[str, Job]]:
    """Return the peers in training and in decoding. They take half types as float32, time first."""
    if not find_spec("torchcrf"):
        return [{}, {}]
    import torchcrf

    batch = batch._replace(emissions=batch.emissions.astype(batch.packed.dtype))
    jobs = module_jobs(torchcrf.CRF(batch.packed.shape[1]).to(device), batch, batch.penalised)
    return [{"pytorch-crf": job} for job in jobs]
