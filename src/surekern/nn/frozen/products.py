"""A packed NumPy layer's product on tensors, called directly or as a PyTorch operator."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surekern.core.tensors import new_empty, stored_type, to_array, to_tensor
from surekern.nn.frozen.refusals import NO_GRADIENT
from surekern.nn.routes import define_operator, on_torch_threads, require_float
from surekern.ops.fully_connected.float_layers import Int8FullyConnected

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": torch.relu_,
    "relu6": lambda y: y.clamp_min_(0).clamp_max_(6),
    "gelu": functional.gelu,
}
"""Each may overwrite its argument."""

# Not a WeakValueDictionary, whose callback is Python code and so would discard an interrupt.
_layers: dict[int, weakref.ref[Any]] = {}
_numbers = count()


def numbered(layer: Any) -> int:
    """Return a new number, by which `PRODUCT` finds the layer for as long as that lives."""
    number = next(_numbers)
    _layers[number] = weakref.ref(layer, partial(_layers.pop, number))
    return number


@on_torch_threads
def product(layer: Any, x: Tensor, activation: str | None) -> Tensor:
    """x is a strided CPU tensor of the layer's type, whose last axis has its inputs."""
    if not x.is_contiguous() or x.is_neg():
        x = x.clone(memory_format=torch.contiguous_format)
    address, runs = x.data_ptr(), layer._direct
    if not (address and runs) or (x.itemsize == 8 and type(layer) is Int8FullyConnected):
        return ACTIVATIONS[activation](to_tensor(layer(to_array(x))))
    (*batch, k), (n,) = x.shape, layer._outputs
    y, m = new_empty(x, *batch, n), math.prod(batch)
    runs[activation]((address, m * k), (y.data_ptr(), m * n), stored_type(x.dtype))
    return y


def _checked_product(x: Tensor, number: Tensor, n: int, activation: str | None) -> Tensor:
    """Anyone may call an operator, and with anything."""
    require_float("x", x)
    layer = reference() if (reference := _layers.get(int(number))) else None
    if (
        layer is None
        or not x.is_cpu
        or (*x.shape[-1:], n) != (layer.in_features, layer.out_features)
        or not (type(layer) is Int8FullyConnected or stored_type(x.dtype) == layer._x_type)
        or activation not in ACTIVATIONS
    ):
        raise ValueError("x, outputs and activation must suit a frozen layer that still exists")
    return product(layer, x, activation)


def _no_gradient(dy: Tensor, k: int) -> Tensor:
    raise RuntimeError(NO_GRADIENT)


def _like_with(x: Tensor, last: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], last))


PRODUCT = define_operator(
    "frozen_linear(Tensor x, Tensor layer, SymInt outputs, str? activation) -> Tensor",
    _checked_product,
    lambda x, layer, outputs, activation: _like_with(x, outputs),
)
# It fails when it runs, not when it is compiled: a backward pass may never be asked for.
_BACKWARD = define_operator(
    "frozen_linear_backward(Tensor dy, SymInt inputs) -> Tensor", _no_gradient, _like_with
)
torch.library.register_autograd(
    PRODUCT,
    lambda ctx, dy: (_BACKWARD(dy, ctx.inputs), None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs[0].shape[-1]),
)
