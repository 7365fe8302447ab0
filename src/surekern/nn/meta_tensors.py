"""Parameters and buffers on the meta device that carry their initializer.

`Module.to_empty` and transformers' `from_pretrained` give such tensors memory with
`torch.empty_like`. The second then initializes only the module classes that it knows.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

Initializer: TypeAlias = Callable[[Tensor], object]


class _InitializingMixin:
    initializer: Initializer

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if func is torch.empty_like and args and not result.is_meta:
            args[0].initializer(result)
        return result

    def _to_base_tensor(self) -> Tensor:
        tensor: Any = self
        is_parameter = isinstance(tensor, nn.Parameter)
        return (
            nn.Parameter(tensor.detach(), tensor.requires_grad) if is_parameter else tensor.detach()
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _attach_initializer(self._to_base_tensor(), self.initializer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._to_base_tensor().__reduce_ex__(protocol)


class _MetaParameter(_InitializingMixin, nn.Parameter):
    def __new__(cls, data: Tensor, requires_grad: bool = True, **attributes: Any) -> Any:
        # Loaders build the real parameter with the class of the one that it replaces.
        return nn.Parameter(data, requires_grad)


class _MetaBuffer(_InitializingMixin, Tensor):
    pass


def _attach_initializer(tensor: Any, initializer: Initializer) -> Tensor:
    tensor.__class__ = _MetaParameter if isinstance(tensor, nn.Parameter) else _MetaBuffer
    tensor.initializer = initializer
    return tensor


def _copy_initial_value(template: Any, name: str, tensor: Tensor) -> None:
    """Run `reset_parameters`, which a subclass may override, on a CPU copy of the template."""
    with torch.device("cpu"), torch.no_grad():
        module = _copy_module(template, partial(torch.zeros_like, device="cpu"))
        module.reset_parameters()
        tensor.copy_(getattr(module, name))


def _copy_module(module: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return a shallow copy without children, whose tensors are converted from detached ones."""
    duplicate = copy.copy(module)
    duplicate._modules = {}
    duplicate._buffers = {
        name: None if tensor is None else convert(tensor.detach())
        for name, tensor in module._buffers.items()
    }
    duplicate._parameters = {
        name: None if tensor is None else nn.Parameter(convert(tensor.detach()), False)
        for name, tensor in module._parameters.items()
    }
    return duplicate


class InitializedWhenMaterialized(nn.Module):
    """Applies `reset_parameters` to the memory that its tensors on the meta device are given."""

    def _attach_initializers(self) -> None:
        tensors: Any = chain(self._parameters.items(), self._buffers.items())
        meta_tensors = {n: t for n, t in tensors if type(t) in (Tensor, nn.Parameter) and t.is_meta}
        if meta_tensors and not parametrize.is_parametrized(self):
            # A copy, as the module itself would be in a reference cycle with its tensors.
            template = _copy_module(self, lambda tensor: tensor)
            for name, tensor in meta_tensors.items():
                _attach_initializer(tensor, partial(_copy_initial_value, template, name))

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        super()._apply(*arguments, **keywords)
        self._attach_initializers()
        return self
