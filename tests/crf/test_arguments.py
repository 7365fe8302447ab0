import numpy as np
import pytest

import surekern
from surekern import Constraints, LinearChainCRF

rng = np.random.default_rng(0)
X, PACKED = rng.normal(size=(2, 4, 3)), rng.normal(size=(5, 3))
TAGS, MASK = np.array([[0, 1, 2, 0], [1, 2, 2, 0]]), np.array([[1, 1, 0, 1], [0, 1, 1, 1]], bool)
CRF = LinearChainCRF.from_packed(PACKED)
BIO = surekern.tagging_constraints(["O", "B", "I"], "BIO")
FLAT = {"emissions": X.reshape(8, 3), "tags": TAGS.ravel()}


def changed(array, index, value):
    array = array.astype(type(value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"emissions": X[0]}, ValueError, r"emissions must have shape \(B, T, 3\)"),
        ({"emissions": X[..., :2]}, ValueError, "emissions must have shape"),
        ({"emissions": 1.0}, ValueError, "emissions must have shape"),
        ({"emissions": X.astype(int)}, TypeError, "emissions must be one of"),
        ({"emissions": X.astype(complex)}, TypeError, "emissions must be one of"),
        ({"emissions": None}, TypeError, "emissions"),
        ({"emissions": [[[1, 2], [3]]]}, TypeError, "emissions cannot be read"),
        ({"emissions": np.ma.array(X)}, TypeError, "emissions must be a plain array"),
        ({"tags": TAGS[:, :3]}, ValueError, r"tags must have shape \(2, 4\)"),
        ({"tags": TAGS.astype(float)}, TypeError, "tags must hold integers"),
        ({"tags": TAGS > 0}, TypeError, "tags must hold integers"),
        ({"tags": changed(TAGS, (1, 2), 3)}, ValueError, "tags has 3 at sequence 1, step 2"),
        ({"tags": changed(TAGS, (1, 3), -1), "mask": MASK}, ValueError, "-1 at sequence 1, step 3"),
        ({"tags": changed(TAGS, (0, 0), -(2**63))}, ValueError, "at sequence 0, step 0"),
        ({"tags": (TAGS - 100).astype(np.uint64)}, ValueError, "at sequence 0, step 0"),
        ({"mask": MASK.T}, ValueError, "mask must have shape"),
        (
            {"mask": changed(MASK, (1, 0), -1e4)},
            ValueError,
            "mask must hold only 0 and 1.*sequence 1, step 0",
        ),
        ({"mask": changed(MASK, (0, 1), np.nan)}, ValueError, "mask must hold only 0 and 1"),
        ({"mask": 2 * MASK}, ValueError, "mask must hold only 0 and 1"),
        ({"mask": MASK.astype(str)}, TypeError, "mask must be bool"),
        ({"weight": [1.0]}, ValueError, r"weight must have shape \(2,\)"),
        ({"weight": [1, np.nan]}, ValueError, "weight must be finite.*sequence 1"),
        ({"weight": ["a", "b"]}, TypeError, "weight"),
        ({"offsets": [0, 2]}, ValueError, "with offsets"),
        (FLAT | {"offsets": [0, 5, 3, 8]}, ValueError, r"offsets\[2\] is 3 after 5"),
        (FLAT | {"offsets": [0, 2**63 - 1, -2, 8]}, ValueError, "offsets must not decrease"),
        (FLAT | {"offsets": [1, 8]}, ValueError, "offsets must run from 0"),
        (FLAT | {"offsets": [0, 9]}, ValueError, "offsets must run from 0 to the 8 rows"),
        (FLAT | {"offsets": []}, ValueError, "offsets must have shape"),
        (FLAT | {"offsets": [0.0, 8.0]}, TypeError, "offsets must hold integers"),
        (FLAT | {"offsets": [0, 8], "mask": MASK.ravel()}, ValueError, "not both"),
        (
            FLAT | {"offsets": [0, 0, 3, 8], "tags": [0] * 7 + [3]},
            ValueError,
            r"sequence 2, step 4 \(row 7\)",
        ),
    ],
)
@pytest.mark.parametrize("method", [CRF.loss, CRF.loss_and_grad], ids=["loss", "grad"])
def test_bad_calls(method, arguments, error, message):
    with pytest.raises(error, match=message):
        method(**{"emissions": X, "tags": TAGS} | arguments)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: LinearChainCRF(np.zeros((2, 3))), ValueError, "transitions must have shape"),
        (lambda: LinearChainCRF(np.zeros((0, 0))), ValueError, "transitions must have shape"),
        (lambda: LinearChainCRF(np.zeros((2, 2), int)), TypeError, "transitions must be one of"),
        (lambda: LinearChainCRF(np.eye(2), np.zeros(1)), ValueError, "start must have shape"),
        (lambda: LinearChainCRF(np.eye(2), end=np.eye(2)), ValueError, "end must have shape"),
        (
            lambda: LinearChainCRF(np.eye(2), constraints=BIO),
            ValueError,
            "constraints are for 3 tags",
        ),
        (lambda: LinearChainCRF(np.eye(2), constraints=[(0, 1)]), TypeError, "constraints must be"),
        (lambda: LinearChainCRF.from_packed(np.eye(3)), ValueError, "packed must have shape"),
        (lambda: setattr(CRF, "transitions", np.eye(4)), ValueError, "transitions must have shape"),
        (lambda: Constraints(np.eye(2)), TypeError, "transitions must be boolean"),
        (lambda: Constraints(np.eye(2, dtype=bool), [True]), ValueError, "start must have shape"),
        (lambda: CRF.n_best(X, 0), ValueError, "n must be at least 1"),
        (lambda: CRF.n_best(X, 2.0), TypeError, "n must be an integer"),
        (lambda: CRF.n_best(np.zeros((1, 99, 3)), 10**12), ValueError, "n is too large"),
    ],
)
def test_bad_construction(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("order", ["C", "time-major"])
def test_illegal_labels_name_the_sequence_and_step(order):
    crf = LinearChainCRF.from_packed(PACKED, constraints=BIO)
    x = X if order == "C" else X.swapaxes(0, 1).copy().swapaxes(0, 1)
    for method in crf.loss, crf.loss_and_grad:
        with pytest.raises(
            ValueError, match="constraint at sequence 0, step 3: tag 2 cannot follow tag 0"
        ):
            method(x, [[1, 0, 1, 2], [0, 0, 0, 0]], mask=MASK)
        with pytest.raises(
            ValueError, match="constraint at sequence 1, step 1: tag 2 cannot start"
        ):
            method(x, [[0, -100, 9, 2], [1, 2, 2, 0]], mask=MASK)


@pytest.mark.parametrize("sequences", [2, 40])
def test_a_dead_end_is_an_error_everywhere(sequences):
    crf, x = LinearChainCRF.from_packed(PACKED, constraints=BIO), np.resize(X, (sequences, 4, 3))
    x[1, 1], x[1, 2] = [0, -np.inf, -np.inf], [-np.inf, -np.inf, 0]
    unknown = np.full(x.shape[:2], -100)
    for call in (
        crf.log_partition,
        crf.marginals,
        crf.decode,
        lambda x: crf.n_best(x, 2),
        lambda x: crf.loss(x, unknown),
    ):
        with pytest.raises(ValueError, match="no legal path at sequence 1, step 2"):
            call(x)


@pytest.mark.parametrize("sequences", [2, 40])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("step", [0, 2, 3])
def test_nan_stays_in_its_sequence_and_stops_decoding(sequences, value, step):
    x, tags = np.resize(X, (sequences, 4, 3)).astype(np.float32), np.resize(TAGS, (sequences, 4))
    clean = CRF.loss_and_grad(x, tags)
    x[1, step, 1] = value
    result, others = CRF.loss_and_grad(x, tags), np.arange(sequences) != 1
    assert np.isnan(
        [result.loss[1], CRF.loss(x, tags)[1], result.emissions[1].sum(), result.packed.sum()]
    ).all()
    np.testing.assert_allclose(result.emissions[others], clean.emissions[others], atol=1e-6)
    np.testing.assert_allclose(result.loss[others], clean.loss[others], rtol=1e-6)
    for call in CRF.decode, lambda x: CRF.n_best(x, 3):
        with pytest.raises(ValueError, match=rf"NaN or \+inf at sequence 1, step {step}"):
            call(x)
    with pytest.raises(ValueError, match="transitions, start or end hold NaN"):
        LinearChainCRF.from_packed(changed(PACKED, (3, step % 3), value)).decode(X)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        read_only,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda a: a.swapaxes(0, 1).copy().swapaxes(0, 1),
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    ],
    ids=[
        "read-only",
        "fortran",
        "list",
        "time-major",
        "strided",
        "reversed",
        "swapped",
        "unaligned",
    ],
)
def test_any_form_of_array_gives_the_same_results(form):
    def results(form):
        crf, x, mask = LinearChainCRF.from_packed(form(PACKED)), form(X), form(MASK)
        paths = [path.tags for paths in crf.n_best(x, 3, mask=mask) for path in paths]
        return (
            *crf.loss_and_grad(x, form(TAGS), mask=mask),
            *crf.decode(x, mask=mask),
            crf.marginals(x),
            paths,
        )

    for actual, expected in zip(results(form), results(np.array), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64, np.float16, np.float64])
