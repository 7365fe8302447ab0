"""Folding batch norm into the layer before it, on NumPy arrays."""

from typing import Any

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST, empty_like, float_array
from surekern.core.loading import imported
from surekern.core.numbers import COMPUTED_IN, FLOAT64, Array
from surekern.core.scalars import real_number, whole_number
from surekern.ops.batch_norm.api import running_spread
from surekern.ops.batch_norm.operands import per_statistic

_ROUNDING = 2.0**-24


@np.errstate(all="ignore")
def fold_batch_norm(
    layer_weight: Any,
    layer_bias: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any,
    running_var: Any = None,
    running_inv_std: Any = None,
    eps: float = 1e-5,
    axis: int = 0,
) -> tuple[Array, Array]:
    """Return the weight and bias of one layer that equals a layer and then batch norm in inference.

    The layer is linear or a convolution, and `axis` is that of its weight's outputs. Both results
    have that weight's type.
    """
    layer_weight, eps = float_array("layer_weight", layer_weight), real_number("eps", eps)
    axis = whole_number("axis", axis, -layer_weight.ndim, layer_weight.ndim - 1)
    name, spread = running_spread(running_mean, running_var, running_inv_std, "folding")

    def exact(name: str, value: Any, absent: float = 0.0) -> Any:
        if value is None:
            return absent
        shape = (layer_weight.shape[axis],)
        return per_statistic(name, value, shape, FLOAT64, CHANNELS_FIRST)

    spread = exact(name, spread)
    scale = exact("weight", weight, 1) * (spread if running_var is None else (spread + eps) ** -0.5)
    centred = exact("layer_bias", layer_bias) - exact("running_mean", running_mean)
    folded_bias = (centred * scale + exact("bias", bias)).astype(layer_weight.dtype)
    return _scaled(layer_weight, scale, axis), folded_bias


def _scaled(weight: Array, scale: Array, axis: int) -> Array:
    narrow = scale.astype(COMPUTED_IN[weight.dtype])
    if np.count_nonzero(abs(narrow - scale) > _ROUNDING * abs(scale)):
        # A scale is out of float32's range, though its products may not be.
        return _scaled(weight.astype(FLOAT64), scale, axis).astype(weight.dtype)
    scaled = (empty_like if weight.flags.forc else np.empty_like)(weight)
    if not weight.flags.forc and scaled.strides != weight.strides:
        scaled[...], weight = weight, scaled
    if scaled.size:
        # Imported at first use, as it brings in Numba.
        imported("surekern.ops.batch_norm.cpu.scaling:scale_along")(axis, weight, narrow, scaled)
    return scaled
