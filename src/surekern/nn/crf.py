"""The CRF module."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surekern.core.scalars import whole_number
from surekern.core.storage import VersionedState
from surekern.core.tensors import to_array
from surekern.nn import crf_direct, crf_ops, crf_reduced
from surekern.nn.attributes import own_tensors
from surekern.nn.crf_gpu import GpuCall
from surekern.nn.crf_ops import Inputs
from surekern.nn.meta_tensors import InitializedWhenMaterialized
from surekern.nn.routes import (
    EAGER,
    PLAIN,
    is_captured,
    on_torch_threads,
    require_device,
    require_float,
    route,
)
from surekern.nn.selection import CRF_DECODING_METHODS, CRF_LIKELIHOOD_METHODS, is_overridden
from surekern.ops.crf import END, START, TRANSITIONS
from surekern.ops.crf.constraints import Constraints, check_constraints
from surekern.ops.crf.problem import as_lists, paths_to_find

_REDUCTIONS = ("none", "sum", "mean", "token_mean")


class BestPaths(NamedTuple):
    """Paths, best first along the first axis. A missing one has tags -1 and score -inf."""

    tags: Tensor
    """(n, ...) with the emissions' first two axes, and -1 where the mask is off."""
    scores: Tensor
    """(n, B), without a gradient."""


