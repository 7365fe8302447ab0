"""Axpy on NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import (
    CHANNELS_FIRST,
    Form,
    dense,
    dense_layouts,
    empty_like,
    float_array,
    is_float,
    layout_of,
)
from surekern.core.choices import choices
from surekern.core.dispatch import direct_form, dispatch, forced_rules
from surekern.core.numbers import Array
from surekern.ops.destinations import check_destination, kernel_can_write


class AxpyGradients(NamedTuple):
    """The gradients of scale and x. That of the bias is dy itself."""

    scale: Array
    x: Array


def check_shapes(
    scale: tuple[int, ...], x: tuple[int, ...], name: str, other: tuple[int, ...]
) -> None:
    """Check the shapes of scale, of x, and of another array that must match x."""
    if not 3 <= len(x) <= 5:
        raise ValueError(f"x must have shape (N, C, ...) and rank 3 to 5, got {tuple(x)}")
    if scale != x[:2] and scale != x[:2] + (1,) * (len(x) - 2):
        raise ValueError(
            f"scale must have shape {tuple(x[:2])}, or that with a 1 for each further axis of x, "
            f"got {tuple(scale)}"
        )
    if other != x:
        raise ValueError(f"{name} must have x's shape, {tuple(x)}, got {tuple(other)}")


class ByDispatch(NamedTuple):
    """The way to a kernel without a direct form. It takes only arrays."""

    op: str
    layout: str

    def __call__(self, *arrays: Array) -> None:
        x, scales = arrays[-1], (0,) if self.op == "axpy" else (1, 3)
        given = [
            each.reshape(x.shape[:2]) if i in scales else each for i, each in enumerate(arrays)
        ]
        dispatch(self.op, x, self.layout)(*given[:3], out=tuple(given[3:]))


def prepared(op: str, *forms: Any) -> Any:
    """Check the shape, strides and type of scale, x and the third array.

    Return a function of the kernel's arguments and outputs, or None if some need converting first.
    """
    scale, x, other = (Form(*forms[first : first + 3]) for first in (0, 3, 6))
    name = "bias" if op == "axpy" else "dy"
    if not all(is_float(each.dtype) and each.dtype.isnative for each in (scale, x, other)):
        return None
    check_shapes(scale.shape, x.shape, name, other.shape)
    for each, form in ("scale", scale), (name, other):
        if form.dtype != x.dtype:
            raise TypeError(f"{each} must have x's type, {x.dtype}, got {form.dtype}")
    shared = [layout for layout in dense_layouts(*x) if layout in dense_layouts(*other)]
    if not shared or CHANNELS_FIRST not in dense_layouts(*scale):
        return None
    direct = 0 not in x.shape and direct_form(op, x.dtype, x.shape, shared[0])
    return direct(x.dtype, x.shape, shared[0]) if direct else ByDispatch(op, shared[0])


def _operands(op: str, scale: Any, x: Any, name: str, other: Any) -> tuple[Any, ...]:
    """Check the arguments. Return what `prepared` does, and the arrays that it takes."""
    if not type(scale) is type(x) is type(other) is np.ndarray:
        scale, x, other = float_array("scale", scale), float_array("x", x), float_array(name, other)
    run = choices[
        prepared, forced_rules(), op,
        scale.shape, scale.strides, scale.dtype,
        x.shape, x.strides, x.dtype,
        other.shape, other.strides, other.dtype,
    ]  # fmt: skip
    if run:
        return run, scale, x, other
    scale, x, other = float_array("scale", scale), float_array("x", x), float_array(name, other)
    check_shapes(scale.shape, x.shape, name, other.shape)
    layout = layout_of(x)
    return _operands(op, np.ascontiguousarray(scale), dense(x, layout), name, dense(other, layout))


def axpy(scale: Any, x: Any, bias: Any, *, out: Array | None = None) -> Array:
    """Return scale[n, c]·x[n, c, ...] + bias[n, c, ...], in x's type and memory layout.

    scale is (N, C) or (N, C, 1, ...). `out` may be x or bias, or overlap any input.
    """
    run, scale, x, bias = _operands("axpy", scale, x, "bias", bias)
    if out is not None:
        check_destination("out", out, x)
        if kernel_can_write(out, layout_of(x), (x, bias), (scale,)):
            run(scale, x, bias, out)
            return out
    run(scale, x, bias, y := empty_like(x))
    if out is None:
        return y
    out[...] = y
    return out


def axpy_backward(dy: Any, scale: Any, x: Any) -> AxpyGradients:
    """Return the gradients of `axpy`, in the shapes of scale and x."""
    run, scale, x, dy = _operands("axpy_backward", scale, x, "dy", dy)
    run(dy, scale, x, d_scale := np.empty(scale.shape, x.dtype), d_x := empty_like(x))
    return AxpyGradients(d_scale, d_x)
