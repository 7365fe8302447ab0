"""The four float types, and the integer types that some operators take."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from surekern.core.loading import imported

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT64 = np.dtype(np.int64)
PRECISIONS = ("float32", "float64", "float16", "bfloat16")
INTEGER_PRECISIONS = ("int8", "uint8", "int16")


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        # Importing ml_dtypes takes longer than all of NumPy, so only its users pay for it.
        return np.dtype(imported("ml_dtypes:bfloat16"))
    return np.dtype(name)


@cache
def name_of(dtype: DType) -> str:
    """NumPy works `dtype.name` out in Python, each time."""
    return dtype.name


class _ComputingTypes(dict[DType, DType]):
    def __missing__(self, stored: DType) -> DType:
        self[stored] = FLOAT32 if stored.name in ("float16", "bfloat16") else stored
        return self[stored]


COMPUTED_IN = _ComputingTypes()
"""The type that arithmetic on each stored type uses."""
