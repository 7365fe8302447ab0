"""Everything that a kernel's machine code depends on."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np

from surekern.core.numbers import COMPUTED_IN, DType
from surekern.cpu import target
from surekern.cpu.fingerprint import UnsupportedValueError, describe_code
from surekern.cpu.memory import CHECK_BOUNDS

# Numba's settings that cannot change a kernel's code, by prefix. Any other is part of the key.
# The CPU's name and features are in `target.MACHINE`.
_IRRELEVANT_SETTINGS = (
    *("_", "CACHE_", "COLOR_", "CPU_", "CUDA_", "DISABLE_CUDA", "ENABLE_CUDASIM", "FORCE_CUDA"),
    *("DISABLE_JIT", "DISABLE_PERFORMANCE_WARNINGS", "FULL_TRACEBACKS", "SHOW_HELP"),
    *("NUMBA_DEFAULT_NUM_THREADS", "NUMBA_NUM_THREADS", "THREADING_LAYER"),
)


class CacheKey(NamedTuple):
    installation: str
    """A hash of what all kernels depend on: cpu/, versions, settings and the CPU."""
    kernel: str
    """A hash of the code and constants that this kernel reaches."""


def hash_repr(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _read_modules(directory: Traversable) -> Iterator[bytes]:
    """Yield each module's source or, in an installation without sources, its bytecode."""
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _read_modules(entry)


def _hash_compiler_sources() -> str | None:
    """Hash cpu/, or return None if it is unreadable.

    Operators such as `+` reach this code without naming it.
    """
    with suppress(OSError):
        if modules := list(_read_modules(files("surekern.cpu"))):
            return hash_repr([hashlib.sha256(module).digest() for module in modules])
    return None


def _get_numba_settings() -> str:
    # Numba reads changed environment variables again before each compilation.
    numba.config.reload_config()
    names = (name for name in dir(numba.config) if not name.startswith(_IRRELEVANT_SETTINGS))
    return repr({name: getattr(numba.config, name) for name in names if name.isupper()})


# Read at import, as an upgrade may replace the files before a kernel's first call.
_COMPILER_SOURCES = _hash_compiler_sources()
# The optimization level of LLVM's back end is fixed once `target` has been imported.
_INITIAL_NUMBA_SETTINGS = _get_numba_settings()


def compute_cache_key(function: Any, stored: DType) -> CacheKey:
    """Raise OSError if the key could miss a change."""
    if _COMPILER_SOURCES is None:
        raise OSError("the modules of surekern.cpu are not readable")
    installation = hash_repr(
        (_COMPILER_SOURCES, describe_code(type(COMPUTED_IN).__missing__)),
        (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
        (target.MACHINE, target.ISA, target.BYTE_PRODUCT, CHECK_BOUNDS),
        (_INITIAL_NUMBA_SETTINGS, _get_numba_settings()),
    )
    return CacheKey(installation, hash_repr(_hash_function(function), stored.name))


@cache
def _hash_function(function: Any) -> str:
    try:
        return hash_repr(describe_code(function, function.__annotations__))
    except UnsupportedValueError as error:
        raise OSError(f"{function.__qualname__} has no cache key: {error}") from None
