"""Cases, fills, options, shrinking and replay."""

import numpy as np
import pytest

from surekern import testing
from surekern.testing import Case, check_gradient, check_kernel, each_case, inout, sweep, tensor


def double(x):
    return 2 * x


def seen_by_kernel(*case, **options):
    seen = []

    def spy(*arguments):
        seen.append([a.copy("K") if isinstance(a, np.ndarray) else a for a in arguments])
        return arguments[0].copy()

    check_kernel(spy, lambda x, *_: x, [case], isolate=False, **options).raise_if_failed()
    return seen


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "int64"])
@pytest.mark.parametrize(
    ("low", "high"), [(0.1, 7.7), (-99.9, -3.3), (None, -0.7), (0.3, None), (0, 1), (-1e3, 1e4)]
)
def test_no_fill_leaves_its_range(dtype, low, high):
    values = np.array([x for (x,) in seen_by_kernel(tensor(500, dtype, low, high))], np.float64)
    assert np.isfinite(values).all()
    assert low is None or values.min() >= low
    assert high is None or values.max() <= high
    assert len(np.unique(values, axis=0)) > 4


def test_arrays_are_copied_and_the_rest_is_passed_as_it_is():
    given, marker = np.arange(6.0).reshape(2, 3).T, object()
    for x, y, other, none in seen_by_kernel(given, tensor((2, 3, 4), order="F"), marker, None):
        assert (x == given).all()
        assert x.flags.f_contiguous
        assert y.flags.f_contiguous
        assert (other, none) == (marker, None)


def test_the_reference_gets_float64_and_out_follows_the_first_float():
    def reference(count, x):
        assert (count.dtype, x.dtype) == (np.int16, np.float64)
        return x * 2, x.argmax(), None

    def kernel(out, count, x):
        assert (out[0].dtype, out[1].dtype, out[2]) == (np.float16, np.int64, None)
        out[0][:], out[1][...] = x * 2, x.argmax()

    check_kernel(kernel, reference, [(tensor(3, "int16"), tensor(9, "float16"))]).raise_if_failed()


def test_a_narrower_result_can_be_asked_for():
    def narrow(x, out):
        assert out.dtype == np.float16
        out[:] = x

    assert check_kernel(narrow, lambda x: x, [(tensor(500),)], out_dtype="float16").ok
    assert check_kernel(narrow, lambda x: x.astype(np.float16), [(tensor(500),)]).ok


def test_a_reference_may_return_what_the_kernel_updates():
    def update(x, y):
        y += x

    case = tensor(9), inout(tensor(9))
    assert check_kernel(update, lambda x, y: x + y, [case]).ok
    assert not check_kernel(update, lambda x, y: x - y, [case]).ok


def test_indices_stay_below_a_high_that_the_reference_refuses():
    report = check_kernel(np.take, lambda x, at: x[at], [(tensor(5), tensor(99, "int64", 0, 5))])
    assert report.ok
    assert "kept below it" in report.notes[0]


def test_sweeps_are_shared_by_name():
    n = sweep("n", 4)
    seen = seen_by_kernel(tensor(("n", 2)), tensor(2 * n + 1), n)
    assert {len(x) for x, _, _ in seen} == {1, 2, 3, 4, 5, 7, 8, 9, 14, 16, 19}
    assert all(len(y) == 2 * len(x) + 1 == 2 * size + 1 for x, y, size in seen)


def test_many_sweeps_meet_every_size_without_every_combination():
    expanded = Case((tensor(("a", "b", "c")),)).expanded()
    assert len(expanded) < 60
    assert all(len({case.sizes[name] for case in expanded}) == 19 for name in "abc")


def skips_beyond_ten(x):
    return 2 * x * (np.arange(len(x)) < 10)


def slope_skips_beyond_ten(dy, x):
    return skips_beyond_ten(dy)


@pytest.mark.parametrize(("size", "smallest"), [(sweep("n", 5), 11), (1003, 11)])
@pytest.mark.slow
def test_a_failure_is_shrunk_and_replays(size, smallest):
    cases = [(tensor(4),), (tensor(size, low=-2),)]
    for report in (
        check_kernel(skips_beyond_ten, double, cases, seed=7),
        check_gradient(double, slope_skips_beyond_ten, cases, seed=7),
    ):
        (failure,) = report.failures
        assert f'[(tensor(({smallest},), "float32", low=-2),)], seed=7)' in failure.replay
        (again,) = eval(failure.replay, globals() | vars(testing)).failures
        assert again.kind == failure.kind
        assert "(10,)" in again.message
        with pytest.raises(AssertionError, match="Replay: check_"):
            report.raise_if_failed()


