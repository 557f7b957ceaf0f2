"""What the panel's records should hold."""

from functools import cached_property

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.blocks.generated.records import ALONE, GeneratedReceipt, GeneratedRequest, Slot
from enginecompare.client.targets import Target
from enginecompare.engines.arms import able_arms, arm_fingerprint, is_sized_otherwise
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import built
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.model import Protocol
from enginecompare.runs.command import Command
from enginecompare.runs.run import Run
from enginecompare.schedule.pace import Pace
from enginecompare.schedule.tally import Tally
from enginecompare.stats.intervals import LEVEL
from enginecompare.stats.looks import level_at

FIRST_LOOK = 16
# Raised when a reply would be scored otherwise, so that stored scores are made again.
_METHOD = 1


def interval_level(size: int, cap: int | None, level: float = LEVEL) -> float:
    """With it, the intervals of regret and of blunders hold at `level` together, and over all looks up to a `cap`."""
    level = 1 - (1 - level) / 2
    return level_at(size, cap, level, FIRST_LOOK) if cap else level


def part_command(arm: str | None) -> Command:
    return Command("generate", arm) if arm else Command("generate", flags=("--score",))


def declared_panel(protocol: Protocol) -> Generated:
    if protocol.generated is None:
        raise InputError("This protocol has no panel of generated text. Add [generated] to it.")
    return protocol.generated


class PanelPlan:
    def __init__(self, run: Run) -> None:
        self.run, self.panel, self.arms = run, declared_panel(run.protocol), able_arms(run, GENERATED)
        entries = built(run, PROMPT_INDEX, GENERATED).prompts
        self._prompts = {(entry.content, entry.prompt_index): entry.sha256 for entry in entries}
        self._settings: dict[str, str] = {}
        self.conditions = [ALONE, *self.panel.conditions]
        self.cap = sum(entry.content == "short" for entry in entries)
        self.pace = Pace(self.cap, FIRST_LOOK if self.panel.stop_early else None)

    def level(self, size: int, level: float) -> float:
        return interval_level(size, self.cap if self.panel.stop_early else None, level)

    def slots(self, size: int) -> list[Slot]:
        return [Slot(condition, index) for index in range(size) for condition in self.conditions]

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
        if slot.condition == "long" or (arm, slot.condition) == (self.arms[0], ALONE):
            return None
        return self.arms[0] if slot.condition == ALONE else arm, Slot(ALONE, slot.prompt_index)

    @cached_property
    def _teacher(self) -> str:
        return arm_fingerprint(self.run, self.panel.teacher, capture=True)

    def score_fingerprint(self, request: GeneratedRequest, beside: GeneratedRequest | None) -> str:
        counts = request.expected_prompt_tokens, request.usage
        replies = request.reply_sha256, beside and beside.reply_sha256
        return fingerprint(_METHOD, self._teacher, request.fingerprint, counts, replies)

    def unlike(self, other: "PanelPlan") -> str | None:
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

    def tally(self, arm: str, receipt: GeneratedReceipt | None, size: int) -> Tally:
        """Replies beyond the prompts at which the panel has ended are kept, and count for nothing."""
        tally = Tally(
            part=GENERATED,
            arm=arm,
            subject=f"the generated text of {arm}",
            command=self.command(arm),
            items="replies",
            planned=[slot.key for slot in self.slots(size)],
        )
        if receipt is None or not receipt.replies:
            tally.missing = list(tally.planned)
            return tally
        engine, possible, is_fresh = receipt.engine(self.run), set(self.slots(self.cap)), {}
        is_current = not is_sized_otherwise(self.run.protocol, arm, engine.identity)
        for request in (request for request in receipt.replies if request.slot in possible):
            slot = request.slot
            is_fresh[slot.key] = is_current and request.fingerprint == self.fingerprint(arm, slot)
            if is_fresh[slot.key] and request.prompt_sha256 != self._prompts[slot.content, slot.prompt_index]:
                tally.faults[slot.key] = "has the prompt of another request"
            elif receipt.checks is None:
                tally.faults[slot.key] = "was sent without the checks that come first"
        tally.count([request.slot.key for request in receipt.replies], is_fresh)
        tally.hold_to_one_engine(engine, receipt.origins)
        tally.failed = sum(request.failed for request in receipt.replies)
        return tally
