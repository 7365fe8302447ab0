"""A cached property without a lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """Python 3.11's own holds a lock for the whole class, which a forked child could inherit."""

    def __init__(self, compute_value: Callable[[Any], _T]) -> None:
        self._compute_value, self.__doc__ = compute_value, compute_value.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute_value.__name__] = self._compute_value(instance)
        return value
