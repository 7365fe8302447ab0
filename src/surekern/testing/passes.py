"""Calling a forward pass and its backward pass on guarded memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from surekern.testing.calls import Outcome, Request, parameter
from surekern.testing.cases import Case
from surekern.testing.differences import agree
from surekern.testing.memory import Buffer, dense_strides
from surekern.testing.numbers import SINGLE, Array, unit_of, widened, with_parts
from surekern.testing.options import Options
from surekern.testing.outputs import output_for
from surekern.testing.probes import Evaluate, float_places
from surekern.testing.reference import Reference
from surekern.testing.requests import buffer_for, handed_arguments
from surekern.testing.worker import Runner


def by_autograd(forward: Callable[..., Any], dy: Any, *arguments: Any, wanted: Any) -> Any:
    import torch

    leaves = [a.detach().requires_grad_() if i in wanted else a for i, a in enumerate(arguments)]
    with torch.enable_grad():
        results = forward(*leaves)
    pairs = zip(results, dy, strict=True) if isinstance(dy, tuple) else [(results, dy)]
    live = [(y, weight) for y, weight in pairs if weight is not None and y.requires_grad]
    inputs = [leaves[i] for i in wanted]
    found: Any = [torch.zeros_like(each) for each in inputs]
    if live:
        outputs, weights = zip(*live, strict=True)
        found = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    gradients = dict(zip(wanted, (each.to_dense() for each in found), strict=True))
    return tuple(gradients.get(i) for i in range(len(arguments)))


def _dense(array: Array, updated: bool = False) -> Buffer:
    return Buffer(array.shape, array.dtype, dense_strides(array.shape), array, updated)


class Passes:
    """The calls for one case."""

    def __init__(
        self,
        functions: dict[str, Any],
        reference: Reference | None,
        runner: Runner,
        options: Options,
        case: Case,
        values: list[Any],
    ) -> None:
        self.runner, self._reference, self._case = runner, reference, case
        self.tolerances = options.atol or 0.0, options.rtol or 0.0
        self.automatic = functions["backward"] is None
        self.unit = options.units_for(case)[1]
        self._device = options.device_for(case) or ("cpu" if self.automatic else None)
        places = [i for i in float_places(case) if not case.tensors[i].updated]
        if any(spec.requires_grad for spec in case.tensors.values()):
            marked = [i for i, s in case.tensors.items() if s.requires_grad or s.given is None]
            places = [i for i in places if i in marked]
        self.places = places
        count = len(case.arguments)
        takes = [n for n in ("add_to", "out") if parameter(functions["backward"], n, count + 1)]
        self.destination = next(iter(takes), None)

        self._answer = reference and reference.first_answer(case, values, self._device)
        found = parameter(functions["forward"], "out", count)
        self._writes = found is not None and found.default is found.empty
        if self._writes and reference is None:
            raise TypeError("forward must return its results, or come with a reference")

    def forward(self, values: list[Any], real: Any = None) -> Outcome:
        """Run the forward pass, with floats of the type `real` in place of narrower ones."""
        arguments = handed_arguments(self._case, values, self.runner, self._device)
        for place in float_places(self._case):
            dtype = self._case.tensors[place].dtype
            if real is not None and unit_of(dtype) > unit_of(np.dtype(real)):
                dtype = with_parts(dtype, real)
            cast = values[place].astype(dtype)
            arguments[place] = arguments[place]._replace(dtype=dtype, values=cast)
        if not self._writes or not self._answer:
            return self.runner(Request("forward", arguments, {}, self._device))
        typed = replace(
            self._case,
            arguments=tuple(
                replace(spec, dtype=each.dtype) if (spec := self._case.tensors.get(i)) else each
                for i, each in enumerate(arguments)
            ),
        )
        out = [output_for(typed, Options(), *each) for each in enumerate(self._answer.results)]
        keywords = {"out": out if self._answer.several else out[0]}
        outcome = self.runner(Request("forward", arguments, keywords, self._device))
        return outcome._replace(several=self._answer.several)

    def most_precise(self, values: list[Any], results: list[Any]) -> Evaluate:
        """Return the reference, or else the forward pass in the widest type that it takes."""
        if reference := self._reference:
            return lambda v: (reference.attempt(self._case, v) or [])[: len(results)] or None

        def in_type(real: Any) -> Evaluate:
            return lambda v: None if (done := self.forward(v, real)).fault else done.results

        wider = [np.float64] * (self.unit >= SINGLE) + [np.float32] * (self.unit > SINGLE)
        usable = (f for f in map(in_type, wider) if agree(f(values), results, self.unit))
        return next(usable, in_type(None))

    def backward(
        self, values: list[Any], dy: list[Any], several: bool, start: dict[int, Array]
    ) -> Request:
        """Return the call of the backward pass. `start` is what `add_to` holds, if it is taken."""
        weights = [None if each is None else _dense(each) for each in dy]
        arguments = handed_arguments(self._case, values, self.runner, self._device)
        keywords: dict[str, Any] = {"wanted": tuple(self.places)} if self.automatic else {}
        if self.destination:
            buffers: list[Any] = [None] * len(arguments)
            for place in self.places:
                buffers[place] = _dense(start[place], updated=True)
                if self.destination == "out":
                    spec = self._case.tensors[place]
                    buffers[place] = buffer_for(spec, None, None)._replace(
                        strides=dense_strides(spec.shape, spec.order)
                    )
            keywords[self.destination] = buffers if len(buffers) > 1 else buffers[0]
        arguments.insert(0, weights if several else weights[0])
        return Request("backward", arguments, keywords, self._device, first_number=-1)

    def gradients(self, outcome: Outcome, start: dict[int, Array]) -> dict[int, Array] | str:
        """Return the gradient that was given for each argument, or what is wrong with them."""
        results: list[Any] = outcome.results
        count = len(self._case.arguments)
        places: Any = range(count)
        if self.destination == "add_to":
            after = outcome.updated[len(outcome.updated) - len(self.places) :]
            results = [
                widened(a) - widened(start[i]) for i, a in zip(self.places, after, strict=True)
            ]
            places = self.places
        elif len(results) > count:
            return f"it gave more gradients ({len(results)}) than it has arguments ({count})"
        elif len(results) < count and all(each is not None for each in results):
            # Gradients may be left out for arguments that cannot have one.
            places = float_places(self._case)
        found = {
            place: widened(gradient)
            for place, gradient in zip(places, results, strict=False)
            if gradient is not None and place in self.places
        }
        for place, gradient in found.items():
            if gradient.shape != (shape := self._case.tensors[place].shape):
                return f"the gradient of argument {place} has shape {gradient.shape}, not {shape}"
        return found
