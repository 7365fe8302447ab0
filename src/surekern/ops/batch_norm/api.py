"""Batch norm on NumPy arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST, empty_like, float_array, memory_axes, require_shape
from surekern.core.dispatch import dispatch
from surekern.core.loading import imported
from surekern.core.numbers import COMPUTED_IN, FLOAT64, Array
from surekern.core.scalars import flag, real_number
from surekern.core.storage import VersionedState
from surekern.ops.batch_norm import BATCH_MEAN, INV_STD, MEAN, ROWS, SHARE, SLOPE, activations
from surekern.ops.batch_norm.checks import check_positions, is_relu, one_value_error
from surekern.ops.batch_norm.operands import (
    boolean_mask,
    check_running,
    like_x,
    main_array,
    per_statistic,
    write_back,
)
from surekern.ops.destinations import check_destination, kernel_can_write


class BatchNormSaved(VersionedState):
    """What the backward pass needs from the forward pass.

    Build one yourself from a mean and an inverse standard deviation: the batch's own if `training`,
    and otherwise constants. Both are (C,), or have a sample's shape if not spatial.
    """

    # The name that pickles store.
    __module__ = "surekern"

    _shape: tuple[int, ...] | None = None
    """x's, if the forward pass made this. `_rows` then holds more than the first two."""
    _mask: Array | None = None
    _gate: Array | None = None
    """y, after a ReLU."""
    _gate_checksum: bytes | None = None
    _gate_layout = CHANNELS_FIRST
    _overwritten: Array | None = None
    """The caller's `out`, if it overlapped x."""
    _has_residual = False

    def __init__(self, mean: Any, inv_std: Any, training: bool = True, *, mask: Any = None) -> None:
        mean, inv_std = float_array("mean", mean), float_array("inv_std", inv_std)
        require_shape("inv_std", inv_std, mean.shape)
        self._rows, self.training = np.zeros((ROWS, *mean.shape)), flag("training", training)
        self._rows[MEAN], self._rows[INV_STD] = mean, inv_std
        self._mask = None if mask is None else boolean_mask(mask)

    @property
    def mean(self) -> Array:
        """What was taken from x, as float64."""
        return self._rows[MEAN]

    @property
    def inv_std(self) -> Array:
        """What x - mean was multiplied by, as float64."""
        return self._rows[INV_STD]

    def __repr__(self) -> str:
        return f"BatchNormSaved({self.mean!r}, {self.inv_std!r}, training={self.training})"

    def _check_gate(self) -> None:
        if self._gate is None or self._gate_checksum is None:
            return
        if _compute_checksum(self._gate, self._gate_layout) != self._gate_checksum:
            raise ValueError("the forward pass's y has changed, and the ReLU's gradient needs it")

    def _rows_for(self, shape: tuple[int, ...]) -> Array:
        """Check that this suits an x, and return the rows that the kernels take."""
        if self._shape is not None:
            if shape != self._shape:
                raise ValueError(
                    f"x must have the forward pass's shape, {self._shape}, got {shape}"
                )
            return self._rows
        if self.mean.shape not in (shape[1:2], shape[1:]):
            raise ValueError(
                f"saved.mean must have shape {shape[1:2]} or {shape[1:]}, got {self.mean.shape}"
            )
        check_positions(shape, None if self._mask is None else self._mask.shape, None)
        rows = self._rows.copy()
        rows[BATCH_MEAN] = self.mean
        rows[SHARE] = 1 / np.maximum(_values(shape, self._mask, self.mean.ndim == 1), 1)
        with np.errstate(all="ignore"):
            rows[SLOPE] = self.inv_std**2 * rows[SHARE]
        return rows


class BatchNormGradients(NamedTuple):
    x: Array
    weight: Array
    bias: Array
    residual: Array | None
    """None if the forward pass had no residual."""


def _compute_checksum(y: Array, layout: str) -> bytes:
    """Arrays have no version counter, so only its values show that y has been changed or reused."""
    values = y.transpose(memory_axes(y.ndim, layout)).ravel()
    return imported("surekern.cpu.checksum:compute_checksum")(values)


def _values(shape: tuple[int, ...], mask: Array | None, spatial: bool) -> Any:
    """Return how many values each statistic is taken over."""
    if mask is None:
        return shape[0] * math.prod(shape[2:]) if spatial else shape[0]
    return np.count_nonzero(mask, None if spatial else 0)


