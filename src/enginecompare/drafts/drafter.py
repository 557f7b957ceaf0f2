"""How a block takes part in `ec init`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from enginecompare.base.gpus import has_gpu
from enginecompare.base.text import resolve_name
from enginecompare.base.urls import is_local
from enginecompare.changes.change import EnginePath
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.model_facts import WEIGHT_FILES, ModelFacts
from enginecompare.drafts.user_files import Reading, UserFiles, UserPrompts, UserText
from enginecompare.protocol.model import Margins
from enginecompare.protocol.tasks import PROMPT_ROOM_TOKENS

# Weights a second on two CPU cores. In cpu-demo, 135M weights prefill at about 250 tokens/s and decode at about 35.
_PREFILL_RATE = 135e6 * 250
_DECODE_RATE = 135e6 * 35


@dataclass(frozen=True)
class Preset:
    most_windows: int
    goal: float
    window_tokens: int
    prompts: int
    """How many the selection `prompts` takes."""
    lengths: tuple[int, ...]
    levels: tuple[int, ...]
    max_tokens: int
    caps: tuple[int, ...]
    long_prompts: int
    """How many of them Block L sends, once in each stage."""
    generated_prompts: int
    generated_tokens: int
    long_tokens: int
    """This and the two before it are those of the panel of generated text."""


# With these counts of long prompts, an arm whose loops lie at the margin passes in under 3% of trials.
PRESETS = {
    "small": Preset(256, 0.1, 256, 32, (256,), (1, 2), 32, (192,), 24, 64, 64, 1024),
    "medium": Preset(256, 0.05, 1024, 64, (1024, 4096), (1, 4), 256, (2048,), 36, 128, 256, 4096),
    "large": Preset(1024, 0.03, 2048, 64, (1024, 8192, 32_768), (1, 4, 16), 1024, (8192, 32_768), 64, 256, 512, 32_768),
}

# Block T, where engines are quick enough for prompts, replies and concurrency like those of real use.
ON_A_GPU: dict[str, dict[str, Any]] = {
    "small": {"lengths": (1024,), "levels": (1, 8), "max_tokens": 256},
    "medium": {"lengths": (1024, 8192), "levels": (1, 8, 32), "max_tokens": 512},
    "large": {"levels": (1, 8, 32, 128)},
}


def is_quick(arms: list[ArmSpec]) -> bool:
    """Whether they run on a GPU, or on somebody else's machine."""
    return has_gpu() or all(arm.kind == "url" and not is_local(arm.value) for arm in arms)


# The others are a protocol's defaults. No failure in 17 batches or prompts rules out a rate of 15%, not of 10%.
MARGINS = Margins(errors=0.15)

START_S = 10
"""To start an engine."""


