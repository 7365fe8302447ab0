"""The types that a kernel's results should have."""

import numpy as np

from surekern.testing.cases import Case
from surekern.testing.memory import Buffer, dense_strides
from surekern.testing.numbers import Array, DType, as_dtype, is_inexact, unit_of, with_parts
from surekern.testing.options import Options
from surekern.testing.oracle import Oracle


def _first_float(case: Case) -> DType | None:
    return next((spec.dtype for spec in case.tensors.values() if is_inexact(spec.dtype)), None)


def _told(options: Options, index: int) -> DType | None:
    told = options.out_dtype
    if isinstance(told, tuple | list):
        told = told[index] if index < len(told) else None
    return None if told is None else as_dtype(told)


def _natural(case: Case, expected: DType) -> DType:
    first = _first_float(case)
    if first is None or not is_inexact(expected):
        return expected
    real = np.finfo(first).dtype if first.kind == "c" else first
    dtype = with_parts(expected, np.float32 if real.itemsize < 4 else real)
    dtype = dtype if expected.kind == "c" else real
    # A reference that narrows its result does so on purpose.
    return expected if unit_of(expected) > unit_of(dtype) else dtype


def output_for(case: Case, options: Options, index: int, expected: Array | None) -> Buffer | None:
    if expected is None:
        return None
    told = _told(options, index)
    dtype = _natural(case, expected.dtype) if told is None else told
    return Buffer(expected.shape, dtype, dense_strides(expected.shape), None)


def wrong_dtype(oracle: Oracle, options: Options, index: int, dtype: DType) -> str | None:
    """Describe a returned type that is not the one told, or is coarser than any the user named."""
    if (told := _told(options, index)) is not None:
        return None if told == dtype else f"has dtype {dtype}, not {told}"
    case, expected = oracle.case, oracle.expected[index]
    named = [
        oracle.unit,
        unit_of(expected.dtype),
        *(unit_of(s.dtype) for s in case.tensors.values()),
    ]
    named += [unit_of(spec.dtype) for spec in case.out or () if spec]
    if unit_of(dtype) <= max(named) or _first_float(case) is None or options.is_stated:
        return None
    if any(np.array_equal(expected, oracle.values[i]) for i in case.tensors):
        # To narrow its argument is all that this kernel does.
        return None
    return (
        f"has dtype {dtype}, which has less precision than the arguments; "
        f'if that is meant, pass out_dtype="{dtype}"'
    )
