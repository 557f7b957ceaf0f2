"""What `ec init` makes of the user's prompts, and how it says so."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import cast, get_args

from enginecompare.base.compression import unpacked
from enginecompare.base.console import tracked
from enginecompare.base.errors import InputError
from enginecompare.base.text import counted, decode_text, listing, resolve_name
from enginecompare.drafts.user_files import UserFiles
from enginecompare.prompts.examples import Example, example_of, prompt_records
from enginecompare.prompts.grading import UNGRADED, checker_for, choice_index
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, holds_records
from enginecompare.protocol.tasks import AnswerCheck, Split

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


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the user has asked for the file to be read."""

    field: str | None = None
    answer_field: str | None = None
    check: str | None = None
    split: str | None = None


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
