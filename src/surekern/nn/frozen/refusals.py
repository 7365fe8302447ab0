"""Errors for what a frozen model cannot do: train, have gradients or `save_pretrained`."""

import sys
from traceback import walk_stack
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from surekern.nn.routes import is_captured

_M = TypeVar("_M", bound=nn.Module)

_HUB_LIBRARIES = "transformers.", "huggingface_hub.", "diffusers."

NO_TRAINING = "a frozen model cannot train: use surekern.nn.accelerate instead"
NO_GRADIENT = "a frozen layer has no gradient: to train, use surekern.nn.accelerate instead"


def refuse_training(module: _M, mode: bool = True) -> _M:
    """Stands for `train`. It raises before any layer's mode has changed."""
    if mode:
        raise RuntimeError(NO_TRAINING)
    return type(module).train(module, mode)


def refuse_save_pretrained(*arguments: Any, **keywords: Any) -> NoReturn:
    """Replaces `save_pretrained` on a model whose state-dict keys are not the original's."""
    raise RuntimeError(
        "save_pretrained cannot store this frozen model: its int8, folded or unparametrized layers "
        "have different state-dict keys, and from_pretrained would give them random weights. Use "
        "torch.save(model, path) and torch.load(path, weights_only=False), or save the original "
        "model and freeze it after loading"
    )


class RefusesSavePretrained(nn.Module):
    """A layer that stops `save_pretrained` in a model whose method `freeze` did not replace.

    That is a model around a frozen part, or one from an older pickle.
    """

    _has_new_keys = True

    def _check_caller(self) -> None:
        for frame, _ in walk_stack(sys._getframe()) if self._has_new_keys else ():
            is_library = frame.f_globals.get("__name__", "").startswith(_HUB_LIBRARIES)
            if is_library and frame.f_code.co_name == "save_pretrained":
                refuse_save_pretrained()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        self._check_caller()
        return super().state_dict(*arguments, **keywords)

    @property
    def _tied_weights_keys(self) -> None:
        """transformers reads this from each module, also when it is given the state dict."""
        self._check_caller()


# The name that pickles store.
refuse_training.__module__ = refuse_save_pretrained.__module__ = "surekern.nn.frozen"


class _WithoutGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(NO_GRADIENT)

    jvp = backward


def without_gradient(x: Tensor) -> Tensor:
    """Return x, such that differentiating it raises. Through int8's rounding it would give 0."""
    return x if is_captured() or isinstance(x, torch.fx.Proxy) else _WithoutGradient.apply(x)
