"""Inputs whose conversion to a plain array would lose a mask, or a link to the caller's data."""

from collections import UserList, deque

import numpy as np
import pytest

import surekern

EMISSIONS, TAGS = np.ones((1, 3, 2)), [[0, 1, 0]]
MASKED_ROW = np.ma.masked_array([1.0, 2.0], [False, True])


class Table:
    """Like a DataFrame, it shares its memory until an update in place replaces that."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.filterwarnings("ignore:Warning. converting a masked element")
@pytest.mark.parametrize(
    "x",
    [
        [MASKED_ROW, MASKED_ROW],
        (np.ones(2), MASKED_ROW),
        [np.ones((1, 2)), [MASKED_ROW]],
        deque([MASKED_ROW, MASKED_ROW]),
        UserList([MASKED_ROW, MASKED_ROW]),
        [list(MASKED_ROW), [3.0, 4.0]],
    ],
)
def test_sequence_of_masked_arrays_is_refused(x):
    for function in surekern.batch_norm, surekern.FullyConnected(np.eye(2)):
        with pytest.raises(TypeError, match=r"x must .* masked array"):
            function(x)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4"])
@pytest.mark.parametrize("wrap", [np.asarray, np.asmatrix, memoryview])
def test_crf_sees_updates_to_its_parameters(wrap, dtype):
    packed = np.zeros((4, 2), dtype)
    crfs = (
        surekern.LinearChainCRF(wrap(packed[2:])),
        surekern.LinearChainCRF.from_packed(wrap(packed)),
    )
    packed[2, 1] += 3
    expected = surekern.LinearChainCRF([[0, 3], [0, 0]]).loss(EMISSIONS, TAGS)
    for crf in crfs:
        assert crf.loss(EMISSIONS, TAGS) == expected


def test_crf_refuses_parameters_whose_updates_it_would_miss():
    with pytest.raises(TypeError, match="transitions must be a NumPy array"):
        surekern.LinearChainCRF(Table(np.zeros((2, 2))))
    with pytest.raises(TypeError, match="start must be a NumPy array"):
        surekern.LinearChainCRF(np.zeros((2, 2)), Table(np.zeros(2)))
    with pytest.raises(TypeError, match="packed must be a NumPy array"):
        surekern.LinearChainCRF.from_packed(Table(np.zeros((4, 2))))
