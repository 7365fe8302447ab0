"""What the four layers share: each packs a private copy of its weights once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from surekern.core.arrays import empty
from surekern.core.dispatch import dispatch, own_attribute
from surekern.core.numbers import Array, DType
from surekern.core.scalars import whole_number
from surekern.core.storage import add_format_version, remove_format_version
from surekern.ops.fully_connected import Packed
from surekern.ops.fully_connected.checks import (
    batch_shape,
    floats_of,
    integers_of,
    kernel_can_fill,
)


class Layer:
    """A pickle holds the constructor's arguments, never a packing."""

    _bias: Array | None
    _activation: str | None
    _build: Callable[..., None]
    """Takes what `__getstate__` returns, as keywords."""

    def _pack(self, op: str, types: tuple[DType, DType], weights: Array, *arguments: Any) -> None:
        """Choose the kernel for the types of x and y, and give it the weights."""
        n, k = weights.shape
        self._inputs, self._outputs, (self._x_type, y_type) = (k,), (n,), types
        self._y_types = {self._x_type: y_type}
        kernel: Any = dispatch(op, np.broadcast_to(np.zeros((), self._x_type), (1, k)))
        self._is_packed = bool(pack := own_attribute(kernel, "pack"))
        if pack:
            packed = pack(self._x_type, weights, *arguments)
        else:
            kept = weights.copy()
            packed = Packed(lambda x, y: kernel(x, kept, *arguments, out=(y,)), kept.copy)
        self._run, self._unpack, self._direct = packed

    @property
    def in_features(self) -> int:
        return self._inputs[0]

    @property
    def out_features(self) -> int:
        return self._outputs[0]

    @property
    def weights(self) -> Array:
        """A copy of the weights, as (N, K)."""
        return self._unpack()

    @property
    def bias(self) -> Array | None:
        """A copy of the bias, in the type in which it is added."""
        return None if self._bias is None else self._bias.copy()

    @property
    def activation(self) -> str | None:
        return self._activation

    def output_shape(self, shape: Any, input_axes: int = 1) -> tuple[int, ...]:
        """Return the shape of the result for an x of this shape."""
        if not isinstance(shape, tuple | list):
            raise TypeError(f"shape must be a tuple, got {type(shape).__name__}")
        sizes = tuple(whole_number("each size in shape", size, 0) for size in shape)
        return batch_shape(sizes, input_axes, self.in_features) + self._outputs

    def __call__(self, x: Any, *, input_axes: int = 1, out: Array | None = None) -> Array:
        """Return the result. The last `input_axes` axes of x are its K inputs, in C order."""
        y_type = self._y_types.get(x.dtype) if type(x) is np.ndarray else None
        if y_type is None or not x.flags.c_contiguous:
            return self._converting(x, input_axes, out)
        if type(input_axes) is not int or input_axes != 1 or x.shape[-1:] != self._inputs:
            x = x.reshape(batch_shape(x.shape, input_axes, self.in_features) + self._inputs)
        shape = x.shape[:-1] + self._outputs
        if out is not None and kernel_can_fill(out, shape, y_type, x):
            self._run(x, out)
            return out
        self._run(x, y := empty(shape, y_type))
        if out is None:
            return y
        out[...] = y
        return out

    def _converting(self, x: Any, input_axes: int, out: Array | None) -> Array:
        convert = integers_of if self._x_type.kind in "iu" else floats_of
        x = np.asarray(convert("x", x, self._x_type), order="C")
        return Layer.__call__(self, x, input_axes=input_axes, out=out)

    def __getstate__(self) -> dict[str, Any]:
        state = {"weights": self._unpack(), "bias": self._bias, "activation": self._activation}
        return add_format_version(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(**remove_format_version(state))

    def __repr__(self) -> str:
        sizes = f"{self.in_features} inputs, {self.out_features} outputs"
        return f"<{type(self).__name__}: {sizes}, {self._x_type}, activation={self._activation!r}>"
