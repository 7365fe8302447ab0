"""PyTorch modules and functions on surekern's kernels."""

from surekern.core.signals import defer_signals

with defer_signals():
    from surekern.core.loading import imported
    from surekern.nn import functional
    from surekern.nn.batch_norm.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
    from surekern.nn.crf import CRF, BestPaths
    from surekern.nn.frozen import freeze, int8_errors
    from surekern.nn.frozen.folding import FoldedConv1d, FoldedConv2d, FoldedConv3d
    from surekern.nn.frozen.linear import FrozenConv1D, FrozenLinear
    from surekern.nn.linear import Linear
    from surekern.nn.switching import Report, accelerate

__all__ = [
    "CRF",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BestPaths",
    "FoldedConv1d",
    "FoldedConv2d",
    "FoldedConv3d",
    "FrozenConv1D",
    "FrozenLinear",
    "Linear",
    "Report",
    "SyncBatchNorm",
    "accelerate",
    "freeze",
    "functional",
    "int8_errors",
]


def __getattr__(name: str) -> type:
    # Pickles name this class here. It is imported at first use, as it needs pytorch-crf.
    if name != "SwitchedCRF":
        raise AttributeError(f"module 'surekern.nn' has no attribute {name!r}")
    return imported("surekern.nn.crf_switched:SwitchedCRF")
