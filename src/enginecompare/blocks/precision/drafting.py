"""Block Q in `ec init`."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.blocks.precision.measures import MIN_CLUSTERS, what_documents_miss
from enginecompare.drafts.arm_forms import ArmSpec
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import START_S, Cost, Drafter, Study
from enginecompare.prompts.records import Text
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.protocol.sources import Source

_LLAMA_PERPLEXITY_TOKENS = 512
# The tokenizer is not at hand yet.
_CHARACTERS_PER_TOKEN = 4
# A conversation is one window, of which only a part is scored.
_CHAT_TOKENS, _CHATS_A_WINDOW = 1024, 4


def _default_text() -> Source:
    return load_bundle(find_protocol("cpu-demo")).protocol.sources["docutils"]


@dataclass(frozen=True)
class _Cut:
    """The windows that were asked for, as far as they can be known before the text is tokenized."""

    tokens: int
    windows: int
    documents: int
    join: str | None = None

    @classmethod
    def of(cls, study: Study) -> "_Cut":
        wishes, preset, tokens = study.wishes, study.preset, _window_tokens(study)
        if (own := study.own_text) is None:
            if wishes.whole_text:
                raise InputError("--windows all scores the whole of your text: give it with --text.")
            return cls(tokens, preset.windows, len(_default_text().model_dump()["include"]))
        if own.chats:
            most = len(own.answered)
            return cls(
                tokens,
                most if wishes.whole_text else min(most, wishes.windows or _CHATS_A_WINDOW * preset.windows),
                most,
            )
        texts, characters = own.texts, tokens * _CHARACTERS_PER_TOKEN
        join = _joint(texts, characters) if own.has_records else None
        lengths = [text.length for text in texts] if join is None else [sum(text.length for text in texts)]
        windows = sum(max(1, length // characters) for length in lengths) if wishes.whole_text else preset.windows
        return cls(tokens, windows, len(lengths), join)


def _window_tokens(study: Study) -> int:
    wishes = study.wishes
    if wishes.like_llama_perplexity and not wishes.window_tokens:
        return min(_LLAMA_PERPLEXITY_TOKENS, (study.model and study.model.context_tokens) or _LLAMA_PERPLEXITY_TOKENS)
    if study.own_text and study.own_text.chats and not wishes.window_tokens:
        return min(
            max(study.preset.window_tokens, _CHAT_TOKENS), (study.model and study.model.context_tokens) or _CHAT_TOKENS
        )
    return study.preset.window_tokens


def _joint(texts: Sequence[Text], window_characters: int) -> str | None:
    """What to join records with, if most are too short for a window: they are then lines, and not documents."""
    if len(texts) == 1 or median(text.length for text in texts) >= window_characters:
        return None
    return "" if all(text.head(text.length).endswith("\n") for text in texts) else "\n\n"


def _panel_name(study: Study) -> str:
    return "pa" if study.teacher else "q2"


class PanelDrafter(Drafter):
    reads = "text"
    has_teacher = True

    def suits(self, study: Study) -> bool:
        has_rows = any(arm.gives_rows for arm in study.wishes.arms if arm != study.teacher)
        return not study.generates or bool(has_rows and study.teacher and study.teacher.gives_rows)

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return study.has_weights and any(arm.gives_rows for arm in study.arms) and self.suits(study)

    def write(self, draft: Draft, study: Study) -> None:
        wishes, teacher, cut = study.wishes, study.teacher, _Cut.of(study)
        _write_documents(draft, study, cut)
        against = "the teacher's" if teacher else "the first arm's"
        draft.section(
            f"Block Q: each arm's next-token distributions against {against}. Add `passes = {{ ARM = 2 }}` for a noise"
            " floor."
        )
        takes_all = teacher and not study.generates  # a run then says why an arm cannot do it
        arms = [arm for arm in study.arms if arm != teacher and (takes_all or arm.gives_rows)]
        draft.table(
            "panels",
            _panel_name(study),
            kind="teacher" if teacher else "pair",
            teacher=teacher.name if teacher else None,
            arms=[arm.name for arm in arms or study.arms],
            documents=["text"],
            cut="llama-perplexity" if wishes.like_llama_perplexity else "consecutive",
            lengths=[cut.tokens],
            windows="all" if wishes.whole_text else cut.windows,
        )

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        can_compare = baseline.gives_rows and candidate.gives_rows
        return [f"{_panel_name(study)}.{metric}" for metric in ("kl", "top1") if can_compare]

    def sends(self, study: Study) -> list[str]:
        if not (study.own_text and study.own_text.chats):
            return []
        cut = _Cut.of(study)
        more = " For all, give --windows all." if cut.windows < cut.documents else ""
        return [
            *study.own_text.in_words(),
            f"Block Q takes up to {cut.tokens:,} tokens of {cut.windows:,} of them.{more}",
        ]

    def reach(self, study: Study) -> list[str]:
        cut, panel = _Cut.of(study), _panel_name(study)
        measures, documents = f"{panel}.kl and {panel}.top1", min(cut.windows, cut.documents)
        if documents < MIN_CLUSTERS:
            return [
                f"{measures} can pass only if the text fills {MIN_CLUSTERS} windows of {cut.tokens} tokens;"
                f" {what_documents_miss(documents)}."
            ]
        return [
            f"{measures} pass arms whose rows are the same, and decide a gap that lies well within or beyond its"
            f" margin; {what_documents_miss(documents)}."
        ]

    def cost(self, study: Study) -> Cost:
        cut, captured = _Cut.of(study), sum(arm.gives_rows for arm in study.arms)
        tokens = cut.windows * cut.tokens * captured
        rows = tokens // 2 if study.wishes.like_llama_perplexity else tokens
        vocab = study.model.config.get("vocab_size", 0) if study.model else 0
        return Cost(tokens / study.rates.prefill + START_S * captured, 4 * vocab * rows)


def _write_documents(draft: Draft, study: Study, cut: _Cut) -> None:
    wishes = study.wishes
    if (own := study.own_text) is None:
        draft.section(
            "Public-domain prose and code. Your own text would say more about your own use: see `ec init --text`."
        )
        draft.table("sources", "text", **_default_text().model_dump(exclude_defaults=True))
        draft.table("documents", "text", source="text", skip_chars=4096)
        return
    draft.few_documents = cut.documents < MIN_CLUSTERS
    if own.chats:
        draft.section("Your conversations. Each is one window, in which the assistant's turns are scored.")
        own.files.declare(draft, "text")
        draft.table("documents", "text", kind="other", source="text", field=wishes.text_field, chat=True)
        return
    if cut.join is not None:
        note(
            f"Most records of {wishes.text} are shorter than a window of {cut.tokens} tokens, so they are joined into"
            " one text. Intervals are by window, and speak for this text only."
        )
    elif draft.few_documents:
        note(f"{wishes.text} holds fewer than four documents, so intervals are by window and speak for this text only.")
    draft.section("Your text: a document for each file or record, unless `join` makes one of them all.")
    own.files.declare(draft, "text")
    draft.table("documents", "text", source="text", field=wishes.text_field, join=cut.join)
