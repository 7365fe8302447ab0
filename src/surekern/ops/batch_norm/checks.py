"""The checks that arrays and tensors share. They see only shapes and numbers."""

import warnings
from collections.abc import Sequence
from typing import Any

from surekern.core.scalars import one_of


def check_positions(
    x: Sequence[int], mask: Sequence[int] | None, residual: Sequence[int] | None
) -> None:
    """Check the shapes of the mask and the residual against x's."""
    if mask is not None and tuple(mask) != (x[0], *x[2:]):
        raise ValueError(
            f"mask must have x's shape without the channels, {(x[0], *x[2:])}, got {tuple(mask)}"
        )
    if residual is not None and residual != x:
        raise ValueError(f"residual must have x's shape, {tuple(x)}, got {tuple(residual)}")


def one_value_error(x: Sequence[int], masked: bool) -> ValueError:
    """Return the error for a batch that has no variance, in PyTorch's words."""
    return ValueError(
        f"Expected more than 1 value per channel when training, got input size {x}"
        + (" and a mask that leaves 1" if masked else "")
    )


def warn_of_overflow() -> None:
    warnings.warn(
        "a channel's running statistics were not updated, as their type cannot hold the new "
        "values: keep them in float32",
        RuntimeWarning,
        stacklevel=4,
    )


def is_relu(activation: Any) -> bool:
    return activation is not None and bool(one_of("activation", activation, (None, "relu")))
