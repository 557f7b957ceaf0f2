"""Block Q in `ec init`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import median
from typing import NamedTuple

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import counted, enumerated
from enginecompare.blocks.precision.capture_plan import RESULT_BYTES, SKETCH_BYTES
from enginecompare.blocks.precision.measures import MIN_CLUSTERS
from enginecompare.changes.change import LONG_TOKENS, PATHS, EnginePath
from enginecompare.drafts.arm_forms import ArmSpec, safe_name
from enginecompare.drafts.arm_tables import SKETCH
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import START_S, ArmPair, Cost, Drafter, Preset, Study
from enginecompare.prompts.records import Text
from enginecompare.protocol.bundle import builtin_root
from enginecompare.protocol.panels import FIRST_LOOK
from enginecompare.protocol.toml_file import parse_toml
from enginecompare.runs.redaction import hide_private
from enginecompare.sources.patterns import matching
from enginecompare.sources.sketch_files import Shelf, SketchIndex

_LLAMA_PERPLEXITY_TOKENS = 512
# The tokenizer is not at hand yet.
_CHARACTERS_PER_TOKEN = 4
# A conversation is one window, of which only a part is scored.
_CHAT_TOKENS = 1024
# Ordinary quantisations reach a goal of 10% at about this size, and a tighter one at the cap.
_USUAL_WINDOWS, _USUAL_GOAL = 64, 0.1
_MOST_KINDS = 12
_LONG_WINDOWS, _JOINED = 8, "joined"
_LONG_SOURCE = "docutils"
_DEFAULT_TEXT, _DEFAULT_CHARACTERS = "stage0/text/text.toml", 260_000


@dataclass(frozen=True)
class _Sample:
    """The windows that were asked for, as far as they can be known before the text is tokenized."""

    tokens: int
    in_the_text: int
    asked: int | None
    """None leaves it to the looks."""
    join: str | None = None

    @classmethod
    def of(cls, study: Study) -> "_Sample":
        wishes, own, tokens = study.wishes, study.own_text, _window_tokens(study)
        if sketch := _given_sketch(study):
            return cls(sketch.longest, len(sketch.windows), len(sketch.windows))
        characters, join, lengths = tokens * _CHARACTERS_PER_TOKEN, None, [_DEFAULT_CHARACTERS]
        if own:
            join = _joint(own.texts, characters) if own.has_records and own.texts else None
            lengths = [text.length for text in own.texts] if join is None else [sum(one.length for one in own.texts)]
        windows = sum(max(1, length // characters) for length in lengths) + (len(own.answered) if own else 0)
        # The first chunks of a text say nothing of the rest, so that program's rows are taken to its end, as it does.
        is_whole = wishes.whole_text or (wishes.like_llama_perplexity and not wishes.windows)
        return cls(tokens, windows, windows if is_whole else wishes.windows, join)

    def most(self, preset: Preset) -> int:
        return min(self.in_the_text, self.asked or preset.most_windows)


def _given_sketch(study: Study) -> SketchIndex | None:
    teacher, wishes = study.teacher, study.wishes
    if teacher is None or teacher.kind != "sketch":
        return None
    of_windows = wishes.windows or wishes.whole_text or wishes.window_tokens or wishes.like_llama_perplexity
    if wishes.text or of_windows or wishes.exact_rows:
        raise InputError(f"{teacher.value} has its own text, windows and rows. Leave out the flags that choose those.")
    return Shelf.of_file(Path(teacher.value)).index


def _window_tokens(study: Study) -> int:
    wishes, tokens = study.wishes, study.preset.window_tokens
    if wishes.window_tokens:
        return tokens
    if wishes.like_llama_perplexity:
        tokens = _LLAMA_PERPLEXITY_TOKENS
    elif study.own_text and study.own_text.chats:
        tokens = max(tokens, _CHAT_TOKENS)
    return min(tokens, (study.model and study.model.context_tokens) or tokens)


def _joint(texts: Sequence[Text], window_characters: int) -> str | None:
    """What to join records with, if most are too short for a window: they are then lines, and not documents."""
    if len(texts) == 1 or median(text.length for text in texts) >= window_characters:
        return None
    return "" if all(text.head(text.length).endswith("\n") for text in texts) else "\n\n"


def _panel_name(study: Study) -> str:
    return "pa" if study.teacher else "q2"


def _asked_metrics(study: Study) -> list[str]:
    return [metric for metric in ("kl", "top1", "nll") if metric in study.wishes.margins]


def _is_ladder(study: Study) -> bool:
    arms = study.wishes.arms if len(study.wishes.arms) > 1 else study.arms
    is_pattern = any(arm.is_one_of_many for arm in arms)
    return study.teacher is not None and (is_pattern or len({arm.precision for arm in arms if arm.gives_rows}) > 1)


class _PathPanel(NamedTuple):
    """A further panel, for the pairs whose changes act on a path that the first does not exercise."""

    path: EnginePath
    name: str
    pairs: list[ArmPair]
    tokens: int
    scored_rows: int
    windows: int

    @property
    def arms(self) -> list[ArmSpec]:
        return list(dict.fromkeys(arm for pair in self.pairs for arm in pair))


def _path_panels(study: Study) -> list[_PathPanel]:
    if _given_sketch(study):  # it has only its own windows
        return []
    # Whoever has named a length gets no longer windows, and is told if that leaves a long context unchecked.
    long, decoded = [] if study.wishes.window_tokens else study.by_rows("long"), study.by_rows("decoding")
    contexts = [arm.context_tokens for pair in long for arm in pair]
    contexts += [study.model.context_tokens] if study.model else []
    tokens = min([LONG_TOKENS, *filter(None, contexts)])
    panels = [
        _PathPanel("long", "long", long if tokens > _window_tokens(study) else [], tokens, tokens // 4, _LONG_WINDOWS),
        _PathPanel("decoding", "decode", decoded, 96, 32, study.wishes.windows or FIRST_LOOK),
    ]
    return [panel for panel in panels if panel.pairs]


class PanelDrafter(Drafter):
    reads = "text"
    has_teacher = True

    def suits(self, study: Study) -> bool:
        has_rows = any(arm.gives_rows for arm in study.wishes.arms if arm != study.teacher)
        return not study.generates or bool(has_rows and study.teacher and study.teacher.gives_rows)

    def is_default(self, study: Study, is_alone: bool) -> bool:
        return study.has_weights and any(arm.gives_rows for arm in study.arms) and self.suits(study)

    def write(self, draft: Draft, study: Study) -> None:
        wishes, sample, is_given = study.wishes, _Sample.of(study), _given_sketch(study) is not None
        teacher = study.teacher or next(arm for arm in study.arms if arm.gives_rows)
        text = {"windows_from": SKETCH} if is_given else _write_documents(draft, study, sample)
        against = "the teacher's" if study.teacher else "the first arm's"
        draft.section(
            f"Block Q: each arm's next-token distributions against {against}. Add `passes = {{ ARM = 2 }}` for a noise"
            " floor."
        )
        takes_all = study.teacher and not study.generates  # a run then says why an arm cannot do it
        arms = [arm for arm in study.arms if arm != teacher and (takes_all or arm.gives_rows)]
        windows = wishes.windows or ("all" if sample.asked else study.preset.most_windows)
        draft.table(
            "panels",
            _panel_name(study),
            kind="teacher",
            teacher=teacher.name,
            teacher_is_right=None if study.teacher else False,
            arms=[arm.name for arm in arms or study.arms],
            **text,
            cut="llama-perplexity" if wishes.like_llama_perplexity else None,
            lengths=[sample.tokens],
            windows=None if is_given else windows,
            goal=None if sample.asked else study.preset.goal,
            sketch=False if wishes.exact_rows else None,
        )
        if _path_panels(study):
            _write_joined_text(draft, study)
        for panel in _path_panels(study):
            draft.section(f"What differs between these arms acts on {PATHS[panel.path]}, which this panel exercises.")
            is_long = panel.path == "long"
            draft.table(
                "panels",
                panel.name,
                kind="teacher",
                teacher=teacher.name,
                teacher_is_right=None if study.teacher else False,
                arms=[arm.name for arm in panel.arms if arm != teacher],
                documents=[_JOINED],
                shape=None if is_long else "decode",
                lengths=[panel.tokens],
                scored_rows=panel.scored_rows,
                windows=panel.windows if is_long or wishes.windows else study.preset.most_windows,
                goal=None if is_long or wishes.windows else 0.5,
            )

    def pairs(self, study: Study) -> list[tuple[ArmSpec, ArmSpec]]:
        """On a ladder, an arm is held to a margin from the teacher only if one was asked for."""
        if not _is_ladder(study):
            return super().pairs(study)
        assert study.teacher
        named, firsts = [arm for arm in study.wishes.arms if not arm.is_one_of_many], dict[object, ArmSpec]()
        alike = [(first, arm) for arm in named if (first := firsts.setdefault(arm.precision, arm)) is not arm]
        return [(study.teacher, arm) for arm in study.arms if arm != study.teacher and _asked_metrics(study)] + alike

    def measures(self, study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[str]:
        metrics = _asked_metrics(study)
        if not (_is_ladder(study) and baseline == study.teacher and metrics):
            metrics = list(dict.fromkeys(["kl", *metrics]))
        own = [f"{_panel_name(study)}.{metric}" for metric in metrics if baseline.gives_rows and candidate.gives_rows]
        return own + [f"{panel.name}.kl" for panel in _path_panels(study) if (baseline, candidate) in panel.pairs]

    def sends(self, study: Study) -> list[str]:
        if sketch := _given_sketch(study):
            return [f"The sketch is of {sketch.model or sketch.teacher}, on {sketch.text or 'an unnamed text'}."]
        if study.own_text is None:
            return [f"The text is {_default_text(study)[0]}. Your own would say more about your use: see --text."]
        return study.own_text.in_words()

    def reach(self, study: Study) -> list[str]:
        added = [
            f"What differs acts on {PATHS[one.path]}, so {one.windows} windows of {one.tokens:,} tokens are added for"
            f" that ({format_duration(self._added_seconds(study, one))})."
            for one in _path_panels(study)
        ]
        return self._reach_of_the_sample(study) + added

    def _added_seconds(self, study: Study, panel: _PathPanel) -> float:
        rates, arms = study.rates, len({*panel.arms, study.teacher})
        return (
            arms
            * panel.windows
            * (panel.tokens / rates.prefill + (panel.path == "decoding") * panel.scored_rows / rates.decode)
        )

    def _reach_of_the_sample(self, study: Study) -> list[str]:
        sample, preset = _Sample.of(study), study.preset
        if (most := sample.most(preset)) < MIN_CLUSTERS:
            return [f"Precision is decided only if the text fills {MIN_CLUSTERS} windows of {sample.tokens} tokens."]
        if sample.asked or most <= FIRST_LOOK:
            return [f"Precision is measured on about {counted(most, 'window')} of {sample.tokens} tokens."]
        first, last = (format_duration(self._seconds(study, windows)) for windows in (FIRST_LOOK, most))
        return [
            f"Windows of {sample.tokens} tokens are drawn at random until each KL is known to {preset.goal:.0%}: from"
            f" {FIRST_LOOK} ({first}) to about {most} ({last}). `ec run --time-limit` ends it sooner."
        ]

    def _seconds(self, study: Study, windows: int) -> float:
        loaded = sum(arm.gives_rows and arm.kind != "sketch" for arm in study.arms)
        return loaded * (windows * _Sample.of(study).tokens / study.rates.prefill + START_S)

    def cost(self, study: Study) -> Cost:
        sample, preset = _Sample.of(study), study.preset
        most, arms = sample.most(preset), sum(arm.gives_rows for arm in study.arms)
        usual = most if sample.asked else min(most, round(_USUAL_WINDOWS * (_USUAL_GOAL / preset.goal) ** 2))
        rows = most * sample.tokens // (2 if study.wishes.like_llama_perplexity else 1)
        vocab = study.model.config.get("vocab_size", 0) if study.model else 0
        row_bytes = 4 * vocab * arms if study.wishes.exact_rows else SKETCH_BYTES + RESULT_BYTES * arms
        added = sum(self._added_seconds(study, panel) for panel in _path_panels(study))
        return Cost(self._seconds(study, usual) + added, rows * row_bytes)


def _default_text(study: Study) -> tuple[str, Json]:
    """In words, and as the tables of a protocol. Conversations take a chat template, and choose their own rows."""
    tables = parse_toml((builtin_root() / _DEFAULT_TEXT).read_bytes(), _DEFAULT_TEXT)
    if not (study.model and study.model.has_chat_template) or study.wishes.like_llama_perplexity:
        del tables["documents"]["chat"]
    return f"a mix that ec brings: {enumerated(one.pop('about') for one in tables['documents'].values())}", tables


def _kinds(names: Sequence[str]) -> dict[str, list[str]]:
    """The kinds of a folder's files, each with its patterns: by their top folders, or else by their endings."""
    by_folder = {f"{name.partition('/')[0]}/**" if "/" in name else "*" for name in names}
    by_ending = {f"**/*{PurePosixPath(name).suffix}" for name in names}
    for patterns in (by_folder, by_ending):
        kinds: dict[str, list[str]] = {}
        for pattern in sorted(patterns):
            kinds.setdefault(safe_name(pattern.strip("*/.") or "other"), []).append(pattern)
        is_partition = sorted(name for own in kinds.values() for name in matching(names, own)) == sorted(names)
        if 1 < len(kinds) <= _MOST_KINDS and is_partition and all(hide_private(one) == one for one in patterns):
            return kinds
    return {}


