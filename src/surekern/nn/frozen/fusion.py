"""Running a layer, its batch norm and its activation as one step of their parent's forward."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as modules

from surekern.core.storage import add_format_version, remove_format_version
from surekern.nn.batch_norm.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d
from surekern.nn.frozen.chains import is_sequential, next_children
from surekern.nn.frozen.folding import Folded, FoldedConv1d, FoldedConv2d, FoldedConv3d
from surekern.nn.frozen.linear import Packed
from surekern.nn.selection import class_in_use, has_own_forward, is_patched

# After a linear layer, which axis a batch norm takes for channels depends on the input's rank.
_FOLDED: dict[tuple[type, type], type[Folded]] = {
    (nn.Conv1d, BatchNorm1d): FoldedConv1d,
    (nn.Conv2d, BatchNorm2d): FoldedConv2d,
    (nn.Conv3d, BatchNorm3d): FoldedConv3d,
}


def _unchanged(x: Tensor) -> Tensor:
    return x


class _View:
    """What a forward gets as `self`: the module, with some of its children replaced."""

    def __init__(self, module: nn.Module, replaced: dict[str, Callable[..., Any]]) -> None:
        self.__parts = module, replaced

    def __getattr__(self, name: str) -> Any:
        module, replaced = self.__parts
        return replaced[name] if name in replaced else getattr(module, name)

    def __iter__(self) -> Iterator[Any]:
        module, replaced = self.__parts
        return iter([replaced.get(name, child) for name, child in module._modules.items()])


class FusedForward:
    """A fused `forward`, which runs the original if a child is hooked, replaced or changed."""

    # The name that pickles store.
    __module__ = "surekern.nn.frozen"

    def __init__(self, module: nn.Module, runs: list[tuple[list[str], str | None]]) -> None:
        self.module, self.runs, self.children = module, runs, list(module._modules.items())
        self._prepare()

    def _prepare(self) -> None:
        children: dict[str, Any] = dict(self.children)
        replaced: dict[str, Callable[..., Any]] = {}
        for (first, *rest), activation in self.runs:
            norm = {"norm": children[rest[0]]} if isinstance(children[first], Folded) else {}
            replaced[first] = partial(_fused, children[first], activation, norm)
            replaced |= dict.fromkeys(rest, _unchanged)
        self.view = _View(self.module, replaced)
        # Each member's unpatched `forward`, or None, which never matches.
        self.members = [
            (child, None if _has_patched_class(child) else type(child).forward)
            for child in map(children.__getitem__, replaced)
        ]
        self.activations = [
            (children[names[-1]], activation) for names, activation in self.runs if activation
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        fuses = list(module._modules.items()) == self.children and not (
            modules._global_forward_hooks or modules._global_forward_pre_hooks
        )
        for member, forward in self.members:
            fuses = fuses and type(member).forward is forward and not _is_watched(member)
        for member, activation in self.activations:
            fuses = fuses and _activation(member) == activation
        return type(module).forward(self.view if fuses else module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """transformers reads a forward's signature and code, to decide what to pass."""
        if name not in ("__signature__", "__name__", "__code__"):
            raise AttributeError(f"a frozen forward has no {name}: trace it, and do not script it")
        forward = type(self.module).forward.__get__(self.module)
        return inspect.signature(forward) if name == "__signature__" else getattr(forward, name)

    def __getstate__(self) -> dict[str, Any]:
        state = {"module": self.module, "runs": self.runs, "children": self.children}
        return add_format_version(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(remove_format_version(state))
        if not is_sequential(self.module):
            # The class may have changed since this was saved.
            safe = set(next_children(self.module).items())
            self.runs = [run for run in self.runs if safe.issuperset(pairwise(run[0]))]
        self._prepare()


def _fused(layer: Any, activation: str | None, norm: dict[str, Any], x: Tensor) -> Tensor:
    return layer.fused(x, activation, **norm)


def _is_watched(module: nn.Module) -> bool:
    """Return whether this instance has hooks, or methods of its own."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    backward_hooks = module._backward_hooks or module._backward_pre_hooks
    state = module.__dict__
    has_methods = "forward" in state or "_conv_forward" in state or "_call_impl" in state
    return bool(forward_hooks or backward_hooks or has_methods)


def _has_patched_class(module: nn.Module) -> bool:
    return any(is_patched(type(module), name) for name in ("forward", "_conv_forward", "__call__"))


def _activation(module: Any) -> str | None:
    kind = type(module)
    if kind is nn.ReLU:
        return "relu"
    if kind is nn.ReLU6:
        return "relu6" if (module.min_val, module.max_val) == (0, 6) else None
    if kind is nn.GELU:
        return "gelu" if module.approximate == "none" else None
    is_gelu = kind is class_in_use("transformers.activations", "GELUActivation")
    return "gelu" if is_gelu and module.act is functional.gelu else None


def _folded_class(conv: Any, norm: Any) -> type[Folded] | None:
    kind = _FOLDED.get((type(conv), type(norm)))
    if kind is None or _is_watched(conv) or _is_watched(norm) or _has_patched_class(conv):
        return None
    weight, mean = conv._parameters.get("weight"), norm.running_mean
    if type(weight) is not nn.Parameter or not weight.numel() or mean is None:
        return None
    fits = (len(weight), weight.dtype, weight.device) == (len(mean), mean.dtype, mean.device)
    return kind if fits and norm.running_var is not None else None


def fuse(model: nn.Module, skipped: set[int]) -> None:
    """Fold batch norms and fuse activations wherever a forward's code shows that to be safe."""
    places = Counter(id(child) for each in model.modules() for child in each._modules.values())
    for parent in model.modules():
        children: Any = parent._modules
        layers = [c for c in children.values() if isinstance(c, Packed | nn.modules.conv._ConvNd)]
        on_a_gpu = any(not (p.is_cpu or p.is_meta) for c in layers for p in c.parameters())
        if not layers or on_a_gpu or has_own_forward(parent):
            continue
        free = {name for name, child in children.items() if id(child) not in skipped}
        free -= {*dir(type(parent))}
        following = {a: b for a, b in next_children(parent).items() if {a, b} <= free}
        runs = []
        for first, second in following.items():
            names, layer = [first], children[first]
            if places[id(layer)] == 1 and (kind := _folded_class(layer, children[second])):
                layer.__class__ = kind
                layer._fold(children[second])
                names.append(second)
            elif not isinstance(layer, Packed):
                continue
            if activation := _activation(children.get(following.get(names[-1]))):
                names.append(following[names[-1]])
            if len(names) > 1:
                runs.append((names, activation))
        if runs:
            parent.forward = FusedForward(parent, runs)
