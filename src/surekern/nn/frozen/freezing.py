"""`freeze`: a copy of a model for inference, with packed weights."""

import copy
import weakref
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from surekern.core.numbers import PRECISIONS
from surekern.nn.frozen.fusion import fuse
from surekern.nn.frozen.linear import FrozenConv1D, FrozenLinear, Packed
from surekern.nn.frozen.meta_buffers import materialize_unsaved_tensors
from surekern.nn.frozen.read_only import ReadOnly
from surekern.nn.frozen.refusals import refuse_save_pretrained, refuse_training
from surekern.nn.linear import Linear
from surekern.nn.selection import (
    Skip,
    conv1d_class,
    find_override,
    require_module,
    skipped_modules,
)
from surekern.nn.switching import switch

_M = TypeVar("_M", bound=nn.Module)

_FLOATS = [getattr(torch, name) for name in PRECISIONS]


def snapshot(model: _M, memo: dict[int, Any]) -> _M:
    """Copy a model into evaluation mode. `memo` is `deepcopy`'s."""
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model must be a Python module: TorchScript code cannot be changed")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"model's {name} has no shape yet: call the model once first")
        if type(parameter) is nn.Parameter and id(parameter) not in memo:
            # Without its gradient.
            memo[id(parameter)] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
    for module in model.modules():
        for value in (*vars(module).values(), *module._buffers.values()):
            # Pruning and weight_norm leave results of autograd here, which deepcopy refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    try:
        twin = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"model must be one that copy.deepcopy takes: {error}") from error
    twin.eval()
    return twin.requires_grad_(False)


def _borrowed_weights(model: nn.Module) -> dict[int, Any]:
    """Return a memo whose weights share the originals' memory, as packing will copy them anyway."""
    # Another package's `train` may write to weights, as LoRA's does.
    methods = {method for each in model.modules() for method in (type(each).train, type(each).eval)}
    if not all(each.__module__.startswith(("torch.", "transformers.")) for each in methods):
        return {}
    weights = [
        each._parameters.get("weight") for each in model.modules() if type(each) in _classes()
    ]
    return {
        id(each): nn.Parameter(each.detach(), requires_grad=False)
        for each in weights
        if type(each) is nn.Parameter
    }


def _classes() -> dict[type, type[Packed]]:
    return {nn.Linear: FrozenLinear, Linear: FrozenLinear, conv1d_class(): FrozenConv1D}


def frozen_class(module: nn.Module) -> type[Packed] | None:
    """Return the class that can stand for this module, if any."""
    kind = _classes().get(parametrize.type_before_parametrizations(module))
    if kind is None or find_override(module):
        return None
    # Pruning and weight_norm set the weight in a hook, at each call.
    held = {*module._parameters, *getattr(module, "parametrizations", ())}
    if held != {"weight", "bias"} or module._buffers or set(module._modules) - {"parametrizations"}:
        return None
    weight: Any = module.weight
    for tensor in weight, weight if module.bias is None else module.bias:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return None
        if tensor.dtype is not weight.dtype or tensor.dtype not in _FLOATS:
            return None
    return kind if weight.dim() == 2 else None


def _pack(name: str, module: Any, kind: type[Packed], int8: bool) -> None:
    """Turn a layer's own object into a frozen one, which keeps its hooks and attributes."""
    weight, bias = (
        t.fetch() if isinstance(t, ReadOnly) else t for t in (module.weight, module.bias)
    )
    if parametrize.is_parametrized(module):
        # It reads the parametrisation's older keys, and cannot be pickled.
        module._load_state_dict_pre_hooks.clear()
        module._was_parametrized = True
    module.__class__ = kind
    module._parameters.clear()
    module._modules.clear()
    try:
        module._fill(weight, bias, int8)
    except ValueError as error:
        raise ValueError(f"{name} cannot be frozen: {error}") from None


def _guard_save_pretrained(model: nn.Module) -> None:
    """Make it raise before it has written anything."""
    for module in filter(lambda module: hasattr(module, "save_pretrained"), model.modules()):
        if any(getattr(layer, "_has_new_keys", False) for layer in module.modules()):
            vars(module)["save_pretrained"] = refuse_save_pretrained


@torch.inference_mode(False)
@torch.no_grad()
def freeze(model: _M, int8: bool = False, skip: Skip = ()) -> _M:
    """Return a copy of a model for inference, with its linear layers packed and batch norm folded.

    Later changes to the original do not reach the copy, which refuses to train.
    int8: keep the linear layers' weights as int8, and quantise each row of their inputs by itself.
    skip: names (with shell wildcards), classes or modules to leave, with all that they hold.
    """
    require_module(model)
    if not isinstance(int8, bool):
        raise TypeError(f"int8 must be True or False, got {type(int8).__name__}")
    originals, memo = skipped_modules(model, skip), _borrowed_weights(model)
    borrowed = [weakref.ref(each) for each in memo.values()]
    frozen = snapshot(model, memo)
    skipped = {id(memo[each]) for each in originals if each in memo}
    del memo
    materialize_unsaved_tensors(frozen)
    for name, module in list(frozen.named_modules()):
        if id(module) in skipped:
            continue
        if kind := frozen_class(module):
            _pack(name or "model", module, kind, int8)
        elif int8 and isinstance(module, Packed) and not module._int8:
            _pack(name or "model", module, type(module), int8)
    switch(frozen, skipped)
    fuse(frozen, skipped)
    for reference in borrowed:
        # Packing has let go of most of them.
        if (parameter := reference()) is not None:
            parameter.data = parameter.data.clone()
    _guard_save_pretrained(frozen)
    vars(frozen)["train"] = partial(refuse_training, frozen)
    return frozen
