"""The list of kernels, which dispatch, `surekern list`, `check` and `bench` all read."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from surekern.core import loading
from surekern.core.arrays import ANY_LAYOUT, LAYOUTS
from surekern.core.choices import choices
from surekern.core.errors import PluginWarning
from surekern.core.numbers import INTEGER_PRECISIONS, PRECISIONS

_F = TypeVar("_F", bound=Callable[..., Any])

TARGETS = ("cpu", "cuda", "torch", "reference")
"""Best first."""

ENTRY_POINT_GROUP = "surekern.kernels"


class Call(NamedTuple):
    """What a kernel is told when it is asked to accept a call."""

    op: str
    precision: str
    layout: str
    shape: tuple[int, ...]
    """Of the operator's main array, as the kernel gets it."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One implementation of an operator, called as `kernel(*arguments, out=buffers)`."""

    op: str
    target: str
    precision: str
    layout: str
    name: str
    priority: int
    source: Callable[..., Any] | str = field(repr=False)
    """The function, or "module:function" to import it at first use."""
    condition: Callable[[Call], str | None] | None = field(repr=False)
    find_instruction_set: Callable[[], str] | None = field(repr=False)
    default_from: int = 0
    """It takes a main array of fewer elements than this only when forced."""

    @property
    def function(self) -> Callable[..., Any]:
        return loading.imported(self.source) if isinstance(self.source, str) else self.source

    @property
    def instruction_set(self) -> str | None:
        return self.find_instruction_set() if self.find_instruction_set else None

    def declines(self, call: Call) -> str | None:
        """Return why this kernel cannot take a call, or None if it can."""
        if call.op != self.op:
            return f"it computes {self.op}, not {call.op}"
        if call.precision != self.precision:
            return f"it takes {self.precision}, not {call.precision}"
        if self.layout not in (ANY_LAYOUT, call.layout):
            return f"it takes {self.layout}, not {call.layout}"
        return self.condition(call) if self.condition else None

    def __call__(self, *arguments: Any, out: tuple[Any, ...]) -> None:
        self.function(*arguments, out=out)


_kernels: dict[tuple[str, ...], Kernel] = {}
_plugins_loading = _plugins_loaded = False


def _each(name: str, value: str | Iterable[str], allowed: tuple[str, ...]) -> tuple[str, ...]:
    values = (value,) if isinstance(value, str) else tuple(value)
    if not values or any(one not in allowed for one in values):
        raise ValueError(f"{name} must be among {', '.join(allowed)}, got {value!r}")
    return values


def operators() -> tuple[str, ...]:
    """Return the operators' names. Registering a reference is what creates an operator."""
    return tuple(dict.fromkeys(k.op for k in list(_kernels.values()) if k.target == "reference"))


def in_family(op: str, family: str | None) -> bool:
    """Say whether `op` is `family` or one of its other passes, as crf_decode is of crf."""
    return family is None or op == family or op.startswith(f"{family}_")


def add(
    source: Callable[..., Any] | str,
    op: str,
    *,
    name: str,
    target: str,
    precision: str | Iterable[str] = PRECISIONS,
    layout: str | Iterable[str] = ANY_LAYOUT,
    priority: int = 0,
    declines: Callable[[Call], str | None] | None = None,
    instruction_set: Callable[[], str] | None = None,
    default_from: int = 0,
) -> None:
    """Register a kernel for each of the precisions and layouts."""
    _each("target", target, TARGETS)
    allowed: tuple[str, ...] = PRECISIONS + INTEGER_PRECISIONS
    if target != "reference":
        _each("op", op, operators())
        references = [k for k in list(_kernels.values()) if (k.op, k.target) == (op, "reference")]
        allowed = tuple(k.precision for k in references)
    precisions, layouts = (
        _each("precision", precision, allowed),
        _each("layout", layout, LAYOUTS),
    )
    keys = [(op, target, p, each, name) for p in precisions for each in layouts]
    # No lock: the caller may hold its module's import lock, for which a loading thread waits.
    if any(key in _kernels for key in keys):
        raise ValueError(f"name {name!r} is already taken by a {target} kernel for {op}")
    details = priority, source, declines, instruction_set, default_from
    _kernels.update({key: Kernel(*key, *details) for key in keys})
    choices.clear()


def register_kernel(
    op: str,
    *,
    precision: str | Iterable[str],
    layout: str | Iterable[str] = ANY_LAYOUT,
    name: str | None = None,
    target: str = "cpu",
    priority: int = -1,
    declines: Callable[[Call], str | None] | None = None,
) -> Callable[[_F], _F]:
    """Return a decorator that adds a function to an operator's kernels.

    The built-in kernels have priority 0, so a new one is the default only if it asks for more.
    `declines` takes a `Call` and returns a reason, or None to accept it.
    """
    _each("target", target, tuple(t for t in TARGETS if t != "reference"))

    def register(function: _F) -> _F:
        add(
            function,
            op,
            name=name or function.__name__,
            target=target,
            precision=precision,
            layout=layout,
            priority=priority,
            declines=declines,
        )
        return function

    return register


def _load_plugins() -> None:
    global _plugins_loading, _plugins_loaded
    with loading.guard_loading():
        # A plugin may list the kernels as it loads.
        if _plugins_loading or _plugins_loaded:
            return
        # Imported here to keep `import surekern` short.
        from importlib.metadata import entry_points

        try:
            _plugins_loading = True
            for entry in entry_points(group=ENTRY_POINT_GROUP):
                try:
                    entry.load()
                except Exception as error:
                    message = f"the kernels of {entry.value} were not loaded: {error!r}"
                    warnings.warn(message, PluginWarning, stacklevel=3)
            _plugins_loaded = True
        finally:
            _plugins_loading = False


def kernels(
    op: str | None = None,
    *,
    target: str | None = None,
    precision: Any = None,
    layout: str | None = None,
) -> list[Kernel]:
    """Return the kernels that match, best first for each operator.

    `precision` is a NumPy type or its name. A kernel for any layout matches every layout.
    """
    if not _plugins_loaded:
        _load_plugins()
    for name, value in ("op", op), ("target", target), ("layout", layout):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a name or None, got {type(value).__name__}")
    if precision is not None and not isinstance(precision, str):
        precision = getattr(precision, "__name__", None) or str(precision)
    found = [
        kernel
        for kernel in list(_kernels.values())
        if op in (None, kernel.op)
        and target in (None, kernel.target)
        and precision in (None, kernel.precision)
        and (layout in (None, kernel.layout) or (kernel.layout == ANY_LAYOUT and layout in LAYOUTS))
    ]
    return sorted(found, key=lambda k: (k.op, TARGETS.index(k.target), -k.priority))
