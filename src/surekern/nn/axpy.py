"""Axpy on tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from surekern.core.arrays import Form
from surekern.core.dispatch import dispatch_on_gpu
from surekern.core.tensors import dense_tensor, layout_of_tensor, to_array, to_tensor
from surekern.nn.forms import by_forms, empty_like, form_of
from surekern.nn.routes import (
    COMPILED,
    EAGER,
    FLOAT_TYPES,
    PLAIN,
    applier,
    backward_route,
    define_operator,
    differentiable,
    on_torch_threads,
    require_device,
    require_float,
    route,
)
from surekern.ops.axpy import api, plain


def _gpu_operands(layout: str, scale: Tensor, x: Tensor, name: str, other: Tensor) -> list[Tensor]:
    api.check_shapes(scale.shape, x.shape, name, other.shape)
    if not scale.dtype == x.dtype == other.dtype:
        raise TypeError(f"scale and {name} must have x's type, {x.dtype}")
    return [scale.flatten(1).contiguous(), dense_tensor(x, layout), dense_tensor(other, layout)]


@on_torch_threads
def _forward(scale: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    if x.is_cpu:
        return to_tensor(api.axpy(to_array(scale), to_array(x), to_array(bias)))
    if not (kernel := dispatch_on_gpu("axpy", x, layout := layout_of_tensor(x))):
        return plain.forward(scale, x, bias)
    scale, x, bias = _gpu_operands(layout, scale, x, "bias", bias)
    kernel(scale, x, bias, out=(y := torch.empty_like(x),))
    return y


@on_torch_threads
def _gradients(dy: Tensor, scale: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.is_cpu:
        gradients = api.axpy_backward(to_array(dy), to_array(scale), to_array(x))
        return to_tensor(gradients.scale), to_tensor(gradients.x)
    if not (kernel := dispatch_on_gpu("axpy_backward", x, layout := layout_of_tensor(x))):
        return plain.backward(dy, scale, x)
    rows, x, dy = _gpu_operands(layout, scale, x, "dy", dy)
    d_scale, d_x = torch.empty_like(rows), torch.empty_like(x)
    kernel(dy, rows, x, out=(d_scale, d_x))
    return d_scale.view(scale.shape), d_x


_GRADIENTS = {
    EAGER: _gradients,
    PLAIN: plain.backward,
    COMPILED: define_operator(
        "axpy_backward(Tensor dy, Tensor scale, Tensor x) -> (Tensor, Tensor)",
        _gradients,
        lambda dy, scale, x: (scale.new_empty(scale.shape), torch.empty_like(x)),
    ),
}


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    scale, x, _ = inputs
    ctx.save_for_backward(scale, x if scale.requires_grad else None)


def _backward(ctx: Any, dy: Tensor, way: str) -> tuple[Tensor, ...]:
    return _from_saved(ctx.saved_tensors, dy, way)


def _from_saved(saved: Any, dy: Tensor, way: str) -> tuple[Tensor, ...]:
    scale, x = saved
    # Without x, only the scale's gradient is wrong, and autograd drops that.
    return *_GRADIENTS[way](dy, scale, dy if x is None else x), dy


_OPERATOR = define_operator(
    "axpy(Tensor scale, Tensor x, Tensor bias) -> Tensor",
    _forward,
    lambda scale, x, bias: torch.empty_like(x),
)
_FORWARD = differentiable(_OPERATOR, _forward, _remember, _backward)


class _Entry(NamedTuple):
    run: Any
    form: Form
    size: int
    scales: int
    wants_gradients: bool


@by_forms
def _entry(op: str, x: Tensor, scale: Tensor, other: Tensor | None) -> _Entry | None:
    """Return the way to a CPU kernel that takes these tensors as they are."""
    tensors = scale, x, x if other is None else other
    if x.dtype not in FLOAT_TYPES or any(tensor.dtype is not x.dtype for tensor in tensors):
        return None
    run = api.prepared(op, *(each for tensor in tensors for each in form_of(tensor)))
    if not run or isinstance(run, api.ByDispatch):
        return None
    wanted = any(tensor.requires_grad for tensor in tensors)
    return _Entry(run, form_of(x), x.numel(), scale.numel(), wanted)


@on_torch_threads
def _direct(entry: _Entry, scale: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    run, form, size, scales, _ = entry
    y = empty_like(x, form)
    run(
        (scale.data_ptr(), scales),
        (x.data_ptr(), size),
        (bias.data_ptr(), size),
        (y.data_ptr(), size),
    )
    return y


class Axpy(torch.autograd.Function):
    """The usual call on the CPU, with nothing between it and the kernels."""

    @staticmethod
    def forward(ctx: Any, entry: _Entry, *inputs: Tensor) -> Tensor:
        _remember(ctx, inputs, None)
        return _direct(entry, *inputs)

    @staticmethod
    @on_torch_threads
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        scale, x = saved = ctx.saved_tensors
        if torch.is_grad_enabled() or not (entry := _entry("axpy_backward", dy, scale, x)):
            return None, *_from_saved(saved, dy, backward_route(dy, EAGER))
        run, form, size, scales, _ = entry
        d_scale, d_x = torch.empty_like(scale), empty_like(dy, form)
        run(
            (dy.data_ptr(), size),
            (scale.data_ptr(), scales),
            ((dy if x is None else x).data_ptr(), size),
            (d_scale.data_ptr(), scales),
            (d_x.data_ptr(), size),
        )
        return None, d_scale, d_x, dy


_direct_with_gradients = applier(Axpy)


def axpy(scale: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    """Return scale[n, c]·x[n, c, ...] + bias[n, c, ...]. Mixed types are promoted.

    scale is (N, C) or (N, C, 1, ...), and bias has x's shape.
    """
    if scale is not None and bias is not None and (entry := _entry("axpy", x, scale, bias)):
        wanted = entry.wants_gradients and torch.is_grad_enabled()
        return (_direct_with_gradients if wanted else _direct)(entry, scale, x, bias)
    require_float("scale", scale)
    require_float("x", x)
    require_float("bias", bias)
    if not scale.dtype == x.dtype == bias.dtype:
        dtype = torch.promote_types(torch.promote_types(scale.dtype, x.dtype), bias.dtype)
        scale, x, bias = scale.to(dtype), x.to(dtype), bias.to(dtype)
    way, on_cpu = route(scale, x, bias), x.is_cpu and scale.is_cpu and bias.is_cpu
    if way != EAGER or not on_cpu:
        api.check_shapes(scale.shape, x.shape, "bias", bias.shape)
    if not on_cpu:
        require_device(x.device, scale=scale, bias=bias)
        # A compiler fuses the plain form with its neighbours, and PyTorch's autograd is cheaper.
        if way != EAGER or not dispatch_on_gpu("axpy", x, layout_of_tensor(x)):
            way = PLAIN
    return plain.forward(scale, x, bias) if way == PLAIN else _FORWARD[way](scale, x, bias)
