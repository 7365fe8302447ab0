"""Keeping standard output usable, whatever its encoding and whatever other packages print."""

import atexit
import codecs
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_STDOUT, _STDERR = 1, 2
_ASCII_SYMBOLS = str.maketrans("×µ", "xu")


def _transliterate(error: Any) -> tuple[bytes, int]:
    text = error.object[error.start : error.end].translate(_ASCII_SYMBOLS)
    return text.encode("ascii", "backslashreplace"), error.end


def escape_unencodable_output() -> None:
    codecs.register_error("surekern.transliterate", _transliterate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surekern.transliterate")


@contextmanager
def divert_stdout() -> Iterator[None]:
    """Send what Python code, native code and child processes print in the block to stderr."""
    sys.stdout.flush()
    original_descriptor = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original_descriptor, _STDOUT)
        os.close(original_descriptor)
        # This runs before the exit handlers that were registered in the block, and before the C
        # library flushes what was printed there.
        atexit.register(_divert_stdout_permanently)


def _divert_stdout_permanently() -> None:
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)