class Rates(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float
    assumes: str

    @classmethod
    def of(cls, weights: float | None) -> "Rates":
        if weights is None:
            return cls(1000, 50, "servers that decode 50 tokens/s")
        if has_gpu():
            return cls(min(8e9 * 3000 / weights, 20_000), min(8e9 * 60 / weights, 300), "one GPU")
        return cls(_PREFILL_RATE / weights, _DECODE_RATE / weights, "two CPU cores")


_DEFAULT_PROMPTS = "stage0/varied/prompts.toml"
_DEFAULT_COUNT = 64
_SMALL_WEIGHTS = 2e9


@dataclass(frozen=True, kw_only=True)
class LoadWishes:
    rates: tuple[float, ...]
    ttft_limit_s: float | None = None
    token_limit_s: float | None = None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Wishes:
    arms: list[ArmSpec]
    model: str | None = None
    text: Path | None = None
    prompts: Path | None = None
    text_field: str | None = None
    size: str = "small"
    blocks: tuple[str, ...] = ()
    load: LoadWishes | None = None
    times_briefly: bool = False
    """Whether speed is wanted only as a figure beside precision, with no decision."""
    windows: int | None = None
    teacher: str | None = None
    """An arm, a form of arm, or `none`."""
    whole_text: bool = False
    like_llama_perplexity: bool = False
    exact_rows: bool = False
    max_size: str | None = None
    margins: Mapping[str, float] = field(default_factory=dict)
    window_tokens: int | None = None
    generated: bool = False
    conditions: tuple[str, ...] = ()
    take: int | None = None
    answer_field: str | None = None
    check: str | None = None
    split: str | None = None
    nonce: str | None = None
    lengths: tuple[int, ...] = ()
    recall: tuple[int, ...] = ()


ArmPair = tuple[ArmSpec, ArmSpec]


@dataclass
class Study:
    """What is being drafted."""

    wishes: Wishes
    model: ModelFacts | None
    preset: Preset
    arms: list[ArmSpec]
    """Those that were asked for, and the teacher."""
    teacher: ArmSpec | None = None
    """Of Block Q. Without one, arms are held against each other."""
    generates: bool = False
    """Whether Block Q has a panel of generated text for all its arms."""
    paths: dict[ArmPair, list[EnginePath]] = field(default_factory=dict)
    """For each pair whose precision is compared: what its changes act on, beyond prefill."""

    def by_rows(self, path: EnginePath) -> list[ArmPair]:
        """The pairs for which rows can exercise a path."""

        def can(arm: ArmSpec) -> bool:
            return arm.gives_rows and (path == "long" or (path == "decoding" and arm.decodes_rows))

        return [pair for pair, paths in self.paths.items() if path in paths and all(map(can, pair))]

    @property
    def by_text(self) -> dict[ArmPair, list[EnginePath]]:
        """What is left to generated text, if there can be any."""
        if not (self.teacher and self.teacher.kind != "sketch" and self.model and self.model.has_chat_template):
            return {}
        served = {pair: paths for pair, paths in self.paths.items() if set(pair) <= {self.teacher, *self.served}}
        left = {pair: [path for path in paths if pair not in self.by_rows(path)] for pair, paths in served.items()}
        return {pair: paths for pair, paths in left.items() if paths}

    @property
    def is_small(self) -> bool:
        """Whether the model is soon downloaded and loaded."""
        return bool(self.model and self.model.weights and self.model.weights <= _SMALL_WEIGHTS)

    @property
    def has_weights(self) -> bool:
        return bool(self.model and (self.model.file or self.model.patterns(WEIGHT_FILES[:1])))

    @property
    def served(self) -> list[ArmSpec]:
        """The arms that can be sent chat requests."""
        lacks_template = self.model and not self.model.has_chat_template
        return [
            arm for arm in self.wishes.arms if arm.is_served and not (arm.engine == "transformers" and lacks_template)
        ]

    @property
    def sent_to(self) -> list[ArmSpec]:
        """If none can be, the arms stand in the protocol all the same, and a run says why each cannot."""
        return self.served or self.wishes.arms

    @property
    def timed(self) -> list[ArmSpec]:
        return [arm for arm in self.sent_to if not arm.why_not_timed]

    @property
    def rates(self) -> Rates:
        is_here = any(arm.gives_rows for arm in self.arms)
        rates = Rates.of(self.model.weights if self.model and is_here else None)
        if any(arm.why_not_timed for arm in self.arms):
            return Rates(rates.prefill / 4, rates.decode / 2, f"{rates.assumes} with no vector instructions")
        return rates

    @cached_property
    def own_text(self) -> UserText | None:
        return UserText.read(UserFiles.at(self.wishes.text), self.wishes.text_field) if self.wishes.text else None

    @cached_property
    def own_prompts(self) -> UserPrompts | None:
        wishes = self.wishes
        reading = Reading(wishes.text_field, wishes.answer_field, wishes.check, wishes.split)
        return UserPrompts.read(UserFiles.at(wishes.prompts), reading) if wishes.prompts else None

    @property
    def is_graded(self) -> bool:
        return bool(self.own_prompts and self.own_prompts.check)

    @property
    def prompt_count(self) -> int:
        """Of the selection `prompts`."""
        built_in = _DEFAULT_COUNT if self.generates or self.by_text else self.preset.prompts
        count = len(self.own_prompts.examples) if self.own_prompts else built_in
        return min(count, self.wishes.take or count)

    def sent_of_all(self, what: str, sent: int) -> list[str]:
        """A sentence, if some of the user's prompts are not sent."""
        total = len(self.own_prompts.examples) if self.own_prompts else 0
        return (
            [f"{what} sends {sent:,} of the {total:,} prompts. For all, give --take {total}."] if sent < total else []
        )

    @property
    def nonce_place(self) -> str | None:
        return self.wishes.nonce and resolve_name("place for the nonce", self.wishes.nonce, ["start", "last-message"])

    def write_prompts(self, draft: Draft) -> None:
        """The selection `prompts`."""
        own, wishes = self.own_prompts, self.wishes
        draft.section("The prompts that are sent to the arms.")
        if own is None:
            draft.table("tasks", "prompts", file=_DEFAULT_PROMPTS, take=self.prompt_count)
            return
        own.files.declare(draft, "prompts")
        draft.table(
            "tasks",
            "prompts",
            source="prompts",
            split=own.split,
            field=wishes.text_field,
            take=self.prompt_count if self.prompt_count < len(own.examples) else None,
            check=own.check,
            answer_field=wishes.answer_field,
            first_choice=own.first_choice or None,
        )
        # Room for the longest prompt with its template, at a cautious three bytes a token.
        longest = 256 * (2 + own.longest_bytes // (3 * 256))
        if longest > PROMPT_ROOM_TOKENS:
            context = (self.model and self.model.context_tokens) or longest
            draft.table("prompts", longest=max(PROMPT_ROOM_TOKENS, min(longest, context)))


class Cost(NamedTuple):
    seconds: float
    row_bytes: int = 0


class Drafter(ABC):
    reads: ClassVar[Literal["text", "prompts"]]
    """Which of the user's files it takes."""
    has_teacher: ClassVar[bool] = False

    def reads_prompts(self, study: Study) -> bool:
        """Whether it needs the selection `prompts`."""
        return self.reads == "prompts"

    def suits(self, study: Study) -> bool:
        """Whether to include it when its block is asked for."""
        return True

    def is_default(self, study: Study, is_alone: bool) -> bool:
        """Whether to include it unasked. It `is_alone` if no block before it is included."""
        return False

    def is_called_for(self, study: Study) -> bool:
        """Whether the study's paths need it, though it was not included."""
        return False

    @abstractmethod
    def write(self, draft: Draft, study: Study) -> None: ...

    def pairs(self, study: Study) -> list[tuple[ArmSpec, ArmSpec]]:
        """Each candidate, after its baseline."""
        baseline, *candidates = study.wishes.arms if len(study.wishes.arms) > 1 else study.arms
        # The first file that a pattern found is nobody's choice of a baseline.
        if self.has_teacher and study.teacher and baseline.is_one_of_many:
            return [(study.teacher, arm) for arm in study.arms if arm != study.teacher]
        return [(baseline, candidate) for candidate in candidates]

    @abstractmethod
    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        """Those to declare for a pair."""

    def sends(self, study: Study) -> list[str]:
        """A sentence each on what it does with the user's files."""
        return []

    def reach(self, study: Study) -> list[str]:
        """A sentence each on what its gates can and cannot decide at this size."""
        return []

    @abstractmethod
    def cost(self, study: Study) -> Cost: ...
