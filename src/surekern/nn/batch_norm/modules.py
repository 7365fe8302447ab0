"""Batch norm's function and modules. The modules' state dicts are PyTorch's."""

from typing import Any, cast

import torch
from torch import Tensor, distributed

from surekern.core.storage import VersionedState
from surekern.nn.attributes import own_tensors
from surekern.nn.batch_norm.averaging import get_skip_counts
from surekern.nn.batch_norm.delegation import should_delegate
from surekern.nn.batch_norm.routing import normalise
from surekern.nn.meta_tensors import InitializedWhenMaterialized
from surekern.nn.selection import find_override

# torch.fx records the call whole, as its checks cannot run on proxies.
torch.fx.wrap("normalise")


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`, then plus `residual`, then `activation` ("relu").

    `mask`, (N, ...) without the channel axis, leaves positions out. The output there is 0.
    """
    if momentum is None:
        raise TypeError("momentum must be a number, got None")
    return normalise(
        input, weight, bias, running_mean, running_var, None, mask, residual,
        training, momentum, eps, activation, None,
    )  # fmt: skip


class _BatchNorm(VersionedState, torch.nn.modules.batchnorm._BatchNorm):
    _is_switched = False
    """Whether `accelerate` or `freeze` made this layer out of PyTorch's. Pickles store it."""
    _skip_counts: Tensor | None = None
    """See averaging.py. It is no buffer, as `buffers()` must stay those of PyTorch's module."""

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """The keywords are those of `surekern.nn.functional.batch_norm`."""
        if isinstance(input, Tensor):
            if (
                self._is_switched
                and not input.is_cpu
                and (mask is None and residual is None and activation is None)
                and should_delegate(self, input)
            ):
                return super().forward(input)
            self._check_input_dim(input)
        training, momentum, group, skip_counts = self.training, self.momentum, None, None
        parameters, buffers = own_tensors(
            self, "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
        )
        try:
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var = buffers["running_mean"], buffers["running_var"]
            batches = buffers["num_batches_tracked"] if training else None
        except KeyError:
            weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
            batches = self.num_batches_tracked if training else None
        if training:
            group = self._group_name()
            if not self.track_running_stats:
                mean = var = batches = None
        if momentum is None and isinstance(input, Tensor) and not (batches is None or mean is None):
            skip_counts = get_skip_counts(self, mean)
        return normalise(
            input, weight, bias, mean, var, batches, mask, residual,
            training or (mean is None and var is None), momentum, self.eps, activation, group,
            skip_counts,
        )  # fmt: skip

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        vars(self).pop("_skip_counts", None)
        super()._load_from_state_dict(*arguments, **keywords)

    def _group_name(self) -> str | None:
        return None


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on surekern's kernels, with an optional mask."""

    # The name that pickles store.
    __module__ = "surekern.nn"


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on surekern's kernels, with an optional mask."""

    __module__ = "surekern.nn"


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on surekern's kernels, with an optional mask."""

    __module__ = "surekern.nn"


class SyncBatchNorm(_BatchNorm, InitializedWhenMaterialized):
    """Batch norm whose training statistics are those of every process's batch together.

    It works on any device, and local batches may differ in size or be empty. It is no subclass of
    PyTorch's, as DistributedDataParallel refuses those on the CPU.
    """

    __module__ = "surekern.nn"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)
        # transformers initializes the other batch norm classes, but not this one.
        self._attach_initializers()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def _group_name(self) -> str | None:
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        group: Any = self.process_group or distributed.group.WORLD
        return group.group_name if distributed.get_world_size(group) > 1 else None

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: Any = None
    ) -> torch.nn.Module:
        """Switch a model's batch norm layers to this class, in place, and return the model.

        Parameters and hooks stay. A layer of some other subclass is refused.
        """
        base, nn = torch.nn.modules.batchnorm._BatchNorm, torch.nn
        known = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
        layers = {name: each for name, each in module.named_modules() if isinstance(each, base)}
        for name, layer in layers.items():
            if type(layer) not in (*known, BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm):
                kind = type(layer).__name__
                raise TypeError(f"{name or 'module'} is a {kind}, whose behaviour would be lost")
            if method_name := find_override(layer):
                raise TypeError(
                    f"{name or 'module'} overrides {method_name}, so it would not synchronize"
                )
        for layer in layers.values():
            layer.__class__ = cls
            layer.process_group = process_group
            vars(layer).pop("_is_switched", None)
            cast(SyncBatchNorm, layer)._attach_initializers()
        return module
