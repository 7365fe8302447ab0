"""The tensors of a model built on the meta device that no state dict will fill."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from surekern.nn.selection import class_in_use

_SAVED_CONTAINERS = "_parameters", "_buffers", "_unpacked"


def materialize_unsaved_tensors(model: nn.Module) -> None:
    """Rebuild transformers' non-persistent buffers on the CPU, and raise for any others."""
    pretrained_class = class_in_use("transformers.modeling_utils", "PreTrainedModel")
    # A module's initializer is that of the nearest transformers model around it.
    owners: dict[nn.Module, Any] = {}
    for module_name, module in model.named_modules():
        if isinstance(module, pretrained_class):
            owners |= dict.fromkeys(module.modules(), module)
        names = _list_unsaved_meta_tensors(module)
        if names and module in owners:
            names = _rebuild_tensors(owners[module], module, names)
        if names:
            path = f"{module_name}.{names[0]}".lstrip(".")
            raise ValueError(
                f"model's {path} is on the meta device and is not in its state dict, so loading "
                "would leave it without values. Assign it before freezing, or build the model on "
                "the CPU"
            )


def _list_unsaved_meta_tensors(module: nn.Module) -> list[str]:
    """Return the names of such buffers and attributes, and of lists and dicts that hold one."""
    attributes = {
        name: value
        for name, value in vars(module).items()
        # Pruning, weight_norm and spectral_norm compute an attribute before each call.
        if name not in _SAVED_CONTAINERS
        and not {f"{name}_orig", f"{name}_v"} & {*module._parameters}
    }
    buffers = {name: getattr(module, name) for name in module._non_persistent_buffers_set}
    return [
        name
        for name, value in (attributes | buffers).items()
        if any(type(leaf) is Tensor and leaf.is_meta for leaf in tree_leaves(value))
    ]


def _rebuild_tensors(owner: Any, module: nn.Module, names: list[str]) -> list[str]:
    """Run the initializer as `from_pretrained` does. Return the names that it leaves unset."""
    # It would overwrite the values of a module that has some.
    state = (
        *module.parameters(),
        *(t for t in module.state_dict().values() if isinstance(t, Tensor)),
    )
    are_tensors = all(isinstance(getattr(module, name), Tensor) for name in names)
    if not (are_tensors and all(tensor.is_meta for tensor in state)):
        return names
    results = []
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        # Only a tensor that it sets has the same values after either fill.
        for fill_value in 0, 1:
            for name in names:
                setattr(
                    module, name, torch.full_like(getattr(module, name), fill_value, device="cpu")
                )
            owner._init_weights(module)
            results.append([getattr(module, name) for name in names])
    return [name for name, a, b in zip(names, *results, strict=True) if not torch.equal(a, b)]
