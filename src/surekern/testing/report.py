"""What a check returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from surekern.testing.cases import Case


class FailureKind(StrEnum):
    """What a failure's evidence shows. docs/testing.md describes each."""

    BOUNDS = "bounds"
    CRASH = "crash"
    HANG = "hang"
    EXCEPTION = "exception"
    UNWRITTEN = "unwritten"
    READS_OUTPUT = "reads output"
    CHANGED_INPUT = "changed input"
    VARIES = "varies"
    REMEMBERS = "remembers"
    ALIGNMENT = "alignment"
    STRIDES = "strides"
    WRONG = "wrong"
    PRECISION = "precision"
    BIASED = "biased"
    SHAPE = "shape"
    DTYPE = "dtype"
    GRADIENT = "gradient"
    CANNOT_FAIL = "cannot fail"


class ErrorMap(NamedTuple):
    """Where an output's errors lie. Its last axis runs across, and all the others down."""

    shape: tuple[int, ...]
    cells: list[list[float]]
    """For each block of elements, the largest error over its bound."""


class Finding(NamedTuple):
    """A fault seen on one fill of one case."""

    kind: FailureKind
    message: str
    fill: str = "normal"
    error_map: ErrorMap | None = None
    exception_name: str | None = None


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    case: str
    message: str
    fill: str = ""
    replay: str = ""
    """Code that fails again, on the smallest case."""
    smallest: Case | None = None
    error_map: ErrorMap | None = field(default=None, repr=False)
    exception_name: str | None = field(default=None, repr=False)
    """The class of the exception that the kernel raised, if it raised."""

    def __str__(self) -> str:
        replay = f"\n  Replay: {self.replay}" if self.replay else ""
        return f"{self.case}{': ' * bool(self.case)}{self.message}{replay}"


@dataclass(frozen=True)
class Report:
    cases: int
    """How many were run, each size of a sweep counting as one."""
    failures: list[Failure]
    notes: list[str] = field(default_factory=list)
    """What could not be checked."""

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        passed = [f"passed {self.cases} case{'s' * (self.cases != 1)}"] * self.ok
        return "\n".join([*passed, *map(str, self.failures), *(f"Note: {n}" for n in self.notes)])

    def raise_if_failed(self) -> None:
        __tracebackhide__ = True
        if self.failures:
            raise AssertionError(str(self))
