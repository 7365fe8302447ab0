"""The options of a check."""

import math
from dataclasses import dataclass
from typing import Any

from surekern.core.scalars import flag, real_number, whole_number
from surekern.testing.cases import Case, number_type
from surekern.testing.numbers import SINGLE, as_dtype, is_inexact, unit_of
from surekern.testing.requests import SETTINGS

_MOST_RUNS, _LEAST_TIMEOUT = 1_000_000, 1e-3


@dataclass(frozen=True)
class Options:
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    device: Any = None
    out_dtype: Any = None
    precision: Any = None
    strided: bool = False
    deterministic: bool = False
    runs: int = len(SETTINGS)
    isolate: bool = True
    timeout: float = 60

    def __post_init__(self) -> None:
        checked = vars(self)
        checked["seed"] = whole_number("seed", self.seed, 0)
        checked["runs"] = whole_number("runs", self.runs, 1, _MOST_RUNS)
        for name in "atol", "rtol", "timeout":
            if name == "timeout" or checked[name] is not None:
                number = real_number(name, checked[name], math.inf)
                # A whole tolerance stays exact, for 64-bit integers.
                checked[name] = checked[name] if isinstance(checked[name], int) else number
        if self.timeout < _LEAST_TIMEOUT:
            raise ValueError(f"timeout must be at least {_LEAST_TIMEOUT}, got {self.timeout}")
        for name in "strided", "deterministic", "isolate":
            checked[name] = flag(name, checked[name])
        told = self.out_dtype if isinstance(self.out_dtype, tuple | list) else [self.out_dtype]
        for dtype in told:
            number_type("out_dtype", "float32" if dtype is None else dtype)
        if not is_inexact(
            number_type("precision", "float32" if self.precision is None else self.precision)
        ):
            raise TypeError(f"precision must be a float type, got {self.precision!r}")

    def __str__(self) -> str:
        """Return the keywords that a replay needs."""

        def code(name: str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(code(name, each) for each in value)
            if value is not None and name in ("out_dtype", "precision"):
                return as_dtype(value).name
            return str(value) if name == "device" else value

        defaults = vars(Options()) | {"seed": None}
        stated = {name: value for name, value in vars(self).items() if value is not None}
        changed = {
            k: code(k, v) for k, v in stated.items() if defaults[k] is None or v != defaults[k]
        }
        return ", ".join(f"{name}={value!r}" for name, value in changed.items())

    @property
    def is_stated(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def device_for(self, case: Case) -> str | None:
        return case.device if self.device is None else str(self.device)

    def units_for(self, case: Case) -> tuple[float, float]:
        """Return one rounding in the kernel's type, and in its coarsest argument's.

        Its type is its first float argument's, but no finer than float32 beside a coarser one.
        """
        if self.precision is not None:
            return (unit_of(as_dtype(self.precision)),) * 2
        units = [unit for s in case.tensors.values() if (unit := unit_of(s.dtype))] or [SINGLE]
        return max(units[0], min(max(units), SINGLE)), max(units)