def test_mask_and_tag_types(dtype):
    tags = TAGS.astype(dtype) if np.issubdtype(dtype, np.integer) else TAGS
    np.testing.assert_array_equal(
        CRF.loss(X, tags, mask=MASK.astype(dtype)), CRF.loss(X, TAGS, mask=MASK)
    )


def test_packed_equals_padded():
    offsets = [0, 3, 3, 6]
    padded, packed = (
        CRF.loss_and_grad(X, TAGS, mask=MASK),
        CRF.loss_and_grad(X[MASK], TAGS[MASK], offsets=offsets),
    )
    np.testing.assert_allclose(packed.loss, np.insert(padded.loss, 1, 0))
    np.testing.assert_allclose(packed.emissions, padded.emissions[MASK])
    paths = [each[0].tags.tolist() for each in CRF.n_best(X[MASK], 2, offsets=offsets)]
    best = CRF.decode(X, mask=MASK).tags
    assert paths == [best[0, MASK[0]].tolist(), [], best[1, MASK[1]].tolist()]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (0, 0)])
def test_empty_batches(shape):
    x, tags = np.zeros((*shape, 3)), np.zeros(shape, int)
    result = CRF.loss_and_grad(x, tags, mask=tags)
    assert result.loss.tolist() == [0] * shape[0]
    assert result.emissions.shape == CRF.marginals(x).shape == x.shape
    assert not result.packed.any()
    assert CRF.decode(x).tags.shape == shape
    assert [len(paths) for paths in CRF.n_best(x, 5)] == [1] * shape[0]
    assert CRF.n_best(np.zeros((0, 3)), 5, offsets=[0]) == []


def test_parameters_are_read_at_each_call():
    packed = PACKED.copy()
    crf = LinearChainCRF.from_packed(packed)
    before = crf.loss_and_grad(X, TAGS)
    packed -= 0.1 * before.packed
    between = crf.loss_and_grad(X, TAGS)
    crf.transitions -= 0.1 * between.transitions
    assert crf.loss(X, TAGS).sum() < between.loss.sum() < before.loss.sum()
    np.testing.assert_array_equal(
        crf.loss(X, TAGS), LinearChainCRF.from_packed(packed).loss(X, TAGS)
    )
