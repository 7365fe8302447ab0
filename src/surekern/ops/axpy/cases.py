"""What every axpy kernel is checked on."""

from surekern.core.numbers import DType
from surekern.testing import Case, tensor

_QUICK = [
    *[(2, 3, size) for size in (1, 2, 7, 8, 9, 16, 17, 49, 65, 130)],
    *[(2, channels, 19) for channels in (1, 8, 15, 33, 300, 513)],
    (0, 3, 4),
    (2, 0, 4),
    (2, 3, 0),
    (1, 1, 1),
    (3, 5, 2, 3, 4),
    (5, 70, 1, 1),
    (1, 3, 150, 301),
    (4, 40, 17, 19),
]
_FULL = [(32, 256, 14, 14), (64, 2048, 2, 2), (2, 2, 1000, 1001), (1, 600, 37, 41)]


def _case(op: str, shape: tuple[int, ...], dtype: DType, layout: str) -> Case:
    scale = tensor(shape[:2], dtype)
    x = tensor(shape, dtype, order=layout)
    if op == "axpy":
        return Case((scale, x, x), f"{layout} {shape}", out=(x,))
    return Case((x, scale, x), f"{layout} {shape}", out=(scale, x))


def cases(op: str, dtype: DType, layout: str, full: bool, seed: int) -> list[Case]:
    return [_case(op, shape, dtype, layout) for shape in _QUICK + _FULL * full]
