"""Judge the collection with the checker and with the usual tools, and print the docs' table.

python tests/score_collection.py [SEEDS]
"""

import multiprocessing
import re
import sys
import warnings

import numpy as np
import torch
from support.collection import ENTRIES

from surekern.testing.cases import as_cases
from surekern.testing.fills import NORMAL, draw
from surekern.testing.numbers import as_array, as_results, as_tensor, is_inexact, widened

_SECONDS = 120


def is_judged_well(entry, seed):
    report = entry.check(seed)
    return (
        report.ok
        if entry.message is None
        else bool(re.search(entry.message, str(report), re.S | re.I))
    )


def _arguments(entry):
    for declared in as_cases(entry.cases):
        for case in declared.expanded():
            yield case, draw(case, NORMAL, 0)


def _compared(entry, close):
    """Call the kernel as a usual test does: once, on fresh arrays, against a float64 reference."""
    for case, values in _arguments(entry):
        ours, theirs = list(values), list(values)
        for place, spec in case.tensors.items():
            axes = spec.order or range(len(spec.shape))
            ours[place] = values[place].transpose(axes).copy().transpose(np.argsort(axes))
            theirs[place] = widened(values[place])
        expected = as_results(entry.against(*theirs))
        if "out" in getattr(entry.function, "py_func", entry.function).__code__.co_varnames:
            actual = [np.zeros(expected[0].shape, ours[0].dtype)]
            entry.function(*ours, out=actual[0])
        else:
            actual = as_results(entry.function(*ours))
        updated = [place for place, spec in case.tensors.items() if spec.updated]
        pairs = zip(
            actual + [ours[i] for i in updated],
            expected + [theirs[i] for i in updated],
            strict=True,
        )
        for got, wanted in pairs:
            close(got, wanted.astype(got.dtype))


def _allclose(got, wanted):
    assert np.allclose(widened(got), widened(wanted))


def _assert_close(got, wanted):
    torch.testing.assert_close(as_tensor(got), as_tensor(wanted))


def _gradcheck(entry, fast_mode=False):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.arrays = [as_array(each).copy() for each in tensors]
            return as_tensor(np.array(entry.against(*ctx.arrays)))

        @staticmethod
        def backward(ctx, dy):
            dy, arrays = as_array(dy).copy(), ctx.arrays
            if "add_to" in entry.function.__code__.co_varnames:
                found = [np.zeros_like(each) for each in arrays]
                entry.function(dy, *arrays, add_to=found if len(found) > 1 else found[0])
            else:
                found = as_results(entry.function(dy, *arrays))
            return tuple(
                as_tensor(gradient.astype(like.dtype))
                if gradient is not None and is_inexact(like.dtype)
                else None
                for gradient, like in zip(found, arrays, strict=True)
            )

    for _, values in _arguments(entry):
        tensors = [as_tensor(v.copy()).requires_grad_(is_inexact(v.dtype)) for v in values]
        # Beyond this its two Jacobians need gigabytes.
        assert fast_mode or max(each.size for each in values) <= 10_000
        assert torch.autograd.gradcheck(Function.apply, tensors, fast_mode=fast_mode)


def _gradcheck_in_float64(entry):
    def wide(argument):
        if isinstance(argument, np.ndarray):
            return widened(argument)
        kind = {"c": "complex128", "i": "int64"}.get(argument.dtype.kind, "float64")
        return type(argument)(argument.shape, np.dtype(kind), argument.low, argument.high)

    _gradcheck(entry._replace(cases=[tuple(map(wide, c)) for c in entry.cases]), fast_mode=True)


TOOLS = {
    "`numpy.allclose`": (False, lambda entry: _compared(entry, _allclose)),
    "`torch.testing.assert_close`": (False, lambda entry: _compared(entry, _assert_close)),
    "`torch.autograd.gradcheck`": (True, _gradcheck),
    "the same on float64 inputs, `fast_mode=True`": (True, _gradcheck_in_float64),
}


def _passes(tool, entry):
    """A crash or a hang counts as the tool's catch."""

    def run():
        sys.stderr = None
        tool(entry)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(entry.options.get("timeout", _SECONDS))
    process.kill()
    process.join()
    return process.exitcode == 0


def _row(name, verdicts):
    cells = []
    for is_gradient in False, True:
        for is_wrong in True, False:
            kind = is_gradient, is_wrong
            some = [good for e, good in verdicts if (e.is_gradient, bool(e.message)) == kind]
            cells.append(f"{sum(some)} of {len(some)}" if some else "")
    return f"| {name} | {' | '.join(cells)} |"


def main(seeds):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Its first call imports for seconds, which each forked process would repeat.
    _assert_close(np.ones(1), np.ones(1))
    for name, (for_gradients, tool) in TOOLS.items():
        entries = [entry for entry in ENTRIES if entry.is_gradient == for_gradients]
        print(_row(name, [(e, _passes(tool, e) == (e.message is None)) for e in entries]))
    verdicts = [(e, all(is_judged_well(e, seed) for seed in range(seeds))) for e in ENTRIES]
    print(_row("`surekern.testing`", verdicts))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
