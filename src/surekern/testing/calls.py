"""One call of a kernel on guarded memory."""

import inspect
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from surekern.testing.memory import Arena, Buffer, Guarded, Placement
from surekern.testing.numbers import Array, as_results
from surekern.testing.report import FailureKind, Finding


class Extra(NamedTuple):
    """Stands for an argument that is passed as it is, and travelled with the kernel."""

    number: int


class Request(NamedTuple):
    """Among `arguments` and `keywords`, a Buffer or a list of them becomes an array or a tuple."""

    function: str
    arguments: list[Any]
    keywords: dict[str, Any]
    device: str | None
    placement: Placement = Placement.ALIGNED
    poisons: tuple[int, int] = (0, 0)
    """Which of the two poisons surrounds the inputs, and which fills the outputs."""
    first_number: int = 0
    """What messages call the first argument. The dy of a backward pass is -1."""


class Outcome(NamedTuple):
    results: list[Array | None]
    """What was returned or, if there were output buffers, what they hold."""
    updated: list[Array]
    fault: Finding | None = None
    several: bool = False
    """The results came as a tuple."""
    request_error: str | None = None
    """Why the kernel could not be called. The request is at fault, and not the kernel."""


def parameter(function: Callable[..., Any], name: str, arguments: int) -> inspect.Parameter | None:
    """Return the parameter of that name, unless so many arguments already reach it."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return None
    positional = [p for p in parameters.values() if p.kind < p.VAR_POSITIONAL]
    found = parameters.get(name)
    if found in positional[:arguments]:
        required = sum(p.default is p.empty for p in positional)
        return found if arguments < required else None
    return found


def with_named(
    function: Callable[..., Any], arguments: list[Any], name: str, value: Any
) -> tuple[list[Any], dict[str, Any]]:
    """Add an argument in its place among the positional ones if it has one, or else by keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return arguments, {name: value}
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][: len(arguments) + 1]
    if name not in names:
        return arguments, {name: value}
    return [*arguments[: names.index(name)], value, *arguments[names.index(name) :]], {}


def _describe_exception(error: BaseException) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    # The text may be shown on a terminal.
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", str(error)[:1000])
    name = type(error).__name__
    return Finding(FailureKind.EXCEPTION, f"it raised {name}: {text}{where}", exception_name=name)


def _wait_for(device: str | None) -> None:
    if device not in (None, "cpu"):
        import torch

        torch.accelerator.synchronize(device)


def execute(
    functions: dict[str, Callable[..., Any]], extras: list[Any], request: Request, arena: Arena
) -> Outcome:
    guarded: list[tuple[str, Buffer, Guarded]] = []
    outputs: list[Guarded | None] = []

    def handed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            if any(isinstance(each, Buffer) and each.values is None for each in value):
                return tuple(output(each) for each in value)
            return tuple(handed(name, each) for each in value)
        if isinstance(value, Buffer):
            return output(value) if value.values is None else guard(name, value).handed
        return extras[value.number] if isinstance(value, Extra) else value

    def guard(name: str, buffer: Buffer) -> Guarded:
        poison = request.poisons[buffer.values is None]
        made = Guarded(buffer, arena, len(guarded), request.placement, poison, request.device)
        guarded.append((name, buffer, made))
        return made

    def output(buffer: Buffer | None) -> Any:
        outputs.append(made := guard(f"output {len(outputs)}", buffer) if buffer else None)
        return made.handed if made else None

    try:
        arguments = [
            handed(f"argument {number}" if number >= 0 else "dy", value)
            for number, value in enumerate(request.arguments, request.first_number)
        ]
        keywords = {name: handed(name, value) for name, value in request.keywords.items()}
    except Exception as error:
        message = f"no array can be made on device {request.device!r}: {error}"
        return Outcome([], [], request_error=message)
    function = functions[request.function]
    try:
        if placed := next(iter(keywords), None):
            arguments, keywords = with_named(function, arguments, placed, keywords[placed])
        _wait_for(request.device)
        returned = function(*arguments, **keywords)
        _wait_for(request.device)
        results = [] if outputs else as_results(returned)
    except (Exception, SystemExit) as error:
        return Outcome([], [], _describe_exception(error))
    for name, _, each in guarded:
        if damage := each.damage():
            return Outcome([], [], damage._replace(message=f"{name} {damage.message}"))
    results += [each.array.copy() if each else None for each in outputs]
    updated = [each.array.copy() for _, buffer, each in guarded if buffer.updated]
    return Outcome(results, updated, several=isinstance(returned, tuple | list))
