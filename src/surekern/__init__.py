"""Fast, checked neural-network kernels written in Python."""

from types import ModuleType

from surekern.core.signals import defer_signals

with defer_signals():
    from surekern.core.dispatch import force_kernel
    from surekern.core.errors import NoKernelError, PluginWarning, ReferenceFallbackWarning
    from surekern.core.loading import imported
    from surekern.core.registry import Call, Kernel, kernels, register_kernel
    from surekern.core.threads import get_num_threads, set_num_threads
    from surekern.ops import which_kernel
    from surekern.ops.axpy.api import AxpyGradients, axpy, axpy_backward
    from surekern.ops.batch_norm.api import (
        BatchNormGradients,
        BatchNormSaved,
        batch_norm,
        batch_norm_backward,
    )
    from surekern.ops.batch_norm.folding import fold_batch_norm
    from surekern.ops.crf.api import CRFGradients, Decoded, LinearChainCRF, Path
    from surekern.ops.crf.constraints import Constraints, tagging_constraints
    from surekern.ops.fully_connected.api import (
        FullyConnectedGradients,
        fully_connected,
        fully_connected_backward,
    )
    from surekern.ops.fully_connected.checks import interleave
    from surekern.ops.fully_connected.float_layers import FullyConnected, Int8FullyConnected
    from surekern.ops.fully_connected.integer_layers import (
        FixedPointFullyConnected,
        QuantizedFullyConnected,
    )
    from surekern.ops.fully_connected.quantization import (
        Quantization,
        from_fixed_point,
        to_fixed_point,
    )

__version__ = "0.5.0"

__all__ = [
    "AxpyGradients",
    "BatchNormGradients",
    "BatchNormSaved",
    "CRFGradients",
    "Call",
    "Constraints",
    "Decoded",
    "FixedPointFullyConnected",
    "FullyConnected",
    "FullyConnectedGradients",
    "Int8FullyConnected",
    "Kernel",
    "LinearChainCRF",
    "NoKernelError",
    "Path",
    "PluginWarning",
    "Quantization",
    "QuantizedFullyConnected",
    "ReferenceFallbackWarning",
    "axpy",
    "axpy_backward",
    "batch_norm",
    "batch_norm_backward",
    "fold_batch_norm",
    "force_kernel",
    "from_fixed_point",
    "fully_connected",
    "fully_connected_backward",
    "get_num_threads",
    "interleave",
    "kernels",
    "register_kernel",
    "set_num_threads",
    "tagging_constraints",
    "to_fixed_point",
    "which_kernel",
]


def __getattr__(name: str) -> ModuleType:
    # PyTorch is optional and slow to import, so surekern.nn loads at first use.
    if name != "nn":
        raise AttributeError(f"module 'surekern' has no attribute {name!r}")
    return imported("surekern.nn")
