"""A description of all the code and constants that a function can reach, wherever they are defined.

It reads code objects and not files, so comments and docstrings do not count, and neither does an
upgrade that replaces the files under a running process.
"""

import dis
from collections.abc import Iterator
from enum import Enum
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir

# Their versions are in the cache key, so their objects are described by name.
_LIBRARIES = {"builtins", "math", "operator", "_operator", "typing", "numpy", "numba", "llvmlite"}
# Its sources are in the cache key, so its functions' globals need not be followed.
_COMPILER_PACKAGE = "surekern.cpu."
_SCALAR_TYPES = type(None), type(...), bool, int, float, str, bytes, range, np.generic, np.dtype


class UnsupportedValueError(TypeError):
    """A function reaches a value whose changes could go undetected."""


def describe_code(*values: Any) -> list[object]:
    """Return a list whose `repr` changes whenever these functions or constants do."""
    return list(_describe_value(values, {}))


def _describe_value(value: Any, visited: dict[FunctionType, int]) -> Iterator[object]:
    if isinstance(value, Enum):
        yield from _describe_value((type(value), value.value), visited)
    elif isinstance(value, _SCALAR_TYPES):
        yield value
    elif isinstance(value, tuple | list):
        yield from _describe_value(type(value), visited)
        yield len(value)
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, dict):
        yield from _describe_value(list(value.items()), visited)
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, partial):
        yield from _describe_value((value.func, value.args, value.keywords), visited)
    elif origin := get_origin(value):
        yield from _describe_value((origin, get_args(value)), visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_exceptiontable, value.co_names, value.co_argcount
        yield from _describe_value(value.co_consts, visited)
    elif isinstance(value, FunctionType):
        yield from _describe_function(value, visited)
    elif isinstance(value, type):
        yield from _describe_class(value, visited)
    elif isinstance(value, BuiltinFunctionType | np.ufunc) or _is_library_module(value):
        yield value.__name__
    elif isinstance(value, numba.types.Type | ir.Type | TypeVar):
        yield str(value)
    else:
        raise UnsupportedValueError(f"it reaches a value of type {type(value).__name__}")


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and _is_library(value.__name__)


def _describe_class(cls: type, visited: dict[FunctionType, int]) -> Iterator[object]:
    yield cls.__module__, cls.__qualname__
    if issubclass(cls, Enum):
        yield [(member.name, member.value) for member in cls]
    elif not _is_library(cls.__module__):
        # A named tuple's fields, their types and their defaults.
        fields = getattr(cls, "__annotations__", {}), getattr(cls, "_field_defaults", {})
        yield from _describe_value(fields, visited)


def _describe_function(function: Any, visited: dict[FunctionType, int]) -> Iterator[object]:
    if function in visited:
        yield visited[function]
        return
    visited[function] = len(visited)
    yield function.__module__, function.__qualname__
    if _is_library(function.__module__):
        return
    code = function.__code__
    if code.co_consts[:1] == (function.__doc__,):
        code = code.replace(co_consts=(None, *code.co_consts[1:]))
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    # Decorators such as `even_task` leave their options in the function's attributes.
    parts = code, function.__defaults__, function.__kwdefaults__, vars(function), closure
    yield from _describe_value(parts, visited)
    if not function.__module__.startswith(_COMPILER_PACKAGE):
        yield from _describe_value(list(_load_globals(code, function.__globals__)), visited)


def _load_globals(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield each global that the code reads or, for a module, the attribute that it reads there."""
    for name, *attributes in _list_global_paths(code):
        value = namespace.get(name)
        for attribute in attributes:
            if not isinstance(value, ModuleType) or _is_library_module(value):
                break
            value = getattr(value, attribute)
        yield value


@cache
def _list_global_paths(code: CodeType) -> list[list[str]]:
    """Return each `name.attribute...` that starts at a global, also in nested functions."""
    paths: list[list[str]] = []
    is_in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            is_in_path = True
        elif is_in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_path = False
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return paths + [path for constant in nested for path in _list_global_paths(constant)]
