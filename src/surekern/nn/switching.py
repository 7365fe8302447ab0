"""`accelerate`: switching a model's layers to our classes, in place."""

import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn

from surekern.core.loading import imported
from surekern.nn.batch_norm.delegation import DELEGATION_RULE
from surekern.nn.batch_norm.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from surekern.nn.crf import CRF
from surekern.nn.linear import Linear
from surekern.nn.selection import (
    Skip,
    conv1d_class,
    find_override,
    require_module,
    skipped_modules,
)

_SHOWN_NAMES = 3


@dataclass(repr=False, eq=False)
class Report:
    """What `accelerate` did. The keys are those of `named_modules`."""

    switched: dict[str, type] = field(default_factory=dict)
    """Each switched layer's former class."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each other linear, batch norm or CRF layer was left."""
    delegated: dict[str, str] = field(default_factory=dict)
    """Which calls each switched batch norm leaves to PyTorch, wherever the model is moved."""
    _changes: list[tuple[nn.Module, type, type]] = field(default_factory=list)

    def undo(self) -> None:
        """Switch the layers back. Their parameters and buffers stay as they are now."""
        for name, (module, before, after) in zip(self.switched, self._changes, strict=False):
            if type(module) not in (before, after):
                now = type(module).__name__
                raise RuntimeError(
                    f"{name or 'the model'} has since become a {now}: undo that first"
                )
            if getattr(module, "_forbidden", None) is not None:
                raise RuntimeError(f"{name or 'the model'} has constraints, which would be lost")
        while self._changes:
            module, module.__class__, _ = self._changes.pop()
            vars(module).pop("_is_switched", None)

    def __repr__(self) -> str:
        counts = Counter(kind.__name__ for kind in self.switched.values())
        lines = [f"Switched {', '.join(f'{n} {kind}' for kind, n in counts.items()) or 'nothing'}."]
        for prefix, reasons in ("Skipped", self.skipped), ("In", self.delegated):
            for reason in dict.fromkeys(reasons.values()):
                names = [name or "the model" for name, why in reasons.items() if why == reason]
                more = f" and {len(names) - _SHOWN_NAMES} more" * (len(names) > _SHOWN_NAMES)
                lines.append(f"{prefix} {', '.join(names[:_SHOWN_NAMES])}{more}: {reason}.")
        return "\n".join(lines)


def _replacements() -> dict[type, type]:
    ours: dict[type, type] = {
        nn.Linear: Linear,
        nn.BatchNorm1d: BatchNorm1d,
        nn.BatchNorm2d: BatchNorm2d,
        nn.BatchNorm3d: BatchNorm3d,
    }
    if torchcrf := sys.modules.get("torchcrf"):
        ours[torchcrf.CRF] = imported("surekern.nn.crf_switched:SwitchedCRF")
    return ours


def _why_not(module: nn.Module, ours: dict[type, type]) -> str | None:
    """Return why a layer stays as it is, or None if it can be switched."""
    kind = type(module)
    if kind in ours:
        method_name = find_override(module)
        return method_name and f"its {method_name} has been replaced"
    if kind in (*ours.values(), CRF, SyncBatchNorm):
        return "already surekern's"
    if nn.utils.parametrize.is_parametrized(module):
        return "parametrised, which gives it a class of its own"
    if kind is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention reads its weight and never calls it"
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript code cannot be changed"
    if kind is conv1d_class():
        return "only freeze takes Conv1D"
    if kind is nn.SyncBatchNorm:
        return "use surekern.nn.SyncBatchNorm.convert_sync_batchnorm"
    return f"{kind.__name__} is a class with its own behaviour"


def switch(model: nn.Module, skipped: set[int]) -> Report:
    ours, report = _replacements(), Report()
    related = *ours, CRF, nn.modules.batchnorm._BatchNorm, torch.jit.ScriptModule, conv1d_class()
    for name, module in model.named_modules():
        if not issubclass(type(module), related):
            continue
        if reason := "in skip" if id(module) in skipped else _why_not(module, ours):
            report.skipped[name] = reason
            continue
        report.switched[name] = before = type(module)
        report._changes.append((module, before, ours[before]))
        module.__class__ = ours[before]
        if isinstance(module, CRF):
            module._attach_initializers()
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            vars(module)["_is_switched"], report.delegated[name] = True, DELEGATION_RULE
    return report


def accelerate(model: nn.Module, *, skip: Skip = ()) -> Report:
    """Switch a model's Linear, BatchNorm and pytorch-crf layers to surekern's, in place.

    Parameters, ties, hooks and state-dict keys stay as they are, and the model still trains.
    skip: names (with shell wildcards), classes or modules to leave, with all that they hold.
    """
    require_module(model)
    return switch(model, skipped_modules(model, skip))
