"""The one place where compiled code starts threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils

from surekern.cpu.compiler import call_helper, helper
from surekern.cpu.emit import IR, Code, Function, Value, nothing, primitive
from surekern.cpu.target import IS_X86
from surekern.cpu.team import Slot
from surekern.cpu.types import I8, I32, I64

_F = TypeVar("_F", bound=Function)

_POINTER = I8.as_pointer()
_CLOCK_MONOTONIC = 1
_FLUSH_TO_ZERO = 0x8000
# A sleeping thread wakes in a tenth of this; waiting for a busy core takes several times as long.
_STALL_NS = 1_000_000

# The fields of the job that a launch shares with its threads.
_NEXT_WORKER, _BUSY_NS, _FAILED, _TAKEN, _TASKS, _TEAM, _ARGUMENTS = range(7)
# `_TAKEN` counts the tasks taken from each share. The counts are a cache line apart.
_APART = 8


def flushing_task(function: _F) -> _F:
    """Like `helper`, for a task whose subnormal results may be 0. They are slow on x86."""
    vars(function)["flushes_subnormals"] = True
    return helper(function)


def even_task(function: _F) -> _F:
    """Like `helper`, for tasks of one size. A thread starts on its own share, then helps the rest.

    PyTorch shares a tensor out likewise, so data stays in one core's cache from step to step.
    """
    vars(function)["has_even_tasks"] = True
    return helper(function)


@primitive(nothing)
def launch(code: Code, team: Value, task: Value, tasks: Value, *arguments: Value) -> None:
    """Run the helper `task(index, worker, *arguments)` for each index in range(tasks), and wait.

    Threads take the next index as they come free. `worker` is below the team's worker count, and
    tasks that run at the same time never share it, so it can select scratch memory.
    """
    b = code.builder
    slots, count = b.extract_value(team.ir, 0), code.cast(tasks, types.intp)
    packed = cgutils.make_anonymous_struct(b, [argument.ir for argument in arguments])
    stack = code.call("llvm.stacksave.p0", _POINTER)
    workers = b.load(_slot(b, slots, Slot.WORKERS))
    taken = b.alloca(I64, b.mul(workers, I64(_APART)))
    with cgutils.for_range(b, workers) as share:
        b.store(I64(0), b.gep(taken, [b.mul(share.index, I64(_APART))]))
    fields = cgutils.make_anonymous_struct(b, [*[I64(0)] * 3, taken, count, slots, packed])
    job = cgutils.alloca_once_value(b, fields)
    worker = _worker(code, job.type, task.type.typing_key, [value.type for value in arguments])
    _run_team(code, slots, count, worker, job)
    code.call("llvm.stackrestore.p0", ir.VoidType(), stack)
    with cgutils.if_unlikely(b, cgutils.is_not_null(b, b.load(_field(b, job, _FAILED)))):
        code.context.call_conv.return_user_exc(b, IndexError, ("access outside a span in a task",))


@primitive(lambda team: types.intp)
def workers_of(code: Code, team: Value) -> IR:
    """How many threads of a team take tasks."""
    return code.builder.load(
        _slot(code.builder, code.builder.extract_value(team.ir, 0), Slot.WORKERS)
    )


def _field(b: Any, job: IR, field: int) -> IR:
    return cgutils.gep_inbounds(b, job, 0, field)


def _slot(b: Any, slots: IR, slot: Slot) -> IR:
    return b.gep(slots, [I64(int(slot))])


def _call_slot(b: Any, slots: IR, slot: Slot, result: Any, *arguments: IR) -> IR:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(b.inttoptr(b.load(_slot(b, slots, slot)), prototype.as_pointer()), arguments)


def _is_set(b: Any, slots: IR, slot: Slot) -> IR:
    return cgutils.is_not_null(b, b.load(_slot(b, slots, slot)))


def _now(b: Any, slots: IR) -> IR:
    """Return the time in nanoseconds, or 0 for a team without a clock."""
    time = cgutils.alloca_once_value(b, ir.Constant(ir.ArrayType(I64, 2), None))
    with b.if_then(_is_set(b, slots, Slot.CLOCK_GETTIME)):
        _call_slot(b, slots, Slot.CLOCK_GETTIME, I32, I32(_CLOCK_MONOTONIC), time)
    seconds, nanoseconds = (b.load(_field(b, time, part)) for part in (0, 1))
    return b.add(b.mul(seconds, I64(10**9)), nanoseconds)


def _run_team(code: Code, slots: IR, count: IR, worker: IR, job: IR) -> None:
    b = code.builder
    several = b.icmp_signed(">", count, I64(1))
    with b.if_else(b.and_(several, _is_set(b, slots, Slot.GOMP_PARALLEL))) as (pooled, otherwise):
        with pooled:
            _run_on_pool(b, slots, worker, job)
        with otherwise:
            others = b.sub(b.load(_slot(b, slots, Slot.WORKERS)), I64(1))
            spawning = b.and_(several, _is_set(b, slots, Slot.PTHREAD_CREATE))
            _run_with_new_threads(b, slots, b.select(spawning, others, I64(0)), worker, job)


def _run_on_pool(b: Any, slots: IR, worker: IR, job: IR) -> None:
    start, size = _now(b, slots), b.trunc(b.load(_slot(b, slots, Slot.SIZE)), I32)
    _call_slot(b, slots, Slot.GOMP_PARALLEL, ir.VoidType(), worker, job, size, I32(0))
    lost = b.sub(b.sub(_now(b, slots), start), b.load(_field(b, job, _BUSY_NS)))
    with cgutils.if_unlikely(b, b.icmp_signed(">", lost, I64(_STALL_NS))):
        b.store(lost, _slot(b, slots, Slot.LOST))


def _run_with_new_threads(b: Any, slots: IR, others: IR, worker: IR, job: IR) -> None:
    """Run the job here and on up to `others` threads. One that cannot start is not missed."""
    threads, started = b.alloca(I64, others), cgutils.alloca_once_value(b, I64(0))
    with cgutils.for_range(b, others):
        thread = b.gep(threads, [b.load(started)])
        error = _call_slot(b, slots, Slot.PTHREAD_CREATE, I32, thread, _POINTER(None), worker, job)
        b.store(b.add(b.load(started), b.zext(cgutils.is_null(b, error), I64)), started)
    b.call(worker, [job])
    with cgutils.for_range(b, b.load(started)) as loop:
        thread = b.load(b.gep(threads, [loop.index]))
        _call_slot(b, slots, Slot.PTHREAD_JOIN, I32, thread, _POINTER(None))


def _worker(outer: Code, job_type: Any, task: Function, kinds: list[Any]) -> IR:
    """Write the C function that each thread runs."""
    module = outer.builder.module
    prototype = ir.FunctionType(ir.VoidType(), [job_type])
    function = ir.Function(module, prototype, module.get_unique_name(task.__name__))
    function.linkage = "internal"
    function.attributes.add("noinline")
    b = ir.IRBuilder(function.append_basic_block())
    code, job = Code(outer.context, b, types.none), function.args[0]
    slots, packed = (b.load(_field(b, job, field)) for field in (_TEAM, _ARGUMENTS))
    arguments = [Value(kind, b.extract_value(packed, i)) for i, kind in enumerate(kinds)]

    def take(counter: int, amount: IR) -> IR:
        return b.atomic_rmw("add", _field(b, job, counter), amount, "monotonic")

    worker = take(_NEXT_WORKER, I64(1))
    with b.if_then(b.icmp_signed("<", worker, b.load(_slot(b, slots, Slot.WORKERS)))):
        start = _now(b, slots)
        shares = b.load(_slot(b, slots, Slot.WORKERS)) if "has_even_tasks" in vars(task) else I64(1)
        flushing = _subnormals_flushed(code, "flushes_subnormals" in vars(task))
        with flushing, _each_task(b, job, worker, shares) as index:
            place = Value(types.intp, index), Value(types.intp, worker)
            status, _ = call_helper(code, task, *place, *arguments)
            with cgutils.if_unlikely(b, status.is_error):
                take(_FAILED, I64(1))
        take(_BUSY_NS, b.sub(_now(b, slots), start))
    b.ret_void()
    return function


@contextmanager
def _each_task(b: Any, job: IR, worker: IR, shares: IR) -> Iterator[IR]:
    """Loop over the tasks that this thread wins, from its own share on."""
    taken, tasks, slots = (b.load(_field(b, job, field)) for field in (_TAKEN, _TASKS, _TEAM))
    own = cgutils.alloca_once_value(b, worker)
    with b.if_then(_is_set(b, slots, Slot.OMP_GET_THREAD_NUM)):
        b.store(b.zext(_call_slot(b, slots, Slot.OMP_GET_THREAD_NUM, I32), I64), own)
    with cgutils.for_range(b, shares) as turn:
        share = b.urem(b.add(b.load(own), turn.index), shares)
        first, end = (b.sdiv(b.mul(b.add(share, I64(i)), tasks), shares) for i in (0, 1))
        count = b.gep(taken, [b.mul(share, I64(_APART))])
        look, claim, body, done = (b.append_basic_block() for _ in range(4))
        b.branch(look)
        b.position_at_end(look)
        # Reading first spares a finished share's line from being fought over.
        seen = b.add(first, b.load_atomic(count, "monotonic", 8))
        b.cbranch(b.icmp_signed("<", seen, end), claim, done)
        b.position_at_end(claim)
        index = b.add(first, b.atomic_rmw("add", count, I64(1), "monotonic"))
        b.cbranch(b.icmp_signed("<", index, end), body, done)
        b.position_at_end(body)
        yield index
        b.branch(look)
        b.position_at_end(done)


@contextmanager
def _subnormals_flushed(code: Code, wanted: bool) -> Iterator[None]:
    if not (wanted and IS_X86):
        yield
        return
    b = code.builder
    found, flushing = cgutils.alloca_once(b, I32), cgutils.alloca_once(b, I32)
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), found)
    b.store(b.or_(b.load(found), I32(_FLUSH_TO_ZERO)), flushing)
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), flushing)
    yield
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), found)
