"""Linear layers whose weights are packed once."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from surekern.core.storage import VersionedState
from surekern.core.tensors import to_array, to_tensor
from surekern.nn.frozen.products import ACTIVATIONS, PRODUCT, numbered, product
from surekern.nn.frozen.read_only import ReadOnly
from surekern.nn.frozen.refusals import NO_TRAINING, RefusesSavePretrained, without_gradient
from surekern.nn.routes import EAGER, PLAIN, is_captured, require_float, route
from surekern.ops.fully_connected.float_layers import FullyConnected, Int8FullyConnected
from surekern.ops.fully_connected.plain import as_quantised

_State: TypeAlias = dict[str, Tensor]
"""A layer's state dict."""

_STEPS, _SCALES = "quantized_weight", "scales"


def _state_of(layer: Any, dtype: torch.dtype, transposed: bool) -> _State:
    if type(layer) is Int8FullyConnected:
        state = {_STEPS: to_tensor(layer.quantized_weights), _SCALES: to_tensor(layer.scales)}
    else:
        weight = to_tensor(layer.weights)
        state = {"weight": weight.T.contiguous() if transposed else weight}
    return state if layer.bias is None else state | {"bias": to_tensor(layer.bias).to(dtype)}


def _floats_in(state: _State, name: str, dtype: torch.dtype, transposed: bool) -> Any:
    """Return the values of `.weight` or `.bias`."""
    if name != "weight" or name in state:
        return state.get(name)
    weight = (state[_STEPS] * state[_SCALES][:, None]).to(dtype)
    return weight.T.contiguous() if transposed else weight


def _floats_of(layer: Any, name: str, dtype: torch.dtype, transposed: bool) -> Any:
    if name == "bias":
        return None if layer.bias is None else to_tensor(layer.bias).to(dtype)
    return _floats_in(_state_of(layer, dtype, transposed), name, dtype, transposed)


