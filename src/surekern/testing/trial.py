"""Running a kernel on one fill of one case, and judging what it gave."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from surekern.testing import diagnosis, probes
from surekern.testing.bounds import survives
from surekern.testing.calls import Outcome, Request
from surekern.testing.cases import Case
from surekern.testing.comparison import Stated, compare, could_fail, fits
from surekern.testing.fills import NORMAL, draw, generator
from surekern.testing.numbers import Array, is_inexact
from surekern.testing.options import Options
from surekern.testing.oracle import Oracle
from surekern.testing.outputs import output_for, wrong_dtype
from surekern.testing.reference import Answer, returns_updates
from surekern.testing.report import FailureKind, Finding
from surekern.testing.requests import buffer_for, handed_arguments, with_gaps
from surekern.testing.worker import Runner


class KernelOutput(NamedTuple):
    name: str
    oracle_index: int
    values: Any
    is_result: bool
    """Otherwise it is an argument that the kernel updates."""


class Trial:
    def __init__(
        self,
        runner: Runner,
        role: str,
        takes_out: bool,
        options: Options,
        case: Case,
        oracle: Oracle,
        answer: Answer,
    ) -> None:
        """`answer` is the reference's on the normal fill. A shared oracle has a case of its own."""
        self._run, self._options, self._case = runner, options, case
        self.oracle, self._answer = oracle, answer
        self._stated = Stated(options.atol or 0, options.rtol or 0) if options.is_stated else None
        device = options.device_for(case)
        arguments = handed_arguments(case, oracle.values, runner, device)
        keywords = {"out": self._outputs(device)} if takes_out and answer.results else {}
        self.request = Request(role, arguments, keywords, device)

    def _outputs(self, device: str | None) -> Any:
        if self._case.out is not None:
            return [buffer_for(spec, None, device) if spec else None for spec in self._case.out]
        expected = self.oracle.expected[: len(self._answer.results)]
        outputs = [output_for(self._case, self._options, *each) for each in enumerate(expected)]
        return outputs if self._answer.several else outputs[0]

    def with_gaps(self, transposed: bool) -> Request:
        keywords = {key: with_gaps(each, transposed) for key, each in self.request.keywords.items()}
        arguments = with_gaps(self.request.arguments, transposed)
        return self.request._replace(arguments=arguments, keywords=keywords)

    def list_outputs(self, outcome: Outcome) -> list[KernelOutput]:
        """Return the results and updated arguments for which the oracle has expected values."""
        case, count = self._case, len(self._answer.results)
        outputs = [
            KernelOutput(f"output {i}", i, values, is_result=True)
            for i, values in enumerate(outcome.results[:count])
        ]
        if case.out is None and returns_updates(case, self.oracle.base.values, self._answer):
            count = 0
        arg_indices = [i for i, spec in case.tensors.items() if spec.updated]
        for i, (arg_index, values) in enumerate(zip(arg_indices, outcome.updated, strict=True)):
            outputs.append(
                KernelOutput(f"argument {arg_index}", count + i, values, is_result=False)
            )
        return [out for out in outputs if self.oracle.expected[out.oracle_index] is not None]

    def judged(self, outcome: Outcome) -> Finding | None:
        if outcome.fault:
            return outcome.fault
        got, wanted = len(outcome.results), len(self._answer.results)
        if got != wanted and not (outcome.updated and 0 in (got, wanted)):
            return Finding(FailureKind.SHAPE, f"the number of its results is {got}, not {wanted}")
        for name, index, actual, is_result in self.list_outputs(outcome):
            if actual is None:
                return Finding(FailureKind.SHAPE, f"{name} is None")
            is_returned = self.oracle.fill is NORMAL and is_result
            if is_returned and (
                text := wrong_dtype(self.oracle, self._options, index, actual.dtype)
            ):
                return Finding(FailureKind.DTYPE, f"{name} {text}")
            if found := compare(self.oracle, index, actual, self._stated):
                return Finding(found.kind, f"{name} {found.text}", error_map=found.error_map)
        return None

    def is_excused(self, outcome: Outcome, usual: Outcome) -> bool:
        """Say whether an extreme fill asks too much. `usual` shows the results' types."""
        if not self.oracle.fill.extreme or (
            outcome.fault and outcome.fault.kind != FailureKind.EXCEPTION
        ):
            return False
        held = all(
            fits(self.oracle.expected[i], like) for _, i, like, _ in self.list_outputs(usual)
        )
        return not (held and survives(self.oracle))

    def explained(self, finding: Finding, request: Request, outcome: Outcome) -> Finding:
        found, fill = None, self.oracle.fill
        if finding.kind not in (FailureKind.SHAPE, FailureKind.DTYPE, FailureKind.BIASED):
            found = diagnosis.cause(self._run, lambda o: not self.judged(o), request, outcome)
        is_plainly_wrong = not found and finding.kind == FailureKind.WRONG and not fill.extreme
        if is_plainly_wrong and (unread := " and ".join(self._unread(request, outcome))):
            how = "so it ignores or overwrites them, or gives a stale, remembered answer"
            found = FailureKind.REMEMBERS, f"fresh values for {unread} change nothing, {how}"
        return diagnosis.explained(finding, found or diagnosis.by_fill(finding, fill))

    def is_unmoved(self, request: Request, outcome: Outcome) -> Callable[[int, Array], bool]:
        """Return a test of whether other values for one argument give this outcome too."""

        def test(place: int, values: Array) -> bool:
            arguments = list(request.arguments)
            arguments[place] = arguments[place]._replace(values=values)
            return diagnosis.alike(outcome, self._run(request._replace(arguments=arguments)))

        return test

    def _unread(self, request: Request, outcome: Outcome) -> Iterable[str]:
        """Name the arguments that move the reference's results, and not the kernel's."""
        oracle = self.oracle
        fresh = draw(self._case, NORMAL, oracle.seed, 1)
        for place in probes.float_places(self._case):
            values = [*oracle.values[:place], fresh[place], *oracle.values[place + 1 :]]
            matters = any(each.any() for each in oracle.distances(oracle.evaluate(values)))
            if matters and self.is_unmoved(request, outcome)(place, fresh[place]):
                yield f"argument {place}"

    def _other_results(self) -> list[Any]:
        case, oracle = self._case, self.oracle
        if not case.tensors:
            return [np.zeros_like(each) for each in oracle.magnitudes]
        if oracle.fill is not NORMAL:
            return oracle.base.expected
        values = draw(case, NORMAL, oracle.seed, 1)
        if oracle.is_given:
            values = probes.jittered(case, values, generator(case, oracle.seed, "other"), 0.25)
            for place, spec in case.tensors.items():
                if spec.given is not None and not is_inexact(spec.dtype):
                    values[place] = (spec.given // 2).astype(spec.dtype)
        return oracle.evaluate(values) or [None] * len(oracle.expected)

    def could_fail(self, outcome: Outcome) -> bool:
        if self._stated and self.oracle.fill is not NORMAL:
            return False
        other = self._other_results()
        return any(
            could_fail(self.oracle, index, actual, other[index], self._stated)
            for _, index, actual, _ in self.list_outputs(outcome)
        )
