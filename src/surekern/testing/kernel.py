"""Checking a kernel against its reference."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from surekern.testing import diagnosis, rounding
from surekern.testing.calls import Outcome, parameter
from surekern.testing.cases import Case, as_cases
from surekern.testing.differences import agree
from surekern.testing.fills import NORMAL, SPARSE, WHOLE, Fill, draw, fills_for
from surekern.testing.further_fills import HALVES, further_fills, has_long_sums
from surekern.testing.numbers import SINGLE, DType
from surekern.testing.options import Options
from surekern.testing.oracle import Oracle
from surekern.testing.reference import Answer, BadReference, Reference, fingerprint
from surekern.testing.report import FailureKind, Finding, Report
from surekern.testing.requests import SETTINGS, Repeats, distinct_outcomes, settings_for
from surekern.testing.search import extras_of, name_of, on_arrays_or_tensors, search
from surekern.testing.trial import Trial
from surekern.testing.worker import Runner, quietly


class KernelExaminer:
    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Reference,
        runner: Runner,
        options: Options,
        role: str = "kernel",
    ) -> None:
        self.runner, self.could_fail = runner, False
        self._reference, self._options, self._role = reference, options, role
        self._out_parameter = cache(partial(parameter, kernel, "out"))
        self._directions: dict[tuple[int, DType], rounding.Directions]
        self._directions = defaultdict(rounding.Directions)
        self._repeats = Repeats(options.runs)
        self._excused: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        text = "the fill {!r} is beyond the reference or the types, so errors on it were excused"
        return [text.format(name) for name in self._excused]

    def examine(self, case: Case, fill: str | None = None) -> Finding | None:
        base, answer = self._base(case)
        takes_out = self._out_parameter(len(case.arguments)) is not None
        trial_on = partial(Trial, self.runner, self._role, takes_out, self._options, case)
        first = trial_on(base, answer)
        usual = self._outcome(first, 0, None)
        if isinstance(usual, Finding):
            return usual
        assert usual
        fills = fills_for(case)[1:]
        if case.fills is None and not self._options.is_stated:
            if finding := self._drops_input_bits(first, usual):
                return finding
            fills += further_fills(base)
        if base.allowed_any_order and SPARSE not in fills:
            fills.append(SPARSE)
        for number, each in enumerate(fills, 1):
            oracle = self._oracle(case, each, base) if fill in (None, each.name) else None
            # A fill that leaves the operator's domain says nothing.
            if oracle and oracle.not_finite <= base.not_finite:
                found = self._outcome(trial_on(oracle, answer), number, usual)
                if isinstance(found, Finding):
                    return found._replace(fill=each.name)
        return None

    def _remembered(
        self, case: Case, values: list[Any], fill: Fill, make: Callable[[], Any]
    ) -> Any:
        if (memory := self._reference.remembered) is None:
            return make()
        key = (
            fingerprint(case, values),
            fill.name,
            self._options.units_for(case),
            self._options.seed,
        )
        if key not in memory:
            memory[key] = make()
        return memory[key]

    def _base(self, case: Case) -> tuple[Oracle, Answer]:
        seed, units = self._options.seed, self._options.units_for(case)
        values = draw(case, NORMAL, seed)

        def make() -> tuple[Oracle, Answer]:
            answer = self._reference.first_answer(case, values, self._options.device_for(case))
            expected = [*answer.results, *answer.updated]
            oracle = Oracle(self._reference, case, NORMAL, values, expected, seed, units, None)
            # Its noise would pass for sensitivity, and widen every bound.
            if not self.could_fail and not agree(oracle.evaluate(values), expected, 0):
                raise BadReference(f"the reference gives other results on each call, on {case}")
            return oracle, answer

        return self._remembered(case, values, NORMAL, make)

    def _oracle(self, case: Case, fill: Fill, base: Oracle) -> Oracle | None:
        values = draw(case, fill, base.seed)

        def make() -> Oracle | None:
            expected = self._reference.attempt(case, values) or []
            if [e is None for e in expected] != [e is None for e in base.expected]:
                return None
            return Oracle(
                self._reference, case, fill, values, expected, base.seed, base.units, base
            )

        return self._remembered(case, values, fill, make)

    def _outcome(
        self, trial: Trial, number: int, usual: Outcome | None
    ) -> Finding | Outcome | None:
        """Run a fill, in several settings if it is the first. Return None if it does not count."""
        options = self._options
        settings = settings_for(self.runner, 2 * number, 1 if usual else options.runs)
        requests = [trial.request._replace(**each) for each in settings]
        gapped = [trial.with_gaps(each) for each in (False, True) if options.strided and not usual]
        repeats = () if usual else self._repeats(requests[0])
        passed = None
        for request, outcome, has_gaps in distinct_outcomes(self.runner, requests, gapped, repeats):
            if finding := trial.judged(outcome):
                if usual and trial.is_excused(outcome, usual):
                    self._excused[trial.oracle.fill.name] = None
                    return None
                if has_gaps:
                    return diagnosis.explained(
                        finding, (FailureKind.STRIDES, "it fails on strided views")
                    )
                return trial.explained(finding, request, outcome)
            if passed and options.deterministic and not has_gaps:
                return Finding(FailureKind.VARIES, "its results' last bits vary from run to run")
            passed = passed or outcome
        assert passed
        self.could_fail = self.could_fail or trial.could_fail(passed)
        return self._rounds_one_way(trial, passed) or passed

    def _rounds_one_way(self, trial: Trial, outcome: Outcome) -> Finding | None:
        oracle = trial.oracle
        if self._options.is_stated or oracle.fill is WHOLE:
            return None
        for name, index, actual, _ in trial.list_outputs(outcome):
            if oracle.fill is HALVES:
                if way := rounding.way_of_ties(oracle, index, actual):
                    text = f"is biased: it rounds halves {way}, and the reference to even"
                    return Finding(FailureKind.BIASED, f"{name} {text}")
            elif way := self._directions[index, actual.dtype].add(actual, oracle.expected[index]):
                text = f"is biased: it always rounds {way}, not to the nearest value"
                return Finding(FailureKind.BIASED, f"{name} {text}")
        return None

    def _drops_input_bits(self, trial: Trial, usual: Outcome) -> Finding | None:
        if trial.oracle.unit > SINGLE or not has_long_sums(trial.oracle):
            return None
        request = trial.request._replace(**next(settings_for(self.runner, 0, 1)))
        place = rounding.ignored_low_bits(trial.oracle, trial.is_unmoved(request, usual))
        text = f"it loses precision: it rounds argument {place}, whose last 12 bits change nothing"
        return None if place is None else Finding(FailureKind.PRECISION, text)


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any] | Reference,
    cases: Iterable[Any],
    *,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    device: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    strided: bool = False,
    deterministic: bool = False,
    runs: int = len(SETTINGS),
    isolate: bool = True,
    timeout: float = 60,
) -> Report:
    """Run a kernel on guarded memory, and hold it to a float64 reference within derived bounds.

    A case is a tuple of arguments: `tensor(...)` is filled, an array is copied, and anything else
    is passed as it is. A kernel returns its results, or writes them to a parameter named `out`.

    atol, rtol: a tolerance to use in place of the derived one.
    device: hand the kernel torch tensors there.
    out_dtype: the results' type, or a tuple of them; by default the first float argument's.
    precision: the type that the kernel computes in; by default its first float argument's.
    strided: the kernel takes any strides.
    deterministic: the same values must give the same bits.
    runs: how many calls each case's first fill gets, each with other alignment and poison.
    isolate: run the kernel in a child process, where a call may take `timeout` seconds.
    """
    if not callable(kernel):
        raise TypeError(f"kernel must be callable, got {type(kernel).__name__}")
    options = Options(
        seed,
        atol,
        rtol,
        device,
        out_dtype,
        precision,
        strided,
        deterministic,
        runs,
        isolate,
        timeout,
    )
    shared = reference if isinstance(reference, Reference) else Reference(reference)
    listed = as_cases(cases)
    names = name_of(kernel, "kernel"), name_of(shared.function, "reference")
    with quietly():
        runner = Runner({"kernel": kernel}, extras_of(listed), isolate, timeout)

        def run(options: Options) -> Report:
            call = f"check_kernel({names[0]}, {names[1]}, {{cases}}, {options})"
            return search(KernelExaminer(kernel, shared, runner, options), listed, call)

        return on_arrays_or_tensors(run, options)
