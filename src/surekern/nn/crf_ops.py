"""The CRF's operations on tensors, by every route.

Each takes the fields of `Inputs` first. Results have the emissions' order of axes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surekern.core.tensors import to_array, to_tensor
from surekern.nn.crf_direct import attempt
from surekern.nn.crf_gpu import GpuCall
from surekern.nn.routes import (
    COMPILED,
    EAGER,
    PLAIN,
    define_operator,
    differentiable,
    on_torch_threads,
)
from surekern.ops.crf import END, START, TRANSITIONS, plain
from surekern.ops.crf.problem import Problem


class Inputs(NamedTuple):
    emissions: Tensor
    start: Tensor
    end: Tensor
    transitions: Tensor
    forbidden: Tensor | None
    mask: Tensor | None
    tags: Tensor | None
    batch_first: bool

    @property
    def real(self) -> torch.dtype:
        return torch.promote_types(self.emissions.dtype, torch.float32)

    def flip(self, tensor: Any, first_axis: int = 0) -> Tensor:
        """Go between the caller's order of axes and batch first."""
        return tensor if self.batch_first else tensor.transpose(first_axis, first_axis + 1)

    def problem(self) -> Problem:
        emissions, start, end, transitions, forbidden, mask, _, batch_first = self
        return Problem(
            (to_array(start), to_array(end), to_array(transitions)),
            None if forbidden is None else to_array(forbidden),
            to_array(emissions),
            None if mask is None else to_array(mask),
            time_first=not batch_first,
        )

    def labels(self) -> Any:
        return None if self.tags is None else to_array(self.tags)

    def chains(self) -> plain.Chains:
        scores = torch.cat([self.start[None], self.end[None], self.transitions])
        if self.forbidden is not None:
            scores = scores.masked_fill(self.forbidden.to(scores.device), -math.inf)
        return plain.chains(
            self.flip(self.emissions), None if self.mask is None else self.flip(self.mask), scores
        )


_SCHEMA = (
    "Tensor emissions, Tensor start, Tensor end, Tensor transitions, Tensor? forbidden, "
    "Tensor? mask, Tensor? tags, bool batch_first"
)


def _plain_log_likelihood(inputs: Inputs) -> Tensor:
    return -plain.loss(inputs.chains(), inputs.flip(inputs.tags)).to(inputs.real)


def _plain_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, Tensor]:
    d_x, d_scores = plain.gradients(inputs.chains(), inputs.flip(inputs.tags), -gradient)
    return inputs.flip(d_x).to(inputs.real), d_scores.to(inputs.real)


def _plain_marginals(inputs: Inputs) -> Tensor:
    return inputs.flip(plain.posterior(inputs.chains()).marginals).to(inputs.real)


def _marginals_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, Tensor]:
    d_x, d_scores = plain.marginals_gradients(inputs.chains(), inputs.flip(gradient))
    return inputs.flip(d_x).to(inputs.real), d_scores.to(inputs.real)


def _plain_n_best(inputs: Inputs, n: int) -> tuple[Tensor, Tensor]:
    paths, scores = plain.n_best(inputs.chains(), n)
    return inputs.flip(paths, 1), scores.to(inputs.real)


def _kernel_log_likelihood(inputs: Inputs) -> Tensor:
    found = None if inputs.tags is None else attempt("crf", None, inputs)
    return to_tensor(-(inputs.problem().loss(inputs.labels()) if found is None else found))


def _kernel_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, Tensor]:
    weights = -to_array(gradient)
    found = inputs.tags is not None and attempt("crf_backward", None, inputs, weights)
    *_, d_x, d_scores = found or inputs.problem().gradients(inputs.labels(), weights)
    return to_tensor(d_x), to_tensor(d_scores)


def _kernel_marginals(inputs: Inputs) -> Tensor:
    found = attempt("crf_marginals", None, inputs)
    return to_tensor(inputs.problem().marginals() if found is None else found)


def _kernel_marginals_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(to_tensor, inputs.problem().marginals_gradients(to_array(gradient))))


def _kernel_n_best(inputs: Inputs, n: int) -> tuple[Tensor, Tensor]:
    problem = inputs.problem()
    paths, scores = (result[None] for result in problem.decode()) if n == 1 else problem.search(n)
    return to_tensor(paths), to_tensor(problem.rounded(scores))


def _gpu_log_likelihood(inputs: Inputs) -> Tensor:
    call = GpuCall("crf", inputs)
    return call.loss().neg_() if call.kernel else _plain_log_likelihood(inputs)


def _gpu_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, Tensor]:
    call = GpuCall("crf_backward", inputs)
    if not call.kernel:
        return _plain_gradients(inputs, gradient)
    return call.gradients(-gradient.to(call.real).contiguous())[1:]


def _gpu_marginals(inputs: Inputs) -> Tensor:
    call = GpuCall("crf_marginals", inputs)
    return call.marginals() if call.kernel else _plain_marginals(inputs)


