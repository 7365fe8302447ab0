"""Dense arrays go straight to the kernels. Lists go the general way, and must agree with them."""

import numpy as np
import pytest

import surekern
from surekern.ops.crf import api

RNG = np.random.default_rng(0)
RULES = surekern.tagging_constraints(["O", "B-A", "I-A", "B-B", "I-B"], "BIO")


def time_first(array):
    return array.swapaxes(0, 1).copy().swapaxes(0, 1)


def results(crf, x, tags, **steps):
    return [
        crf.loss(x, tags, **steps),
        *crf.loss_and_grad(x, tags, **steps),
        crf.log_partition(x, **steps),
        crf.marginals(x, **steps),
        *crf.decode(x, **steps),
    ]


def batches(x, tags, mask):
    yield x, tags, {}
    yield x, tags, {"mask": mask.astype(np.uint8)}
    yield time_first(x), time_first(tags), {"mask": time_first(mask)}
    yield time_first(x), tags.astype(np.int32), {"mask": mask}
    yield x, time_first(tags), {"mask": time_first(mask)}
    yield x[mask], tags[mask], {"offsets": np.append(0, mask.sum(1).cumsum())}


@pytest.mark.parametrize("sequences", [3, 40])
@pytest.mark.parametrize("spread", [1, 60], ids=["easy", "redone"])
def test_every_call_in_every_layout(monkeypatch, sequences, spread):
    crf = surekern.LinearChainCRF.from_packed(RNG.standard_normal((7, 5)), constraints=RULES)
    x, mask = spread * RNG.standard_normal((sequences, 9, 5)), RNG.random((sequences, 9)) < 0.7
    x[RNG.random(x.shape) < 0.2 * np.sign(np.arange(5))] = -np.inf if spread > 1 else 0
    mask[1] = False
    for emissions, tags, steps in batches(x, np.zeros(mask.shape, int), mask):
        expected = results(crf, emissions.tolist(), tags, **steps)
        with monkeypatch.context() as patch:
            patch.delattr(api, "Problem")
            found = results(crf, emissions, tags, **steps)
        for actual, right in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual, right, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"offsets": np.array([0, 4, 3, 6])}, "must not decrease"),
        ({"offsets": np.array([1, 6])}, "must run from 0"),
        ({"offsets": np.array([0, 7])}, "must run from 0"),
        ({"offsets": np.array([0, -(2**63), 6])}, "must not decrease"),
        ({"offsets": np.array([0, 6]), "mask": np.ones(6, bool)}, "not both"),
        *[({"mask": np.uint8([[1, 1, 1], [1, 0, bad]])}, "only 0 and 1") for bad in (2, 128, 255)],
    ],
)
def test_faults_get_the_general_ways_errors(steps, message):
    crf, shape = surekern.LinearChainCRF(np.zeros((2, 2))), (6,) if "offsets" in steps else (2, 3)
    for call in crf.log_partition, crf.marginals, crf.decode:
        with pytest.raises(ValueError, match=message):
            call(np.zeros((*shape, 2)), **steps)
