"""Telling whether a batch can go to a kernel's form `direct` just as it is."""

import math
from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import CHANNELS_FIRST, Form, dense_layouts, is_float
from surekern.core.dispatch import direct_form
from surekern.core.numbers import COMPUTED_IN, INT64, DType

_BOOL, _BYTE = np.dtype(bool), np.dtype(np.uint8)


class Dense(NamedTuple):
    dtype: DType
    sequences: int
    rows: int
    tags: int
    shape: tuple[int, ...]
    """The emissions' shape without its last axis, in the order of their memory."""
    time_major: bool
    """In memory."""
    swapped: bool
    """Whether memory has the first two axes the other way round."""
    wide_mask: bool


def _is_dense(form: Any, shape: tuple[int, ...], dtype: DType, swapped: bool = False) -> bool:
    if form is None:
        return True
    if form.shape != shape or form.dtype != dtype:
        return False
    if swapped:
        form = *((each[1], each[0], *each[2:]) for each in form[:2]), dtype
    return CHANNELS_FIRST in dense_layouts(*form)


def direct_entry(op: str, time_first: bool, *forms: Form | None) -> tuple[Any, Dense] | None:
    """Take the forms of the arrays that `cpu/direct.py` takes. Return the way to its function."""
    emissions, start, end, transitions, forbidden, mask, labels, offsets = forms
    if emissions is None or transitions is None:
        return None
    shape, _, dtype = emissions
    if (
        len(shape) != (2 if offsets else 3)
        or 0 in shape
        or not (is_float(dtype) and dtype.isnative)
    ):
        return None
    steps, tags, real = shape[:-1], shape[-1], COMPUTED_IN[dtype]
    swapped = not (offsets or _is_dense(emissions, shape, dtype))
    sequences = sum(offsets.shape[:1]) - 1 if offsets else shape[time_first]
    if not (
        sequences > 0
        and _is_dense(start, (tags,), real)
        and _is_dense(end, (tags,), real)
        and _is_dense(transitions, (tags, tags), real)
        and _is_dense(forbidden, (tags + 2, tags), _BOOL)
        and _is_dense(emissions, shape, dtype, swapped)
        and any(_is_dense(mask, steps, each, swapped) for each in (_BOOL, _BYTE, INT64))
        and _is_dense(labels, steps, INT64, swapped)
        and _is_dense(offsets, (sequences + 1,), INT64)
        and not (mask and offsets)
    ):
        return None
    rows, in_memory = math.prod(steps), steps[::-1] if swapped else steps
    run, is_wide = direct_form(op, dtype, (rows, tags)), mask is not None and mask.dtype == INT64
    form = Dense(dtype, sequences, rows, tags, in_memory, swapped != time_first, swapped, is_wide)
    return run and (run, form)