class CRF(VersionedState, InitializedWhenMaterialized):
    """A linear-chain conditional random field that can replace `torchcrf.CRF`.

    Emissions are (T, B, K), or (B, T, K) if `batch_first`; tags and masks lack the last axis.
    A step whose mask is off does not exist, wherever it is. The tag -100 means unknown.
    `constraints`, from `surekern.tagging_constraints`, rule paths out of every result.
    """

    __module__ = "surekern.nn"

    # Neither a parameter nor a buffer: state dicts stay pytorch-crf's, and building the module on
    # the meta device cannot leave it unset.
    _forbidden: Tensor | None = None

    def __init__(
        self, num_tags: int, batch_first: bool = False, *, constraints: Constraints | None = None
    ) -> None:
        if not 0 < (num_tags := whole_number("num_tags", num_tags, -math.inf)) < 1 << 30:
            raise ValueError(f"invalid number of tags: {num_tags}")
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        # Not `empty`: some loaders turn `nn.init` off while they build a model.
        self.start_transitions = nn.Parameter(torch.zeros(num_tags))
        self.end_transitions = nn.Parameter(torch.zeros(num_tags))
        self.transitions = nn.Parameter(torch.zeros(num_tags, num_tags))
        self.constraints = constraints
        self.reset_parameters()
        self._attach_initializers()

    def reset_parameters(self) -> None:
        """Draw every score uniformly from -0.1 to 0.1."""
        for scores in self.start_transitions, self.end_transitions, self.transitions:
            nn.init.uniform_(scores, -0.1, 0.1)

    @property
    def constraints(self) -> Constraints | None:
        if self._forbidden is None:
            return None
        allowed = ~to_array(self._forbidden)
        return Constraints(allowed[TRANSITIONS:], allowed[START], allowed[END])

    @constraints.setter
    @torch.inference_mode(False)
    def constraints(self, constraints: Constraints | None) -> None:
        check_constraints(constraints, self.num_tags)
        self._forbidden = (
            None if constraints is None else torch.tensor(constraints.forbidden, device="cpu")
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_tags={self.num_tags})"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """Return the tags' log likelihood; negate it for a loss.

        `reduction` is "none", "sum", "mean" over sequences, or "token_mean" over unmasked steps.
        """
        self._refuse_overrides(CRF_LIKELIHOOD_METHODS)
        if not isinstance(tags, Tensor) or tags.is_floating_point() or tags.dtype == torch.bool:
            raise TypeError(
                f"tags must be a tensor of integers, got {getattr(tags, 'dtype', type(tags))}"
            )
        if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
            raise ValueError(f"invalid reduction: {reduction}")
        inputs = self._inputs(emissions, mask, tags)
        if not torch.is_grad_enabled():
            if (found := crf_direct.attempt("crf", self.num_tags, inputs)) is not None:
                return _reduced(torch.from_numpy(-found), reduction, tags, mask)
        elif reduction != "none" and (
            found := crf_direct.attempt("crf_backward", self.num_tags, inputs, reduction)
        ):
            return crf_reduced.on_cpu(found, inputs, *inputs[:4])
        way, inputs = self._checked(emissions, mask, tags)
        training = torch.is_grad_enabled() and (
            emissions.requires_grad or inputs.transitions.requires_grad
        )
        if training and way == EAGER and reduction != "none":
            if emissions.is_cpu:
                found = crf_reduced.find_on_cpu(reduction, inputs)
                return crf_reduced.on_cpu(found, inputs, *inputs[:4])
            weight = 1 / (tags.shape[not self.batch_first] or 1) if reduction == "mean" else 1.0
            if (call := GpuCall("crf_backward", inputs, -weight)).kernel:
                total = crf_reduced.on_gpu(weight, call, *inputs[:4])
                return total / _count(tags, mask) if reduction == "token_mean" else total
        return _reduced(crf_ops.LOG_LIKELIHOOD[way](*inputs), reduction, tags, mask)

    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Return each sequence's best tags, one for each step whose mask is on."""
        self._refuse_overrides(CRF_DECODING_METHODS)
        inputs = self._inputs(emissions, mask)
        if paths := crf_direct.attempt("crf_decode", self.num_tags, inputs, "lists"):
            return paths
        way, inputs = self._checked(emissions, mask)
        if way == EAGER and emissions.is_cpu:
            return _decoded_lists(inputs)
        if way == EAGER and (call := GpuCall("crf_decode", inputs)).kernel:
            padded, totals = call.decode_to_host()
            if not math.isfinite(sum(totals.tolist())):
                return _decoded_lists(inputs)
            on = padded >= 0
            return as_lists(padded[on], [0, *on.sum(1).cumsum().tolist()], self.num_tags)
        if is_captured():
            raise RuntimeError("decode returns lists, which cannot be traced; use decode_padded")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(CRF.decode)(self, emissions, mask)
        paths, scores = crf_ops.n_best(way, inputs, 1)
        if way == PLAIN and not scores.isfinite().all():
            raise ValueError(
                "no path is the best: a sequence has no legal path, or holds NaN or +inf"
            )
        return [[tag for tag in path if tag >= 0] for path in inputs.flip(paths[0]).tolist()]

    def decode_padded(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the best tags in the shape of the mask, and -1 where it is off."""
        self._refuse_overrides(CRF_DECODING_METHODS)
        inputs = self._inputs(emissions, mask)
        if (found := crf_direct.attempt("crf_decode", self.num_tags, inputs, "tags")) is not None:
            return torch.from_numpy(found)
        way, inputs = self._checked(emissions, mask)
        return crf_ops.n_best(way, inputs, 1)[0][0]

    def n_best(self, emissions: Tensor, n: int, mask: Tensor | None = None) -> BestPaths:
        """Return each sequence's n best paths. n is cut to K^T, the most that there can be."""
        way, inputs = self._checked(emissions, mask)
        sequences, steps, _ = inputs.flip(emissions).shape
        n = paths_to_find(n, self.num_tags, steps, sequences * steps)
        return BestPaths(*crf_ops.n_best(way, inputs, n))

    def marginals(self, emissions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the probability of each tag at each step, and 0 where the mask is off."""
        inputs = self._inputs(emissions, mask)
        if (found := crf_direct.attempt("crf_marginals", self.num_tags, inputs)) is not None:
            return torch.from_numpy(found)
        way, inputs = self._checked(emissions, mask)
        return crf_ops.MARGINALS[way](*inputs)

    def _refuse_overrides(self, method_names: tuple[str, ...]) -> None:
        """pytorch-crf calls these private methods, and our kernels cannot."""
        for name in method_names:
            if is_overridden(self, name):
                raise TypeError(
                    f"{type(self).__name__} overrides pytorch-crf's {name}, which surekern's CRF "
                    "does not call. Use torchcrf.CRF, or override forward or decode instead"
                )

    def _inputs(self, emissions: Tensor, mask: Any, tags: Tensor | None = None) -> Inputs:
        own, _ = own_tensors(self, "start_transitions", "end_transitions", "transitions")
        try:
            start, end, moves = own["start_transitions"], own["end_transitions"], own["transitions"]
        except KeyError:
            start, end, moves = self.start_transitions, self.end_transitions, self.transitions
        batch_first = bool(self.batch_first)
        return Inputs(emissions, start, end, moves, self._forbidden, mask, tags, batch_first)

    def _checked(
        self, emissions: Tensor, mask: Any, tags: Tensor | None = None
    ) -> tuple[str, Inputs]:
        require_float("emissions", emissions)
        shape = emissions.shape
        if len(shape) != 3:
            raise ValueError(f"emissions must have dimension of 3, got {len(shape)}")
        if shape[2] != self.num_tags:
            raise ValueError(
                f"expected last dimension of emissions is {self.num_tags}, got {shape[2]}"
            )
        if mask is not None and not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
        for name, tensor in ("tags", tags), ("mask", mask):
            if tensor is not None and tensor.shape != shape[:2]:
                raise ValueError(
                    f"the first two dimensions of emissions and {name} must match, "
                    f"got {tuple(shape[:2])} and {tuple(tensor.shape)}"
                )
        inputs = self._inputs(emissions, mask, tags)
        start, end, transitions = inputs[1:4]
        if not (transitions.dtype is start.dtype is end.dtype is emissions.dtype):
            require_float("transitions", transitions)
            require_float("start_transitions", start)
            require_float("end_transitions", end)
        if transitions.is_cpu != emissions.is_cpu:
            raise ValueError(
                f"emissions are on {emissions.device}, but the CRF is on {transitions.device}"
            )
        if not emissions.is_cpu:
            require_device(emissions.device, transitions=transitions, tags=tags, mask=mask)
        if transitions.dtype == torch.float64:
            inputs = inputs._replace(emissions=emissions.double())
        return route(emissions, start, end, transitions, mask, tags), inputs


def _reduced(each: Tensor, reduction: str, tags: Tensor, mask: Tensor | None) -> Tensor:
    if reduction == "none":
        return each
    if reduction == "sum":
        return each.sum()
    return each.sum() / (_count(each, None) if reduction == "mean" else _count(tags, mask))


def _count(terms: Tensor, mask: Tensor | None) -> Tensor:
    """Count by tensor operations, so that a trace stays right for another batch size."""
    on = torch.ones_like(terms, dtype=torch.bool) if mask is None else mask.bool()
    return on.sum().clamp(min=1)


@on_torch_threads
def _decoded_lists(inputs: Inputs) -> list[list[int]]:
    return inputs.problem().decode_to_lists()