def _gpu_n_best(inputs: Inputs, n: int) -> tuple[Tensor, Tensor]:
    if n > 1 or not (call := GpuCall("crf_decode", inputs)).kernel:
        return _plain_n_best(inputs, n)
    path, score = call.decode()
    return path[None], score.to(call.real)[None]


def is_suspect(witness: Tensor) -> bool:
    """Say whether a result is not all finite. That takes a wait, which a CUDA graph cannot."""
    if witness.is_cuda and witness.get_device() >= 0 and torch.cuda.is_current_stream_capturing():
        return False
    return not math.isfinite((witness.sum() if witness.dim() else witness).item())


def unpacked(scores: Any) -> tuple[Any, Any, Any]:
    return scores[START], scores[END], scores[TRANSITIONS:]


def _by_route(
    schema: str,
    on_cpu: Callable[..., Any],
    elsewhere: Callable[..., Any],
    plainly: Callable[..., Any],
    describe: Callable[..., Any],
    witness: Callable[[Any], Tensor] | None = None,
) -> dict[str, Callable[..., Any]]:
    """Return an operation's form for each route.

    On other devices, a `witness` of the result that is not finite sends a copy of the call through
    the CPU's checks, which raise if an argument is to blame.
    """

    def spread(function: Callable[..., Any]) -> Callable[..., Any]:
        count = len(Inputs._fields)
        return lambda *arguments: function(Inputs(*arguments[:count]), *arguments[count:])

    @spread
    @on_torch_threads
    def eager(inputs: Inputs, *more: Any) -> Any:
        if inputs.emissions.is_cpu:
            return on_cpu(inputs, *more)
        result = elsewhere(inputs, *more)
        if witness is not None and is_suspect(witness(result)):
            on_cpu(inputs, *more)
        return result

    operator = define_operator(schema.format(_SCHEMA), eager, spread(describe))
    return {EAGER: eager, COMPILED: operator, PLAIN: spread(plainly)}


def _describe_gradients(inputs: Inputs, gradient: Tensor) -> tuple[Tensor, Tensor]:
    tags = inputs.transitions.shape[0]
    return _describe_marginals(inputs), inputs.emissions.new_empty(
        (tags + 2, tags), dtype=inputs.real
    )


def _describe_marginals(inputs: Inputs) -> Tensor:
    return torch.empty_like(inputs.emissions, dtype=inputs.real)


def _describe_totals(inputs: Inputs, *leading: int) -> Tensor:
    sequences = inputs.emissions.shape[0 if inputs.batch_first else 1]
    return inputs.emissions.new_empty((*leading, sequences), dtype=inputs.real)


def _describe_n_best(inputs: Inputs, n: int) -> tuple[Tensor, Tensor]:
    paths = inputs.emissions.new_empty((n, *inputs.emissions.shape[:2]), dtype=torch.long)
    return paths, _describe_totals(inputs, n)


def _with_backward(
    forms: dict[str, Any], gradients: dict[str, Any]
) -> dict[str, Callable[..., Any]]:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:-1])
        ctx.batch_first = inputs[-1]

    def backward(ctx: Any, gradient: Tensor, way: str) -> tuple[Tensor | None, ...]:
        d_x, d_scores = gradients[way](*ctx.saved_tensors, ctx.batch_first, gradient)
        return d_x, *unpacked(d_scores), None, None, None, None

    return forms | differentiable(forms[COMPILED], forms[EAGER], remember, backward)


GRADIENTS = _by_route(
    "crf_backward({}, Tensor gradient) -> (Tensor, Tensor)",
    _kernel_gradients,
    _gpu_gradients,
    _plain_gradients,
    _describe_gradients,
)
LOG_LIKELIHOOD = _with_backward(
    _by_route(
        "crf({}) -> Tensor",
        _kernel_log_likelihood,
        _gpu_log_likelihood,
        _plain_log_likelihood,
        _describe_totals,
        lambda r: r,
    ),
    GRADIENTS,
)
MARGINALS = _with_backward(
    _by_route(
        "crf_marginals({}) -> Tensor",
        _kernel_marginals,
        _gpu_marginals,
        _plain_marginals,
        _describe_marginals,
        lambda r: r,
    ),
    _by_route(
        "crf_marginals_backward({}, Tensor gradient) -> (Tensor, Tensor)",
        _kernel_marginals_gradients,
        _marginals_gradients,
        _marginals_gradients,
        _describe_gradients,
    ),
)
_N_BEST = _by_route(
    "crf_n_best({}, int n) -> (Tensor, Tensor)",
    _kernel_n_best,
    _gpu_n_best,
    _plain_n_best,
    _describe_n_best,
    lambda result: result[1][0],
)


def n_best(way: str, inputs: Inputs, n: int) -> tuple[Tensor, Tensor]:
    return _N_BEST[way](*(tensor.detach() for tensor in inputs[:4]), *inputs[4:], n)
