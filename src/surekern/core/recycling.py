"""A pool of memory blocks for large outputs.

The C library gives large blocks back to the system as they are freed, and the page faults of the
next ones cost several times what a kernel takes to fill them. So the most recently freed blocks
are kept, up to `MAX_KEPT_BYTES`.

A block returns to the pool in a weakref callback, where Python discards exceptions. The callback
therefore runs no bytecode, which is the only point at which a signal handler could raise.
"""

import weakref
from collections import deque
from ctypes import addressof, c_char
from functools import partial
from typing import Any

import numpy as np

from surekern.core.numbers import Array

MAX_KEPT_BYTES = 128 << 20

_PAGE_BYTES = 4096
_SLOT_BYTES = 512 << 10


class _Block:
    __slots__ = "address", "buffer_type", "fillers", "memory", "size"

    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + _PAGE_BYTES, np.uint8)
        start = addressof(c_char.from_buffer(self.memory.data))
        self.address, self.size = start + -start % _PAGE_BYTES, size
        self.buffer_type, self.fillers = c_char * size, [object()] * ((size - 1) // _SLOT_BYTES)


# Free blocks, newest first. Each follows its fillers, so that it takes a slot for every
# `_SLOT_BYTES`. Then `maxlen` bounds the bytes, and evicts without Python code. Each operation on
# a deque is atomic.
_pool: deque[object] = deque(maxlen=MAX_KEPT_BYTES // _SLOT_BYTES)


def _take_block(size: int) -> _Block:
    """Return the most recently freed block that is at most a quarter larger, or a new one."""
    try:
        for block in _pool:
            if type(block) is _Block and size <= block.size <= size + size // 4:
                _pool.remove(block)
                for filler in block.fillers:
                    _pool.remove(filler)
                return block
    except (RuntimeError, ValueError):
        # Another thread has changed the pool.
        pass
    return _Block(size)


def recycled(shape: tuple[int, ...], dtype: Any, strides: Any, size: int) -> Array:
    """Return an unset array, dense in `size` bytes, that starts on a page."""
    block = _take_block(size)
    # The array's `base`. Every view keeps it alive, also one made from `base` itself.
    buffer: Any = block.buffer_type.from_address(block.address)
    buffer.block = block
    if block.size <= MAX_KEPT_BYTES:
        slots = [block, *block.fillers]
        # The callback is `_pool.extendleft(slots)`. `next` takes the weakref as its default.
        buffer.watcher = weakref.ref(buffer, partial(next, map(_pool.extendleft, [slots])))
    return np.ndarray(shape, dtype, buffer, 0, strides)


def release_memory() -> None:
    """Free the memory that is kept for later outputs."""
    _pool.clear()
