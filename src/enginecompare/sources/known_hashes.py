"""Hashes of large files, remembered for as long as the file is untouched."""

from pathlib import Path

from filelock import FileLock

from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import fingerprint, sha256_file

# Below this, hashing costs less than remembering.
_REMEMBER_FROM_BYTES = 32_000_000


def known_sha256(path: Path, cache_dir: Path) -> str:
    status = path.stat()
    if status.st_size < _REMEMBER_FROM_BYTES:
        return sha256_file(path)
    state = fingerprint(str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = cache_dir / "hashes" / state
    if not memo.is_file():
        memo.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(memo.parent / ".lock"):  # another run may be hashing the same file
            if not memo.is_file():
                write_atomic(memo, sha256_file(path).encode())
    return memo.read_text()
