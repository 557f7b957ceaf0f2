"""The panel's prompts, and what its records should hold.

No prompt has a nonce: every arm, and the teacher, must read the same.
"""

import random
from collections.abc import Sequence
from functools import cached_property

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.generated.records import (
    ALONE,
    CONDITIONS,
    NUCLEUS,
    SAMPLED,
    GeneratedReceipt,
    GeneratedRequest,
    Slot,
)
from enginecompare.client.targets import Target
from enginecompare.compare.intervals import LEVEL, level_at, looks
from enginecompare.engines.arms import able_arms, arm_fingerprint, is_sized_otherwise
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.contexts import filler_document
from enginecompare.prompts.index import PROMPT_INDEX, IndexedPrompt
from enginecompare.prompts.prompt_set import PromptBuild, built
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.model import Protocol
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.coverage import Coverage
from enginecompare.schedule.step import Pace

FIRST_LOOK = 16
# Raised when a reply would be scored otherwise, so that stored scores are made again.
_METHOD = 1
_SAMPLED_TOKENS, _NUCLEUS_TOKENS = 128, 16


def interval_level(size: int, cap: int | None, level: float = LEVEL) -> float:
    """With it, the intervals of regret and of blunders hold at `level` together, and over all looks up to a `cap`."""
    level = 1 - (1 - level) / 2
    return level_at(size, looks(cap, FIRST_LOOK), level) if cap else level


def ways_of(conditions: Sequence[str]) -> list[str]:
    """In which each prompt is sent."""
    return [ALONE, *(way for one in conditions for way in (SAMPLED if one == "sampling" else [one]))]


def reply_tokens(way: str, most: int) -> int:
    """An ignored top-p shows soonest."""
    return most if way not in SAMPLED else min(most, _NUCLEUS_TOKENS if way == NUCLEUS else _SAMPLED_TOKENS)


def part_command(arm: str | None) -> Command:
    return Command("generate", arm) if arm else Command("generate", flags=("--score",))


def declared_panel(protocol: Protocol) -> Generated:
    if protocol.generated is None:
        raise InputError("This protocol has no panel of generated text. Add [generated] to it.")
    return protocol.generated


