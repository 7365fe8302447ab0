"""How many threads a call may use."""

import os
from contextvars import ContextVar

from surekern.core.cpu_count import count_usable_cpus
from surekern.core.scalars import whole_number

MAX_THREADS = 1024

override: ContextVar[int] = ContextVar("threads", default=0)
"""A count for the current context alone, or 0. `surekern.nn` puts PyTorch's count here."""


def _default_count() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(asked or MAX_THREADS, count_usable_cpus())


_count = _default_count()


def get_num_threads() -> int:
    """Return the most threads that a call may use."""
    return override.get() or _count


def set_num_threads(count: int) -> None:
    """Set the most threads that a call on NumPy arrays may use. Results do not depend on it."""
    global _count
    _count = whole_number("count", count, 1, MAX_THREADS)
