"""What `ec init` makes of the files that `--text` and `--prompts` name, and how it says so."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast, get_args

from enginecompare.base.console import tracked
from enginecompare.base.errors import InputError
from enginecompare.base.files import unpacked
from enginecompare.base.text import counted, decode_text, listing, read_bytes, resolve_name
from enginecompare.drafts.draft import Draft
from enginecompare.prompts.documents import domains_of, texts_of_file
from enginecompare.prompts.examples import Example, example_of, prompt_records
from enginecompare.prompts.grading import UNGRADED, checker_for, choice_index
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, Text, holds_records
from enginecompare.protocol.tasks import AnswerCheck, Split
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
    is_public: bool = False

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
            listed.is_public,
        )

    def contents(self) -> Iterator[tuple[str, bytes]]:
        return ((name, read_bytes(path, MAX_RECORD_FILE_BYTES)) for name, path in self.paths.items())

    def declare(self, draft: Draft, key: str) -> None:
        if self.repo:
            where = {"repo": self.repo, "revision": self.revision, "include": list(self.paths)}
            draft.table("sources", key, kind="hf-dataset", **where, public=self.is_public or None)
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


NO_CHECK = "none"
_WHOLE = "whole"
_SHOWN_CHARACTERS = 160
_CHECKS_IN_WORDS = {
    "exact": "the exact text",
    "contains": "the answer's text being in the reply",
    "pattern": "a pattern",
    "number": "the final number",
    "math": "the last \\boxed{}",
    "choice": "the choice",
    "tools": "the tool calls",
}


class Reading(NamedTuple):
    """How the user has asked for the file to be read."""

    field: str | None
    answer_field: str | None
    check: str | None
    split: str | None


@dataclass
class UserPrompts:
    files: UserFiles
    reading: Reading
    examples: list[Example] = field(default_factory=list)
    split: Split | None = None
    check: str | None = None
    """None if nothing is graded."""
    first_choice: int = 0
    checks: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, files: UserFiles, reading: Reading) -> "UserPrompts":
        """Every record is read now, so that a fault in one shows before anything is written."""
        found = cls(files, reading)
        check = resolve_name("check", reading.check or "auto", [*get_args(AnswerCheck), NO_CHECK])
        found._settle_split()
        records = [
            one for name, data in files.contents() for one in prompt_records(name, data, reading.field, found.split)
        ]
        places = []
        for record in tracked("Reading the prompts", records):
            if example := example_of(record, reading.field, reading.answer_field, is_graded=check != NO_CHECK):
                found.examples.append(example)
                places.append(record.place)
        if not found.examples:
            raise InputError(f"{files.named} holds no text.")
        if blank := len(records) - len(places):
            found.remarks.append(f"Left out: {counted(blank, 'record')} with no prompt.")
        if check != NO_CHECK:
            found._settle_first_choice()
            checkers = (
                checker_for(one, check, found.first_choice, place)
                for one, place in zip(found.examples, places, strict=True)
            )
            found.checks = Counter(checker.kind for checker in checkers if checker is not UNGRADED)
            found.check = check if found.checks else None
        return found

    def _settle_split(self) -> None:
        """One text file may be one prompt, or one a line, or one a paragraph."""
        ways = [*get_args(Split), _WHOLE]
        way = self.reading.split and resolve_name("way to split", self.reading.split, ways)
        if way and all(map(holds_records, self.files.paths)):
            raise InputError(f"--split is for plain text, and {self.files.named} holds records.")
        if not way and self.files.named.is_file() and not holds_records(self.files.named.name):
            [(name, data)] = self.files.contents()
            text = decode_text(unpacked(name, data, MAX_RECORD_FILE_BYTES), name).strip()
            counts = {"lines": len(re.split(r"\n\s*", text)), "paragraphs": len(re.split(r"\n\s*\n", text))}
            if counts["lines"] > 1:
                way = self._asked(f"{name} can be read as {counted(counts['lines'], 'prompt')}, one a line", counts)
        self.split = cast(Split, way) if way and way != _WHOLE else None

    def _asked(self, opening: str, counts: dict[str, int]) -> str:
        """A script cannot be asked. It gets the likelier way, and is told."""
        likelier = "paragraphs" if counts["paragraphs"] > 1 else "lines"
        between = f", as {counts['paragraphs']} paragraphs" if counts["paragraphs"] > 1 else ""
        ways = f"{opening}{between}, or as one whole."
        if sys.stdin.isatty() and sys.stderr.isatty():
            print(
                f"{ways}\nWhich do you mean: lines, paragraphs or whole? [{likelier}] ",
                end="",
                file=sys.stderr,
                flush=True,
            )
            return resolve_name("way to split", sys.stdin.readline().strip() or likelier, [*counts, _WHOLE])
        self.remarks.append(
            f"{ways} It is read by {likelier}. Is that right? If not, give --split lines, paragraphs or whole."
        )
        return likelier

    def _settle_first_choice(self) -> None:
        numbers = [(index, len(one.choices)) for one in self.examples if (index := choice_index(one)) is not None]
        has_zero, has_last = any(index == 0 for index, _ in numbers), any(index == size for index, size in numbers)
        self.first_choice = int(has_last and not has_zero)
        if numbers and not (has_zero or has_last):
            self.remarks.append(
                "The answers are numbers of choices, and could count from 0 or from 1. They are read from 0. Is that"
                " right? If not, set `first_choice = 1` under [tasks.prompts]."
            )

    @property
    def longest_bytes(self) -> int:
        return max(
            len(one.chat.model_dump_json(exclude_unset=True)) + sum(map(len, one.later_turns)) for one in self.examples
        )

    @property
    def shares_a_prefix(self) -> bool:
        """Whether all open with one system prompt, or have the same tools."""
        first, chats = self.examples[0].chat, [one.chat for one in self.examples]
        has_one = len(chats) > 1 and (first.tools or len(first.messages) > 1)
        return bool(has_one) and all(
            (chat.messages[:-1][:1], chat.tools) == (first.messages[:-1][:1], first.tools) for chat in chats
        )

    def in_words(self) -> list[str]:
        examples, roles = self.examples, {name: role for one in self.examples for name, role in one.roles.items()}
        lines = [f"Read {counted(len(examples), 'prompt')} from {self.files.named}."]
        if any(map(holds_records, self.files.paths)):
            lines.append(f"Fields: {listing((f'{name} ({role})' for name, role in roles.items()), 12)}.")
        if unused := dict.fromkeys(name for one in examples for name in one.unused if name not in roles):
            lines.append(f"Not used: {listing(unused, 12)}.")
        if replied := sum(bool(one.reply) for one in examples):
            lines.append(
                f"In {replied:,}, the assistant's last reply is not sent, since the arms are to give their own."
            )
        if turns := sum(bool(one.later_turns) for one in examples):
            lines.append(
                f"In {turns:,}, the user has later turns. Block L sends each after the arm's reply; the others"
                " send only the first."
            )
        if self.checks:
            ways = ", ".join(f"{count:,} by {_CHECKS_IN_WORDS[kind]}" for kind, count in self.checks.most_common())
            rest = len(examples) - self.checks.total()
            lines.append(f"Graded: {ways}." + (f" Not graded: {rest:,} with no answer." if rest else ""))
        return [*lines, *self.remarks, "The first:", *self._first()]

    def _first(self) -> list[str]:
        first = self.examples[0]
        lines = first.chat.in_words().split("\n")
        lines = lines if len(lines) <= 12 else [*lines[:6], "[...]", *lines[-5:]]
        checker = checker_for(first, self.check, self.first_choice, "") if self.check else UNGRADED
        lines += [f"-> {checker.in_words()}"] if checker is not UNGRADED else []
        return [f"  | {line[:_SHOWN_CHARACTERS]}{' [...]' if len(line) > _SHOWN_CHARACTERS else ''}" for line in lines]


@dataclass(frozen=True)
class UserText:
    files: UserFiles
    texts: list[Text]
    chats: list[Example]
    """In place of the texts."""
    names_in_folder: list[str] = field(default_factory=list)
    """Of the files that hold text, if a folder was named."""

    @classmethod
    def read(cls, files: UserFiles, field: str | None) -> "UserText":
        """Every file is read now, so that a fault in one shows before anything is written."""
        try:
            found = {path: [text for _, text in texts_of_file(path, name, field)] for name, path in files.paths.items()}
        except InputError:
            if chats := _conversations(files, field):
                return cls(files, [], chats)
            raise
        if not (texts := [text for own in found.values() for text in own if not text.is_blank]):
            raise InputError(f"{files.named} holds no text.")
        held = [path for path, own in found.items() if files.named.is_dir() and not all(one.is_blank for one in own)]
        return cls(files, texts, [], [path.relative_to(files.named).as_posix() for path in held])

    @property
    def has_records(self) -> bool:
        return any(map(holds_records, self.files.paths))

    @property
    def answered(self) -> list[Example]:
        return [one for one in self.chats if _has_assistant(one)]

    def in_words(self) -> list[str]:
        if not self.chats:
            return []
        lines = [f"Read {counted(len(self.chats), 'conversation')} from {self.files.named}."]
        if lacking := len(self.chats) - len(self.answered):
            lines.append(f"Left out: {lacking:,} with no turn of the assistant's, or with parts that are not text.")
        domains = sorted(set(domains_of(self.chats, "other")))
        by_domain = f", and given by domain: {listing(domains, 8)}" if len(domains) > 1 else ""
        return [*lines, f"The assistant's turns are scored through the chat template{by_domain}."]


def _has_assistant(example: Example) -> bool:
    return example.whole.is_text and any(message.role == "assistant" for message in example.whole.messages)


def _conversations(files: UserFiles, field: str | None) -> list[Example]:
    with suppress(InputError):
        records = (record for name, data in files.contents() for record in prompt_records(name, data, field, None))
        examples = list(filter(None, (example_of(record, field, is_graded=False) for record in records)))
        if any(map(_has_assistant, examples)):
            return examples
    return []
