"""How a case's values are laid out for a call."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from surekern.testing.calls import Outcome, Request
from surekern.testing.cases import Case, Tensor
from surekern.testing.diagnosis import alike
from surekern.testing.memory import Buffer, Placement, dense_strides, gapped_strides
from surekern.testing.numbers import Array
from surekern.testing.worker import Runner

_MOST_REPEATS, _REPEATING_SECONDS = 100, 0.4

# Bands come first: they can say which array was overrun, and a protected page cannot.
SETTINGS = (
    (Placement.OFFSET, (0, 0)),
    (Placement.PAGE_END, (1, 1)),
    (Placement.ALIGNED, (0, 0)),
    (Placement.PAGE_START, (1, 1)),
    (Placement.OFFSET, (1, 1)),
    (Placement.ALIGNED, (1, 1)),
)


def buffer_for(spec: Tensor, values: Array | None, device: str | None) -> Buffer:
    strides = dense_strides(spec.shape, spec.order)
    if spec.given is not None and spec.size:
        steps, item = spec.given.strides, spec.dtype.itemsize
        # A tensor has no negative strides.
        if all(step % item == 0 and (device is None or step >= 0) for step in steps):
            strides = tuple(step // item for step in steps)
    if values is not None:
        values = np.asarray(values, spec.dtype)
    return Buffer(spec.shape, spec.dtype, strides, values, spec.updated)


def handed_arguments(
    case: Case, values: list[Any], runner: Runner, device: str | None
) -> list[Any]:
    return [
        buffer_for(spec, value, device) if (spec := case.tensors.get(i)) else runner.stand_in(value)
        for i, value in enumerate(values)
    ]


def with_gaps(value: Any, transposed: bool) -> Any:
    if isinstance(value, list):
        return [with_gaps(each, transposed) for each in value]
    if not isinstance(value, Buffer):
        return value
    return value._replace(strides=gapped_strides(value.shape, transposed))


class Repeats:
    """Further calls, to meet a rare race, for as long as they cost little."""

    def __init__(self, runs: int) -> None:
        # A caller who asks for fewer runs than usual is short of time.
        self._seconds = _REPEATING_SECONDS if runs >= len(SETTINGS) else 0

    def __call__(self, request: Request) -> Iterator[Request]:
        start, share = time.monotonic(), self._seconds / 2
        for _ in range(_MOST_REPEATS):
            if time.monotonic() - start >= share:
                break
            yield request
        self._seconds -= time.monotonic() - start


def distinct_outcomes(
    run: Runner, plain: list[Request], gapped: list[Request], repeats: Iterable[Request] = ()
) -> Iterator[tuple[Request, Outcome, bool]]:
    """Make the calls, and yield the first and all that differ from it, and whether it had gaps."""
    first = None
    for requests in plain, gapped, repeats:
        for request in requests:
            outcome = run(request)
            if not first or not alike(first, outcome):
                yield request, outcome, requests is gapped
            first = first or outcome


def settings_for(runner: Runner, first: int, count: int) -> Iterator[dict[str, Any]]:
    for number in range(first, first + count):
        placement, poisons = SETTINGS[number % len(SETTINGS)]
        protected = placement in (Placement.PAGE_END, Placement.PAGE_START)
        safe = Placement.ALIGNED if protected and not runner.isolated else placement
        yield {"placement": safe, "poisons": poisons}
