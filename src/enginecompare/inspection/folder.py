"""A stranger's folder: only its regular files are read, within limits, and no link is followed."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, is_litter
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, sha256_file
from enginecompare.base.jsonio import Json, read_object
from enginecompare.inspection.outcome import Check

MAX_FILES = 100_000
MAX_DEPTH = 32
MAX_FILE_BYTES = 256_000_000
MAX_TOTAL_BYTES = 4_000_000_000


@dataclass
class Folder:
    root: Path
    sizes: dict[str, int]
    """Of each regular file, by its path."""
    irregular: list[str]
    """Links, devices, pipes and sockets."""
    folders: set[str]
    litter: list[str] = field(default_factory=list)
    """What file managers have left, which is no part of it."""

    @classmethod
    def survey(cls, root: Path, skipped: Collection[str] = ()) -> "Folder":
        """List the folder, and refuse one beyond the limits before it is read.

        `skipped` names are left out at every level. Without them only the root's .git is, so that no name which a
        record gives can reach a link that was not seen.
        """
        folder, waiting, entries = cls(root, {}, [], set()), [""], 0
        while waiting:
            prefix = waiting.pop()
            with os.scandir(root / prefix) as listing:
                listed = list(islice(listing, MAX_FILES + 1))
            for entry in sorted(listed, key=lambda entry: entry.name):
                name, entries = prefix + entry.name, entries + 1
                if entries > MAX_FILES or name.count("/") > MAX_DEPTH:
                    raise InputError(
                        f"{root} has more than {MAX_FILES:,} files or {MAX_DEPTH} levels, the limits of ec verify."
                    )
                if name == ".git" or entry.name in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folder.folders.add(name)
                    waiting.append(f"{name}/")
                elif is_litter(Path(entry.path)):
                    folder.litter.append(name)
                elif entry.is_file(follow_symlinks=False):
                    folder.sizes[name] = entry.stat().st_size
                else:
                    folder.irregular.append(name)
        if large := [name for name, size in folder.sizes.items() if size > MAX_FILE_BYTES]:
            raise InputError(
                f"{root / large[0]} is larger than {format_bytes(MAX_FILE_BYTES)}, the limit of ec verify."
            )
        if sum(folder.sizes.values()) > MAX_TOTAL_BYTES:
            raise InputError(f"{root} is larger than {format_bytes(MAX_TOTAL_BYTES)}, the limit of ec verify.")
        return folder

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {name: sha256_file(self.root / name) for name in self.sizes}

    def path(self, name: str) -> Path:
        if name not in self.sizes:
            raise InputError(f"{name}: missing")
        return self.root / name

    def bytes(self, name: str) -> bytes:
        return self.path(name).read_bytes()

    def text(self, name: str) -> str:
        return self.bytes(name).decode(errors="replace")

    def below(self, prefix: str) -> list[str]:
        return [name for name in self.sizes if name.startswith(prefix)]

    def holds(self, name: str) -> bool:
        return name in self.sizes or name.rstrip("/") in self.folders

    def json(self, name: str) -> Json:
        return read_object(self.path(name))

    def check_listed(
        self, check: Check, listed: dict[str, str], prefix: str, exempt: tuple[str, ...], manifest: str
    ) -> None:
        """Every listed file below `prefix` has its hash, and there is no other."""
        for name, expected in listed.items():
            actual = self.hashes.get(prefix + name)
            if actual is None and prefix + name in self.litter:
                continue
            if actual is None:
                check.fail(f"{prefix}{name}: listed in {manifest}, but missing")
            elif actual != expected:
                converted = differs_by_line_ends(self.bytes(prefix + name), expected)
                check.fail(
                    f"{prefix}{name}: " + (LINE_ENDS_ADVICE if converted else f"its hash is not the one in {manifest}")
                )
        for name in self.sizes:
            if (
                name.startswith(prefix)
                and name.removeprefix(prefix) not in listed
                and name.removeprefix(prefix) not in exempt
            ):
                check.fail(f"{name}: not listed in {manifest}")
