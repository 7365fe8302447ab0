"""The two decorators that compile Python: `kernel` for entry points, `helper` for what they call.

Numba optimises and assembles every function on its own, and again inside each caller. To keep
first calls short, a helper here stops at LLVM IR, and that work is done once for a whole kernel.
"""

import gc
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import llvmlite.binding as llvm
from numba import config, types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.target_extension import target_override

from surekern.core.loading import guard_loading
from surekern.core.numbers import DType
from surekern.cpu import cache
from surekern.cpu.cache_key import compute_cache_key
from surekern.cpu.emit import IR, Code, Function, Value, define
from surekern.cpu.types import numba_type

_F = TypeVar("_F", bound=Function)


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        # Kernels state their own vectors and unrolling.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(self._codegen._tm, tuning)
        passes.getModulePassManager().run(self._final_module, passes)


class _HelperLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's passes without those for arrays, closures and `with`."""

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("kernel")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


def _compile(function: Function, arguments: tuple[Any, ...], *, entry: bool) -> Any:
    flags = compiler.Flags()
    flags.nrt = False
    flags.error_model = "numpy"
    flags.no_cfunc_wrapper = True
    flags.no_compile = flags.no_cpython_wrapper = flags.forceinline = not entry
    flags.release_gil = entry
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = (_KernelLibrary if entry else _HelperLibrary)(target.codegen(), function.__name__)
    library.enable_object_caching()
    with target_override("cpu"):
        return compiler.compile_extra(
            typing, target, function, arguments, None, flags, {}, library, _Pipeline
        )


_helpers: dict[tuple[Function, tuple[Any, ...]], Any] = {}


def _specialised(function: Function, arguments: tuple[Any, ...]) -> Any:
    key = function, tuple(map(types.unliteral, arguments))
    if key not in _helpers:
        _helpers[key] = _compile(*key, entry=False)
    return _helpers[key]


def call_helper(code: Code, function: Function, *arguments: Value) -> tuple[Any, IR]:
    """Write a call to a helper. Return Numba's status and the result."""
    compiled = _specialised(function, tuple(argument.type for argument in arguments))
    code.context.add_linking_libs([compiled.library])
    values = list(map(code.cast, arguments, compiled.signature.args))
    call = code.context.call_internal_no_propagate
    return call(code.builder, compiled.fndesc, compiled.signature, values)


def helper(function: _F) -> _F:
    """Let compiled code call a function. It is compiled for its arguments' types and inlined."""

    def emit(code: Code, *arguments: Value) -> IR:
        status, result = call_helper(code, function, *arguments)
        with code.builder.if_then(status.is_error, likely=False):
            code.context.call_conv.return_status_propagate(code.builder, status)
        return result

    define(function, lambda *kinds: _specialised(function, kinds).signature.return_type, emit)
    return function


_signatures: dict[tuple[Any, ...], Any] = {}


@contextmanager
def _configure_numba() -> Iterator[None]:
    """Cache the type of each `a + b`, which saves a tenth of the time, and ignore DISABLE_JIT.

    That setting is for debugging Python functions, and a kernel cannot run as one.
    """
    config.reload_config()
    typing, disable_jit = cpu_target.typing_context, config.DISABLE_JIT
    resolve = typing.resolve_function_type

    def remembering(function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return resolve(function, arguments, keywords)
        # A refusal is not kept, as a module that is imported later may define the call.
        if _signatures.get(key := (function, *arguments)) is None:
            _signatures[key] = resolve(function, arguments, keywords)
        return _signatures[key]

    try:
        typing.resolve_function_type, config.DISABLE_JIT = remembering, 0
        yield
    finally:
        vars(typing).pop("resolve_function_type", None)
        config.DISABLE_JIT = disable_jit


@contextmanager
def _collect_garbage_at_exit() -> Iterator[None]:
    """llvmlite's finalizers would discard an interrupt if they ran later, in the user's code.

    One collection is also a tenth of the compile time faster than many.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()


class CompiledKernel(dict[DType, Callable[..., Any]]):
    """A function's machine code for each stored float type, built or loaded at first use."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def get_cache_path(self, stored: DType) -> Path:
        """Raise OSError if the kernel cannot be cached."""
        return cache.get_entry_path(compute_cache_key(self.function, stored))

    def compile(self, stored: DType) -> Any:
        parameters = inspect.signature(self.function).parameters.values()
        arguments = tuple(numba_type(parameter.annotation, stored) for parameter in parameters)
        with global_compiler_lock, _configure_numba():
            return _compile(self.function, arguments, entry=True)

    def _load_or_compile(self, stored: DType) -> Any:
        """Without a usable cache, kernels still run."""
        try:
            path = self.get_cache_path(stored)
        except OSError:
            return self.compile(stored)
        if (compiled := cache.load_entry(path)) is None:
            compiled = self.compile(stored)
            with suppress(OSError):
                cache.save_entry(path, compiled)
        return compiled

    def __missing__(self, stored: DType) -> Callable[..., Any]:
        with guard_loading(), global_compiler_lock, _collect_garbage_at_exit():
            if stored not in self:
                self[stored] = self._load_or_compile(stored).entry_point
        return self[stored]


def kernel(function: Function) -> CompiledKernel:
    """Make an entry point, called as `name[dtype](...)`.

    Its annotations are its signature: `In` and `Out` spans, int, float, bool, and named tuples of
    these. It runs without the GIL and cannot allocate.
    """
    return CompiledKernel(function)


def kernels_in(module: ModuleType) -> list[CompiledKernel]:
    """Return the entry points that a module names, or that a package's modules do."""
    found = [each for each in vars(module).values() if isinstance(each, CompiledKernel)]
    for inner in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{module.__name__}."):
        found += kernels_in(import_module(inner.name))
    return found
