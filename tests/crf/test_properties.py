import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.enumeration import agreeing, legal_paths, sums

import surekern
from surekern import Constraints, LinearChainCRF
from surekern.cpu.scratch import release_scratch
from surekern.ops.crf.cpu import paths as cpu_paths


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from([np.float32, np.float64]),
    shape=st.tuples(st.sampled_from([1, 2, 5, 17, 33]), st.integers(0, 4), st.integers(1, 4)),
    scales=st.tuples(*[st.sampled_from([0.1, 2, 30, 60, 300, 1e4])] * 2),
    rates=st.tuples(*[st.sampled_from([0, 0.3])] * 4),
)
def test_agrees_with_the_sum_over_all_paths(seed, dtype, shape, scales, rates):
    rng, tags = np.random.default_rng(seed), shape[2]
    masked, forbidden, ruled_out, unknown = rates
    x, packed = (
        rng.normal(0, s, size).astype(dtype)
        for s, size in zip(scales, (shape, (tags + 2, tags)), strict=True)
    )
    allowed, mask = rng.random(packed.shape) >= forbidden, rng.random(shape[:2]) >= masked
    x[rng.random(shape) < ruled_out] = -np.inf
    crf = LinearChainCRF.from_packed(packed, constraints=Constraints(allowed[2:], *allowed[:2]))
    labels, weight, every = np.full(shape[:2], 77), rng.normal(size=shape[0]).astype(dtype), []
    for b in range(shape[0]):
        paths = legal_paths(x[b, mask[b]], np.where(allowed, packed, -np.inf))
        if not paths:
            with pytest.raises(ValueError, match=f"no legal path at sequence {b}, step"):
                crf.marginals(x[: b + 1], mask=mask[: b + 1])
            mask[b], paths = False, [(0.0, ())]
        labels[b, mask[b]] = np.where(
            rng.random(mask[b].sum()) < unknown, -100, paths[rng.integers(len(paths))][1]
        )
        every.append(paths)
    x[~mask] = np.nan

    # Differences of scores are rounded, but those past 100 have no weight in a sum.
    epsilon = float(np.finfo(dtype).eps)
    unit = epsilon * (8 + 4 * min(max(scales), 100)) + 1e-14 * max(scales)

    def close(actual, expected, terms=1):
        np.testing.assert_allclose(actual, expected, rtol=2 * epsilon, atol=unit * terms)

    result = crf.loss_and_grad(x, labels, mask=mask, weight=weight)
    loss, log_z = crf.loss(x, labels, mask=mask), crf.log_partition(x, mask=mask)
    marginals, best, ranked = (
        crf.marginals(x, mask=mask),
        crf.decode(x, mask=mask),
        crf.n_best(x, 5, mask=mask),
    )
    counts, rounding = np.zeros(packed.shape), 16 * epsilon * max(scales)
    for b, paths in enumerate(every):
        on = mask[b]
        free, labelled = sums(paths, tags), sums(agreeing(paths, labels[b, on]), tags)
        close(log_z[b], free[0])
        close([loss[b], result.weight[b]], free[0] - labelled[0])
        close(result.loss[b], weight[b] * (free[0] - labelled[0]), abs(weight[b]))
        close(marginals[b, on], free[1])
        close(result.emissions[b, on], weight[b] * (free[1] - labelled[1]), abs(weight[b]))
        counts += weight[b] * (free[2] - labelled[2])
        assert loss[b] >= 0
        assert not marginals[b, ~on].any()
        assert not result.emissions[b, ~on].any()

        scores = {path: score for score, path in paths}
        found = [tuple(path.tags[on]) for path in ranked[b]]
        assert found[0] == tuple(best.tags[b, on])
        assert len(set(found)) == len(found) == min(5, len(paths))
        for expected in [scores[path] for path in found], [score for score, _ in paths[:5]]:
            np.testing.assert_allclose(
                [path.score for path in ranked[b]], expected, atol=rounding, rtol=0
            )
        close(best.log_prob[b], scores[found[0]] - free[0])
        assert (best.tags[b, ~on] == -1).all()
    close(result.packed, counts, np.abs(weight).sum())
    assert not result.packed[~allowed].any()


@given(seed=st.integers(0, 2**32), steps=st.integers(1, 5), tags=st.integers(1, 3))
def test_n_best_lists_tied_paths_in_the_decoders_order(seed, steps, tags):
    rng = np.random.default_rng(seed)
    x, packed = (
        rng.integers(0, 2, size).astype(np.float32) for size in ((steps, tags), (tags + 2, tags))
    )
    (found,) = LinearChainCRF.from_packed(packed).n_best(x[None], 10**30)
    assert [(path.score, tuple(path.tags)) for path in found] == legal_paths(x, packed)


def test_n_best_when_paths_share_few_ways():
    # Each tag can only follow itself, so the paths have nothing in common.
    x, moves = np.zeros((1, 50, 12)), np.where(np.eye(12), -np.arange(12.0), -np.inf)
    (paths,) = LinearChainCRF(moves).n_best(x, 12)
    assert [path.tags.tolist() for path in paths] == [[tag] * 50 for tag in range(12)]


