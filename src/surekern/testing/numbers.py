"""Number types, and the passage between NumPy and PyTorch."""

import sys
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

SINGLE = 2.0**-24
"""One rounding in float32."""


class Format(NamedTuple):
    """A float type, or the parts of a complex one."""

    unit: float
    """The largest relative error of one rounding."""
    smallest_normal: float
    largest: float


@cache
def format_of(dtype: DType) -> Format | None:
    """Return None for a type that does not round."""
    if dtype.kind in "biuOSUMm":
        return None
    if issubclass(dtype.type, np.inexact):
        info = np.finfo(dtype)
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)
    return Format(float(info.eps) / 2, float(info.smallest_normal), float(info.max))


def is_inexact(dtype: DType) -> bool:
    return format_of(dtype) is not None


def unit_of(dtype: DType) -> float:
    found = format_of(dtype)
    return found.unit if found else 0.0


def is_torch(value: Any) -> bool:
    """Say whether this is a tensor or a torch dtype, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def as_dtype(dtype: Any) -> DType:
    """Take a NumPy type, a torch dtype or the name of either."""
    name = str(dtype).removeprefix("torch.") if is_torch(dtype) else dtype
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        # Importing ml_dtypes takes longer than all of NumPy.
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def _is_foreign(dtype: DType) -> bool:
    """Say whether a float type comes from ml_dtypes, and so crosses to PyTorch as integers."""
    return is_inexact(dtype) and not issubclass(dtype.type, np.inexact)


def as_array(value: Any) -> Array:
    if not is_torch(value):
        return np.asarray(value)
    dtype = as_dtype(value.dtype)
    if _is_foreign(dtype):
        bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        return value.detach().view(bits).numpy(force=True).view(dtype)
    return value.numpy(force=True)


def as_tensor(array: Array) -> Any:
    """Return a CPU tensor on the array's memory."""
    import torch

    if _is_foreign(array.dtype):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def with_parts(dtype: DType, real: Any) -> DType:
    """Return the float type `real`, or its complex type if `dtype` is complex."""
    return np.result_type(real, np.complex64) if dtype.kind == "c" else np.dtype(real)


def widened(array: Array) -> Array:
    """Return a C-ordered copy, with floats as float64."""
    dtype = with_parts(array.dtype, np.float64) if is_inexact(array.dtype) else array.dtype
    return array.astype(dtype, order="C")


def as_floats(array: Array) -> Array:
    return array.astype(with_parts(array.dtype, np.float64), copy=False)


def spacing(magnitudes: Array, dtype: DType) -> Array:
    """Return the gap between neighbouring values of a float type, at each float64 magnitude."""
    found = format_of(dtype)
    assert found
    normal = np.clip(magnitudes, found.smallest_normal, found.largest)
    return np.ldexp(found.unit, np.frexp(normal)[1])


def same_bits(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def as_results(returned: Any) -> list[Array | None]:
    """Return copies of what a function returned: nothing, one result or a tuple of them."""
    if returned is None:
        return []
    several = isinstance(returned, tuple) or (
        isinstance(returned, list) and not all(map(np.isscalar, returned))
    )
    results = [
        None if each is None else np.array(as_array(each), order="C")
        for each in (returned if several else [returned])
    ]
    if any(each is not None and each.dtype.kind in "OSUMm" for each in results):
        raise TypeError(f"results must be arrays or numbers, got {type(returned).__name__}")
    return results
