"""A linear layer that reads its weight afresh at each call, so no copy can go stale."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surekern.core.arrays import Form
from surekern.core.choices import choices
from surekern.core.dispatch import direct_form, dispatch, forced_rules
from surekern.core.numbers import Array
from surekern.core.storage import VersionedState
from surekern.core.tensors import new_empty, stored_type, to_array
from surekern.nn.attributes import own_tensors
from surekern.nn.forms import span
from surekern.nn.routes import (
    COMPILED,
    EAGER,
    FLOAT_TYPES,
    ORDINARY,
    PLAIN,
    define_operator,
    differentiable,
    is_captured,
    on_torch_threads,
    route,
)
from surekern.ops.fully_connected import plain

_NARROWER_THAN_FLOAT64 = FLOAT_TYPES - {torch.float64}
# Reading the weight costs PyTorch about as much as this many rows: with gradients, and without.
_READING_ROWS, _READING_ROWS_ALONE = 8, 48
# How many float32 rows a row costs it.
_ROW_COSTS = {torch.float64: 2, torch.float16: 32, torch.bfloat16: 32}
# On such a CPU PyTorch multiplies bfloat16 as it is. The unpacked kernels widen it, which at least
# halves their rate once the rows are more than a few.
_MULTIPLIES_BFLOAT16, _FEW_ROWS = torch.cpu._is_avx512_bf16_supported(), 24


def _matrix(weight: Tensor) -> tuple[Tensor, str]:
    """Return the weight contiguous in either order, and the layout of its memory."""
    if weight.is_contiguous() or not weight.t().is_contiguous():
        return weight.contiguous().resolve_neg(), "out_in"
    return weight.resolve_neg(), "in_out"


def _direct(op: str, dtype: torch.dtype, shape: tuple[int, ...], n: int, layout: str) -> Any:
    direct = direct_form(op, stored := stored_type(dtype), tuple(shape))
    return direct and direct(stored, math.prod(shape[:-1]), n, shape[-1], layout)


def _arrays(*tensors: Tensor | None) -> tuple[Array | None, ...]:
    return tuple(None if each is None else to_array(each) for each in tensors)


def _alike(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    """Say whether these are dense CPU tensors of one float type."""
    for each in tensors:
        if each is not None and not (
            each.is_cpu
            and each.dtype is dtype
            and each.layout is torch.strided
            and not each.is_nested
        ):
            return False
    return dtype in FLOAT_TYPES


def _gradient_suits(dy: Tensor, x: Tensor | None, weight: Tensor | None) -> bool:
    # A lazy tensor of zeros has no memory.
    if not _alike(dy.dtype, dy, x, weight) or dy._is_zerotensor() or not (shape := dy.shape):
        return False
    if x is not None and (x.dim(), x.shape[:-1]) != (len(shape), shape[:-1]):
        return False
    if weight is None:
        return True
    return weight.dim() == 2 and weight.shape == (shape[-1], (weight if x is None else x).shape[-1])


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        _alike(x.dtype, x, weight, bias)
        and len(shape := weight.shape) == 2
        and x.shape[-1:] == shape[1:]
        and (bias is None or bias.shape == shape[:1])
    )


@on_torch_threads
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, (weight, layout) = x.contiguous().resolve_neg(), _matrix(weight)
    shape, n = x.shape, weight.shape[0]
    if bias is not None:
        bias = (bias.float() if x.itemsize == 2 else bias).contiguous().resolve_neg()
    y = new_empty(x, *shape[:-1], n)
    if run := choices[_direct, forced_rules(), "fully_connected", x.dtype, shape, n, layout]:
        run(span(x), span(weight), span(bias), None, span(y))
    else:
        dispatch("fully_connected", to_array(x))(*_arrays(x, weight, bias), None, out=_arrays(y))
    return y


@on_torch_threads
def _gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """x is given if the weight's gradient is wanted, and the weight if that of x is."""
    op, dy, (*batch, n) = "fully_connected_backward", dy.contiguous().resolve_neg(), dy.shape
    d_x, d_weight, k, layout = None, None, 0, "out_in"
    if weight is not None:
        (weight, layout), k = _matrix(weight), weight.shape[1]
        d_x = new_empty(dy, *batch, k)
    if x is not None:
        x, k = x.contiguous().resolve_neg(), x.shape[-1]
        d_weight = new_empty(dy, n, k)
    out = d_x, d_weight, dy.new_empty(n) if wanted[2] else None
    if run := choices[_direct, forced_rules(), op, dy.dtype, (*batch, k), n, layout]:
        run(*map(span, (dy, x, weight, *out)))
    else:
        main: Any = Form((*batch, k), (), stored_type(dy.dtype))
        dispatch(op, main)(*_arrays(dy, x, weight), out=_arrays(*out))
    return out


