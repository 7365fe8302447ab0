"""Declaring what a kernel is called with."""

import cmath
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from surekern.core.scalars import whole_number
from surekern.testing.lazy import cached_property
from surekern.testing.numbers import Array, DType, as_array, as_dtype, format_of, is_torch, spacing

_ANY_TILE = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 128, 131)
# Beyond this many combinations, each size of a sweep meets only a few of the others' sizes.
_ALL_COMBINATIONS_UP_TO = 64
_SHUFFLES = 2
_LARGEST = sys.float_info.max


@dataclass(frozen=True)
class Sweep:
    """A dimension that takes several sizes. `2 * n + 1` follows the sweep `n`."""

    name: str
    sizes: tuple[int, ...] = ()
    """Empty if another sweep of this name states them."""
    times: int = 1
    plus: int = 0

    def __add__(self, other: int) -> "Sweep":
        return replace(self, plus=self.plus + operator.index(other))

    def __sub__(self, other: int) -> "Sweep":
        return self + -other

    def __mul__(self, other: int) -> "Sweep":
        return replace(self, times=self.times * operator.index(other), plus=self.plus * other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        scaled = self.name if self.times == 1 else f"{self.times}*{self.name}"
        return f"{scaled}{self.plus:+}" if self.plus else scaled


def _items(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"{name} must be a tuple or a list, got {type(values).__name__}")
    return tuple(values)


def _whole_numbers(name: str, values: Any) -> tuple[int, ...]:
    return tuple(whole_number(f"each of {name}", each, 0) for each in _items(name, values))


def sweep(name: str, tile: int | None = None, *, sizes: Iterable[int] | None = None) -> Sweep:
    """Return a dimension that takes sizes around multiples of `tile`, or the given `sizes`.

    Sweeps of one name have one size within a case. A bare name in a shape is a sweep too.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    chosen = set() if sizes is None else set(_whole_numbers("sizes", sizes))
    if sizes is not None and not chosen:
        raise ValueError("sizes must not be empty")
    if tile is not None:
        tile = whole_number("tile", tile, 1)
        chosen |= {1, 2, 3, 3 * tile + tile // 2, 4 * tile, 5 * tile - 1}
        chosen |= {k * tile + step for k in (1, 2) for step in (-1, 0, 1)} - {0}
    return Sweep(name, tuple(sorted(chosen)))


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An array argument, or a buffer for a result."""

    shape: tuple[Any, ...]
    dtype: DType
    low: float | None = None
    high: float | None = None
    order: tuple[int, ...] | None = None
    """The axes as they lie in memory, outermost first."""
    device: str | None = None
    """Set if it was declared with a torch tensor or dtype."""
    updated: bool = False
    given: Array | None = None
    requires_grad: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        dtype = f"torch.{self.dtype}" if self.device else f'"{self.dtype}"'
        options = {"low": self.low, "high": self.high, "order": self.order}
        stated = "".join(f", {key}={value}" for key, value in options.items() if value is not None)
        text = f"{'tensor' if self.given is None else 'array'}({self.shape}, {dtype}{stated})"
        return f"inout({text})" if self.updated else text


def _dimension(size: Any) -> int | Sweep:
    if isinstance(size, str | Sweep):
        return Sweep(size) if isinstance(size, str) else size
    return whole_number("each size in shape, unless it is a sweep,", size, 0)


def _axes(order: str | Sequence[int] | None, rank: int) -> tuple[int, ...] | None:
    plain = tuple(range(rank))
    named = {"C": plain, "channels_first": plain, "F": plain[::-1]}
    named["channels_last"] = (*plain[:1], *plain[2:], *plain[1:2])
    is_name = order is None or isinstance(order, str)
    axes = named.get(str(order or "C")) if is_name else _whole_numbers("order", order)
    if axes is None or tuple(sorted(axes)) != plain:
        raise ValueError(f"order must be {', '.join(named)} or {rank} axes, got {order!r}")
    return None if axes == plain else axes


def limits(dtype: DType) -> tuple[Any, Any]:
    if found := format_of(dtype):
        return -found.largest, found.largest
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def number_type(name: str, dtype: Any) -> DType:
    try:
        limits(kind := as_dtype(dtype))
    except (TypeError, ValueError, AttributeError):
        raise TypeError(f"{name} must be a number type, got {dtype!r}") from None
    return kind


def tensor(
    shape: Any,
    dtype: Any = "float32",
    low: float | None = None,
    high: float | None = None,
    *,
    order: str | Sequence[int] | None = None,
) -> Tensor:
    """Declare an array that the checker fills, with values from `low` to `high`, both included.

    A torch dtype makes the kernel's arrays tensors. `order` is "F", "channels_last", or the axes
    from the outermost in memory.
    """
    sizes = tuple(map(_dimension, shape if isinstance(shape, tuple | list) else [shape]))
    kind = number_type("dtype", dtype)
    least, most = limits(kind)
    if not all(end is None or isinstance(end, Real) for end in (low, high)):
        raise TypeError(f"low and high must be numbers, got {low!r} and {high!r}")
    low, high = (end.item() if isinstance(end, np.generic) else end for end in (low, high))
    low, high = (None if end is None or abs(end) > _LARGEST else end for end in (low, high))
    first, last = (
        max(least if low is None else low, least),
        min(most if high is None else high, most),
    )
    step = float(spacing(np.array(abs(first), np.float64), kind)) if format_of(kind) else 1
    # A single value is taken to mean the nearest that the type has.
    if not first <= last or (
        first + -first % step > last and (first != last or not format_of(kind))
    ):
        raise ValueError(f"low and high must enclose a value of {kind}, got {low} and {high}")
    return Tensor(
        sizes, kind, low, high, _axes(order, len(sizes)), "cpu" if is_torch(dtype) else None
    )


def _declared(argument: Any) -> Any:
    """Turn an array into a Tensor that holds a copy of it, with the same strides."""
    is_tensor = is_torch(argument) and hasattr(argument, "shape")
    if not is_tensor and (not isinstance(argument, np.ndarray) or argument.dtype.kind in "OSUMm"):
        return argument
    array = as_array(argument)
    return Tensor(
        array.shape,
        array.dtype,
        device=str(argument.device) if is_tensor else None,
        given=array,
        requires_grad=is_tensor and argument.requires_grad,
    )


def inout(argument: Any) -> Tensor:
    """Mark an array that the kernel updates. The reference updates its own copy."""
    declared = _declared(argument)
    if not isinstance(declared, Tensor):
        raise TypeError(f"argument must be tensor(...) or an array, got {type(argument).__name__}")
    return replace(declared, updated=True)


@dataclass(frozen=True, eq=False)
class Case:
    """A tuple of arguments, with more said about it."""

    arguments: tuple[Any, ...]
    name: str = ""
    out: tuple[Tensor | None, ...] | None = None
    """The tuple of buffers that the kernel gets. A reference that requires `out` gets its like."""
    fills: tuple[str, ...] | None = None
    """The fills to use after "normal"; by default all."""
    sizes: dict[str, int] = field(default_factory=dict, repr=False)
    """The sizes that its sweeps were given."""

    def __post_init__(self) -> None:
        arguments = tuple(map(_declared, _items("arguments", self.arguments)))
        object.__setattr__(self, "arguments", arguments)
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, got {type(self.name).__name__}")
        for name, kind, what in (
            ("out", Tensor | None, "tensor(...) or None"),
            ("fills", str, "names"),
        ):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, values := _items(name, values))
                if not all(isinstance(each, kind) for each in values):
                    raise TypeError(f"{name} must hold {what}, got {values!r}")

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        return {i: each for i, each in enumerate(self.arguments) if isinstance(each, Tensor)}

    @cached_property
    def device(self) -> str | None:
        """Where its torch tensors are, if it has any."""
        devices = [each.device for each in self.tensors.values() if each.device]
        return max(devices, key=lambda name: name != "cpu", default=None)

    @cached_property
    def sweeps(self) -> dict[str, tuple[int, ...]]:
        shapes = [each.shape for each in (*self.tensors.values(), *(self.out or ())) if each]
        found: dict[str, set[int]] = {}
        for each in itertools.chain(self.arguments, *shapes):
            if isinstance(each, Sweep):
                found.setdefault(each.name, set()).update(each.sizes)
        return {name: tuple(sorted(sizes)) or _ANY_TILE for name, sizes in found.items()}

    def at(self, sizes: dict[str, int]) -> "Case":
        """Return the case with each sweep at one size."""

        def fixed(each: Any) -> Any:
            if isinstance(each, Sweep):
                return max(0, each.times * sizes[each.name] + each.plus)
            if isinstance(each, Tensor):
                return replace(each, shape=tuple(map(fixed, each.shape)))
            return each

        out = self.out and tuple(map(fixed, self.out))
        return replace(self, arguments=tuple(map(fixed, self.arguments)), out=out, sizes=sizes)

    def expanded(self) -> "list[Case]":
        """Return the cases that its sweeps stand for, largest first."""
        if not self.sweeps:
            return [self]
        columns = list(self.sweeps.values())
        if math.prod(map(len, columns)) <= max(_ALL_COMBINATIONS_UP_TO, *map(len, columns)):
            rows = set(itertools.product(*columns))
        else:
            rng, length = np.random.default_rng(0), max(map(len, columns))
            # Equal ranks give the square shapes, and the largest.
            rows = {tuple(c[i * len(c) // length] for c in columns) for i in range(length)}
            for _ in range(_SHUFFLES):
                shuffled = [rng.permutation(np.resize(c, length)).tolist() for c in columns]
                rows |= set(zip(*shuffled, strict=True))
        ordered = sorted(rows, key=lambda row: (math.prod(row), row), reverse=True)
        return [self.at(dict(zip(self.sweeps, row, strict=True))) for row in ordered]

    def __str__(self) -> str:
        def brief(each: Any) -> str:
            if isinstance(each, Tensor):
                return f"{each.dtype}[{','.join(map(str, each.shape))}]"
            return str(each) if is_literal(each) or isinstance(each, Real) else type(each).__name__

        sizes = "".join(f" {name}={size}" for name, size in self.sizes.items())
        return (self.name or " ".join(map(brief, self.arguments))) + sizes


def is_literal(value: Any) -> bool:
    """Say whether a value's repr gives it back."""
    if type(value) is tuple:
        return all(map(is_literal, value))
    if type(value) in (float, complex):
        return cmath.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def as_cases(cases: Iterable[Any]) -> list[Case]:
    """Take tuples of arguments, Cases, or a lone array for a kernel of one argument."""
    if not (np.iterable(cases) or isinstance(cases, Tensor | Case)):
        raise TypeError(f"cases must be a list of tuples of arguments, got {type(cases).__name__}")
    lone_tuple = isinstance(cases, tuple) and any(isinstance(each, Tensor) for each in cases)
    if lone_tuple or isinstance(cases, Tensor | Case | np.ndarray) or is_torch(cases):
        raise TypeError("cases must be a list of tuples of arguments, got one case")
    return [
        each
        if isinstance(each, Case)
        else Case(tuple(each) if isinstance(each, tuple | list) else (each,))
        for each in cases
    ]
