"""The tensor that stands for a frozen layer's weight or bias."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_REFUSAL = "a frozen layer's tensors are read-only: change the original model and freeze it again"
# These reach a tensor's memory without the dispatcher. They get a copy.
_EXPORTS = {
    getattr(Tensor, name)
    for name in (
        "numpy",
        "tolist",
        "__array__",
        "__dlpack__",
        "__repr__",
        "__format__",
        "__reduce_ex__",
    )
}
_ADDRESSES = Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage


class ReadOnly(Tensor):
    """Has a shape and a type, and fetches its values only once something computes with it.

    It refuses writes, also through views, as they would never reach the packed weights.
    """

    fetch: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, shape: Any, strides: Any, offset: Any, dtype: Any, fetch: Callable[[], Tensor]
    ) -> "ReadOnly":
        with torch.inference_mode(False):
            tensor: Any = Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
            )
        tensor.fetch = cache(torch.inference_mode(False)(fetch))
        return tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.fetch().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(_REFUSAL)
        if func in _EXPORTS:
            args = args[0].fetch().clone(), *args[1:]
        elif func in _ADDRESSES:
            args = (args[0].fetch(),)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in parameters if each.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise RuntimeError(_REFUSAL)
        values, named = tree_map_only(cls, lambda each: each.fetch(), (args, kwargs))
        result = func(*values, **named)
        if func.is_view and isinstance(args[0], cls):
            return tree_map_only(Tensor, read_only, result)
        return result


def read_only(view: Tensor) -> ReadOnly:
    return ReadOnly(view.shape, view.stride(), view.storage_offset(), view.dtype, lambda: view)