def test_the_seed_decides_the_values():
    first, again, other = (seen_by_kernel(tensor(5), seed=seed)[0][0] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


def test_a_stated_tolerance_replaces_the_derived_one():
    def rough(x):
        return x * np.float32(2.002)

    cases = [(tensor(100),)]
    assert not check_kernel(rough, double, cases).ok
    assert check_kernel(rough, double, cases, rtol=2e-3).ok
    assert check_kernel(rough, double, cases, atol=1e-2).ok
    assert not check_kernel(rough, double, cases, rtol=5e-4).ok
    assert not check_kernel(lambda x: x * np.float32(1 / 3), lambda x: x / 3, cases, atol=0).ok


def test_a_gradient_takes_a_stated_tolerance_and_notes_what_was_not_given():
    def rough(dy, a, b):
        return 1.01 * dy * b, None

    cases = [(tensor(50), tensor(50))]
    assert not check_gradient(np.multiply, rough, cases).ok
    report = check_gradient(np.multiply, rough, cases, rtol=0.01)
    assert report.ok
    assert "argument 1 was not given" in report.notes[0]


def test_an_excused_fill_is_noted():
    def unshifted(x):
        return np.exp(x) / np.exp(x).sum()

    report = check_kernel(unshifted, unshifted, [(tensor(50),)])
    assert report.ok
    assert "'large values' is beyond the reference" in report.notes[0]


def test_the_same_bits_can_be_required():
    def shuffled(x):
        return np.cumsum(np.random.default_rng().permutation(x))[-1]

    cases = [(tensor(1000),)]
    assert check_kernel(shuffled, np.sum, cases).ok
    assert check_kernel(shuffled, np.sum, cases, deterministic=True).failures[0].kind == "varies"


def test_a_shared_reference_is_called_once_for_each_fill():
    calls = []
    shared = testing.Reference(lambda x: calls.append(0) or 2 * x, remember=True)
    assert check_kernel(double, shared, [(tensor((4, 5)),)]).ok
    first = len(calls)
    assert check_kernel(lambda x: x + x, shared, [(tensor((4, 5), order="F"),)]).ok
    assert len(calls) - first <= 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tensor(-1), ValueError, "shape"),
        (lambda: tensor(3, "text"), TypeError, "dtype"),
        (lambda: tensor(3, "int8", 0.2, 0.8), ValueError, "low and high"),
        (lambda: tensor((3, 3), order=(0, 0)), ValueError, "order"),
        (lambda: sweep("n", 0), ValueError, "tile"),
        (lambda: sweep(3), TypeError, "name"),
        (lambda: tensor(3, "float16", 1.0001, 1.0002), ValueError, "low and high"),
        (lambda: check_kernel(double, double, [], timeout=None), TypeError, "timeout"),
        (lambda: check_kernel(double, double, [], out_dtype="x"), TypeError, "out_dtype"),
        (
            lambda: check_kernel(abs, np.random.default_rng().normal, [tensor(3)]),
            ValueError,
            "each call",
        ),
        (lambda: inout(3), TypeError, "argument"),
        (lambda: check_kernel(double, double, (tensor(3),)), TypeError, "cases"),
        (lambda: check_kernel(double, double, [], seed=-1), ValueError, "seed"),
        (lambda: check_kernel(double, lambda x: x[5], [tensor(3)]), ValueError, "reference raised"),
        (
            lambda: check_kernel(double, double, [Case((tensor(3),), fills=("odd",))]),
            ValueError,
            "fills",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_case([(tensor(sweep("n", sizes=[2, 9]), "float16"),), Case((tensor(3),), "named")])
def test_cases_become_test_ids(case, request):
    assert request.node.callspec.id in ("float16[2]-n=2", "float16[9]-n=9", "named")
    check_kernel(lambda x: x + x, double, [case]).raise_if_failed()
