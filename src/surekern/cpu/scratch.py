"""Work space for kernels, which cannot allocate.

Fresh memory costs a page fault for every 4 KiB, often more than the arithmetic done on it, so
work space up to `MAX_KEPT_BYTES` is kept for the next call: one block for each calling thread,
until that thread exits.
"""

import threading
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.core import cgutils

from surekern.cpu.emit import IR, Code, Function, Value, primitive
from surekern.cpu.memory import CHECK_BOUNDS
from surekern.cpu.types import I64, Out, SpanType

Scratch: TypeAlias = Out[np.uint8]

MAX_KEPT_BYTES = 32 << 20
# Two cache lines, as x86 fetches them in pairs: threads that write neighbouring parts never meet.
_ALIGNMENT = 128

_NONE = np.empty(0, np.uint8)
_thread_state = threading.local()


def with_scratch(kernel: Function, *arguments: Any) -> int:
    """Return `kernel(scratch, *arguments)`.

    A kernel that finds `scratch` too small must return minus the bytes it needs, having written
    nothing, and is then called again.
    """
    # Removed while in use, as a signal handler may call another kernel in this thread.
    thread_state = _thread_state.__dict__
    scratch = thread_state.pop("scratch", _NONE)
    while True:
        if CHECK_BOUNDS:
            # As NaN and -1, whatever an earlier call left cannot pass for a result.
            scratch.fill(0xFF)
        if (result := kernel(scratch, *arguments)) >= 0:
            break
        del scratch
        scratch = np.empty(_ALIGNMENT - result, np.uint8)
    if scratch.size <= MAX_KEPT_BYTES:
        thread_state["scratch"] = scratch
    return result


def release_scratch() -> None:
    """Free the calling thread's work space."""
    _thread_state.__dict__.clear()


def _span_like(like: Any) -> SpanType:
    element = like.instance_type if isinstance(like, types.NumberClass) else like.element
    return SpanType(np.dtype(element.name), writable=True)


@primitive(lambda scratch, used, like, size: types.Tuple([_span_like(like), types.intp]))
def carve(code: Code, scratch: Value, used: Value, like: Value, size: Value) -> IR:
    """An aligned span after the first `used` bytes, and the new `used`.

    `like` is a NumPy type, or a span whose computing type is wanted. The new span may be touched
    only once the last `used` has proved to be at most `len(scratch)`.
    """
    b, element = code.builder, _span_like(like.type).element
    base, count = b.extract_value(scratch.ir, 0), code.cast(size, types.intp)
    start = code.cast(used, types.intp)
    start = b.add(start, b.and_(b.neg(b.add(b.ptrtoint(base, I64), start)), I64(_ALIGNMENT - 1)))
    data = b.bitcast(b.gep(base, [start]), code.context.get_value_type(element).as_pointer())
    end = b.add(start, b.mul(count, I64(element.bitwidth // 8)))
    return cgutils.make_anonymous_struct(b, [cgutils.make_anonymous_struct(b, [data, count]), end])


@primitive(lambda like, size: _span_like(like))
def on_stack(code: Code, like: Value, size: Value) -> IR:
    """An unset span, with `like` as in `carve`. `size` must be a small constant."""
    memory = code.builder.alloca(code.context.get_value_type(code.result.element), size.ir)
    memory.align = 64
    return cgutils.make_anonymous_struct(code.builder, [memory, size.ir])


@primitive(lambda like, size: types.intp)
def padded(code: Code, like: Value, size: Value) -> IR:
    """`size` elements of a span, rounded up so that consecutive parts stay aligned."""
    spare = _ALIGNMENT * 8 // like.type.element.bitwidth - 1
    return code.builder.and_(code.builder.add(size.ir, I64(spare)), I64(~spare))
