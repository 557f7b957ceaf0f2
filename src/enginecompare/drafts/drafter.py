"""How a block takes part in `ec init`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from enginecompare.base.errors import InputError
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.model_facts import WEIGHT_FILES, ModelFacts
from enginecompare.drafts.presets import Preset, Rates
from enginecompare.prompts.documents import texts_of_file
from enginecompare.prompts.texts import Text
from enginecompare.sources.patterns import visible_files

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
    windows: int | None = None
    teacher: str | None = None
    """An arm, a form of arm, or `none`."""
    whole_text: bool = False
    like_llama_perplexity: bool = False
    window_tokens: int | None = None
    generated: bool = False
    conditions: tuple[str, ...] = ()
    take: int | None = None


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
    """Whether Block Q has a panel of generated text."""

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
    def rates(self) -> Rates:
        is_local = any(arm.gives_rows for arm in self.arms)
        return Rates.of(self.model.weights if self.model and is_local else None)

    def require_weights(self) -> None:
        if not self.has_weights:
            raise InputError(
                "Block Q's teacher, and arms that are made here, need --model: a .gguf file, or weights in .safetensors"
                " files."
            )

    def write_prompts(self, draft: Draft) -> None:
        """The selection `prompts`. The preset then counts the user's own prompts, and has lengths that they fit in."""
        wishes, preset = self.wishes, self.preset
        draft.section("The prompts that are sent to the arms.")
        if self.generates:
            self.preset = preset = replace(preset, prompts=_DEFAULT_COUNT)
        if wishes.prompts is None:
            draft.table("tasks", "prompts", file=_DEFAULT_PROMPTS, take=preset.prompts)
            return
        texts = [
            text.head(text.length).strip() for text in texts_in(wishes.prompts, wishes.text_field)[: preset.prompts]
        ]
        draft.local_source("prompts", wishes.prompts)
        draft.table("tasks", "prompts", source="prompts", field=wishes.text_field, take=len(texts))
        # Room for the longest prompt with its frame, at a cautious three bytes a token.
        longest = 128 * (2 + max(len(text.encode()) for text in texts) // (3 * 128))
        lengths = tuple(dict.fromkeys(max(length, longest) for length in preset.lengths))
        self.preset = replace(preset, prompts=len(texts), lengths=lengths)


def texts_in(path: Path, text_field: str | None) -> list[Text]:
    """Reads every file now, so that a fault in one shows before anything is written."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = [path / name for name in visible_files(path)] if path.is_dir() else [path]
    found = (text for file in files for _, text in texts_of_file(file, str(file), text_field))
    if not (texts := [text for text in found if not text.is_blank]):
        raise InputError(f"{path} holds no text.")
    return texts


class Cost(NamedTuple):
    seconds: float
    row_bytes: int = 0


class Drafter(ABC):
    reads: ClassVar[Literal["text", "prompts"]]
    """Which of the user's files it takes."""
    has_teacher: ClassVar[bool] = False

    def suits(self, study: Study) -> bool:
        """Whether to include it when its block is asked for."""
        return True

    def is_default(self, study: Study, is_alone: bool) -> bool:
        """Whether to include it unasked. It `is_alone` if no block before it is included."""
        return False

    @abstractmethod
    def write(self, draft: Draft, study: Study) -> None: ...

    @abstractmethod
    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        """Those to declare for a pair."""

    def reach(self, study: Study) -> list[str]:
        """A sentence each on what its gates can and cannot decide at this size."""
        return []

    @abstractmethod
    def cost(self, study: Study) -> Cost: ...