class GeneratedPlan:
    def __init__(self, run: Run) -> None:
        self.run, self.panel, self.arms = run, declared_panel(run.protocol), able_arms(run, GENERATED)
        entries = built(run, PROMPT_INDEX, GENERATED).prompts
        self._prompts = {(entry.content, entry.prompt_index): entry.sha256 for entry in entries}
        self._settings: dict[str, str] = {}
        self.conditions = [ALONE, *(one for one in self.panel.conditions if one in CONDITIONS)]
        """Those of its greedy replies."""
        self._ways = ways_of(self.panel.conditions)
        self.cap = sum(entry.content == "short" for entry in entries)
        self.pace = Pace(self.cap, FIRST_LOOK if self.panel.stop_early else None)

    def level(self, size: int, level: float) -> float:
        return interval_level(size, self.cap if self.panel.stop_early else None, level)

    def slots(self, size: int) -> list[Slot]:
        return [Slot(condition, index) for index in range(size) for condition in self._ways]

    def seed(self, slot: Slot) -> int:
        """Replies that are sampled with one seed would not be independent."""
        turn = list(SAMPLED).index(slot.condition) if slot.condition in SAMPLED else 0
        return self.panel.seed + slot.prompt_index + turn * self.cap

    def command(self, arm: str | None) -> Command:
        """What sends an arm's prompts, or without an arm scores the replies."""
        return Command("generate") if self.panel.stop_early else part_command(arm)

    def fingerprint(self, arm: str, slot: Slot) -> str:
        panel = self.panel
        if arm not in self._settings:
            sending = Target(label=arm, greedy=True).request_settings(self.run)
            self._settings[arm] = fingerprint(*sending, self._requests)
        streams = panel.streams if slot.condition == "load" else 1
        return fingerprint(self._settings[arm], slot.key, self._prompts[slot.content, slot.prompt_index], streams)

    def beside(self, arm: str, slot: Slot) -> tuple[str, Slot] | None:
        """The reply that one is set beside, to see where they part: its own when sent alone, or the first arm's."""
        if slot.condition in ("long", *SAMPLED) or (arm, slot.condition) == (self.arms[0], ALONE):
            return None
        return self.arms[0] if slot.condition == ALONE else arm, Slot(ALONE, slot.prompt_index)

    @cached_property
    def _teacher(self) -> str:
        return arm_fingerprint(self.run, self.panel.teacher, capture=True)

    def score_fingerprint(self, request: GeneratedRequest, beside: GeneratedRequest | None) -> str:
        counts = request.expected_prompt_tokens, request.usage
        replies = request.reply_sha256, beside and beside.reply_sha256
        return fingerprint(_METHOD, self._teacher, request.fingerprint, counts, replies)

    def unlike(self, other: "GeneratedPlan") -> str | None:
        """Why the replies of another run may not be compared with these, if they may not."""
        differences = {
            "the prompts differ": self._prompts != other._prompts,
            "the teachers differ": self._teacher != other._teacher,
            "the requests differ": self._requests != other._requests,
        }
        return next((reason for reason, applies in differences.items() if applies), None)

    @property
    def _requests(self) -> object:
        return self.panel.max_tokens, self.panel.top_logprobs, self.panel.extra_body

    def coverage(self, arm: str, receipt: GeneratedReceipt | None, size: int) -> Coverage:
        """Replies beyond the prompts at which the panel has ended are kept, and count for nothing."""
        coverage = Coverage(
            part=GENERATED,
            arm=arm,
            subject=f"the generated text of {arm}",
            command=self.command(arm),
            items="replies",
            planned=[slot.key for slot in self.slots(size)],
        )
        if receipt is None or not receipt.replies:
            coverage.missing = list(coverage.planned)
            return coverage
        engine, possible, is_fresh = receipt.engine(self.run), set(self.slots(self.cap)), {}
        is_current = not is_sized_otherwise(self.run.protocol, arm, engine.identity)
        for request in (request for request in receipt.replies if request.slot in possible):
            slot = request.slot
            is_fresh[slot.key] = is_current and request.fingerprint == self.fingerprint(arm, slot)
            if is_fresh[slot.key] and request.prompt_sha256 != self._prompts[slot.content, slot.prompt_index]:
                coverage.faults[slot.key] = "has the prompt of another request"
            elif receipt.checks is None:
                coverage.faults[slot.key] = "was sent without the checks that come first"
        coverage.count([request.slot.key for request in receipt.replies], is_fresh)
        coverage.hold_to_one_engine(engine, receipt.origins)
        coverage.failed = sum(request.failed for request in receipt.replies)
        return coverage


def _wanted(content: str, number: int, task: Task) -> Wanted:
    entry = IndexedPrompt(id=f"G-{content}-p{number}", content=content, prompt_index=number, nonce_place="none")
    return Wanted(f"G/{content}/p{number}.json", entry, task.chat, {"item": task.item})


def build_panel_prompts(build: PromptBuild, panel: Generated) -> None:
    if not build.tokenizer.has_template:
        raise InputError(
            f"The tokenizer {build.tokenizer.name} has no chat template, so the teacher cannot read a prompt as the"
            " servers do. Name a tokenizer that has one, or leave out [generated]."
        )
    chat, tasks = build.chat, build.chat.tasks_of(panel.tasks)
    random.Random(panel.seed).shuffle(tasks)
    tasks = tasks[: panel.prompts]
    entries = chat.add([_wanted("short", number, task) for number, task in enumerate(tasks)])
    if "long" in panel.conditions:
        length = panel.long_tokens
        context = build.library.joined(panel.context) if panel.context else filler_document(build.tokenizer, length)
        for number, task in enumerate(tasks):
            chat.add_filled(wanted := _wanted("long", number, task), context, length)
            entries.append(wanted.entry)
    index = chat.index()
    index.prompts = entries
    build.add_index(GENERATED, index)
