"""Stores that go round the caches.

An ordinary store first reads its cache line. For an output too large to stay in the cache, that is
a quarter of an elementwise kernel's traffic.
"""

import math
from pathlib import Path

from llvmlite import ir
from numba import types

from surekern.cpu.emit import IR, Code, Value, nothing, primitive
from surekern.cpu.memory import write
from surekern.cpu.target import IS_X86
from surekern.cpu.types import I32, I64


def _last_level_cache_bytes() -> float:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size").read_text()
        return 1024 * int(size.removesuffix("K\n"))
    except (OSError, ValueError):
        return math.inf


STREAM_FROM_BYTES = 1.5 * _last_level_cache_bytes() if IS_X86 else math.inf
"""The size of a kernel's arrays, all together, from which streaming pays. Tuned on Zen 3."""


def _vector_bytes(span: Value) -> int:
    return span.type.vector.lanes * span.type.storage.itemsize


@primitive(lambda span: types.boolean)
def can_stream(code: Code, span: Value) -> IR:
    """Whether a span starts on a vector boundary."""
    start = code.builder.ptrtoint(code.builder.extract_value(span.ir, 0), I64)
    return code.builder.icmp_signed(
        "==", code.builder.urem(start, I64(_vector_bytes(span))), I64(0)
    )


@primitive(nothing)
def store_whole(
    code: Code,
    span: Value,
    index: Value,
    vector: Value,
    streaming: Value,
    any_order: Value | None = None,
) -> None:
    """Write a vector. To stream, `can_stream(span[index:])` must hold, and `fence` must follow."""
    with code.builder.if_else(streaming.ir) as (streamed, cached):
        with streamed:
            store = write(code, span, index.ir, vector.ir, any_order)
            store.align = _vector_bytes(span)
            store.set_metadata("nontemporal", code.builder.module.add_metadata([I32(1)]))
            # Without something between them, LLVM may merge the two stores into a plain one.
            code.call("llvm.sideeffect", ir.VoidType())
        with cached:
            write(code, span, index.ir, vector.ir, any_order)


@primitive(nothing)
def fence(code: Code, streaming: Value) -> None:
    """Make this thread's streamed stores visible to others."""
    if IS_X86:
        with code.builder.if_then(streaming.ir):
            code.call("llvm.x86.sse.sfence", ir.VoidType())