def test_four_tags_to_1e_10():
    rng, offsets = np.random.default_rng(0), [0, 1, 3, 6, 16]
    x, packed, labels = rng.normal(0, 2, (16, 4)), rng.normal(0, 2, (6, 4)), rng.integers(0, 4, 16)
    loss = LinearChainCRF.from_packed(packed).loss(x, labels, offsets=offsets)
    for b, (rows, path) in enumerate(
        zip(np.split(x, offsets[1:-1]), np.split(labels, offsets[1:-1]), strict=True)
    ):
        # One axis for each step holds all 4^T scores.
        scores = packed[0] + rows[0]
        for row in rows[1:]:
            scores = scores[..., None] + packed[2:] + row
        scores = scores + packed[1]
        assert loss[b] == pytest.approx(
            np.log(np.exp(scores).sum()) - scores[tuple(path)], rel=1e-10
        )


@pytest.mark.parametrize("offsets", [[0, 1], [0, 1, 3], [0, 7, 7, 8, 41, 100]])
@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_match_finite_differences(offsets, weighted):
    rng = np.random.default_rng(1)
    x, packed, labels = (
        rng.normal(size=(offsets[-1], 10)),
        rng.normal(size=(12, 10)),
        rng.integers(0, 10, offsets[-1]),
    )
    weight = rng.uniform(0.5, 2, len(offsets) - 1) if weighted else None
    crf = LinearChainCRF.from_packed(packed)
    result = crf.loss_and_grad(x, labels, offsets=offsets, weight=weight)
    for array, gradient in [(x, result.emissions), (packed, result.packed)] + [
        (weight, result.weight)
    ] * weighted:
        for index in np.ndindex(array.shape):
            losses, value = [], array[index]
            for array[index] in value + 1e-5, value - 1e-5, value:
                losses.append(crf.loss(x, labels, offsets=offsets, weight=weight).sum())
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-5, abs=1e-7)


@pytest.mark.parametrize("sequences", [1, 16])
def test_precision_holds_on_long_sequences_with_an_offset(sequences):
    rng, steps = np.random.default_rng(2), 200_000 // sequences
    x = (rng.normal(size=(sequences, steps, 5)) + 1e4).astype(np.float32)
    crf, labels = (
        LinearChainCRF(rng.standard_normal((5, 5), np.float32)),
        rng.integers(0, 5, x.shape[:2]),
    )
    single, double = (crf.loss_and_grad(each, labels) for each in (x, x.astype(float)))
    np.testing.assert_allclose(single.loss, double.loss, rtol=2e-7)
    np.testing.assert_allclose(single.emissions, double.emissions, rtol=0, atol=1e-6)
    np.testing.assert_allclose(single.packed, double.packed, rtol=0, atol=1e-2)
    np.testing.assert_array_equal(crf.decode(x).tags, crf.decode(x.astype(float)).tags)


@pytest.mark.parametrize("sequences", [1, 32])
@pytest.mark.parametrize("scheme", ["BIO", "BIOES"])
def test_confident_models_stay_on_the_fast_path(monkeypatch, sequences, scheme):
    names = ["O"] + [f"{prefix}-{kind}" for kind in "abcd" for prefix in scheme.replace("O", "")]
    rng, tags = np.random.default_rng(3), len(names)
    crf = LinearChainCRF(
        rng.normal(0, 3, (tags, tags)), constraints=surekern.tagging_constraints(names, scheme)
    )
    labels = crf.decode(rng.normal(0, 10, (sequences, 300, tags))).tags
    x = (rng.normal(0, 3, (*labels.shape, tags)) + 100 * np.eye(tags)[labels]).astype(np.float32)
    monkeypatch.setattr(cpu_paths, "_in_float64", None)
    assert crf.loss_and_grad(x, labels).loss.max() < 1e-4
    assert crf.loss(x, np.where(rng.random(labels.shape) < 0.3, -100, labels)).max() < 1e-4


@pytest.mark.parametrize("weight", [1e-20, 65536.0, 1e30])
def test_any_weight_only_scales_the_gradient(weight):
    rng = np.random.default_rng(4)
    x, crf = (
        rng.normal(0, 15, (16, 9, 4)).astype(np.float32),
        LinearChainCRF(rng.normal(0, 15, (4, 4))),
    )
    labels = rng.integers(0, 4, x.shape[:2])
    plain, scaled = (crf.loss_and_grad(x, labels, weight=w) for w in (None, np.full(16, weight)))
    np.testing.assert_allclose(scaled.emissions / weight, plain.emissions, rtol=0, atol=1e-5)
    np.testing.assert_allclose(scaled.packed / weight, plain.packed, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 50_000, 3), (9, 2000, 9), (64, 128, 48), (32, 64, 200)])
@pytest.mark.parametrize("precision", [np.float32, np.float16])
def test_work_space(shape, precision):
    x, labels, tags = np.zeros(shape, precision), np.zeros(shape[:2], int), shape[2]
    crf = LinearChainCRF(np.zeros((tags, tags), np.float32))
    crf.loss_and_grad(x, labels)
    release_scratch()
    tracemalloc.start()
    result = crf.loss_and_grad(x, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.emissions.nbytes <= 4 * (
        3 * x.size + 4 * tags**2 * surekern.get_num_threads()
    )
