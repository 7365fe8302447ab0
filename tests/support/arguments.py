"""Drawing arguments: sound ones, the same values in awkward memory, and nonsense."""

import math
from fractions import Fraction

import numpy as np

from surekern.core.numbers import PRECISIONS, dtype_named

HUGE = 1 << 40


class Draw:
    """Choices come from a `random.Random`, which Hypothesis steers. Values come from a seed."""

    def __init__(self, random, precisions=PRECISIONS):
        self.pick, self.rng = random.choice, np.random.default_rng(random.randrange(1000))
        self.dtype, self.special = self.pick(precisions), self.pick([None] * 5 + [np.nan])
        self.may_be_huge = self.sometimes(8)

    def one(self, *choices):
        return self.pick(choices)

    def sometimes(self, once_in=2):
        return self.pick(range(once_in)) == once_in - 1

    def size(self):
        if self.may_be_huge:
            return self.one(2, 0, HUGE)
        return self.one(2, 3, 1, 5, 0, 4, 9, 17)

    def shape(self, *ranks):
        rank = self.one(*ranks)
        shape = tuple(self.size() if axis < 3 else self.one(2, 1, 3) for axis in range(rank))
        # NumPy has no array of 2^80 elements.
        return tuple(2 if n == HUGE and HUGE in shape[:axis] else n for axis, n in enumerate(shape))

    def filled(self, shape, dtype, values):
        """Some are constant along an axis, and so can have a stride of 0."""
        flat = self.one(*[None] * 12, 0, 1, 2)
        stored = [1 if n >= HUGE or (n and axis == flat) else n for axis, n in enumerate(shape)]
        array = np.asarray(values(stored)).astype(dtype_named(dtype))
        if math.prod(n for n in shape if n) > HUGE << 16:
            return array
        return array if array.shape == tuple(shape) else np.broadcast_to(array, shape)

    def floats(self, *shape, dtype=None, low=-2):
        """Multiples of 1/16, whose sums are exact, so that ties are the same in every type."""

        def values(shape):
            array = np.array(self.rng.integers(16 * low, 48, shape) / 16)
            if self.special and array.size and self.rng.random() < 0.4:
                array.flat[self.rng.integers(array.size)] = self.special
            return array

        return self.filled(shape, dtype or self.dtype, values)

    def integers(self, shape, low, high, dtype="int64"):
        return self.filled(shape, dtype, lambda shape: self.rng.integers(low, high, shape))

    def mask(self, *shape):
        dtype = self.one("bool", "int64", "uint8", "float32")
        return self.filled(shape, dtype, lambda shape: self.rng.random(shape) < 0.8)

    def victims(self, given):
        """Return the names of up to two arguments to spoil."""
        return dict.fromkeys(self.pick(list(given)) for _ in range(self.one(0, 0, 1, 1, 2)))

    def maybe(self, **makers):
        return {name: make() for name, make in makers.items() if self.sometimes()}


def is_huge(value):
    return isinstance(value, np.ndarray) and max(value.shape, default=0) >= HUGE


def with_few_paths(given):
    """A huge n is legal for short sequences, and listing all their paths takes minutes."""
    return given | {"n": min(given["n"], 50)} if type(given.get("n")) is int else given


class Subclass(np.ndarray):
    pass


def _unaligned(array):
    twin = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    twin[...] = array
    return twin


def _read_only(array):
    return np.broadcast_to(array.copy(), array.shape)


def _swapped(array):
    return array.astype(array.dtype.newbyteorder() if array.dtype.kind in "fiu" else array.dtype)


def _permuted(array, draw):
    axes = draw.one([0, *range(2, array.ndim), 1], draw.rng.permutation(array.ndim))
    return array.transpose(axes).copy().transpose(np.argsort(axes))


def _reversed(array, draw):
    axis = draw.pick(range(array.ndim))
    return np.flip(np.flip(array, axis).copy(), axis)


def disguised(array, draw, written=False):
    """Return the same values in other memory. One that is `written` stays writable."""
    if not isinstance(array, np.ndarray) or is_huge(array) or array.dtype.kind not in "biufV":
        return array
    ways = [np.copy, _unaligned, _swapped, lambda a: a.copy().view(Subclass)]
    ways += [] if written else [lambda a: a.view() if not a.flags.writeable else _read_only(a)] * 2
    if array.ndim:
        ways += [lambda a: np.repeat(a, 2, -1)[..., ::2], lambda a: _reversed(a, draw)]
    if array.ndim > 1:
        ways += [lambda a: _permuted(a, draw)] * 3
    array = array.copy() if written or array.flags.writeable else array
    for _ in range(draw.one(0, 1, 1, 2)):
        array = draw.pick(ways)(array)
    return array


NONSENSE = [
    *(None, True, -1, 0, 1, 7, 0.5, -0.5, 1e300, math.nan, math.inf, 2**64, 10**400, 1j),
    *("", "1", "relu", b"1", [], [[]], [1, [2]], ["a"], [None], [10**400], (1, 2), {}, {1}, len),
    *(np.float32(0.25), np.int8(1), np.True_, np.complex64(1), np.str_("1"), Fraction(1, 2)),
    *(np.array(1), np.array(0.5), np.array([1]), np.array([1, 1]), np.array("a"), range(2)),
]
_TYPES = [*PRECISIONS, "longdouble", "complex64", "bool", "int8", "uint8", "int16", "uint64"]
_TYPES += ["object", "U3", "m8[s]", "V4"]


def spoilt(value, draw):
    """Return something near the value that is probably wrong."""
    if not isinstance(value, np.ndarray) or is_huge(value) or not value.ndim or draw.sometimes(4):
        return draw.pick(NONSENSE)

    def as_type(array):
        dtype = dtype_named(draw.pick(_TYPES))
        if dtype == "V4":
            return np.zeros(array.shape, dtype)
        with np.errstate(all="ignore"):
            return np.nan_to_num(array.real.astype(float)).astype(dtype)

    def huge(array):
        axis = draw.pick(range(array.ndim))
        one = np.ones((), array.dtype)
        return np.broadcast_to(one, (*array.shape[:axis], HUGE, *array.shape[axis + 1 :]))

    return draw.one(
        *[as_type] * 4,
        huge,
        lambda a: a[None],
        lambda a: a[..., None],
        lambda a: a[:-1],
        lambda a: a[..., :-1],
        lambda a: a.T,
        lambda a: a.ravel(),
        lambda a: np.concatenate([a, a], -1),
        lambda a: ~a if a.dtype.kind in "biu" else -a,
        lambda a: a.astype(float).tolist() if a.dtype.kind == "V" else a.tolist(),
        lambda a: np.ma.array(a) if a.dtype.kind != "V" else None,
    )(value)
