"""Results worked out independently, on every kind of kernel."""

from importlib.util import find_spec

import numpy as np
import pytest

import surekern
from surekern import LinearChainCRF

X = np.array([[[1, 0], [0, 2], [0.5, 0]]])
W = np.array([[0.5, -1], [0, 0.25]])
FAR_APART = np.array([[0, -400], [-400, 0]], np.float32)


@pytest.fixture(autouse=True, params=["cpu", "reference", "torch"])
def target(request):
    if request.param == "torch" and not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    with surekern.force_kernel(request.param):
        yield


@pytest.fixture(params=[1, 32], ids=["alone", "in-a-wide-batch"])
def wide(request):
    """Repeat a batch of one, which moves its sequences into the vector lanes."""
    return lambda array: np.repeat(array, request.param, axis=0)


def close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(
        actual, np.broadcast_to(expected, np.shape(actual)), rtol=0, atol=tolerance
    )


def test_loss_and_gradient(wide):
    crf, x, tags = LinearChainCRF(W), wide(X), wide([[0, 1, 0]])
    close(crf.log_partition(x), 4.195889)
    close(crf.loss(x, tags), 1.695889)
    result = crf.loss_and_grad(x, tags)
    close(result.loss, 1.695889)
    close(result.transitions / len(x), [[0.432628, -0.643339], [-0.534558, 0.745269]])
    close(result.start, result.emissions[:, 0].sum(axis=0))
    close(result.end, result.emissions[:, -1].sum(axis=0))


def test_best_path_and_marginals(wide):
    best = LinearChainCRF(W).decode(wide(X))
    close(best.tags, [1, 1, 0])
    close(best.score, 2.75)
    close(np.exp(best.log_prob), 0.235537)
    close(LinearChainCRF(W).marginals(wide(X))[..., 1], [0.465442, 0.745269, 0.356661])


def test_n_best_stops_when_paths_run_out(wide):
    for paths in LinearChainCRF(W).n_best(wide(X), 10):
        assert [path.score for path in paths] == [2.75, 2.5, 2.5, 2.5, 2.25, 1, 0.5, -1]
        assert len({tuple(path.tags) for path in paths}) == 8
        close(sum(np.exp(path.log_prob) for path in paths), 1)


def test_masked_first_step(wide):
    crf, mask = LinearChainCRF(W), wide([[0, 1, 1]])
    close(crf.loss(wide(X), wide([[99, 1, 0]]), mask=mask), 0.709084)
    close(crf.decode(wide(X), mask=mask).tags, [-1, 1, 0])


def test_nan_in_a_hole(wide):
    crf, x, mask = LinearChainCRF(W), wide(X), wide([[1, 0, 1]])
    x[:, 1] = np.nan
    result = crf.loss_and_grad(x, wide([[0, -7, 0]]), mask=mask)
    close(result.loss, 0.426730)
    close(result.emissions[:, 1], 0, 0)
    close(crf.decode(x, mask=mask).tags, [0, -1, 0])


def test_unknown_labels(wide):
    close(LinearChainCRF(W).loss(wide(X), wide([[0, -100, 0]])), 1.002742)
    result = LinearChainCRF(W).loss_and_grad(wide(X), wide([[-100] * 3]))
    for each in result:
        close(each, 0, 1e-13)


def test_a_hole_joins_its_neighbours(wide):
    crf, x = LinearChainCRF([[0, 0], [0, 5]]), wide([[[3.0, 0], [0, 0], [0, 0]]])
    close(crf.loss(x, wide([[0, 1, 1]]), mask=wide([[1, 0, 1]])), 2.244833)


def test_constraints_are_absolute(wide):
    crf = LinearChainCRF(
        np.zeros((3, 3)), constraints=surekern.tagging_constraints(["O", "B", "I"], "BIO")
    )
    x = wide([[[2.0, 1, 0], [0, 0, 3]]])
    close(crf.decode(x).tags, [1, 2])
    close(crf.log_partition(x), 4.314989)
    close(crf.marginals(x)[:, 0, 2], 0, 0)
    x[:, 1, 2] = 1e6
    for dtype in np.float32, np.float64:
        close(crf.decode(x.astype(dtype)).tags, [1, 2])
        close(crf.marginals(x.astype(dtype)), [[0, 1, 0], [0, 0, 1]])


def test_scores_far_apart(wide):
    x = wide(np.array([[[0, -200], [-200, 0]]], np.float32))
    close(LinearChainCRF(FAR_APART).log_partition(x), -199.306853, 1e-5)


@pytest.mark.slow
def test_float16_is_computed_in_float32(wide):
    x = wide(np.full((1, 512, 2), 200, np.float16))
    loss = LinearChainCRF(np.zeros((2, 2), np.float16)).loss(x, np.zeros(x.shape[:2], int))
    assert loss.dtype == np.float32
    close(loss, 354.891, 5e-4)


