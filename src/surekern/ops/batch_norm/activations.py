"""One statistic for each element of a sample: batch norm of x seen as (N, activations).

A mask then differs from column to column, which kernels do not take. So the masked moments are
found here, and the kernels' results are masked afterwards.
"""

from typing import Any

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST
from surekern.core.dispatch import dispatch
from surekern.core.numbers import COMPUTED_IN, Array
from surekern.ops.batch_norm import ROWS
from surekern.ops.batch_norm.operands import as_samples, by_activation


def _flat(layout: str, *arrays: Array | None) -> list[Any]:
    return [None if array is None else by_activation(array, layout) for array in arrays]


def _masked_off(mask: Array, x: Array, layout: str) -> Array:
    return by_activation(np.broadcast_to(~mask[:, None], x.shape), layout)


def _zeroed(array: Array, off: Array, dtype: Any = None) -> Array:
    copy = array.astype(dtype or array.dtype)
    np.putmask(copy, off, 0)
    return copy


@np.errstate(all="ignore")
def _moments(x: Array, off: Array) -> Array:
    count = len(x) - np.count_nonzero(off, 0)
    deviations, mean = _zeroed(x, off, np.float64), np.zeros(len(count))
    # The second round takes up the first one's rounding.
    for _ in range(2):
        step = deviations.sum(0) / np.maximum(count, 1)
        mean += step
        deviations -= step
        np.putmask(deviations, off, 0)
    return np.array(
        [mean, np.einsum("na,na->a", deviations, deviations) / np.maximum(count, 1), count]
    )


def forward(
    x: Array,
    layout: str,
    per_statistic: tuple[Array | None, ...],
    mask: Array | None,
    residual: Array | None,
    options: tuple[Any, ...],
    y: Array,
) -> Array:
    """Fill y, and return the saved rows, each in a sample's shape."""
    columns, residual, y = _flat(layout, x, residual, y)
    off = None if mask is None else _masked_off(mask, x, layout)
    moments = None if off is None or options[:2] == (0, 1) else _moments(columns, off)
    rows = np.empty((ROWS, columns.shape[1]))
    dispatch("batch_norm", columns, CHANNELS_FIRST)(
        columns, *per_statistic, None, None, residual, *options, moments, out=(y, rows)
    )
    if off is not None:
        np.putmask(y, off, 0)
    return as_samples(rows, x.shape[1:], layout)


def backward(
    dy: Array,
    x: Array,
    layout: str,
    weight: Array | None,
    rows: Array,
    mask: Array | None,
    gate: Array | None,
    add_to: Array | None,
    training: bool,
    dx: Array,
    d_residual: Array | None,
) -> Array:
    """Fill dx and d_residual, and return the gradients of the weight and bias as two rows."""
    dy, columns, rows, gate, add_to, dx, d_residual = _flat(
        layout, dy, x, rows, gate, add_to, dx, d_residual
    )
    if mask is not None:
        off = _masked_off(mask, x, layout)
        dy, columns, unchanged = (
            _zeroed(dy, off),
            _zeroed(columns, off),
            0 if add_to is None else add_to[off],
        )
    sums = np.empty((2, columns.shape[1]), COMPUTED_IN[x.dtype])
    dispatch("batch_norm_backward", columns, CHANNELS_FIRST)(
        dy, columns, weight, np.ascontiguousarray(rows), None, gate, add_to, training, None,
        out=(dx, *sums, d_residual),
    )  # fmt: skip
    if mask is not None:
        dx[off] = unchanged
    return as_samples(sums, x.shape[1:], layout)
