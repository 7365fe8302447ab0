"""Checks on arguments that are not arrays."""

import math
import operator
import sys
from contextlib import suppress
from typing import Any

_LARGEST = sys.float_info.max


def _shape(value: Any) -> Any:
    # torch.compile cannot ask a symbolic number for an attribute.
    return None if isinstance(value, int | float) else getattr(value, "shape", None)


def _item(value: Any) -> Any:
    """Return the Python value of a NumPy scalar, or of an array or tensor without axes."""
    return value.item() if _shape(value) == () else value


def whole_number(name: str, value: Any, least: float, most: float = math.inf) -> int:
    number = None
    if not (isinstance(_item(value), bool) or _shape(value)):
        with suppress(TypeError):
            number = operator.index(value)
    if number is None:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= number <= most:
        reach = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {reach}, got {number}")
    return number


def real_number(name: str, value: Any, most: float = _LARGEST) -> float:
    """Return a float from 0 to `most`."""
    number = _item(value)
    if isinstance(number, bool) or not hasattr(number, "__float__") or _shape(value):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (0 <= number <= min(most, _LARGEST) or number == most):
        allowed = {_LARGEST: "finite and at least 0", math.inf: "at least 0"}.get(most)
        raise ValueError(f"{name} must be {allowed or f'from 0 to {most}'}, got {number}")
    return float(number)


def flag(name: str, value: Any) -> bool:
    """Text such as "False" is refused, as it would count as true."""
    if not isinstance(truth := _item(value), int) or truth not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(truth)


def one_of(name: str, value: Any, allowed: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value
