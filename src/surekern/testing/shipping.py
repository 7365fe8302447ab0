"""Pickling a kernel for another process."""

import ctypes
import io
import marshal
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("library", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _library(path: str, functions: dict[str, Any]) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    vars(library).update(functions)
    return library


def _named_function(path: str, name: str, attributes: dict[str, Any]) -> Any:
    function = ctypes.CDLL(path)[name]
    for key, value in attributes.items():
        setattr(function, key, value)
    return function


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It also sends ctypes libraries and functions, by name. They are the likeliest to crash."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle drops the file's name, and compilers look the source up by it.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is ctypes.CDLL:
            loaded = {k: f for k, f in vars(value).items() if isinstance(f, ctypes._CFuncPtr)}  # type: ignore[attr-defined]
            return _library, (value._name, loaded)
        if isinstance(value, ctypes._CFuncPtr) and hasattr(value, "__name__"):  # type: ignore[attr-defined]
            info = _SymbolInfo()
            ctypes.CDLL(None).dladdr(ctypes.cast(value, ctypes.c_void_p), ctypes.byref(info))
            attributes = {"restype": value.restype}
            attributes |= {k: v for k in ("argtypes", "errcheck") if (v := getattr(value, k))}
            return _named_function, (info.library.decode(), value.__name__, attributes)
        if isinstance(value, type) and issubclass(value, ctypes._Pointer):
            return ctypes.POINTER, (value._type_,)
        if isinstance(value, type) and value.__name__.startswith("ndpointer_"):
            fields = "_dtype_", "_ndim_", "_shape_", "_flags_"
            return np.ctypeslib.ndpointer, tuple(getattr(value, field) for field in fields)
        return super().reducer_override(value)


@cache
def _is_users_file(path: str) -> bool:
    return path.endswith(".py") and not path.startswith(_INSTALLED)


def users_modules() -> dict[str, ModuleType]:
    """Return the imported modules whose source is not in an installed package."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and _is_users_file(str(vars(module).get("__file__")))
        and module.__name__ == name
        and name.partition(".")[0] not in ("surekern", "__main__")
    }


def _is_script(name: str) -> bool:
    """Say whether a module is a lone file or a test. Importing those may fail, or run checks."""
    if "." not in name:
        return not hasattr(sys.modules[name], "__path__")
    return "test" in name or not PathFinder.find_spec(name.partition(".")[0])


def _dumps(value: Any, by_value: list[ModuleType]) -> bytes:
    registered = cloudpickle.list_registry_pickle_by_value()
    added = [module for module in by_value if module.__name__ not in registered]
    try:
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def pickles(value: Any, modules: dict[str, ModuleType]) -> Iterator[bytes]:
    """Yield ways to send a value: with the code of the user's scripts, then with their names."""
    for by_value in ([module for name, module in modules.items() if _is_script(name)], []):
        with suppress(Exception):
            yield _dumps(value, by_value)
