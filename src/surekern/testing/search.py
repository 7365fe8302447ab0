"""Going through the cases, and shrinking those that fail."""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from surekern.testing.cases import Case, Tensor, is_literal
from surekern.testing.options import Options
from surekern.testing.reference import BadReference
from surekern.testing.report import Failure, FailureKind, Finding, Report
from surekern.testing.worker import Runner

_MOST_FAILURES = 5
_SHRINKING_SECONDS = 10

_NOT_ISOLATED = (
    "the kernel ran in this process, so protected pages and the timeout did not apply "
    "(isolate=False, or it cannot be pickled)"
)
_HIGH_LEFT_OUT = "the reference raised on integers up to `high`, so they were kept below it"
_WRONG_TYPE_EXCEPTIONS = "TypeError", "AttributeError"


class Examiner(Protocol):
    runner: Runner

    @property
    def could_fail(self) -> bool:
        """Some case had a signal above its bound."""

    @property
    def notes(self) -> list[str]: ...

    def examine(self, case: Case, fill: str | None = None) -> Finding | None: ...


def name_of(function: Any, otherwise: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else otherwise


def extras_of(cases: list[Case]) -> list[Any]:
    """Return the arguments that must travel with the kernel, as plain pickle may not take them."""
    return [
        argument
        for case in cases
        for argument in case.arguments
        if not isinstance(argument, Tensor) and not is_literal(argument)
    ]


def _along_sweeps(
    fails: Callable[[Case], bool], declared: Case, failing: Case, survey: bool
) -> tuple[Case, list[str]]:
    """Lower each sweep to its least failing size. With `survey`, say how every size fares."""
    lines = []
    for name, sizes in declared.sweeps.items():
        verdicts = {failing.sizes[name]: True}
        for size in sizes:
            if size not in verdicts and (survey or size < min(k for k in verdicts if verdicts[k])):
                verdicts[size] = fails(declared.at(failing.sizes | {name: size}))
        bad, good = ([k for k in sorted(verdicts) if verdicts[k] == v] for v in (True, False))
        if good:
            listed = [", ".join(map(str, each)) for each in (bad, good)]
            lines.append(f"It fails for {name} = {listed[0]} and passes for {name} = {listed[1]}.")
        failing = declared.at(failing.sizes | {name: bad[0]})
    return failing, lines


def _resized(case: Case, old: int, new: int) -> Case:
    def each(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return replace(argument, shape=tuple(new if n == old else n for n in argument.shape))

    return replace(case, arguments=tuple(map(each, case.arguments)), name="")


def _smaller(size: int) -> list[int]:
    """Return halvings, and sizes with the same tail. A kernel may need its multiple of 16."""
    powers, factor = range(size.bit_length()), min(size & -size, 16)
    sizes = {n for k in powers for n in (size % 2**k or 2**k, size >> k)}
    return sorted(n for n in sizes if n < size and n % factor == 0)


def _by_halving(fails: Callable[[Case], bool], failing: Case) -> Case:
    """Shrink fixed shapes, taking equal sizes for one dimension."""
    if failing.out or any(spec.given is not None for spec in failing.tensors.values()):
        return failing
    for size in sorted({n for spec in failing.tensors.values() for n in spec.shape}):
        smaller = (_resized(failing, size, new) for new in _smaller(size))
        failing = next(filter(fails, smaller), failing)
    return failing


def _shrunk(
    examiner: Examiner, declared: Case, failing: Case, finding: Finding
) -> tuple[Case, list[str]]:
    deadline, late = time.monotonic() + _SHRINKING_SECONDS, False

    def fails(case: Case) -> bool:
        nonlocal late
        if late := time.monotonic() > deadline:
            return False
        try:
            found = examiner.examine(case, finding.fill)
        except BadReference:
            return False
        if found and found.kind == FailureKind.HANG:
            return False
        # A size that the user did not name may break a precondition, and fail for that alone.
        return found is not None and (bool(declared.sweeps) or found.kind == finding.kind)

    if finding.kind == FailureKind.HANG:
        return failing, []
    if declared.sweeps:
        smallest, lines = _along_sweeps(
            fails, declared, failing, survey=finding.kind != FailureKind.CRASH
        )
        return smallest, [] if late else lines
    if examiner.runner.isolated and finding.kind not in (FailureKind.CRASH, FailureKind.EXCEPTION):
        return _by_halving(fails, failing), []
    return failing, []


def _source(case: Case, number: int) -> str:
    """Return code for a case or, if it holds arrays or objects, for the one it came from."""
    if case.out is None and all(
        each.given is None if isinstance(each, Tensor) else is_literal(each)
        for each in case.arguments
    ):
        return repr(case.arguments)
    return f"cases[{number}]"


def _below_high(case: Case) -> Case | None:
    """Return the case with `high` left out of its integers' ranges, as NumPy's habit is."""
    lowered = {
        place: replace(spec, high=spec.high - 1)
        for place, spec in case.tensors.items()
        if spec.dtype.kind in "iu" and spec.high is not None and spec.high - 1 >= (spec.low or 0)
    }
    arguments = tuple(lowered.get(place, each) for place, each in enumerate(case.arguments))
    return replace(case, arguments=arguments) if lowered else None


def _failures(
    examiner: Examiner, cases: list[Case], call: str, ran: list[Case], notes: list[str]
) -> Iterator[Failure]:
    for number, declared in enumerate(cases):
        for case in declared.expanded():
            try:
                finding = examiner.examine(case)
            except BadReference:
                if not (narrowed := _below_high(case)):
                    raise
                declared, case = _below_high(declared) or declared, narrowed
                finding = examiner.examine(case)
                notes.append(_HIGH_LEFT_OUT)
            ran.append(case)
            if finding:
                smallest, lines = _shrunk(examiner, declared, case, finding)
                if str(smallest) != str(case):
                    lines.append(f"The smallest failing case is {smallest}.")
                yield Failure(
                    finding.kind,
                    str(case),
                    "\n  ".join([f"{finding.message}.", *lines]),
                    finding.fill,
                    call.format(cases=f"[{_source(smallest, number)}]"),
                    smallest,
                    finding.error_map,
                    finding.exception_name,
                )
                break


def search(examiner: Examiner, cases: list[Case], call: str) -> Report:
    """Examine each case. `call` is the code of this check, with {cases} in place of them."""
    failures: list[Failure] = []
    ran: list[Case] = []
    notes = [] if examiner.runner.isolated else [_NOT_ISOLATED]
    for failure in _failures(examiner, cases, call, ran, notes):
        failures.append(failure)
        if failure.kind == FailureKind.HANG or len(failures) == _MOST_FAILURES:
            break
    if failures:
        examiner.runner.mark_as_wrong()
    else:
        notes += examiner.notes
    notes += examiner.runner.notes
    if not failures and not examiner.could_fail:
        why = (
            "the results are empty or constant, or their bound is above the signal"
            if cases
            else "there are no cases"
        )
        failures.append(Failure(FailureKind.CANNOT_FAIL, "", f"this test cannot fail: {why}."))
    return Report(len(ran), failures, list(dict.fromkeys(notes)))


def on_arrays_or_tensors(run: Callable[[Options], Report], options: Options) -> Report:
    """Run a check, and again on tensors if the kernel refused NumPy arrays."""

    def refused(report: Report) -> bool:
        return any(failure.exception_name in _WRONG_TYPE_EXCEPTIONS for failure in report.failures)

    report = run(options)
    if options.device is not None or "torch" not in sys.modules or not refused(report):
        return report
    again = run(replace(options, device="cpu"))
    return report if any(f.kind == FailureKind.EXCEPTION for f in again.failures) else again
