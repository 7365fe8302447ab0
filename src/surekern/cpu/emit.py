"""Primitives: functions and operators that compiled code can call, written as LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from surekern.cpu.target import IS_ARM
from surekern.cpu.types import I16, I32, VectorType

IR: TypeAlias = Any
"""An llvmlite value."""

Function: TypeAlias = Callable[..., Any]


class Value(NamedTuple):
    """An argument of a primitive."""

    type: Any
    ir: IR


class Code:
    """The place where a primitive writes its instructions."""

    def __init__(self, context: Any, builder: Any, result: Any) -> None:
        self.context, self.builder, self.result = context, builder, result

    def cast(self, value: Value, to: Any) -> IR:
        """Convert a number to another type, or to every lane of a vector."""
        if isinstance(to, VectorType) and not isinstance(value.type, VectorType):
            return self.splat(self.cast(value, to.element), to.lanes)
        return self.context.cast(self.builder, value.ir, value.type, to)

    def splat(self, scalar: IR, lanes: int) -> IR:
        blank = ir.Constant(ir.VectorType(scalar.type, lanes), None)
        return self.shuffle(self.builder.insert_element(blank, scalar, I32(0)), [0] * lanes)

    def factor(self, loaded: IR, lanes: int) -> IR:
        """Like `splat`, for a number from memory that several vectors are multiplied by."""
        if not IS_ARM:
            return self.splat(loaded, lanes)
        # NEON multiplies by one lane of a register. LLVM would rather load all lanes with `ld1r`,
        # which takes a turn on the pipes that multiply.
        real = {I16: ir.HalfType(), I32: ir.FloatType()}.get(loaded.type, loaded.type)
        vector = self.splat(self.fenced(self.builder.bitcast(loaded, real)), lanes)
        return self.builder.bitcast(vector, ir.VectorType(loaded.type, lanes))

    def fenced(self, floats: IR) -> IR:
        """Return a value that LLVM will not combine with the operation that uses it."""
        kind = floats.type
        name = suffix(kind) if isinstance(kind, ir.VectorType) else kind.intrinsic_name
        return self.call(f"llvm.arithmetic.fence.{name}", kind, floats)

    def shuffle(self, first: IR, picks: Sequence[int], second: IR = None) -> IR:
        """Pick lanes from one vector, or from two laid end to end."""
        order = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.builder.shuffle_vector(first, second or first, order)

    def call(self, name: str, result: Any, *arguments: IR) -> IR:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return self.builder.call(function, arguments)

    def fma(self, a: IR, b: IR, c: IR) -> IR:
        return self.call(f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)

    def maximum(self, a: IR, b: IR) -> IR:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)


def suffix(vector: Any) -> str:
    """Return an LLVM vector type as intrinsics' names spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def constant(like: Any, value: float) -> IR:
    """Return a constant of an LLVM scalar or vector type."""
    return ir.Constant(like, [value] * like.count if isinstance(like, ir.VectorType) else value)


def define(key: Any, returns: Function, emit: Function, *patterns: Sequence[Any]) -> None:
    """Teach Numba a call.

    `returns` maps the arguments' types to the result's, or to None to decline them. `emit` takes
    a `Code` and a `Value` for each argument. `patterns` are the classes of argument that it claims.
    """

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = None if keywords else returns(*arguments)
            return None if result is None else signature(result, *arguments)

    def lower(context: Any, builder: Any, call: Any, arguments: Any) -> IR:
        result = emit(Code(context, builder, call.return_type), *map(Value, call.args, arguments))
        return context.get_dummy_value() if call.return_type == types.none else result

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(key, *pattern)(lower)


def primitive(returns: Function) -> Callable[[Function], Function]:
    """Make a function that writes IR callable, without its first argument, from compiled code."""

    def register(emit: Function) -> Function:
        define(emit, returns, emit)
        # For the cache key.
        vars(emit)["returns"] = returns
        return emit

    return register


def nothing(*arguments: Any) -> Any:
    """The `returns` of a primitive without a result."""
    return types.none
