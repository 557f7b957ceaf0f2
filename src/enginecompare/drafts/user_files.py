"""The files that `--text` and `--prompts` name: a file, a folder, or a data set on the Hub."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.text import listing, read_bytes
from enginecompare.drafts.draft import Draft
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, holds_records
from enginecompare.sources.hub import download_file, repository_listing
from enginecompare.sources.patterns import visible_files

_ON_THE_HUB = re.compile(r"hf:/*(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:[/:](.+))?")
_SHARD = re.compile(r"[-_.]\d+(-of-\d+)?(-[0-9a-f]{16})?(?=\.)")
_ABOUT_A_DATA_SET = ("dataset_infos.json", "dataset_info.json", "state.json")


@dataclass(frozen=True)
class UserFiles:
    named: Path
    """As it was typed."""
    paths: dict[str, Path]
    """By the name that a message gives each."""
    repo: str | None = None
    revision: str | None = None

    @classmethod
    def at(cls, named: Path) -> "UserFiles":
        """Those of a data set are downloaded, since they have to be read."""
        if named.exists():
            files = [named / name for name in visible_files(named)] if named.is_dir() else [named]
            return cls(named, {str(file): file for file in files})
        if not (match := _ON_THE_HUB.fullmatch(str(named))):
            hint = (
                f" For a data set on the Hub, write hf:{named}." if len(named.parts) == 2 and not named.suffix else ""
            )
            raise InputError(f"{named} does not exist.{hint}")
        repo, wanted, part = match.groups()
        listed = repository_listing(repo, "dataset", wanted)
        names = _one_split(repo, list(listed.files), part or "")
        return cls(
            named,
            {name: download_file(repo, "dataset", listed.revision, name) for name in names},
            repo,
            listed.revision,
        )

    def contents(self) -> Iterator[tuple[str, bytes]]:
        return ((name, read_bytes(path, MAX_RECORD_FILE_BYTES)) for name, path in self.paths.items())

    def declare(self, draft: Draft, key: str) -> None:
        if self.repo:
            draft.table(
                "sources", key, kind="hf-dataset", repo=self.repo, revision=self.revision, include=list(self.paths)
            )
        else:
            draft.local_source(key, self.named)


def _words(name: str) -> set[str]:
    """Each folder and file name, whole and in its parts."""
    return {*re.split(r"[/:]", name), *re.split(r"[/:.-]", name), *re.split(r"[/:._-]", name)} - {""}


def _one_split(repo: str, files: list[str], part: str) -> list[str]:
    """The files of one configuration and split, which the words of `part` choose."""
    splits: dict[str, list[str]] = {}
    for name in (name for name in files if holds_records(name) and Path(name).name not in _ABOUT_A_DATA_SET):
        splits.setdefault(_SHARD.sub("", name), []).append(name)
    if not splits:
        raise InputError(f"The data set {repo} has no Parquet, JSON or CSV files. Save its records as one of those.")
    wanted = set(re.split(r"[/:]", part)) - {""}
    fitting = [split for split in splits if wanted <= _words(split)]
    # `main/test` means that file, and not also `main/test-hard`.
    fitting = [split for split in fitting if part in (split, split.partition(".")[0])] or fitting
    if len(fitting) != 1:
        parts = [split.partition(".")[0] for split in fitting or splits]
        problem = "Which part of {} do you mean?" if fitting else f"{{}} has no part {part!r}."
        raise InputError(f"{problem.format(repo)} It has {listing(parts, 12)}. Name one, as in hf:{repo}/{parts[0]}")
    return splits[fitting[0]]