def running_spread(mean: Any, var: Any, inv_std: Any, needed_by: str | None) -> tuple[str, Any]:
    """Check which running arrays are given, and return the name and value of the second."""
    if var is not None and inv_std is not None:
        raise ValueError("give running_var or running_inv_std, not both")
    name, spread = ("running_var", var) if inv_std is None else ("running_inv_std", inv_std)
    if (mean is None) != (spread is None):
        raise ValueError("running_mean must come with running_var or running_inv_std")
    if mean is None and needed_by:
        raise ValueError(f"{needed_by} needs running_mean, and running_var or running_inv_std")
    return name, spread


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    running_inv_std: Any = None,
    training: bool = True,
    momentum: float = 0.1,
    blend: float = 0.0,
    eps: float = 1e-5,
    spatial: bool = True,
    mask: Any = None,
    residual: Any = None,
    activation: str | None = None,
    out: Array | None = None,
) -> tuple[Array, BatchNormSaved]:
    """Return activation(weight·(x - mean)·inv_std + bias + residual), and what backward needs.

    x is (N, C, ...). weight, bias and the running arrays are (C,), or have a sample's shape if not
    `spatial`. Training updates the running arrays in place, and `blend` is their share in the mean
    and inv_std. `mask`, (N, ...), leaves positions out. y has x's type and memory layout.
    """
    given_x, (x, layout) = x, main_array(x)
    shape, real, relu = x.shape, COMPUTED_IN[x.dtype], is_relu(activation)
    if not type(momentum) is type(blend) is type(eps) is float or not (
        0 <= momentum <= 1 and 0 <= blend <= 1 and 0 <= eps < math.inf
    ):
        momentum, blend = real_number("momentum", momentum, 1), real_number("blend", blend, 1)
        eps = real_number("eps", eps)
    if not type(training) is type(spatial) is bool:
        training, spatial = flag("training", training), flag("spatial", spatial)
    if not training:
        momentum, blend = 0.0, 1.0
    needed_by = "inference" if not training else "blend" if blend else None
    spread_name, spread = running_spread(running_mean, running_var, running_inv_std, needed_by)
    running, spatial = (running_mean, spread), spatial or len(shape) == 2
    if updating := momentum and spread is not None:
        others = ("x", x), ("weight", weight), ("bias", bias), ("residual", residual), ("out", out)
        check_running("running_mean", running_mean, others)
        check_running(spread_name, spread, (*others, ("running_mean", running_mean)))

    each = shape[1:2] if spatial else shape[1:]
    if weight is not None:
        weight = per_statistic("weight", weight, each, real, layout)
    if bias is not None:
        bias = per_statistic("bias", bias, each, real, layout)
    if spread is not None:
        running_mean, spread = (
            float_array("running_mean", running_mean),
            float_array(spread_name, spread),
        )
        held_in = FLOAT64 if 8 in (running_mean.itemsize, spread.itemsize) else real
        if running_mean.dtype != spread.dtype:
            # Neither may change before both are known to fit.
            running_mean, spread = running_mean.copy(), spread.copy()
        running_mean = per_statistic("running_mean", running_mean, each, held_in, layout)
        spread = per_statistic(spread_name, spread, each, held_in, layout)
    if residual is not None:
        residual = like_x("residual", residual, x, layout)
    if mask is not None:
        mask = boolean_mask(mask)
        check_positions(shape, mask.shape, None)
    if training:
        values = _values(shape, mask, spatial)
        if values == 1 if type(values) is int else (values == 1).any():
            raise one_value_error(shape, mask is not None)
    if out is not None:
        check_destination("out", out, x)
    kept = weight, bias, running_mean, spread
    y = (
        out
        if out is not None and kernel_can_write(out, layout, (x, residual), kept)
        else empty_like(x)
    )

    options = momentum, blend, eps, running_inv_std is not None, relu
    if spatial:
        rows = np.empty((ROWS, shape[1]))
        dispatch("batch_norm", x, layout)(
            x, *kept, None, mask, residual, *options, None, out=(y, rows)
        )
    else:
        rows = activations.forward(x, layout, kept, mask, residual, options, y)
    if updating and not (running_mean is running[0] and spread is running[1]):
        write_back(running, (running_mean, spread), layout)
    if out is not None and y is not out:
        out[...] = y

    saved = BatchNormSaved.__new__(BatchNormSaved)
    saved._rows, saved._shape, saved.training = rows, shape, momentum != 0 or blend != 1
    saved._mask, saved._has_residual = mask, residual is not None
    if relu:
        saved._gate, saved._gate_layout = np.asarray(y).view(), layout
        saved._gate_checksum = _compute_checksum(y, layout)
    if out is not None and np.may_share_memory(out, given_x):
        saved._overwritten = out
    return y if out is None else out, saved


def batch_norm_backward(
    dy: Any, x: Any, weight: Any, saved: BatchNormSaved, *, add_to: Array | None = None
) -> BatchNormGradients:
    """Return the gradients of `batch_norm`. That of x is added to `add_to`, if given, in place.

    After a ReLU, this reads the forward pass's y, which must not have changed.
    """
    if not isinstance(saved, BatchNormSaved):
        raise TypeError(f"saved must be a BatchNormSaved, got {type(saved).__name__}")
    if saved._overwritten is not None and np.shares_memory(saved._overwritten, x):
        raise ValueError("x was overwritten by the forward pass's out: backward needs a copy")
    saved._check_gate()
    x, layout = main_array(x)
    rows, real, mask, gate = (
        saved._rows_for(x.shape),
        COMPUTED_IN[x.dtype],
        saved._mask,
        saved._gate,
    )
    dy, each = like_x("dy", dy, x, layout), rows.shape[1:]
    if weight is not None:
        weight = per_statistic("weight", weight, each, real, layout)
    if gate is not None:
        gate = like_x("the forward pass's y", gate, x, layout)
    before = None
    if add_to is not None:
        check_destination("add_to", add_to, x)
        before = like_x("add_to", add_to, x, layout)
    direct = add_to is not None and kernel_can_write(
        add_to, layout, (), (dy, x, weight, gate, rows)
    )
    dx = add_to if add_to is not None and direct else empty_like(x)
    d_residual = empty_like(x) if saved._has_residual else None

    if len(each) == 1:
        d_weight, d_bias = np.empty(each, real), np.empty(each, real)
        dispatch("batch_norm_backward", x, layout)(
            dy, x, weight, rows, mask, gate, before, saved.training, None,
            out=(dx, d_weight, d_bias, d_residual),
        )  # fmt: skip
    else:
        d_weight, d_bias = activations.backward(
            dy, x, layout, weight, rows, mask, gate, before, saved.training, dx, d_residual
        )
    if add_to is not None and not direct:
        add_to[...] = dx
    return BatchNormGradients(dx if add_to is None else add_to, d_weight, d_bias, d_residual)
