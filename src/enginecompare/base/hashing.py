"""SHA-256 of files, token ids and settings."""

import hashlib
import json
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 20


def sha256_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def fingerprint(*parts: Any) -> str:
    """A hash of JSON values that does not depend on the order of their keys."""
    return sha256_bytes(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode())


def differs_by_line_ends(data: bytes, expected_sha256: str) -> bool:
    """Whether `data` would have the expected hash had its line ends not been converted."""
    unix = data.replace(b"\r\n", b"\n")
    return any(
        other != data and sha256_bytes(other) == expected_sha256 for other in (unix, unix.replace(b"\n", b"\r\n"))
    )


LINE_ENDS_ADVICE = (
    "only its line ends were converted, probably by git at checkout; put `* -text` in .gitattributes "
    "and check it out again"
)
