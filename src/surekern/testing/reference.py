"""Calling the reference."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from surekern.testing.calls import parameter, with_named
from surekern.testing.cases import Case
from surekern.testing.numbers import (
    Array,
    as_array,
    as_results,
    as_tensor,
    is_inexact,
    same_bits,
    widened,
)


class BadReference(ValueError):
    """The reference raised on a case, so the case or the reference is at fault."""


class Answer(NamedTuple):
    results: list[Array | None]
    updated: list[Array]
    several: bool


class _Form(NamedTuple):
    device: str | None
    """None for NumPy arrays."""
    wide: bool


class Reference:
    """A reference function. With `remember`, the kernels checked against it share its work."""

    def __init__(self, function: Callable[..., Any], *, remember: bool = False) -> None:
        if not callable(function):
            raise TypeError(f"reference must be callable, got {type(function).__name__}")
        self.function = function
        self.remembered: dict[Any, Any] | None = {} if remember else None
        self._forms: dict[Any, _Form] = {}
        self._wants_out: dict[int, bool] = {}

    def first_answer(self, case: Case, values: list[Any], device: str | None) -> Answer:
        """Call it on the kind of array that the case declares or, if it raises, on another kind."""
        devices = dict.fromkeys(
            [case.device and "cpu", None, "cpu" if "torch" in sys.modules else None, device]
        )
        forms = [_Form(each, wide) for wide in (True, False) for each in devices]
        key, errors = _types_of(case), []
        for form in [self._forms[key]] if key in self._forms else forms:
            try:
                answer = self._call(case, values, form, widen=True)
            except Exception as error:
                errors.append(error)
            else:
                self._forms[key] = form
                return answer
        raise BadReference(f"the reference raised {errors[0]!r} on {case}") from errors[0]

    def attempt(self, case: Case, values: list[Any], *, widen: bool = True) -> list[Any] | None:
        """Return the results and then the updated arguments, or None if it refuses the values."""
        try:
            answer = self._call(case, values, self._forms[_types_of(case)], widen)
        except Exception:
            return None
        return [*answer.results, *answer.updated]

    def _call(self, case: Case, values: list[Any], form: _Form, widen: bool) -> Answer:
        def handed(array: Array) -> Any:
            return array if form.device is None else as_tensor(array).to(form.device)

        arguments = list(values)
        for place, spec in case.tensors.items():
            array = values[place]
            if widen and form.wide:
                arguments[place] = handed(widened(array))
            else:
                arguments[place] = handed(array.astype(spec.dtype if widen else array.dtype, "C"))
        if self._needs_out(case):
            returned = tuple(
                handed(widened(np.zeros(spec.shape, spec.dtype))) if spec else None
                for spec in case.out or ()
            )
            positional, keywords = with_named(self.function, arguments, "out", returned)
            self.function(*positional, **keywords)
        else:
            returned = self.function(*arguments)
        updated = [as_array(arguments[i]) for i, spec in case.tensors.items() if spec.updated]
        return Answer(as_results(returned), updated, isinstance(returned, tuple | list))

    def _needs_out(self, case: Case) -> bool:
        if (count := len(case.arguments)) not in self._wants_out:
            found = parameter(self.function, "out", count)
            self._wants_out[count] = found is not None and found.default is found.empty
        if self._wants_out[count] and case.out is None:
            raise TypeError("it must return its results, as the case does not state `out`")
        return self._wants_out[count]


def _types_of(case: Case) -> tuple[Any, ...]:
    return case.device, *(spec.dtype for spec in case.tensors.values())


def returns_updates(case: Case, values: list[Any], answer: Answer) -> bool:
    """Say whether the reference left its inout arguments alone, and returned their new values."""
    before = [values[place] for place, spec in case.tensors.items() if spec.updated]
    return len(before) == len(answer.results) > 0 and all(
        new is not None and new.shape == old.shape and same_bits(widened(old), widened(kept))
        for old, kept, new in zip(before, answer.updated, answer.results, strict=True)
    )


def fingerprint(case: Case, values: list[Any]) -> bytes:
    """Identify a call of the reference, whatever the order of its arrays in memory."""
    digest = hashlib.sha256(repr([spec and spec.shape for spec in case.out or ()]).encode())
    for place, value in enumerate(values):
        if spec := case.tensors.get(place):
            kind = spec.shape, spec.dtype.char, is_inexact(spec.dtype), spec.given is None
            digest.update(repr((kind, spec.updated)).encode() + value.tobytes())
        else:
            digest.update(repr(value).encode())
    return digest.digest()
