"""The format version in pickles. Those of 0.4.0 and earlier have none, which counts as 0."""

from typing import Any

FORMAT_VERSION = 1
"""Raise it when a stored class's state changes, and migrate older states in its `__setstate__`."""

_VERSION_KEY = "surekern_format_version"


def add_format_version(state: dict[str, Any]) -> dict[str, Any]:
    return state | {_VERSION_KEY: FORMAT_VERSION}


def remove_format_version(state: dict[str, Any]) -> dict[str, Any]:
    """Return the rest of the state, or raise if a later release wrote it."""
    if (version := state.get(_VERSION_KEY, 0)) > FORMAT_VERSION:
        raise ValueError(
            f"this pickle has format version {version}, and this surekern reads up to "
            f"{FORMAT_VERSION}: upgrade surekern"
        )
    return {name: value for name, value in state.items() if name != _VERSION_KEY}


class VersionedState:
    """Adds the format version to the state of a plain object or a `torch.nn.Module`."""

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return add_format_version(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(remove_format_version(state))
