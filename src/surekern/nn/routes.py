"""The one guard that decides how a call runs, and the plumbing of each route."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from surekern.core import threads
from surekern.core.dispatch import forced_rules, under_rules
from surekern.core.numbers import PRECISIONS

_F = TypeVar("_F", bound=Callable[..., Any])

EAGER = "eager"
"""Ordinary tensors: call the kernel, inside an autograd Function if need be."""
COMPILED = "compiled"
"""Under torch.compile: call the torch.library operator, which runs the same kernel."""
PLAIN = "plain"
"""Something must see each operation, or there are no values: use the plain PyTorch form."""

FLOAT_TYPES = frozenset(getattr(torch, name) for name in PRECISIONS)
ORDINARY = (Tensor, torch.nn.Parameter)
_LIBRARY = torch.library.Library("surekern", "DEF")


def is_captured() -> bool:
    """Say whether the call is being recorded, by a trace or an export, to run without Python."""
    if torch.compiler.is_compiling():
        # In PyTorch 2.11, is_exporting() is also true under torch.compile.
        return torch.compiler._is_exporting_flag
    return torch._C._is_tracing()


def route(*tensors: Tensor | None) -> str:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return PLAIN
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in ORDINARY or tensor.is_meta):
            return PLAIN
    if is_captured():
        return PLAIN
    if torch.compiler.is_compiling():
        return COMPILED
    return PLAIN if torch._C._len_torch_dispatch_stack() else EAGER


def backward_route(gradient: Tensor, forward_route: str) -> str:
    """Return the route of a backward pass. With grad mode on, it is being differentiated."""
    if torch.is_grad_enabled():
        return PLAIN
    if forward_route == COMPILED:
        return COMPILED
    return PLAIN if torch._C._functorch.is_legacy_batchedtensor(gradient) else route(gradient)


def require_float(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_TYPES:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of one of {', '.join(PRECISIONS)}, got {found}")


def require_device(device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} must be on {device}, like the input, got {tensor.device}")


def on_torch_threads(function: _F) -> _F:
    """Make the kernels that a function calls follow PyTorch's thread count."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        count = torch.get_num_threads()
        if count == threads.get_num_threads():
            return function(*arguments)
        token = threads.override.set(count)
        try:
            return function(*arguments)
        finally:
            threads.override.reset(token)

    return cast(_F, call)


def define_operator(schema: str, compute: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """Define surekern::name. `describe` returns unset tensors like those that `compute` does."""

    @lru_cache(maxsize=1024)
    def promised(*forms: Any) -> list[tuple[Any, ...]]:
        """Meta tensors take longer to make than a small call does, so they are made once."""
        stand_ins = (
            torch.empty_strided(*each[:2], dtype=each[2], device="meta")
            if type(each) is tuple
            else each
            for each in forms
        )
        described = describe(*stand_ins)
        results = (described,) if isinstance(described, Tensor) else described
        return [(each.dtype, each.stride(), 0) for each in results]

    def as_described(*arguments: Any) -> Any:
        # Compiled code relies on the strides and types that it was promised.
        results = compute(*arguments)
        forms = promised(
            *[(a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in arguments]
        )
        if isinstance(results, Tensor):
            return _conformed(results, *forms)
        return tuple(map(_conformed, results, forms))

    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, as_described, "CompositeExplicitAutograd")
    torch.library.register_fake(f"surekern::{name}", describe, lib=_LIBRARY)
    return getattr(torch.ops.surekern, name).default


def _conformed(result: Tensor, form: tuple[Any, ...]) -> Tensor:
    if (result.dtype, result.stride(), result.storage_offset()) == form:
        return result
    return result.new_empty_strided(result.shape, form[1], dtype=form[0]).copy_(result)


def differentiable(
    operator: Any,
    compute: Callable[..., Any],
    remember: Callable[..., None],
    backward: Callable[..., tuple[Tensor | None, ...]],
) -> dict[str, Callable[..., Any]]:
    """Return the eager and compiled forms of an operator, which share one backward.

    `remember(ctx, inputs, output)` saves what `backward(ctx, gradient, route)` needs.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        remember(ctx, inputs, None)
        ctx.rules = forced_rules()
        return compute(*inputs)

    def backward_for(way: str) -> Callable[..., Any]:
        return lambda ctx, gradient: backward(ctx, gradient, backward_route(gradient, way))

    torch.library.register_autograd(
        operator, backward_for(COMPILED), setup_context=remember, lib=_LIBRARY
    )
    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(as_forced(backward_for(EAGER))),
    }
    eager = type(operator._opname.title().replace("_", ""), (torch.autograd.Function,), methods)
    return {EAGER: applier(eager), COMPILED: operator}


def as_forced(backward: _F) -> _F:
    """Give a backward pass on a GPU `ctx.rules`, the kernels that were forced for the forward.

    It runs in another thread, which `force_kernel` does not reach.
    """

    def call(ctx: Any, gradient: Tensor) -> Any:
        if not ctx.rules or gradient.is_cpu:
            return backward(ctx, gradient)
        with under_rules(ctx.rules):
            return backward(ctx, gradient)

    return cast(_F, call)


def applier(function: type) -> Callable[..., Any]:
    """Return a Function's `apply` without its checks for torch.func, which `route` has made."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
