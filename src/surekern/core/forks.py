"""Detecting a forked process, also when the fork ran no Python hooks or preceded our import."""

import os
import threading
from pathlib import Path

_IMPORT_PID = os.getpid()
_FLAGS_FIELD, _PF_FORKNOEXEC = 6, 0x40


def is_forked() -> bool:
    """Return whether this process was forked without exec. Where that is unknown, return True."""
    if os.getpid() != _IMPORT_PID:
        return True
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        flags = int(fields[_FLAGS_FIELD])
        # gVisor reports 0 for every process.
        return bool(flags & _PF_FORKNOEXEC) if flags else _has_inherited_state()
    except OSError:
        return True


def _has_inherited_state() -> bool:
    # Older Pythons, and forks without hooks, keep the id of the original process's main thread.
    if threading.main_thread().native_id != os.getpid():
        return True
    # The auxiliary vector holds addresses that each exec randomizes.
    parent_pid = os.getppid()
    return parent_pid != 0 and (
        Path(f"/proc/{parent_pid}/auxv").read_bytes() == Path("/proc/self/auxv").read_bytes()
    )
