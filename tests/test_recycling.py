import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from surekern.core import recycling
from surekern.core.arrays import empty_like

LIKE = np.empty((4, 1 << 18), np.float32)


def of_bytes(size):
    return recycling.recycled((size,), np.uint8, (1,), size)


@pytest.fixture(autouse=True)
def nothing_kept():
    recycling.release_memory()
    yield
    recycling.release_memory()


@pytest.mark.parametrize(
    "look",
    [
        lambda array: memoryview(array[1:].T),
        lambda array: array[1:].view(np.int16).T[2:],
        lambda array: array.view(np.recarray)[1:].view(np.ndarray),
        lambda array: np.frombuffer(array[1:]),
        lambda array: np.frombuffer(array.base),
        lambda array: array.base,
        lambda array: np.ndarray(4, np.uint8, array),
        lambda array: np.lib.stride_tricks.as_strided(array[1:]),
    ],
)
def test_memory_is_used_again_only_once_every_view_has_gone(look):
    first = empty_like(LIKE)
    address, view = first.ctypes.data, look(first)
    del first
    second = empty_like(LIKE)
    assert second.ctypes.data != address
    del view
    assert empty_like(LIKE).ctypes.data == address
    assert address % 4096 == 0


def test_a_block_serves_only_requests_of_about_its_size():
    address = empty_like(LIKE).ctypes.data
    assert empty_like(LIKE[:2]).ctypes.data != address
    assert of_bytes(LIKE.nbytes - 5000).ctypes.data == address
    assert of_bytes(LIKE.nbytes + 1).ctypes.data != address


def test_what_is_kept_is_bounded():
    tracemalloc.start()
    try:
        arrays = [of_bytes(size << 20) for size in (*range(1, 40), 200)]
        del arrays
        assert tracemalloc.get_traced_memory()[0] < recycling.MAX_KEPT_BYTES + (1 << 20)
        recycling.release_memory()
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


def test_threads_never_share_a_block():
    def keeps_its_own(number):
        array = empty_like(LIKE)
        array.fill(number)
        return (array == number).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(keeps_its_own, range(200)))
