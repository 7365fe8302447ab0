"""A CRF call on CUDA tensors, in the form that kernels take. The host reads no input's values."""

import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from surekern.core.dispatch import dispatch_on_gpu
from surekern.core.loading import imported
from surekern.core.numbers import Array

if TYPE_CHECKING:
    from surekern.nn.crf_ops import Inputs

# Imported at first use, as it brings in Triton.
_packing = partial(imported, "surekern.ops.crf.gpu.packing")

# A module keeps its constraints on the CPU, and copying them at each call would wait for the GPU.
# Not a weak dictionary, whose callback is Python code and so would discard an interrupt.
_copies: dict[tuple[int, torch.device], tuple[Tensor, object]] = {}


def _on_device(forbidden: Tensor, device: torch.device) -> Tensor:
    if (key := (id(forbidden), device)) not in _copies:
        watcher = weakref.ref(forbidden, partial(_copies.pop, key))
        _copies[key] = forbidden.to(device, copy=True).contiguous(), watcher
    copy, _ = _copies[key]
    return copy


class GpuCall:
    """`kernel` is None if the plain form is to run. Results follow the emissions' memory."""

    __slots__ = "batch", "inputs", "kernel", "real", "sequences", "shape", "swapped", "weights"

    def __init__(self, op: str, inputs: "Inputs", weight: float = 0.0) -> None:
        """A `weight` is given to every sequence."""
        emissions, start, end, transitions, forbidden, mask, labels, batch_first = inputs
        self.inputs, positions = inputs, emissions.shape[:-1]
        # The module has checked these, but saved tensors can change before a backward pass.
        for name, tensor in ("mask", mask), ("tags", labels):
            if tensor is not None and tensor.shape != positions:
                raise ValueError(f"{name} must have shape {positions}, got {tensor.shape}")
        self.swapped = not emissions.is_contiguous() and emissions.transpose(0, 1).is_contiguous()
        emissions = self._by_row(emissions)
        *self.shape, tags = emissions.shape
        by_row = emissions.flatten(0, 1)
        self.kernel: Any = dispatch_on_gpu(op, by_row) if by_row.numel() else None
        if self.kernel is None:
            return
        if (start.shape, end.shape, transitions.shape) != ((tags,), (tags,), (tags, tags)) or (
            forbidden is not None and forbidden.shape != (tags + 2, tags)
        ):
            raise ValueError("transitions must have shape (K, K), and start and end (K,)")
        time_major = self.swapped == batch_first
        self.sequences, self.real = self.shape[time_major], inputs.real
        *packed, self.weights = _packing().pack(
            (start.contiguous(), end.contiguous(), transitions.contiguous()),
            None if forbidden is None else _on_device(forbidden, emissions.device),
            None if mask is None else self._by_row(mask),
            self.sequences,
            self.shape[not time_major],
            time_major,
            self.real,
            weight,
        )
        self.batch = by_row, *packed

    def _by_row(self, tensor: Any) -> Tensor:
        return (tensor.transpose(0, 1) if self.swapped else tensor).contiguous()

    def _shaped(self, by_row: Tensor) -> Tensor:
        shaped = by_row.view(*self.shape, *by_row.shape[1:])
        return shaped.transpose(0, 1) if self.swapped else shaped

    def _labels(self) -> Tensor:
        return self._by_row(self.inputs.tags).long().view(-1)

    def loss(self) -> Tensor:
        loss = self.batch[1].new_empty(self.sequences)
        self.kernel(*self.batch, self._labels(), out=(loss,))
        return loss

    def gradients(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the unweighted loss, and the weighted gradients of emissions and packed scores."""
        emissions, scores, _, _ = self.batch
        if weights.shape != (self.sequences,):
            raise ValueError(
                f"the gradient must have shape ({self.sequences},), got {weights.shape}"
            )
        out = torch.empty_like(weights), scores.new_empty(emissions.shape), torch.empty_like(scores)
        self.kernel(*self.batch, self._labels(), weights, out=out)
        return out[0], self._shaped(out[1]), out[2]

    def total(self, loss: Tensor, weight: float) -> Tensor:
        return _packing().total(loss, weight)

    def marginals(self) -> Tensor:
        emissions, scores, _, _ = self.batch
        marginals = scores.new_empty(emissions.shape)
        log_z = scores.new_empty(self.sequences, dtype=torch.float64)
        self.kernel(*self.batch, out=(log_z, marginals))
        # Detached, or it would be a view, which autograd forbids changing in place.
        return self._shaped(marginals).detach()

    def decode(self) -> tuple[Tensor, Tensor]:
        rows = self.batch[2]
        path, score = torch.empty_like(rows), rows.new_empty(self.sequences, dtype=torch.float64)
        self.kernel(*self.batch, out=(path, score))
        return self._shaped(path), score

    def decode_to_host(self) -> tuple[Array, Array]:
        """Return batch-first paths and their scores from one copy, which is the only wait."""
        size = self.batch[2].shape[0]
        both = self.batch[2].new_empty(size + self.sequences)
        path, score = both.split_with_sizes((size, self.sequences))
        self.kernel(*self.batch, out=(path, score.view(torch.float64)))
        found = both.numpy(force=True)
        paths = found[:size].reshape(self.shape)
        time_major = self.swapped == self.inputs.batch_first
        return paths.T if time_major else paths, found[size:].view(np.float64)
