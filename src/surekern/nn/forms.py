"""Going straight to a CPU kernel with tensors whose forms have been checked before.

After a kernel has swept the caches, each line of Python costs twice its usual time, and a call's
checks take as long as the work on a few megabytes.
"""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from surekern.core.arrays import RECYCLE_FROM_BYTES, Form
from surekern.core.choices import choices
from surekern.core.dispatch import forced_rules
from surekern.core.recycling import recycled
from surekern.core.tensors import stored_type, to_tensor
from surekern.nn.routes import EAGER, route

_T = TypeVar("_T")

_MAX_FORMS_OF_A_SHAPE = 8
_Guards: Any = vars(torch._C._dynamo)["guards"].TensorGuards


@lru_cache(maxsize=1024)
def _form(stored: torch.dtype, shape: torch.Size, steps: tuple[int, ...]) -> Form:
    dtype = stored_type(stored)
    return Form(tuple(shape), tuple(step * dtype.itemsize for step in steps), dtype)


def form_of(x: Tensor) -> Any:
    return _form(x.dtype, x.shape, x.stride())


def empty_like(x: Tensor, form: Form) -> Tensor:
    """Return an unset tensor like a dense one. A large one is in recycled memory."""
    if (size := x.nbytes) < RECYCLE_FROM_BYTES:
        return torch.empty_like(x)
    shape, strides, dtype = form
    return to_tensor(recycled(shape, dtype, strides, size))


def span(tensor: Tensor | None) -> tuple[int, int] | None:
    """Making an array instead would be slower, and leave the storage unable to be resized."""
    return None if tensor is None else (tensor.data_ptr(), tensor.numel())


def are_as_stored(*tensors: Tensor | None) -> bool:
    """Say whether these tensors' values are what their memory holds."""
    for tensor in tensors:
        if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()):
            return False
    return True


def by_forms(prepare: Callable[..., _T | None]) -> Callable[..., _T | None]:
    """Remember `prepare(options, *tensors)` for tensors of the same forms.

    A form is a class, type, device, shape, strides and `requires_grad`, as torch.compile's guards
    see them. Any tensor but the first may be None. The result is None, without a call to `prepare`,
    unless the route is eager and the tensors' values lie in the CPU's memory.
    """

    def prepared(options: Any, *tensors: Any) -> _T | None:
        first = tensors[0]
        if route() != EAGER or not isinstance(first, Tensor) or not first.is_cpu:
            return None
        key = prepare, options, first.shape, forced_rules(), *map(type, tensors)
        for fits, given, result in (known := choices.get(key, ())):
            if fits(*given(tensors)):
                return result
        if route(*tensors) != EAGER or not are_as_stored(*tensors):
            return None
        places = [place for place, each in enumerate(tensors) if each is not None]
        given = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
        if not all(each.is_cpu and torch._C._has_storage(each) for each in given(tensors)):
            return None
        # The guards refuse a tensor that comes twice.
        is_repeated = len(set(map(id, given(tensors)))) < len(given(tensors))
        result = prepare(options, *tensors)
        if not is_repeated:
            guards = _Guards(*given(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)
            others = known[: _MAX_FORMS_OF_A_SHAPE - 1]
            choices.remember(key, ((guards.check, given, result), *others))
        return result

    return prepared