def test_packed_parameters_and_emissions():
    crf = LinearChainCRF.from_packed([[0.1, -0.2], [0.3, 0], [0.5, -0.5], [-1, 1]])
    x = np.array([[1, 0], [0, 0.5], [0.2, 0.1]])
    close(crf.loss(x, [0, 1, 1], offsets=[0, 3]), 1.535294)
    close(crf.decode(x, offsets=[0, 3]).tags, [0, 0, 0])


@pytest.mark.parametrize(("dtype", "stretch"), [(np.float32, 1), (np.float64, 1), (np.float64, 10)])
def test_a_lost_state_that_later_wins(wide, dtype, stretch):
    crf, x = (
        LinearChainCRF(FAR_APART * stretch),
        wide(np.array([[[0, -120]] + [[-10, 0]] * 20], dtype) * stretch),
    )
    close(crf.log_partition(x), -120 * stretch)
    close(crf.marginals(x), [0, 1])


def test_a_winner_that_each_direction_loses(wide):
    crf = LinearChainCRF(FAR_APART)
    x = wide(np.array([[[0, -120]] + [[-10, 0]] * 30 + [[0, -120]]], np.float32))
    close(crf.log_partition(x), -240)
    close(crf.loss_and_grad(x, np.zeros(x.shape[:2], int)).emissions, [-1, 1])


@pytest.mark.parametrize(
    ("transitions", "start", "x", "path"),
    [
        (np.zeros((3, 3)), [0, 0, -np.inf], [[0, 5, 1e9]], [1]),
        (np.zeros((3, 3)), [0, 0, -np.inf], [[1, 1.02, 1e6], [0, -1, -2]], [1, 0]),
        (np.zeros((2, 2)), [0, 0], [[-1e9, -1e9], [0, 1]], [0, 1]),
        (
            [[0, 5, -1e9], [0, 5, 0], [0, 0, 0]],
            [0, -np.inf, -np.inf],
            [[0, 0, 0], [-1e9, -1e9, 0]],
            [0, 1],
        ),
        ([[0, 0, 0], [0, 0, 0], [-np.inf] * 3], [0, 0, 0], [[0, 1, 1e9], [0, 1, 0]], [1, 1]),
        (W, [-1e9, -1e9], X[0], [1, 1, 0]),
    ],
)
def test_huge_scores_do_not_swamp_the_choice_of_path(wide, transitions, start, x, path):
    crf, x = LinearChainCRF(transitions, start), wide(np.array([x], np.float32))
    close(crf.decode(x).tags, path)
    close(crf.n_best(x, 2)[0][0].tags, path)


@pytest.mark.parametrize("value", [-1e9, -1e15, np.finfo(np.float32).min, 1e30])
def test_a_step_of_equal_scores_is_the_same_at_any_size(wide, value):
    crf, zero, huge = LinearChainCRF(W), wide(X.astype(np.float32)), wide(X.astype(np.float32))
    zero[:, 1], huge[:, 1] = 0, value
    close(crf.loss(huge, wide([[0, 1, 0]])), 2.661918)

    def results(x):
        gradients = crf.loss_and_grad(x, wide([[0, -100, 1]]))
        return *gradients, crf.marginals(x), sorted(p.log_prob for p in crf.n_best(x, 8)[0])

    for actual, expected in zip(results(huge), results(zero), strict=True):
        close(actual, expected, 1e-5)


def test_n_best_keeps_paths_whose_scores_overflow_float32():
    lowest = float(np.finfo(np.float32).min)
    (paths,) = LinearChainCRF(np.zeros((2, 2)), [0, lowest]).n_best(
        np.array([[[0, lowest]]], np.float32), 2
    )
    assert [path.score for path in paths] == [0, 2 * lowest]


def test_ties_go_to_the_lowest_last_tag_then_predecessor(wide):
    crf, x = LinearChainCRF([[0, 1], [1, 0]]), wide(np.zeros((1, 4, 2)))
    close(crf.decode(x).tags, [1, 0, 1, 0])
    close(LinearChainCRF(np.zeros((2, 2))).decode(x).tags, 0)


def test_an_empty_row(wide):
    crf, mask = LinearChainCRF(W, [1, 2], [3, 4]), wide([[0, 0, 0]])
    for each in crf.loss_and_grad(wide(X), wide([[5, 5, 5]]), mask=mask):
        close(each, 0, 0)
    best = crf.decode(wide(X), mask=mask)
    close(best.tags, -1)
    close([best.score, best.log_prob], 0, 0)
    assert all(len(paths) == 1 for paths in crf.n_best(wide(X), 3, mask=mask))
