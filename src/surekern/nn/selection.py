"""Which of a model's modules `accelerate` and `freeze` may touch."""

import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from torch.nn import Module

Skip: TypeAlias = str | type | Module | Iterable[str | type | Module]

CRF_LIKELIHOOD_METHODS = "_validate", "_compute_score", "_compute_normalizer"
CRF_DECODING_METHODS = "_validate", "_viterbi_decode"
_BYPASSED_METHODS = "forward", "_conv_forward", "decode", *CRF_LIKELIHOOD_METHODS, "_viterbi_decode"
_STOCK_PACKAGES = "torch.nn.", "torchcrf.", "transformers.", "surekern."


class _AbsentClass:
    pass


def class_in_use(module: str, name: str) -> Any:
    """Return another package's class. If that is not imported, no model has one: return a dummy."""
    return getattr(sys.modules.get(module), name, _AbsentClass)


def conv1d_class() -> Any:
    """Return the linear layer of transformers' GPT-2."""
    return class_in_use("transformers.pytorch_utils", "Conv1D")


def require_module(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def skipped_modules(model: Module, skip: Skip) -> set[int]:
    """Return the ids of the modules that `skip` picks out, and of all within them."""
    one = isinstance(skip, str | type | Module) or not isinstance(skip, Iterable)
    entries: Any = [skip] if one else skip
    named, found = list(model.named_modules(remove_duplicate=False)), set()
    for entry in entries:
        if isinstance(entry, str):
            picked = [each for name, each in named if name == entry or fnmatchcase(name, entry)]
        elif issubclass(entry if isinstance(entry, type) else type(entry), Module):
            kind = entry if isinstance(entry, type) else ()
            picked = [each for _, each in named if each is entry or isinstance(each, kind)]
        else:
            raise TypeError(f"skip must hold names, modules or their classes, got {entry!r}")
        if not picked and not isinstance(entry, type):
            raise ValueError(f"skip has {entry!r}, which is no module of the model")
        found |= {id(inner) for each in picked for inner in each.modules()}
    return found


def has_own_forward(module: Module) -> bool:
    """Say whether something has put a forward on this one instance, as offloading libraries do."""
    return "forward" in module.__dict__


def is_overridden(module: Module, method_name: str) -> bool:
    """Return whether the instance, a subclass or a patch to the class has replaced a method."""
    return method_name in module.__dict__ or is_patched(type(module), method_name)


def is_patched(module_class: type, method_name: str) -> bool:
    if (method := getattr(module_class, method_name, None)) is None:
        return False
    # Unlike `__module__`, `functools.wraps` does not copy the globals.
    defining_module = getattr(method, "__globals__", {}).get("__name__", "")
    return not (defining_module + ".").startswith(_STOCK_PACKAGES)


def find_override(module: Module) -> str | None:
    """Return the name of a replaced method that a switched, packed or fused layer would bypass."""
    return next((name for name in _BYPASSED_METHODS if is_overridden(module, name)), None)
