"""Hashes of large files, remembered for as long as the file is untouched."""

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from enginecompare.base.errors import EcError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import fingerprint, sha256_file

# Below this, hashing costs less than remembering.
_REMEMBER_FROM_BYTES = 32_000_000
# More than this would only make a disk seek.
_SIDE_BY_SIDE = 4


def _memo(path: Path, cache_dir: Path) -> Path | None:
    status = path.stat()
    if status.st_size < _REMEMBER_FROM_BYTES:
        return None
    state = fingerprint(str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_dir / "hashes" / state


def known_sha256(path: Path, cache_dir: Path) -> str:
    if (memo := _memo(path, cache_dir)) is None:
        return sha256_file(path)
    if not memo.is_file():
        memo.parent.mkdir(parents=True, exist_ok=True)
        # Another thread or run may be hashing the same file.
        with FileLock(memo.with_suffix(".lock")).acquire(poll_interval=0.005):
            if not memo.is_file():
                write_atomic(memo, sha256_file(path).encode())
    return memo.read_text()


def remember_sha256(path: Path, sha256: str, cache_dir: Path) -> None:
    """For a file that was hashed under another name a moment ago."""
    if memo := _memo(path, cache_dir):
        write_atomic(memo, sha256.encode())


def hash_ahead(paths: Iterable[Path], cache_dir: Path) -> None:
    """Start on the large files side by side. `known_sha256` then waits for each, and reports what went wrong."""
    waiting = deque(path for path in paths if path.is_file() and (memo := _memo(path, cache_dir)) and not memo.exists())

    def work() -> None:
        while waiting:
            with suppress(IndexError, OSError, EcError):
                known_sha256(waiting.popleft(), cache_dir)

    for _ in range(min(len(waiting), os.cpu_count() or 1, _SIDE_BY_SIDE)):
        threading.Thread(target=work, daemon=True).start()  # so that Ctrl-C does not wait for a file of 50 GB
