"""Convolutions with the batch norm that follows them folded into their weights.

Other code may call or change either module, as a feature extractor or a hook does. So the norm
stays as it is, the convolution alone still gives what it gave before, and only `fused` gives both.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from surekern.core.storage import VersionedState
from surekern.nn.frozen.products import ACTIVATIONS
from surekern.nn.frozen.read_only import read_only
from surekern.nn.frozen.refusals import RefusesSavePretrained
from surekern.nn.routes import EAGER, route


class Folded(VersionedState, RefusesSavePretrained):
    """`freeze` makes one out of a convolution's own object."""

    bias: Tensor | None
    folded_weight: Tensor
    folded_bias: Tensor
    scale: Tensor
    """What each output's weights have been multiplied by."""
    folded_from: Tensor
    """What `_numbers` gave then. It is infinite if nothing is folded, and then the scale is 1."""
    kernel_size: Any
    _conv_forward: Callable[..., Tensor]

    def _numbers(self, norm: Any) -> Tensor:
        tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias, self.bias
        return torch.cat([each for each in tensors if each is not None])

    def _fold(self, norm: Any) -> None:
        """Fold, if the weight can be had back within rounding. The keys are the same either way."""
        weight: Any = self._parameters.pop("weight")
        info, wide, self._eps = torch.finfo(weight.dtype), weight.double(), norm.eps
        scale = (norm.running_var.double() + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        bias = ((0 if self.bias is None else self.bias) - norm.running_mean.double()) * scale
        bias = (bias if norm.bias is None else bias + norm.bias).to(weight.dtype)
        folded, scale = (wide * self._along(scale)).to(weight.dtype), scale.to(weight.dtype)
        error = (folded.double() / self._along(scale) - wide).abs().flatten(1)
        size = wide.abs().flatten(1)
        kept = (error <= 2 * info.eps * (size + size.mean(1, keepdim=True))).all()
        kept &= bias.isfinite().all()
        self.folded_weight = nn.Parameter(torch.where(kept, folded, weight), requires_grad=False)
        self.register_buffer("folded_bias", bias)
        self.register_buffer("scale", torch.where(kept, scale, 1))
        self.register_buffer("folded_from", torch.where(kept, self._numbers(norm), torch.inf))

    def _along(self, scale: Tensor) -> Tensor:
        return scale.reshape(-1, 1, *[1] * len(self.kernel_size))

    def _unfolded(self) -> Tensor:
        return self.folded_weight / self._along(self.scale)

    @property
    def weight(self) -> Any:
        """The weight from before folding, within rounding, and read-only."""
        weight = self._unfolded()
        return read_only(weight) if weight.is_cpu and route(weight) == EAGER else weight

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self._unfolded(), self.bias)

    def fused(self, x: Tensor, activation: str | None, norm: Any) -> Tensor:
        """Return the result after the batch norm and one of `ACTIVATIONS`."""
        weight = self.folded_weight
        if (
            route(x) == EAGER
            and x.is_cpu
            # Without a batch axis, the norm would take another axis for the channels.
            and x.dim() == weight.dim()
            and (norm.training, norm.eps) == (False, self._eps)
            and not any(
                each.requires_grad
                for each in (*self._parameters.values(), *norm._parameters.values())
                if each is not None
            )
            and torch.equal(self._numbers(norm), self.folded_from)
        ):
            return ACTIVATIONS[activation](self._conv_forward(x, weight, self.folded_bias))
        return ACTIVATIONS[activation](norm(self.forward(x)))

    def _without_folding(self, weight: Tensor) -> dict[str, Tensor]:
        return {
            "folded_weight": weight,
            "folded_bias": weight.new_zeros(self.folded_bias.shape),
            "scale": weight.new_ones(self.scale.shape),
            "folded_from": weight.new_full(self.folded_from.shape, torch.inf),
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError("a frozen layer's weight cannot be replaced")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.scale.new_empty(0)).dtype
        if dtype is not self.scale.dtype and dtype.itemsize <= self.scale.itemsize:
            # The new type may not hold the folded weights.
            for name, values in self._without_folding(self._unfolded()).items():
                getattr(self, name).data = values
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(prefix + "weight", None)) is not None:
            state_dict |= {prefix + name: t for name, t in self._without_folding(weight).items()}
        super()._load_from_state_dict(state_dict, prefix, *rest)


class FoldedConv1d(Folded, nn.Conv1d):  # type: ignore[override]
    # The name that pickles store.
    __module__ = "surekern.nn"


class FoldedConv2d(Folded, nn.Conv2d):  # type: ignore[override]
    __module__ = "surekern.nn"


class FoldedConv3d(Folded, nn.Conv3d):  # type: ignore[override]
    __module__ = "surekern.nn"
