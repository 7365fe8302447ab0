"""Checking a registered kernel on its operator's cases."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any

from surekern.core.arrays import ANY_LAYOUT, is_float
from surekern.core.numbers import COMPUTED_IN, dtype_named
from surekern.core.registry import Call, Kernel, kernels
from surekern.ops import FOLDERS, folder_of
from surekern.testing import FILLS, Case, Reference, Report, check_kernel

# A first call compiles, perhaps under emulation.
_TIMEOUT_SECONDS = 600
_QUICK_RUNS, _FULL_RUNS = 2, 4


@lru_cache(maxsize=1)
def _reference(op: str, precision: str, full: bool) -> Reference:
    """Kernels of one operator and precision share its work, if they are checked in a row."""
    (reference,) = kernels(op, target="reference", precision=precision)
    return Reference(reference.function, remember=not full)


def cases_of(op: str, precision: str, layout: str, full: bool, seed: int) -> list[Case]:
    """Return an operator's cases. For a quick check they take turns at the other fills."""
    module = import_module(f"surekern.ops.{folder_of(op)}.cases")
    cases: list[Case] = module.cases(op, dtype_named(precision), layout, full, seed)
    return [
        case if full or case.fills is not None else replace(case, fills=(FILLS[1:][turn],))
        for number, case in enumerate(cases)
        for turn in [(number + seed) % len(FILLS[1:])]
    ]


def _main_shape(case: Case) -> tuple[int, ...]:
    return max((spec.shape for spec in case.tensors.values()), key=len)


def check(
    kernel: Kernel,
    *,
    full: bool = False,
    seed: int = 0,
    select: Callable[[Case], bool] | None = None,
    **options: Any,
) -> Report | str:
    """Return the report on a kernel, or the reason that it declines every case.

    `select` picks among the cases, and `options` go to `check_kernel`.
    """
    accepted, reason = [], "no case was selected"
    for layout in FOLDERS[folder_of(kernel.op)].layouts:
        if kernel.layout not in (layout, ANY_LAYOUT):
            continue
        for case in filter(select, cases_of(kernel.op, kernel.precision, layout, full, seed)):
            declined = kernel.declines(Call(kernel.op, kernel.precision, layout, _main_shape(case)))
            accepted += [] if declined else [case]
            reason = declined or reason
    if not accepted:
        return reason
    if kernel.target == "cuda" and "device" not in options:
        options["device"] = import_module("surekern.gpu.device").kernel_device()
    dtype = dtype_named(kernel.precision)
    usual: dict[str, Any] = {
        "precision": COMPUTED_IN[dtype] if is_float(dtype) else None,
        # The other targets stand on libraries whose order of summation follows alignment.
        "deterministic": kernel.instruction_set is not None,
        "runs": _FULL_RUNS if full else _QUICK_RUNS,
        "timeout": _TIMEOUT_SECONDS,
    }
    reference = _reference(kernel.op, kernel.precision, full)
    return check_kernel(kernel.function, reference, accepted, seed=seed, **usual | options)
