"""Compiled kernels on disk.

An entry is one checksummed file, renamed into place, so processes need no lock and a damaged file
is only a miss. Its name is its cache key.
"""

import hashlib
import os
import pickle
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
from numba.core import compiler, serialize
from numba.core.registry import cpu_target

from surekern.cpu.cache_key import CacheKey

MAX_ENTRIES = 1000

_MAX_DRAFT_AGE_SECONDS = 24 * 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_INSTALLATION_DIGITS = 24
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
_DRAFT_NAME = re.compile(r"draft-[0-9a-f]{32}\.kernel")
# The package's directory or, in a zip file, the archive.
_INSTALLATION_PATH = next(filter(os.path.exists, Path(__file__).absolute().parents[1:]))


def get_directory() -> Path:
    """Return the cache directory. Raise OSError if it needs a home directory and there is none."""
    try:
        if configured := os.environ.get("SUREKERN_CACHE_DIR"):
            # Dockerfiles, unit files and quoted assignments leave ~ and $HOME unexpanded.
            return Path(os.path.expandvars(configured)).expanduser()
        # Older versions of platformdirs return the ~ that they cannot expand.
        return Path(platformdirs.user_cache_dir("surekern")).expanduser()
    except RuntimeError as error:
        raise OSError(f"the cache directory needs a home directory: {error}") from None


def get_entry_path(key: CacheKey) -> Path:
    name = key.installation[:_INSTALLATION_DIGITS] + key.kernel[_INSTALLATION_DIGITS:]
    return get_directory() / f"{name}.kernel"


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _verify_payload(path: Path, contents: bytes) -> bytes | None:
    checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return payload if checksum == _compute_checksum(path, payload) else None


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code, so it must come from someone who could run code here anyway."""
    if not hasattr(os, "geteuid"):
        return True
    trusted_users = os.geteuid(), 0, _INSTALLATION_PATH.stat().st_uid
    return status.st_uid in trusted_users and not status.st_mode & 0o022


def read_entry(path: Path) -> bytes | None:
    """Return an entry's payload, if it is intact and may be used."""
    try:
        with path.open("rb") as file:
            contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    if (payload := _verify_payload(path, contents)) is not None:
        with suppress(OSError):
            os.utime(path)
    return payload


def load_entry(path: Path) -> Any:
    """Return the compiled kernel in a file, or None."""
    if (payload := read_entry(path)) is None:
        return None
    return compiler.CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def make_directory() -> None:
    """The default directory is private. A configured one may be meant for other users too."""
    mode = 0o755 if os.environ.get("SUREKERN_CACHE_DIR") else 0o700
    get_directory().mkdir(mode, parents=True, exist_ok=True)


def save_entry(path: Path, compiled: Any) -> None:
    """Store a compiled kernel, or raise OSError and leave no file."""
    payload = serialize.dumps(compiled._reduce())
    draft = path.with_name(f"draft-{uuid.uuid4().hex}.kernel")
    make_directory()
    try:
        draft.touch(0o644, exist_ok=False)
        draft.write_bytes(_compute_checksum(path, payload) + payload)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    # Another process may be evicting the same files.
    with suppress(OSError):
        _evict_entries(path.parent, installation=path.name[:_INSTALLATION_DIGITS])


def _evict_entries(directory: Path, installation: str) -> None:
    """Remove abandoned drafts, and surplus entries: first other installations' least recently used.

    Age alone evicts nothing, as an image's entries are as old as the image.
    """
    entries = []
    for path in directory.iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            entries.append(path)
        elif (
            _DRAFT_NAME.fullmatch(path.name)
            and time.time() - path.lstat().st_mtime > _MAX_DRAFT_AGE_SECONDS
        ):
            path.unlink()
    entries.sort(key=lambda path: (path.name.startswith(installation), path.lstat().st_mtime))
    for path in entries[:-MAX_ENTRIES]:
        # The directory may hold the user's files too, so remove only one with a valid checksum.
        if path.is_file() and _verify_payload(path, path.read_bytes()) is not None:
            path.unlink()
