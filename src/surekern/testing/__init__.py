"""A checker for kernels: any callable on NumPy arrays or torch tensors. It needs no tolerance."""

from surekern.core.signals import defer_signals

with defer_signals():
    from surekern.testing.cases import Case, inout, sweep, tensor
    from surekern.testing.closeness import (
        assert_close,
        assert_equal,
        assert_near,
        is_close,
        near,
        ulp_distance,
    )
    from surekern.testing.fills import FILLS
    from surekern.testing.gradient import check_gradient
    from surekern.testing.kernel import check_kernel
    from surekern.testing.pytest_support import each_case
    from surekern.testing.reference import Reference
    from surekern.testing.report import Failure, FailureKind, Report

__all__ = [
    "FILLS",
    "Case",
    "Failure",
    "FailureKind",
    "Reference",
    "Report",
    "assert_close",
    "assert_equal",
    "assert_near",
    "check_gradient",
    "check_kernel",
    "each_case",
    "inout",
    "is_close",
    "near",
    "sweep",
    "tensor",
    "ulp_distance",
]
