"""MANIFEST.json and SHA256SUMS: the hash of every file of a run."""

from collections.abc import Mapping
from pathlib import Path

from enginecompare.base.files import PARTIAL_SUFFIX, is_litter, write_atomic
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import json_bytes
from enginecompare.base.stored import Format
from enginecompare.runs import layout

MANIFEST_FILE = "MANIFEST.json"
SUMS_FILE = "SHA256SUMS"
ATTRIBUTES_FILE = ".gitattributes"
ATTRIBUTES = b"# Every file here is hashed, so git must not convert its line ends.\n* -text\n"


class Manifest(Format):
    """The hash of every other file of a run. SHA256SUMS repeats it for `sha256sum -c`."""

    format_name = "manifest"

    about: str
    files: dict[str, str]


def _in_order(hashes: Mapping[str, str]) -> dict[str, str]:
    return {name: hashes[name] for name in sorted(hashes, key=lambda name: name.split("/"))}


def manifest_files(hashes: Mapping[str, str]) -> dict[str, bytes]:
    """Both files, which follow from the hashes alone: a changed byte in either shows."""
    about = f"SHA-256 of every file of this run except this one and {SUMS_FILE}, which lists this one too."
    manifest = json_bytes(Manifest(about=about, files=_in_order(hashes)))
    listed = _in_order({**hashes, MANIFEST_FILE: sha256_bytes(manifest)})
    return {
        MANIFEST_FILE: manifest,
        SUMS_FILE: "".join(f"{value}  {name}\n" for name, value in listed.items()).encode(),
    }


def hash_folder(folder: Path) -> dict[str, str]:
    names = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: sha256_file(path)
        for name, path in names.items()
        if name not in (MANIFEST_FILE, SUMS_FILE)
        and not name.endswith(PARTIAL_SUFFIX)
        and ".git" not in name.split("/")
        and not is_litter(path)
    }


def write_manifest(folder: Path) -> None:
    if not (folder / ATTRIBUTES_FILE).exists():
        write_atomic(folder / ATTRIBUTES_FILE, ATTRIBUTES)
    for name, data in manifest_files(hash_folder(folder)).items():
        write_atomic(folder / name, data)


def evidence_digest(hashes: Mapping[str, str], uid: str, hardware: str) -> str:
    """Of the lines of SHA256SUMS for the evidence, and of the two facts in RUN.json that no step changes."""
    bookkeeping = MANIFEST_FILE, SUMS_FILE, ATTRIBUTES_FILE, layout.RUN
    names = [name for name in _in_order(hashes) if name not in bookkeeping and not layout.is_summary(name)]
    return sha256_bytes("".join([*(f"{hashes[name]}  {name}\n" for name in names), f"{uid}\n{hardware}\n"]).encode())
