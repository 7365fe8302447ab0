"""Reading a module's tensors in less time than its attributes take, which is about 1 µs each."""

from typing import Any

_NOTHING: dict[str, Any] = {}


def own_tensors(module: Any, *names: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `_parameters` and `_buffers`. After a KeyError from either, use the attributes.

    They are empty if something may stand before these names: a subclass, or the `__dict__`.
    """
    state = module.__dict__
    for name in names:
        if name in state:
            return _NOTHING, _NOTHING
    if type(module).__module__.startswith("surekern."):
        return module._parameters, module._buffers
    return _NOTHING, _NOTHING
