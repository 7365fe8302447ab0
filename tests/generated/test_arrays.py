import numpy as np
import pytest
from support import array_calls, checker_calls
from support.arguments import Draw, disguised, is_huge, spoilt
from support.array_calls import WRITTEN
from support.verdict import assert_clear, assert_same, for_many_draws, outcome

import surekern

SUBJECTS = array_calls.SUBJECTS + checker_calls.SUBJECTS
# Words by which a message may name what is not a keyword of the subject's call.
OTHER_NAMES = {"channel", "saved", "transitions", "running_mean", "out_features", "constraints"}


def plain(value):
    """Return an ordinary copy of an array."""
    if not is_array(value):
        return value
    return np.array(value, value.dtype if value.dtype.isnative else value.dtype.name, order="C")


def is_array(value):
    return isinstance(value, np.ndarray) and not (np.ma.isMA(value) or is_huge(value))


def overlap_the_output(given, draw):
    """Put a full-sized destination on an input, or one element along from it."""
    name = next((name for name in ("out", "add_to") if is_array(given.get(name))), None)
    other = draw.one("x", "x", "bias", "residual", "dy", "weights")
    if name and is_array(source := given.get(other)) and source.dtype == given[name].dtype:
        out, shift = given[name], draw.one(0, 1)
        memory = np.zeros(max(source.size, out.size) + 1, out.dtype)
        memory[: source.size] = source.ravel()
        given[other] = memory[: source.size].reshape(source.shape)
        given[name] = memory[shift : shift + out.size].reshape(out.shape)
        return {other}
    return set()


def trial(subject, random):
    function, given = subject(draw := Draw(random))
    for name in draw.victims(given):
        given[name] = spoilt(given[name], draw)
    given = {k: disguised(v, draw, k in WRITTEN) if is_array(v) else v for k, v in given.items()}
    overwritten = overlap_the_output(given, draw) if draw.sometimes(3) else set()
    before, copies = ({name: plain(value) for name, value in given.items()} for _ in range(2))

    actual, huge = outcome(function, given), any(map(is_huge, given.values()))
    failed = isinstance(actual, Exception)
    for name, value in given.items():
        if is_array(value) and (failed or name not in WRITTEN | overwritten):
            assert plain(value).tobytes() == before[name].tobytes(), f"{name} was written to"
    if failed and not (huge and isinstance(actual, MemoryError)):
        assert_clear(actual, set(given) | OTHER_NAMES)
    if huge:
        return
    with surekern.force_kernel("reference"):
        expected = outcome(function, copies)
    if failed or isinstance(expected, Exception):
        assert type(actual) is type(expected), (actual, expected)
        return
    written = [name for name in given if name in WRITTEN and is_array(given[name])]
    precisions = [draw.dtype, "float32", *(v.dtype.name for v in given.values() if is_array(v))]
    assert_same(
        [actual, *map(given.get, written)], [expected, *map(copies.get, written)], precisions
    )


@pytest.mark.parametrize("subject", SUBJECTS)
@for_many_draws
@pytest.mark.slow
def test_the_references_result_or_a_clear_error(subject, random):
    trial(subject, random)
