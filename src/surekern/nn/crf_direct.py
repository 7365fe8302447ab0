"""The CRF's usual calls on the CPU, with nothing between them and the kernels."""

from typing import Any, NamedTuple

import torch

from surekern.nn.forms import by_forms, form_of
from surekern.nn.routes import FLOAT_TYPES, on_torch_threads
from surekern.ops.crf.dense import Dense, direct_entry

_MASKS, _LABELS = {torch.bool, torch.uint8, torch.int64}, {torch.int32, torch.int64}


class _Entry(NamedTuple):
    run: Any
    form: Dense
    sizes: list[int]
    copies: list[tuple[int, torch.dtype]]
    """The places of the tensors that must be made contiguous first, and in which type."""


def _types(tensors: tuple[Any, ...]) -> list[Any] | None:
    """Return the type in which the kernels take each tensor, if it converts to that exactly."""
    found: list[Any] = [None if each is None else each.dtype for each in tensors]
    emissions, *scores, forbidden, mask, tags = found
    if not {emissions, *scores} <= FLOAT_TYPES or forbidden not in (None, torch.bool):
        return None
    real = torch.promote_types(emissions, torch.float32)
    is_exact = all(each.itemsize <= real.itemsize for each in scores)
    if is_exact and mask in {None, *_MASKS} and tags in {None, *_LABELS}:
        return [emissions, real, real, real, forbidden, mask, torch.int64]
    return None


def _copied(tensors: Any, copies: list[tuple[int, torch.dtype]]) -> list[Any]:
    tensors = list(tensors)
    for place, dtype in copies:
        tensors[place] = tensors[place].detach().to(dtype).contiguous()
    return tensors


@by_forms
def _entry(options: tuple[str, bool, int | None, bool], *tensors: Any) -> _Entry | None:
    """`options` are the operator, batch_first, the number of tags and grad mode."""
    op, batch_first, tags, grad_mode = options
    if not (types := _types(tensors)):
        return None
    wants_gradients = grad_mode and any(each.requires_grad for each in tensors[:4])
    if tags and op != "crf_decode" and wants_gradients != (op == "crf_backward"):
        return None
    given = [(place, each) for place, each in enumerate(tensors) if each is not None]
    sizes = [0 if each is None else each.numel() for each in tensors]
    for contiguous in False, True:
        copies = [
            (place, types[place])
            for place, each in given
            if each.dtype is not types[place] or (contiguous and not each.is_contiguous())
        ]
        forms = [None if each is None else form_of(each) for each in tensors]
        for place, dtype in copies:
            forms[place] = form_of(torch.empty(tensors[place].shape, dtype=dtype, device="meta"))
        if entry := direct_entry(op, not batch_first, *forms, None):
            return _Entry(*entry, sizes, copies) if tags in (None, entry[1].tags) else None
    return None


@on_torch_threads
def _call(entry: _Entry, inputs: Any, *more: Any) -> Any:
    run, form, sizes, copies = entry
    tensors = _copied(inputs, copies) if copies else inputs
    arrays = [
        (tensor.data_ptr(), size) if size else None
        for tensor, size in zip(tensors, sizes, strict=False)
    ]
    return run(form, (*arrays, None), *more)


def attempt(op: str, tags: int | None, inputs: Any, *more: Any) -> Any:
    """Return what the kernel's form `direct` does, or None if the general way is needed.

    `inputs` are an `Inputs`. A module gives its number of tags, and then gets "crf_backward" only
    if gradients are wanted, and "crf" or "crf_marginals" only if they are not.
    """
    entry = _entry((op, inputs.batch_first, tags, torch.is_grad_enabled()), *inputs[:-1])
    return entry and _call(entry, inputs, *more)
