"""Running a plain PyTorch form as a registered kernel, on arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from surekern.core.numbers import Array
from surekern.core.tensors import to_array, to_tensor


def as_tensors(arguments: Sequence[Any]) -> list[Any]:
    """Copy the arrays among the arguments, as PyTorch has no read-only tensors."""
    return [to_tensor(a.copy("K")) if isinstance(a, np.ndarray) else a for a in arguments]


def write(out: Sequence[Array | None], results: Sequence[Tensor | None]) -> None:
    for buffer, result in zip(out, results, strict=True):
        if buffer is not None and result is not None:
            buffer[...] = to_array(result)