def _write_documents(draft: Draft, study: Study, sample: _Sample) -> Json:
    """Returns the panel's keys for them."""
    if (own := study.own_text) is None:
        words, tables = _default_text(study)
        draft.section("A varied public text. Your own would say more about your use: see `ec init --text`.")
        for section, entries in tables.items():
            for name, keys in entries.items():
                draft.table(section, name, **keys)
        return {"text": words, "documents": list(tables["documents"])}
    field = study.wishes.text_field
    if own.chats:
        draft.section("Your conversations. Each is one window, in which the assistant's turns are scored.")
        own.files.declare(draft, "text")
        draft.table("documents", "text", kind="other", source="text", field=field, chat=True)
        return {"documents": ["text"]}
    if sample.join is not None:
        note(f"Most records of {study.wishes.text} are shorter than a window, so they are joined into one text.")
    draft.section(
        "Your text. If anyone may read it, add `public = true` to its source: the run then keeps each token's KL."
    )
    own.files.declare(draft, "text")
    kinds = _kinds(own.names_in_folder) if sample.join is None else {}
    for kind, patterns in kinds.items():
        draft.table("documents", kind, kind=kind, source="text", files=patterns, field=field)
    if not kinds:
        draft.table("documents", "text", source="text", field=field, join=sample.join)
    return {"documents": list(kinds) or ["text"]}


def _write_joined_text(draft: Draft, study: Study) -> None:
    """One long document: the user's text if there is enough of it, and else a part of the default one."""
    own, needed = study.own_text, _CHARACTERS_PER_TOKEN * max(one.tokens * one.windows for one in _path_panels(study))
    draft.section("One long text, for the further panels.")
    if own and not own.chats and sum(text.length for text in own.texts) >= needed:
        draft.table("documents", _JOINED, source="text", field=study.wishes.text_field, join="\n\n")
        return
    if own:
        draft.table("sources", _LONG_SOURCE, **_default_text(study)[1]["sources"][_LONG_SOURCE])
    draft.table("documents", _JOINED, source=_LONG_SOURCE, join="\n\n")
