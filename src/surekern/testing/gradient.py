"""Checking a backward pass against differences of its forward pass."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from surekern.testing import diagnosis, probes
from surekern.testing.adjoint import Claim
from surekern.testing.calls import Outcome, Request
from surekern.testing.cases import Case, as_cases
from surekern.testing.differences import Differences, Style, agree, flattened, signed
from surekern.testing.fills import NORMAL, Fill, draw, fills_for, generator
from surekern.testing.kernel import KernelExaminer
from surekern.testing.lazy import cached_property
from surekern.testing.numbers import SINGLE, Array, is_inexact, widened
from surekern.testing.options import Options
from surekern.testing.passes import Passes, by_autograd
from surekern.testing.patterns import index_of, pattern_of
from surekern.testing.reference import Reference
from surekern.testing.report import FailureKind, Finding, Report
from surekern.testing.requests import distinct_outcomes, settings_for, with_gaps
from surekern.testing.search import extras_of, name_of, on_arrays_or_tensors, search
from surekern.testing.worker import Runner, quietly

# Integer fills are left out: they land on kinks, where autograd's choices need not add up.
_FILLS = ("normal", "wide", "large values", "small values", "large mean")
_DIRECTIONS, _JITTERS = 4, 4
_FEW_OUTPUTS = 16


class _Point:
    """One fill of one case: the true slopes there, and a dy to hold gradients against them."""

    def __init__(
        self,
        passes: Passes,
        case: Case,
        fill: Fill,
        values: list[Any],
        forward: Outcome,
        evaluate: probes.Evaluate,
        results: list[Any],
        seed: int,
        style: Style,
    ) -> None:
        self._passes, self._run, self._case, self._fill = passes, passes.runner, case, fill
        self._values, self._forward = values, forward
        self._evaluate, self._results = evaluate, results
        self._rng = rng = generator(case, seed, "gradient", fill.name)
        self._keep_ties, self._is_outward = style is Style.TIED, style is Style.OUTWARD
        self.checked: set[int] = set()
        """The arguments whose gradient could have failed."""
        self._differences = {
            i: Differences(evaluate, values, results, i, case.tensors[i], passes.unit, rng, style)
            for i in passes.places
        }
        self._slopes = {i: each.slopes(_DIRECTIONS) for i, each in self._differences.items()}
        self._in_domain = all(np.isfinite(s.value).all() for v in self._slopes.values() for s in v)
        rough = {i: each.rough(self._slopes[i]) for i, each in self._differences.items()}
        # An argument in which no output is smooth must not keep the others from being checked.
        self._slopes = {i: each for i, each in self._slopes.items() if not rough[i].all()}
        self._smooth = ~np.any([rough[i] for i in self._slopes], axis=0)
        self._dy = self._drawn_dy()
        self._start = {
            i: signed(rng, case.tensors[i].shape, False).astype(case.tensors[i].dtype)
            for i in passes.places
        }

    def _drawn_dy(self) -> list[Any]:
        dy: list[Any] = []
        done = 0
        smooth = np.broadcast_to(self._smooth, flattened(self._results).shape)
        for result in self._forward.results:
            if result is None or not is_inexact(result.dtype):
                dy.append(None)
                continue
            weights = signed(self._rng, result.shape, result.dtype.kind == "c")
            if result.size == 1:
                # So that a loss meets a dy of each sign.
                weights = weights * np.sign(weights.real) * (1 if self._is_outward else -1)
            weights = weights * smooth[done : done + result.size].reshape(result.shape)
            dy.append(np.asarray(weights).astype(result.dtype))
            done += result.size
        return dy

    def _request(self, values: list[Any], dy: list[Any], start: dict[int, Array]) -> Request:
        return self._passes.backward(values, dy, self._forward.several, start)

    @cached_property
    def _terms(self) -> float:
        """Return the length of the longest sum, forwards or backwards."""
        found = probes.fan_ins(self._evaluate, self._case, self._values, self._results, self._rng)
        sizes = [0 if each is None else each.size for each in self._results]
        return max(
            max(
                1,
                count,
                count * size / self._case.tensors[i].size,
                size / self._case.tensors[i].size,
            )
            for i, counts in found.items()
            for count, size in zip(counts, sizes, strict=True)
        )

    @cached_property
    def _noise(self) -> dict[int, Array]:
        """Return how far the gradients move when every input changes in its last bit."""
        amount, runs = 1.5 * self._passes.unit, []
        for _ in range(_JITTERS):
            values = probes.jittered(
                self._case, self._values, self._rng, amount, keep_ties=self._keep_ties
            )
            dy = [
                None
                if each is None
                else np.asarray(widened(each) * (1 + amount * self._rng.uniform(-2, 2, each.shape)))
                for each in self._dy
            ]
            outcome = self._run(self._request(values, _typed_like(dy, self._dy), self._start))
            found = {} if outcome.fault else self._passes.gradients(outcome, self._start)
            runs += [found] if found and isinstance(found, dict) else []
        spreads = {i: np.std([run[i] for run in runs if i in run], axis=0) for i in self._slopes}
        return {i: np.where(np.isfinite(each), each, 0) for i, each in spreads.items()}

    @cached_property
    def _blur(self) -> float:
        sizes = probes.input_sizes(self._case, self._values).values()
        if not self._fill.extreme:
            return max(1, *sizes)
        # Two arguments may be multiplied on the way, as in attention's scores.
        tops = (float(np.abs(widened(self._values[i])).max()) for i in self._passes.places)
        return max(1, *sizes) * max([1, *(top for top in tops if top < np.inf)])

    def _not_finite(self, place: int, gradient: Array) -> Finding | None:
        bad = ~np.isfinite(gradient) & (self._differences[place].reach > 0)
        # Autograd's 0·inf, and a half type's range, are no fault of a backward pass.
        excused = self._fill.extreme and (self._passes.automatic or self._passes.unit > SINGLE)
        if not bad.any() or not self._in_domain or excused:
            return None
        at, where = index_of(bad.argmax(), bad.shape), pattern_of(bad)
        return Finding(
            FailureKind.GRADIENT,
            f"the gradient of argument {place} is not finite in {bad.sum()} of {bad.size} entries"
            f"{', ' * bool(where)}{where}: at {at} it is {gradient[at]}",
        )

    def _judged(self, outcome: Outcome, start: dict[int, Array], describe: bool) -> Finding | None:
        if outcome.fault:
            return outcome.fault
        gradients = self._passes.gradients(outcome, start)
        if isinstance(gradients, str):
            return Finding(FailureKind.SHAPE, gradients)
        for place, gradient in gradients.items():
            if finding := self._not_finite(place, gradient):
                return finding
            finite = np.isfinite(gradient)
            if place not in self._slopes or (self._fill.extreme and not finite.all()):
                continue
            slopes, unit = self._slopes[place], self._passes.unit
            known = np.where(finite, gradient, 0)
            claim = Claim(
                self._differences[place],
                known,
                flattened(self._dy),
                unit,
                self._blur,
                *self._passes.tolerances,
            )
            if self._passes.destination == "add_to":
                claim.noise = unit
            if claim.excess(slopes) > 1:
                claim.terms, claim.noise = self._terms, claim.noise + self._noise[place]
            if claim.excess(slopes) > 1 and (more := claim.confirmed()):
                text = claim.described(slopes + more) if describe else "is wrong"
                return Finding(FailureKind.GRADIENT, f"the gradient of argument {place} {text}")
            if claim.could_fail(slopes):
                self.checked.add(place)
        return None

    def _cause(self, request: Request, outcome: Outcome) -> tuple[FailureKind, str] | None:
        def passes(other: Outcome, start: dict[int, Array] = self._start) -> bool:
            return not self._judged(other, start, describe=False)

        if found := diagnosis.cause(self._run, passes, request, outcome):
            return found
        if outcome.fault:
            return None
        zeros = {i: np.zeros_like(each) for i, each in self._start.items()}
        if self._passes.destination == "add_to" and passes(
            self._run(self._request(self._values, self._dy, zeros)), zeros
        ):
            return FailureKind.GRADIENT, "it overwrites add_to, where it should add (accumulate)"
        other = self._run(self._request(self._values, self._drawn_dy(), self._start))
        if diagnosis.alike(outcome, other) and flattened([*other.results, *other.updated]).any():
            return FailureKind.GRADIENT, "it ignores dy: another dy gives the same gradients"
        return None

    def examine(self, options: Options, describe: bool) -> Finding | None:
        plain = self._request(self._values, self._dy, self._start)
        runs = options.runs if self._fill is NORMAL else 1
        requests = [plain._replace(**each) for each in settings_for(self._run, 0, runs)]
        dy, *arguments = plain.arguments
        gapped = [
            plain._replace(arguments=[with_gaps(dy, transposed), *arguments])
            for transposed in (False, True)
            if self._fill is NORMAL and options.strided
        ]
        for request, outcome, has_gaps in distinct_outcomes(self._run, requests, gapped):
            if finding := self._judged(outcome, self._start, describe):
                strides = (
                    FailureKind.STRIDES,
                    "it fails when dy is not contiguous, so it ignores dy's strides",
                )
                cause = strides if has_gaps else self._cause(request, outcome)
                return diagnosis.explained(finding, cause or diagnosis.by_fill(finding, self._fill))
        return None


def _typed_like(arrays: list[Any], others: list[Any]) -> list[Any]:
    return [a if a is None else a.astype(b.dtype) for a, b in zip(arrays, others, strict=True)]


class _GradientExaminer:
    def __init__(
        self,
        functions: dict[str, Any],
        reference: Reference | None,
        runner: Runner,
        options: Options,
    ) -> None:
        self._functions, self._reference, self._options = functions, reference, options
        self.runner = runner
        self._places: set[int] = set()
        self._checked: set[int] = set()

    @property
    def could_fail(self) -> bool:
        return bool(self._checked)

    @property
    def notes(self) -> list[str]:
        text = "the gradient of argument {} was not given, is zero, or is lost in rounding"
        return [text.format(place) for place in sorted(self._places - self._checked)]

    def _forward_differs(self, case: Case) -> Finding | None:
        """A gradient of the reference is of no use beside another forward pass."""
        if self._reference is None:
            return None
        options = replace(self._options, strided=False, runs=1)
        if self._functions["backward"] is None:
            options = replace(options, device=options.device_for(case) or "cpu")
        forward = self._functions["forward"]
        examiner = KernelExaminer(forward, self._reference, self.runner, options, "forward")
        return examiner.examine(case, NORMAL.name)

    def examine(self, case: Case, fill: str | None = None) -> Finding | None:
        seed = self._options.seed
        values = draw(case, NORMAL, seed)
        passes = Passes(self._functions, self._reference, self.runner, self._options, case, values)
        usual = passes.forward(values)
        if finding := usual.fault or self._forward_differs(case):
            return finding._replace(message=f"the forward pass fails: {finding.message}")
        if not passes.places or not flattened(usual.results).size:
            return None
        self._places.update(passes.places)
        evaluate = passes.most_precise(values, usual.results)
        given = [spec.given for i in passes.places if (spec := case.tensors[i]).given is not None]
        has_ties = any(len(np.unique(widened(each))) < each.size for each in given)
        is_loss = flattened(usual.results).size <= _FEW_OUTPUTS
        styles = [Style.RANDOM, *[Style.TIED] * has_ties, *[Style.OUTWARD] * is_loss]
        for each in fills_for(case):
            if each.name not in _FILLS or fill not in (None, each.name):
                continue
            values = draw(case, each, seed)
            forward, results = passes.forward(values), evaluate(values)
            if forward.fault or results is None:
                continue
            survives = agree(forward.results, results, passes.unit)
            if each.extreme and not (survives and np.isfinite(flattened(results)).all()):
                continue
            for style in styles if each is NORMAL else [Style.RANDOM]:
                point = _Point(passes, case, each, values, forward, evaluate, results, seed, style)
                if finding := point.examine(self._options, describe=fill is None):
                    return finding._replace(fill=each.name)
                self._checked |= point.checked
        return None


def check_gradient(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | Iterable[Any] | None = None,
    cases: Iterable[Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    device: Any = None,
    precision: Any = None,
    strided: bool = True,
    isolate: bool = True,
    timeout: float = 60,
) -> Report:
    """Hold `backward(dy, *arguments)` to finite differences of `forward(*arguments)`.

    It returns a gradient or None for each argument, or writes them to a parameter named `out`, or
    adds them to one named `add_to`. For torch it can be left out, and autograd is checked.

    reference: a float64 form of `forward`, to take the differences of.
    atol, rtol: an error to allow in the gradients, beyond the derived one.
    strided: dy may have any strides, as it does under autograd.
    The other options are those of `check_kernel`.
    """
    if cases is None and not callable(backward):
        backward, cases = None, backward
    if not callable(forward) or not (backward is None or callable(backward)):
        raise TypeError("forward must be callable, and so must backward unless it is left out")
    if cases is None:
        raise TypeError("cases must be a list of tuples of arguments, got None")
    options = Options(
        seed,
        atol,
        rtol,
        device=device,
        precision=precision,
        strided=strided,
        isolate=isolate,
        timeout=timeout,
    )
    listed, functions = as_cases(cases), {"forward": forward, "backward": backward}
    names = name_of(forward, "forward"), backward and name_of(backward, "backward")
    with quietly():
        sent = {"forward": forward, "backward": backward or partial(by_autograd, forward)}
        runner = Runner(sent, extras_of(listed), isolate, timeout)
        shared = None if reference is None else Reference(reference)

        def run(options: Options) -> Report:
            keywords = str(replace(options, strided=False)) + ", strided=False" * (not strided)
            keywords += f", reference={name_of(reference, 'reference')}" if reference else ""
            call = f"check_gradient({names[0]}, {names[1]}, {{cases}}, {keywords})"
            return search(_GradientExaminer(functions, shared, runner, options), listed, call)

        return on_arrays_or_tensors(run, options)
