"""`int8_errors`: which of a model's layers int8 would change most."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surekern.nn.frozen.freezing import frozen_class, snapshot
from surekern.nn.frozen.linear import Packed
from surekern.nn.selection import require_module


def _spread(y: Tensor) -> float:
    """A softmax or a layer norm ignores a row's mean, and in GPT-2's logits it hides the rest."""
    y = y.double()
    return (y - y.mean(-1, keepdim=True) if y.shape[-1] > 1 else y).square().sum().item()


@torch.no_grad()
def int8_errors(model: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, float]:
    """Run a float model on a sample input. Return each layer's error in int8, the largest first.

    That is the norm of the change in its output, over the norm of its output, with each row's mean
    taken off both. The names suit `freeze`'s `skip`. Layers that are not reached are left out.
    """
    require_module(model)
    twin, squares = snapshot(model, {}), dict[str, Tensor]()

    def compare(name: str, kind: Any, module: Any, inputs: Any, named: Any, y: Tensor) -> None:
        layer = kind.__new__(kind)
        nn.Module.__init__(layer)
        layer._fill(module.weight, module.bias, True)
        both = (layer(*inputs, **named) - y), y
        parts = [each.unbind() if each.is_nested else [each] for each in both]
        sums = [sum(map(_spread, each)) for each in parts]
        squares[name] = squares.get(name, 0) + torch.tensor(sums, dtype=torch.float64)

    for name, module in twin.named_modules():
        if isinstance(module, Packed):
            raise ValueError(f"model must be the original, but {name or 'it'} is frozen")
        if kind := frozen_class(module):
            hook = partial(compare, name, kind)
            module.register_forward_hook(hook, prepend=True, with_kwargs=True)
    twin(*args, **kwargs)
    errors = {
        name: math.sqrt(error / size) if error else 0.0 for name, (error, size) in squares.items()
    }
    return dict(
        sorted(errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
    )
