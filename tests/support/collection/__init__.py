"""Wrong kernels, and right but unusual ones, to judge the checker by."""

from support.collection import gradients, memory_faults, sound, value_faults  # noqa: F401
from support.collection.entries import ENTRIES

__all__ = ["ENTRIES"]
