"""The operators that have no parameters of their own."""

from surekern.nn.axpy import axpy
from surekern.nn.batch_norm.modules import batch_norm

__all__ = ["axpy", "batch_norm"]
