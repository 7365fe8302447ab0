"""Hard constraints on a CRF's paths, and those of the usual tagging schemes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from surekern.core.arrays import as_array, require_shape
from surekern.core.numbers import Array
from surekern.core.scalars import flag
from surekern.core.storage import add_format_version, remove_format_version


@dataclass(frozen=True, eq=False, init=False)
class Constraints:
    """What a path may do: read-only boolean arrays in which True allows."""

    __module__ = "surekern"

    transitions: Array
    """(K, K), indexed [from, to]."""
    start: Array
    end: Array
    forbidden: Array = field(init=False, repr=False)
    """(K + 2, K): True where a packed score is ruled out."""

    def __init__(self, transitions: Any, start: Any = None, end: Any = None) -> None:
        shape = as_array("transitions", transitions).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"the constraints' transitions must have shape (K, K), got {shape}")
        for name, given in ("transitions", transitions), ("start", start), ("end", end):
            allowed = np.ones(shape[0], bool) if given is None else as_array(name, given).copy()
            if allowed.dtype != bool:
                raise TypeError(f"the constraints' {name} must be boolean, got {allowed.dtype}")
            wanted = shape if name == "transitions" else shape[:1]
            require_shape(f"the constraints' {name}", allowed, wanted)
            allowed.flags.writeable = False
            object.__setattr__(self, name, allowed)
        object.__setattr__(self, "forbidden", ~np.vstack([self.start, self.end, self.transitions]))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.transitions.tolist(), self.start.tolist(), self.end.tolist()
        return Constraints, arguments, add_format_version({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        remove_format_version(state)


def check_constraints(constraints: Any, num_tags: int) -> None:
    if constraints is None:
        return
    if not isinstance(constraints, Constraints):
        raise TypeError(
            "constraints must be a surekern.Constraints, as tagging_constraints returns, "
            f"got {type(constraints).__name__}"
        )
    if len(constraints.start) != num_tags:
        raise ValueError(f"constraints are for {len(constraints.start)} tags, not {num_tags}")


class _Scheme(NamedTuple):
    prefixes: str
    continuing: str
    """Prefixes that must follow one of `open`, of the same entity type."""
    open: str
    unfinished: str
    """Prefixes that must be followed by one of `continuing`."""


_SCHEMES = {
    "BIO": _Scheme("BI", continuing="I", open="BI", unfinished=""),
    # Here B only separates an entity from one of the same type just before it.
    "IOB1": _Scheme("BI", continuing="B", open="BI", unfinished=""),
    "BIOES": _Scheme("BIES", continuing="IE", open="BI", unfinished="BI"),
    "BILOU": _Scheme("BILU", continuing="IL", open="BI", unfinished="BI"),
    "BMES": _Scheme("BMES", continuing="ME", open="BM", unfinished="BM"),
}
_SCHEMES |= {"IOB2": _SCHEMES["BIO"], "IOBES": _SCHEMES["BIOES"], "BIOUL": _SCHEMES["BILOU"]}


def tagging_constraints(
    labels: Iterable[str], scheme: str, *, start: bool = True, end: bool = True
) -> Constraints:
    """Return the constraints of a tagging scheme: BIO, IOB1, BIOES, BILOU or BMES.

    `labels` names the tags in order, as "O", "B" or "B-PER". For a window cut from a document,
    `start=False` and `end=False` let it begin or end inside an entity.
    """
    rules = _SCHEMES.get(scheme.upper()) if isinstance(scheme, str) else None
    if rules is None:
        raise ValueError(f"scheme must be one of {', '.join(_SCHEMES)}, got {scheme!r}")
    if isinstance(labels, str | set | frozenset | dict) or not np.iterable(labels):
        raise TypeError(f"labels must list the tags' names in order, got {type(labels).__name__}")
    names, start, end = list(labels), flag("start", start), flag("end", end)
    if not names:
        raise ValueError("labels must not be empty")
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise TypeError(f"labels[{index}] must be a string, got {type(name).__name__}")
        if name != "O" and not (name and name[0] in rules.prefixes and name[1:2] in ("", "-", "_")):
            forms = ", ".join(f"{prefix}-type" for prefix in rules.prefixes)
            raise ValueError(f"labels[{index}] is {name!r}, but {scheme} has only O, {forms}")

    def among(prefixes: str) -> Array:
        return np.array([name[0] in prefixes for name in names])

    types = np.array([name[2:] for name in names])
    continuing, unfinished = among(rules.continuing), among(rules.unfinished)
    joins = among(rules.open)[:, None] & (types[:, None] == types)
    transitions = np.where(continuing, joins, ~unfinished[:, None])
    return Constraints(transitions, ~continuing if start else None, ~unfinished if end else None)