class Packed(VersionedState, RefusesSavePretrained):
    """What the frozen linear layers share. `freeze` makes one out of a layer's own object.

    On the CPU only `_layer`, a NumPy layer, has the values. Elsewhere `_unpacked` has them.
    """

    in_features: int
    out_features: int
    _transposed = False
    """Whether `.weight` is (K, N)."""
    _was_parametrized = False

    @property
    def _has_new_keys(self) -> bool:  # type: ignore[override]
        return self._int8 or self._was_parametrized

    def _fill(self, weight: Tensor, bias: Tensor | None, int8: bool) -> None:
        """Copy a weight, given as `.weight` shows it."""
        state = {"weight": weight} | ({} if bias is None else {"bias": bias})
        matrix = weight.T if self._transposed else weight
        (self.out_features, self.in_features), self._int8 = matrix.shape, int8
        if int8 and matrix.is_cpu:
            added = None if bias is None else to_array(bias)
            return self._hold(Int8FullyConnected(to_array(matrix), added), None, weight.dtype)
        if int8 and not matrix.is_meta:
            raise ValueError(f"int8 is for the CPU alone, and its weight is on {weight.device}")
        if int8:
            del state["weight"]
            state |= {_STEPS: matrix.char(), _SCALES: matrix.new_empty(len(matrix)).float()}
        self._restore(state, weight.dtype)

    def _restore(self, state: _State, dtype: torch.dtype) -> None:
        if not all(each.is_cpu for each in state.values()):
            return self._hold(None, {name: each.clone() for name, each in state.items()}, dtype)
        arrays = {name: to_array(each) for name, each in state.items()}
        if self._int8:
            steps, scales = arrays[_STEPS], arrays[_SCALES]
            layer: Any = Int8FullyConnected.from_quantized(steps, scales, arrays.get("bias"))
        else:
            layout = "in_out" if self._transposed else "out_in"
            layer = FullyConnected(arrays["weight"], arrays.get("bias"), layout=layout)
        self._hold(layer, None, dtype)

    def _hold(self, layer: Any, unpacked: _State | None, dtype: torch.dtype) -> None:
        self._layer, self._unpacked, self._dtype = layer, unpacked, dtype
        self._shown: dict[str, Tensor | None] = {}
        # `next(model.parameters())` is how code finds a model's type and device.
        empty = torch.empty(0, dtype=dtype, device=self._device())
        self._parameters["empty"] = nn.Parameter(empty, requires_grad=False)
        if layer is not None:
            # With the number in a tensor, one compiled graph serves every block of a model.
            self._serial = numbered(layer)
            with torch.inference_mode(False):
                self._number = torch.tensor(self._serial, device="cpu")

    def _state(self) -> _State:
        return self._unpacked or _state_of(self._layer, self._dtype, self._transposed)

    def _device(self) -> torch.device:
        return next(iter(self._unpacked.values())).device if self._unpacked else torch.device("cpu")

    def _constant(self, name: str, serial: int) -> Any:
        """`serial` makes a compiled graph that holds the result be compiled again after a load."""
        return _floats_of(self._layer, name, self._dtype, self._transposed)

    # As `torch.compiler.assume_constant_result` does, without its second of imports.
    _constant._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _tensor(self, name: str) -> Any:
        if self._unpacked:
            return _floats_in(self._unpacked, name, self._dtype, self._transposed)
        if torch.compiler.is_compiling() or is_captured():
            return self._constant(name, self._serial)
        if name not in self._shown:
            n, k = self._layer.out_features, self._layer.in_features
            shape = (n,) if name == "bias" else (k, n) if self._transposed else (n, k)
            fetch = partial(_floats_of, self._layer, name, self._dtype, self._transposed)
            absent = name == "bias" and self._layer.bias is None
            self._shown[name] = None if absent else ReadOnly(shape, None, None, self._dtype, fetch)
        return self._shown[name]

    @property
    def weight(self) -> Any:
        """A read-only float tensor. It takes no memory until something computes with it."""
        return self._tensor("weight")

    @property
    def bias(self) -> Any:
        return self._tensor("bias")

    def forward(self, input: Tensor) -> Tensor:
        return self.fused(input, None)

    def fused(self, x: Tensor, activation: str | None) -> Tensor:
        """Return the result after one of `ACTIVATIONS`."""
        if (
            isinstance(x, Tensor)
            and x.dtype is self._dtype
            and x.is_cpu
            and x.layout is torch.strided
            and not (x.is_nested or self._unpacked or torch.is_autocast_enabled("cpu"))
            and x.shape[-1:] == self._layer._inputs
        ):
            return self._on_cpu(x, activation)
        return self._unusual(x, activation)

    def _on_cpu(self, x: Tensor, activation: str | None) -> Tensor:
        way = route(x)
        if way == EAGER and not (x.requires_grad and torch.is_grad_enabled()):
            return product(self._layer, x, activation)
        if way == PLAIN:
            return self._plain(x, activation)
        return PRODUCT(x, self._number, self.out_features, activation)

    def _plain(self, x: Any, activation: str | None) -> Tensor:
        weight, bias = (
            self._tensor(name) if self._unpacked else self._constant(name, self._serial)
            for name in ("weight", "bias")
        )
        x = without_gradient(x)
        if self._int8 and self.in_features:
            x = as_quantised(x).to(x.dtype)
        y = functional.linear(x, weight.T if self._transposed else weight, bias)
        return ACTIVATIONS[activation](y)

    def _nested(self, x: Any, activation: str | None) -> Tensor:
        if x.layout is torch.jagged:
            y = self.fused(x.values(), activation)
            return torch.nested.nested_tensor_from_jagged(
                y, x.offsets(), x.lengths(), x._ragged_idx
            )
        parts = x.unbind()
        y = self.fused(torch.cat([part.unsqueeze(0).flatten(0, -2) for part in parts]), activation)
        rows = y.split([part.shape[:-1].numel() for part in parts])
        shaped = [a.reshape(*b.shape[:-1], y.shape[-1]) for a, b in zip(rows, parts, strict=True)]
        return torch.nested.as_nested_tensor(shaped)

    def _unusual(self, x: Any, activation: str | None) -> Tensor:
        if isinstance(x, torch.fx.Proxy):
            return self._plain(x, activation)
        require_float("input", x)
        if x.is_nested:
            return self._nested(x, activation)
        if x.shape[-1:] != (k := (self._layer or self).in_features,):
            shape = tuple(x.shape)
            raise ValueError(f"input must have {k} features in its last axis, got shape {shape}")
        if x.device != (device := self._device()):
            raise ValueError(
                f"input is on {x.device}, and this frozen layer on {device}. Its packed kernels "
                "are for the CPU alone"
            )
        result, casts = self._dtype, not x.is_meta and torch.is_autocast_enabled(device.type)
        if casts and torch.float64 not in (x.dtype, result):
            x, result = x.to(result), torch.get_autocast_dtype(device.type)
        if x.dtype is not self._dtype:
            raise TypeError(f"input must have the layer's type, {self._dtype}, got {x.dtype}")
        x = x if x.layout is torch.strided else x.to_dense()
        return (self._plain if self._unpacked else self._on_cpu)(x, activation).to(result)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError(NO_TRAINING)
        return super().train(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise AttributeError(f"a frozen layer's {name} cannot be replaced")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = torch.empty(0, dtype=self._dtype, device=self._device())
        after = fn(before)
        if (after.dtype, after.device) != (before.dtype, before.device):
            require_float("a frozen layer's weight", after)
            # Scales stay float32. Values that leave the meta device are unset, and may be illegal.
            state = {
                name: torch.zeros_like(each, device=after.device)
                if each.is_meta
                else each.to(after.device)
                for name, each in self._state().items()
            }
            floats = {name: state[name].to(after.dtype) for name in {"weight", "bias"} & {*state}}
            self._restore(state | floats, after.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in self._state().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # As another module's buffers, the tensors get PyTorch's own checks and messages.
        holder = nn.Module()
        holder._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks
        holder._buffers.update({name: each.clone() for name, each in self._state().items()})
        holder._load_from_state_dict(state_dict, prefix, *rest)
        state = dict(holder.named_buffers())
        typed = state.get("weight", state.get("bias"))
        self._restore(state, self._dtype if typed is None else typed.dtype)

    def __getstate__(self) -> dict[str, Any]:
        derived = "_shown", "_number", "_serial"
        return {name: each for name, each in super().__getstate__().items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._layer, self._unpacked, self._dtype)

    def extra_repr(self) -> str:
        kind = "int8" if self._int8 else str(self._dtype).removeprefix("torch.")
        return f"in_features={self.in_features}, out_features={self.out_features}, {kind}"


class FrozenLinear(Packed, nn.Linear):  # type: ignore[override]
    """What `freeze` makes of a `torch.nn.Linear`."""

    # The name that pickles store.
    __module__ = "surekern.nn"


class FrozenConv1D(Packed):
    """What `freeze` makes of transformers' `Conv1D`, a linear layer whose weight is (K, N)."""

    __module__ = "surekern.nn"
    _transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x, None)
