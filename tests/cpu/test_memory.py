import ctypes
import mmap
import sys

import numpy as np
import pytest

from surekern.core.numbers import COMPUTED_IN, FLOAT32, PRECISIONS, dtype_named
from surekern.cpu.compiler import kernel
from surekern.cpu.memory import BUNDLE, load, load_bundle, store
from surekern.cpu.streaming import store_whole
from surekern.cpu.types import In, Out, Real, Stored
from surekern.cpu.vector import lanes_of


@kernel
def widen(x: In[Stored], out: Out[Real]):
    for i in range(0, len(x), lanes_of(x)):
        store(out, i, load(x, i, len(x) - i), len(x) - i)


@kernel
def narrow(x: In[Real], out: Out[Stored]):
    for i in range(0, len(x), lanes_of(x)):
        store(out, i, load(x, i, len(x) - i), len(x) - i)


@kernel
def scale_in_any_order(x: In[Stored], factor: float, out: Out[Stored]):
    for i in range(0, len(x), BUNDLE * lanes_of(x)):
        store_whole(out, i, load_bundle(x, i, True) * factor, False, True)


def assert_same_values(actual, expected):
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@np.errstate(all="ignore")
def test_bfloat16_in_any_order_is_rounded_exactly():
    dtype = dtype_named("bfloat16")
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    out = np.empty_like(every)
    # These give ties, near ties, overflow, subnormals, and NaNs whose bits are all ones.
    full_nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    for factor in np.float32([1, 1.5, 1 + 2**-8, 1 + 2**-8 + 2**-23, -0.7, 2**-9, *full_nans]):
        scale_in_any_order[dtype](every, float(factor), out)
        assert_same_values(out, (every.astype(np.float32) * factor).astype(dtype))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_half_conversions_are_exact(name):
    dtype = dtype_named(name)
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = np.empty(every.shape, np.float32)
    widen[dtype](every, wide)
    assert_same_values(wide, every)

    ties = wide[:-1] / 2 + wide[1:] / 2
    anything = np.random.default_rng(0).integers(0, 1 << 32, 10**6, np.uint32).view(np.float32)
    x = np.concatenate(
        [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), anything]
    )
    half = np.empty(x.shape, dtype)
    narrow[dtype](x, half)
    assert_same_values(half, x.astype(dtype))


def test_half_conversions_are_exact_on_the_baseline_cpu(python):
    arguments = (
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"{__file__}::test_half_conversions_are_exact",
    )
    assert "2 passed" in python(*arguments, NUMBA_CPU_NAME="generic")


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", PRECISIONS)
def test_tails_touch_nothing_past_the_array(name):
    dtype, memory = dtype_named(name), mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = np.frombuffer(memory, np.uint8)[: mmap.PAGESIZE]
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data + page.size), page.size, 0) == 0
    )
    for size in range(1, 40):
        at_the_edge, values = page.view(dtype)[-size:], np.arange(size, dtype=COMPUTED_IN[dtype])
        narrow[dtype](values, at_the_edge)
        read = np.empty_like(values)
        widen[dtype](at_the_edge, read)
        np.testing.assert_array_equal(read, values)


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(8, np.float32)[::2],
        np.zeros(4, np.float32)[::-1],
        np.zeros(4, np.float64),
        np.frombuffer(bytes(16), np.float32),
        [0.0] * 4,
        (0, 4),
    ],
    ids=["strided", "reversed", "wider", "read-only", "list", "no address"],
)
def test_a_kernel_refuses_memory_that_is_not_as_declared(out):
    with pytest.raises(TypeError, match="writable contiguous float32"):
        widen[FLOAT32](np.ones(4, np.float32), out)


@kernel
def size_of(x: In[Stored]):
    return len(x)


def test_none_is_an_empty_span():
    assert [size_of[FLOAT32](each) for each in (np.ones(3, np.float32), None, (0, 0))] == [3, 0, 0]


def test_bounds_checks_catch_an_overrun(python, tmp_path):
    script = tmp_path / "overrun.py"
    script.write_text(
        "import numpy as np\n"
        "from surekern.cpu.compiler import kernel\n"
        "from surekern.cpu.types import In, Stored\n"
        "@kernel\n"
        "def past_the_end(x: In[Stored]):\n"
        "    return x[len(x)]\n"
        "past_the_end[np.dtype('f')](np.ones(8, 'f')[:4])\n"
    )
    assert "IndexError: access outside a span" in python(script, status=1, SUREKERN_CHECK_BOUNDS=1)
