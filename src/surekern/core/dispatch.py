"""Choosing a kernel for a call."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from surekern.core.arrays import ANY_LAYOUT
from surekern.core.choices import choices
from surekern.core.errors import NoKernelError, ReferenceFallbackWarning
from surekern.core.numbers import Array, DType, name_of
from surekern.core.registry import Call, Kernel, in_family, kernels

_Rule: TypeAlias = tuple[str, str | None]
_forced: ContextVar[tuple[_Rule, ...]] = ContextVar("forced", default=())


def _matching(rule: _Rule, candidates: list[Kernel]) -> list[Kernel]:
    name, family = rule
    return [k for k in candidates if name in (k.name, k.target) and in_family(k.op, family)]


def _candidates(op: str, precision: str, on_gpu: bool) -> tuple[list[Kernel], bool]:
    """Return the kernels to try, in order, and whether they are forced."""
    if on_gpu:
        usable = [k for k in kernels(op) if k.target in ("cuda", "torch")]
        defaults = sorted(usable, key=lambda k: -k.priority)
    else:
        usable = [k for k in kernels(op) if k.target != "cuda"]
        defaults = [k for k in usable if k.target != "torch"]
    forced = next(filter(None, (_matching(rule, usable) for rule in _forced.get())), None)
    return sorted(forced or defaults, key=lambda k: k.precision != precision), bool(forced)


def choose(call: Call, on_gpu: bool = False) -> tuple[Kernel, str | None]:
    """Return the kernel for a call and, if that is an unasked-for reference, the reasons."""
    candidates, forced = choices[_candidates, _forced.get(), call.op, call.precision, on_gpu]
    reasons: dict[str, str] = {}
    for kernel in candidates:
        if on_gpu and not forced and math.prod(call.shape) < kernel.default_from:
            continue
        reason = kernel.declines(call)
        if reason is None:
            fell_back = kernel.target == "reference" and not forced
            return kernel, "; ".join(reasons.values()) if fell_back else None
        reasons.setdefault(kernel.name, f"{kernel.name} declines because {reason}")
    which = "forced kernel" if forced else "kernel"
    raise NoKernelError("; ".join([f"no {which} takes this {call.op} call", *reasons.values()]))


def _chosen(
    op: str, dtype: DType, shape: tuple[int, ...], layout: str
) -> tuple[Callable[..., Any], str | None]:
    kernel, reasons = choose(Call(op, name_of(dtype), layout, tuple(shape)))
    return kernel.function, reasons


def dispatch(op: str, main: Array, layout: str = ANY_LAYOUT) -> Callable[..., Any]:
    """Return the function that computes `op` for its main array."""
    function, reasons = choices[_chosen, _forced.get(), op, main.dtype, main.shape, layout]
    if reasons is not None:
        message = f"{op} is running its slow reference: {reasons}"
        warnings.warn(message, ReferenceFallbackWarning, stacklevel=3)
    return function


def direct_form(op: str, dtype: DType, shape: tuple[int, ...], layout: str = ANY_LAYOUT) -> Any:
    """Return the attribute `direct` of the kernel for such a call, or None.

    That is a built-in kernel's quicker way in. It takes each array as it is, or as an address and a
    length. Its module gives the arguments.
    """
    return own_attribute(choices[_chosen, _forced.get(), op, dtype, shape, layout][0], "direct")


def own_attribute(function: Any, name: str) -> Any:
    """Return a kernel's attribute, or None. One that `functools.wraps` copied would bypass it."""
    found = getattr(function, name, None)
    return None if found is getattr(getattr(function, "__wrapped__", None), name, None) else found


def _chosen_on_gpu(op: str, dtype: Any, shape: tuple[int, ...], layout: str) -> Any:
    kernel, _ = choose(Call(op, precision_of(dtype), layout, tuple(shape)), on_gpu=True)
    return kernel.function if kernel.target == "cuda" else None


def dispatch_on_gpu(op: str, main: Any, layout: str = ANY_LAYOUT) -> Callable[..., Any] | None:
    """Return the function that computes `op` for its main tensor, or None for the plain form."""
    if not main.is_cuda:
        return None
    return choices[_chosen_on_gpu, _forced.get(), op, main.dtype, main.shape, layout]


def is_forced_on_gpu(op: str) -> bool:
    rules = _forced.get()
    return bool(rules) and choices[_candidates, rules, op, "float32", True][1]


def precision_of(tensor_type: Any) -> str:
    return str(tensor_type).removeprefix("torch.")


forced_rules = _forced.get


@contextmanager
def under_rules(rules: tuple[_Rule, ...]) -> Iterator[None]:
    token = _forced.set(rules)
    try:
        yield
    finally:
        _forced.reset(token)


@contextmanager
def force_kernel(name: str | Kernel, op: str | None = None) -> Iterator[None]:
    """Within the block, in this thread, use only the kernels with this name or target.

    It applies to the operators that have such a kernel for the call's device, or to `op` and its
    other passes alone.
    A call that those kernels decline raises `NoKernelError`.
    """
    rule = (name.name, op or name.op) if isinstance(name, Kernel) else (name, op)
    if not all(isinstance(part, str | None) for part in rule):
        raise TypeError("name must be a kernel or its name, and op an operator's name")
    if not _matching(rule, kernels()):
        raise ValueError(f"no kernel{f' for {op}' if op else ''} has the name or target {name!r}")
    with under_rules((rule, *_forced.get())):
        yield
