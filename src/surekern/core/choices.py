"""What has been worked out from the list of kernels since that last changed."""

from typing import Any

_MAX_CHOICES = 4096


class Choices(dict[tuple[Any, ...], Any]):
    """`choices[prepare, rules, *arguments]` is `prepare(*arguments)`, which runs once.

    `rules` are the forced ones. A call on small arrays has time for one such lookup.
    """

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        return self.remember(key, key[0](*key[2:]))

    def remember(self, key: tuple[Any, ...], value: Any) -> Any:
        if len(self) >= _MAX_CHOICES:
            self.clear()
        self[key] = value
        return value


choices = Choices()
