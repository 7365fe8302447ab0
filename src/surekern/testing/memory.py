"""Arrays between guard bands and protected pages."""

import ctypes
import mmap
import os
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from surekern.testing.numbers import Array, DType, as_array, as_tensor
from surekern.testing.report import FailureKind, Finding

_PAGE = mmap.PAGESIZE
_ALIGNMENT = 256
_LEAST_BAND, _MOST_BAND = 1024, 1 << 16
_KEPT_BYTES = 1 << 22

# Eight bytes each, for inputs and then outputs, so that a copy from one band to another shows.
# The first pair is NaN in every float type; the second is large and finite, for max and compare.
# Zeros only tell an output that is added to from one that is left alone.
_POISONS = (
    (0x7FFF7FFF7FFF7FFF, 0xFFFFFFFFFFFFFFFF),
    (0x7A7A7A7A7A7A7A7A, 0x7B7B7B7B7B7B7B7B),
    (0, 0),
)
ZEROS = 2


class Placement(Enum):
    ALIGNED = "aligned"
    OFFSET = "one element off alignment"
    PAGE_END = "ending at a protected page"
    PAGE_START = "starting after a protected page"


class Buffer(NamedTuple):
    """An array to hand to a kernel."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    """In elements."""
    values: Array | None
    """None for an output, which starts as poison."""
    updated: bool = False


def dense_strides(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(1, shape[axis])
    return tuple(strides)


def gapped_strides(shape: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    """Return strides that skip every other element and pad each row."""
    order = tuple(reversed(range(len(shape)))) if transposed else None
    return tuple(2 * step for step in dense_strides(tuple(size + 1 for size in shape), order))


def poison_for(dtype: DType, poison: int, output: bool = True) -> np.uint64:
    # Both poisons would be True.
    return np.uint64(0 if poison and dtype.kind == "b" else _POISONS[poison][output])


def _between_protected_pages(size: int) -> Array:
    if os.name != "posix":
        return np.zeros(size, np.uint8)
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    for start in (0, _PAGE + size):
        if protect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(_PAGE), 0):
            raise OSError(ctypes.get_errno(), "a guard page could not be protected")
    return memory[_PAGE:-_PAGE]


class Arena:
    """Memory for each argument's place. Reusing it shows a kernel that remembers by address."""

    def __init__(self) -> None:
        self._slots: dict[int, Array] = {}

    def slot(self, place: int, size: int) -> Array:
        if place not in self._slots or len(self._slots[place]) < size:
            self._slots[place] = _between_protected_pages(max(1 << size.bit_length(), 16 * _PAGE))
        return self._slots[place]

    def trim(self) -> None:
        self._slots = {k: slot for k, slot in self._slots.items() if len(slot) <= _KEPT_BYTES}


def _rounded_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Guarded:
    """A buffer set in poisoned memory. `handed` is the array or tensor for the kernel."""

    def __init__(
        self,
        buffer: Buffer,
        arena: Arena,
        place: int,
        placement: Placement,
        poison: int,
        device: str | None,
    ) -> None:
        shape, dtype, strides, values, _ = self._buffer = buffer
        item = dtype.itemsize
        reaches = [] if 0 in shape else [(n - 1) * s for n, s in zip(shape, strides, strict=True)]
        self._span = span = 0 if 0 in shape else item * (1 + sum(map(abs, reaches)))
        # Wide enough to catch a store to the row after the last.
        row = item * max(map(abs, strides), default=0)
        band = _rounded_up(min(max(_LEAST_BAND, 2 * row), _MOST_BAND))
        size = _rounded_up(span + item) + 2 * band
        slot = arena.slot(place, size)
        if placement is Placement.PAGE_END:
            self._memory, self._start = slot[-size:], size - span
        elif placement is Placement.PAGE_START:
            self._memory, self._start = slot[:size], 0
        else:
            self._memory, self._start = slot[:size], band + item * (placement is Placement.OFFSET)
        self._memory.view(np.uint64).fill(poison_for(dtype, poison, values is None))
        self._first = self._start - item * sum(reach for reach in reaches if reach < 0)
        self.array = self._view(self._memory)
        if values is not None:
            self.array[...] = values
        self._before = self._memory.copy()
        self._on_device: Any = None
        if device is None:
            self.handed: Any = self._view(self._memory)
        else:
            memory = as_tensor(self._memory).to(device)
            self._on_device = None if device == "cpu" else memory
            typed = memory.view(as_tensor(np.empty(0, dtype)).dtype)
            self.handed = typed.as_strided(shape, strides, self._first // item)

    def _view(self, memory: Array) -> Array:
        shape, dtype, strides, _, _ = self._buffer
        steps = [step * dtype.itemsize for step in strides]
        return np.ndarray(shape, dtype, memory.data, self._first, steps)

    def damage(self) -> Finding | None:
        """After the call, return the kind of harm done to this memory and where, if any."""
        if self._on_device is not None:
            self._memory[:] = as_array(self._on_device)
        if self._buffer.values is None or self._buffer.updated:
            self._view(self._before)[...] = self.array
        if self._before.tobytes() == self._memory.tobytes():
            return None
        changed, item = np.flatnonzero(self._before != self._memory), self.array.itemsize

        def elements(size: int) -> str:
            return "1 element" if size <= item else f"{-(-size // item)} elements"

        if (beyond := int(changed[-1]) + 1 - self._start - self._span) > 0:
            message = f"was written past its end, out of bounds by {elements(beyond)}"
            return Finding(FailureKind.BOUNDS, message)
        if (before := self._start - int(changed[0])) > 0:
            message = f"was written before its start, out of bounds by {elements(before)}"
            return Finding(FailureKind.BOUNDS, message)
        if self._view(self._before).tobytes() == self.array.tobytes():
            message = "was written between its elements: its strides were ignored"
            return Finding(FailureKind.STRIDES, message)
        return Finding(
            FailureKind.CHANGED_INPUT,
            "was changed, though it is an input: only an inout() argument may be modified",
        )