def _checked_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Anyone may call an operator, and with anything."""
    if not _suits(x, weight, bias):
        raise ValueError(
            "x, weight and bias must be CPU tensors of one float type that fit together"
        )
    return _forward(x, weight, bias)


def _described_gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, has_bias: bool
) -> tuple[Tensor, ...]:
    return (
        dy.new_empty(0 if weight is None else (*dy.shape[:-1], weight.shape[1])),
        dy.new_empty(0 if x is None else (dy.shape[-1], x.shape[-1])),
        dy.new_empty(dy.shape[-1] if has_bias else 0),
    )


def _checked_gradients(
    dy: Tensor, x: Tensor | None, weight: Tensor | None, has_bias: bool
) -> tuple[Tensor, ...]:
    if not _gradient_suits(dy, x, weight):
        raise ValueError("dy, x and weight must be CPU tensors of one float type that fit together")
    gradients = _gradients(dy, x, weight, (weight is not None, x is not None, has_bias))
    return tuple(dy.new_empty(0) if each is None else each for each in gradients)


_BACKWARD = define_operator(
    "linear_backward(Tensor dy, Tensor? x, Tensor? weight, bool has_bias)"
    " -> (Tensor, Tensor, Tensor)",
    _checked_gradients,
    _described_gradients,
)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    (x, weight, _), wanted = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if wanted[1] else None, weight if wanted[0] else None)


def _backward(ctx: Any, dy: Tensor, way: str) -> tuple[Tensor | None, ...]:
    (x, weight), wanted = ctx.saved_tensors, (*ctx.needs_input_grad, False)[:3]
    if way == COMPILED:
        gradients = _BACKWARD(dy, x, weight, wanted[2])
        return tuple(each if kept else None for each, kept in zip(gradients, wanted, strict=True))
    if way == EAGER and not _gradient_suits(dy, x, weight):
        # Hooks on saved tensors, or edits to `.data`, may have changed them since the forward.
        way = PLAIN
    return (_gradients if way == EAGER else plain.backward)(dy, x, weight, wanted)


_OPERATOR = define_operator(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _checked_forward,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
_FORWARD = differentiable(_OPERATOR, _forward, _remember, _backward)


def _autocast(tensor: Any) -> Any:
    if tensor is None or tensor.dtype not in _NARROWER_THAN_FLOAT64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu"))


def _is_tiny(x: Tensor, weight: Tensor, least_work: int) -> bool:
    if len(shape := weight.shape) != 2:
        return True
    reading = (_READING_ROWS if torch.is_grad_enabled() else _READING_ROWS_ALONE) * shape[1]
    return 0 < (_ROW_COSTS.get(x.dtype, 1) * x.numel() + reading) * shape[0] < least_work


def _linear(layer: Any, x: Tensor) -> Tensor:
    parameters, _ = own_tensors(layer, "weight", "bias")
    try:
        weight, bias = parameters["weight"], parameters["bias"]
    except KeyError:
        weight, bias = layer.weight, layer.bias
    if (
        type(x) not in ORDINARY
        or type(weight) not in ORDINARY
        or not x.is_cpu
        or is_captured()
        or _is_tiny(x, weight, layer.least_work)
        or (way := route(x, weight, bias)) == PLAIN
    ):
        return functional.linear(x, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        x, weight, bias = map(_autocast, (x, weight, bias))
    if not _suits(x, weight, bias) or (
        _MULTIPLIES_BFLOAT16 and x.dtype is torch.bfloat16 and x.numel() > _FEW_ROWS * x.shape[-1]
    ):
        # PyTorch computes it, or says what is wrong. Its oneDNN layout divides by a size of 0.
        x, weight = (t.to_dense() if t.is_mkldnn and not t.numel() else t for t in (x, weight))
        return functional.linear(x, weight, bias)
    if way == EAGER and not torch.is_grad_enabled():
        return _forward(x, weight, bias)
    return _FORWARD[way](x, weight, bias)


class Linear(VersionedState, torch.nn.Linear):
    """`torch.nn.Linear` on surekern's CPU kernels. It has no state of its own."""

    __module__ = "surekern.nn"

    least_work = 8_000_000
    """Where (rows + 8)·in_features·out_features is below this, PyTorch's cheaper call is used.

    The 8 is 48 without gradients. A row counts twice in float64, and 32 times in the half types.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return _linear(self, input)
        return functional.linear(input, self.weight, self.bias)
