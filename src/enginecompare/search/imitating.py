"""The search for an arm that gives only text: a model is given one fault after another, until it would have written
the arm's replies. A variant's loss is the KL over the server's top log-probs, or without those its regret."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.blocks.generated.records import ALONE, SavedReply, load
from enginecompare.blocks.generated.regret import raw_tops, top_kl
from enginecompare.blocks.generated.sample import PromptSample, Scoring
from enginecompare.blocks.generated.steps import TEACHER_TOP_K
from enginecompare.engines.adapter import Scorer
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.runs.run import Run
from enginecompare.search.differences import gguf_of
from enginecompare.search.leads import Lead, Outcome, with_override
from enginecompare.search.narrowing import LEAST_SHARE
from enginecompare.search.records import CauseKind
from enginecompare.search.splicing import Splice
from enginecompare.search.trials import Probe, Trials, Variant
from enginecompare.sources.gguf_header import GgufHeader, packed_value, packed_values

# In text that had to be split by the tokenizer, a larger regret is likely that of a wrong split.
_MOST_REGRET = 2.0
_FITTING_STEPS, _MOST_FAULTS = 3, 2


class Written(NamedTuple):
    """One greedy reply."""

    chat: Chat
    prompt: list[int]
    tokens: list[int]
    tops: list[dict[int, float]] | None
    counted: int | None
    """The prompt's tokens, by the server."""


def replies_of(run: Run, sample: PromptSample, arm: str) -> dict[str, Written]:
    """By window. Those whose prompt the server has counted otherwise are among them, since that may be the fault."""
    scoring, replies = Scoring(run, sample), {}
    speller, are_raw = scoring.speller, not sample.why_not_raw(arm)
    for request in sample.sent(arm, ALONE) if arm in sample.requests else ():
        reply, chat = (
            load(run, request.reply_sha256, SavedReply),
            scoring.prompts.of("short")[request.prompt_index].chat,
        )
        known = speller.known_tokens(reply, request.reported("completion_tokens"))
        tokens = known[1] if known else [] if reply.reasoning or reply.has_tool_call else speller.split(reply.content)
        if tokens and chat.is_text:
            entries = reply.logprobs[: len(tokens)]
            tops = raw_tops(entries, speller) if are_raw and list(map(speller.token_of, entries)) == tokens else None
            written = Written(chat, scoring.prompt_of(chat, reply), tokens, tops, request.reported("prompt_tokens"))
            replies[f"p{request.prompt_index}"] = written
    return replies


def window_of(window_id: str, prompt: Sequence[int], reply: Sequence[int]) -> Window:
    tokens = np.array([*prompt, *reply], np.int64)
    return Window(window_id, tokens, last_rows(len(tokens), len(reply)))


def _distances(window: Window, tops: list[dict[int, float]] | None, vocab: int, scorer: Scorer) -> Array:
    rows = scorer.top_rows(window, TEACHER_TOP_K, vocab)
    if tops is None:
        return np.asarray(np.minimum(rows.logprobs[:, 0] - rows.next_token_logprob, _MOST_REGRET))
    ours = (dict(zip(*row, strict=True)) for row in zip(rows.ids.tolist(), rows.logprobs.tolist(), strict=True))
    return np.array(list(map(top_kl, ours, tops)))


@dataclass(frozen=True)
class Fault:
    kind: CauseKind
    name: str
    text: str
    remedy: str
    values: dict[str, float] = field(default_factory=dict)
    """Keys of the header."""
    settings: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    prompt: Callable[[Written], list[int]] | None = None

    @property
    def label(self) -> str:
        return f"the file of {self.name}" if self.model else self.text.partition(", where")[0]


class Dial(NamedTuple):
    """A number of the header, and the multiples of its right value that are tried first."""

    key: str
    default: float | None
    title: str
    multiples: tuple[float, ...]


_DIALS = (
    Dial("rope.freq_base", 10_000, "a rope base", (0.001, 0.01, 0.1, 0.3, 3, 10, 100)),
    Dial("rope.scaling.factor", 1, "a linear rope scale", (0.5, 2, 4, 8)),
    Dial("attention.layer_norm_rms_epsilon", None, "a norm epsilon", (100, 1000)),
)


def _prompt_faults(tokenizer: Tokenizer, thinking: bool | None) -> Iterator[Fault]:
    def fault(name: str, text: str, remedy: str, prompt: Callable[[Written], list[int]]) -> Fault:
        return Fault("prompt", name, text, remedy, prompt=prompt)

    def encoded(text: str) -> list[int]:
        return [*tokenizer.opening, *tokenizer.ids(text.removeprefix(tokenizer.opening_text)).tolist()]

    def with_empty_system(one: Written) -> list[int]:
        chat = Chat.model_validate(
            {"messages": [{"role": "system", "content": ""}, *one.chat.model_dump()["messages"]]}
        )
        with suppress(InputError):  # a template may refuse it
            return encoded(tokenizer.render(chat, thinking))
        return one.prompt

    once = "Have either the template or the tokenizer open the prompt, and not both"
    yield fault("bos", "a doubled BOS", once, lambda one: [one.prompt[0], *one.prompt])
    yield fault("bos", "a missing BOS", "Have the server open each prompt with it", lambda one: one.prompt[1:])
    own = "Give the server the model's own chat template"
    yield fault("template", "no chat template", own, lambda one: encoded("\n".join(m.text for m in one.chat.messages)))
    yield fault("template", "an empty system prompt in place of the template's own", own, with_empty_system)
    cut = "a context that cuts off the start of the prompt"
    yield fault("context", cut, "Give the server a longer context", lambda one: one.prompt[-(one.counted or 0) :])


@dataclass
class Imitation:
    trials: Trials
    tokenizer: Tokenizer
    start: Variant
    """The model as it should be, on an engine that gives rows."""
    replies: dict[str, dict[str, Written]]
    """Of the arm, and then of the baseline unless that is the teacher."""
    searched: Sequence[str]
    folder: Path
    files: dict[str, str]
    """The GGUFs at hand that the arm may be: the key of each source, with the name of an arm that has it."""

    def __post_init__(self) -> None:
        self.arm, *_ = self.replies
        self.baseline = [*self.replies][-1]
        self._has_tops = all(one.tops for own in self.replies.values() for one in own.values())
        self._made: dict[str, tuple[Sequence[Fault], str]] = {}
        self._splices: dict[str | None, Splice] = {}

    def _gguf(self, faults: Sequence[Fault]) -> GgufHeader | None:
        return gguf_of(self.trials.run, self._arm(faults).arm)

    def _arm(self, faults: Sequence[Fault]) -> Variant:
        arm = self.start.arm
        for one in faults:
            arm = arm.model_copy(update={"model": one.model or arm.model, "settings": arm.settings | one.settings})
        return replace(self.start, arm=arm)

    def variant(self, faults: Sequence[Fault], writer: str | None = None) -> Variant:
        writer, texts = writer or self.arm, [one.text for one in faults]
        label = " with ".join([self.start.label, *(one.label for one in faults)]) + f", on the replies of {writer}" * (
            writer != self.arm
        )
        variant = replace(self._arm(faults), label=label, identity=[writer, texts, self._has_tops])
        self._made[repr(variant.identity)] = faults, writer
        return replace(variant, gguf=partial(self._spliced, faults)) if any(one.values for one in faults) else variant

    def _spliced(self, faults: Sequence[Fault]) -> Path:
        gguf = self._gguf(faults)
        assert gguf
        values = packed_values(gguf) | {key: packed_value(x, "f") for one in faults for key, x in one.values.items()}
        tensors = {tensor.name: tensor for tensor in gguf.tensors}
        if (model := self._arm(faults).arm.model) not in self._splices:
            self._splices = {model: Splice(self.folder, tensors)}
        return self._splices[model].assemble(values, tensors)

    def probes(self, variant: Variant, windows: Sequence[str]) -> list[Probe]:
        faults, writer = self._made[repr(variant.identity)]
        probes = []
        for name, written in ((name, self.replies[writer][name]) for name in windows):
            prompt = next((one.prompt(written) for one in faults if one.prompt), None) or written.prompt
            window = window_of(name, prompt, written.tokens)
            losses = partial(_distances, window, written.tops if self._has_tops else None, self.trials.vocab)
            probes.append(Probe(window, losses, TEACHER_TOP_K))
        return probes

    def _loss(self, faults: Sequence[Fault], writer: str | None = None) -> float:
        variant = self.variant(faults, writer)
        loss = self.trials.loss(variant, self.probes(variant, self.searched), must_run=not faults)
        return math.inf if math.isnan(loss) else loss

    def _files(self) -> Iterator[Fault]:
        for key, name in self.files.items():
            if key != self.start.arm.model:
                remedy = "Serve the file that the baseline has"
                yield Fault("file", name, f"weights that most resemble those of {name}", remedy, model=key)

    def _dialled(self, gguf: GgufHeader, dial: Dial, multiple: float) -> Fault | None:
        key = f"{gguf.values['general.architecture']}.{dial.key}"
        if not isinstance(right := gguf.values.get(key) or dial.default, int | float):
            return None
        right, value = float(f"{right:.6g}"), float(f"{right * multiple:.2g}")  # a header has 32 bits
        text = f"{dial.title} of about {value:,.10g}, where the model has {right:,.10g}"
        return Fault("header", dial.key, text, f"Have the server use {right:.10g} for {dial.key}", {key: value})

    def _suspects(self, found: Sequence[Fault]) -> Iterator[Fault]:
        if gguf := self._gguf(found):
            yield from self._files()
            yield from filter(None, (self._dialled(gguf, dial, one) for dial in _DIALS for one in dial.multiples))
        if self.start.arm.engine == "llama-server":
            for name in ("q8_0", "q4_0"):
                settings = {"cache-type-k": name, "cache-type-v": name, "flash-attn": "on"}
                yield Fault("setting", "cache-type", f"a {name} cache", "Give the server a wider cache", {}, settings)
        # The server's own count of a prompt's tokens rules most of these out with no trial.
        replies = [self.replies[self.arm][name] for name in self.searched]
        for fault in _prompt_faults(self.tokenizer, self.trials.run.protocol.sampling.thinking):
            prompts = [(one, fault.prompt(one)) for one in replies if fault.prompt]
            if all(one.counted in (None, len(new)) for one, new in prompts) and any(a.prompt != b for a, b in prompts):
                yield fault

    def _fitted(self, found: Sequence[Fault], fault: Fault) -> Fault:
        """A line search around the best of a dial's first values."""
        gguf, dial = self._gguf(found), next((one for one in _DIALS if one.key == fault.name), None)
        if not (gguf and dial):
            return fault
        multiple, step = next(one for one in dial.multiples if self._dialled(gguf, dial, one) == fault), 3.0
        for _ in range(_FITTING_STEPS):
            step = math.sqrt(step)
            near = {
                one: self._dialled(gguf, dial, one) or fault for one in (multiple, multiple / step, multiple * step)
            }
            multiple, fault = min(near.items(), key=lambda one: self._loss([*found, one[1]]))
        return fault

    def search(self) -> Outcome:
        if self.baseline != self.arm and (files := list(self._files())):
            # What the baseline has lost by its own file is no part of the gap.
            closest = min([[], *([one] for one in files)], key=lambda faults: self._loss(faults, self.baseline))
            self.start = replace(self._arm(closest), label=closest[0].name if closest else self.start.label)
        floor = self._loss([], self.baseline) if self.baseline != self.arm else 0
        outcome, found = Outcome(self.variant([]), self.variant([], self.baseline)), list[Fault]()
        least = LEAST_SHARE * (self._loss([]) - floor)
        while len(found) < _MOST_FAULTS and self._loss(found) - floor > 2 * least > 0:
            taken = {(one.kind, one.kind == "header" and one.name) for one in found}
            untried = [
                one for one in self._suspects(found) if (one.kind, one.kind == "header" and one.name) not in taken
            ]
            best = min(untried, key=lambda one: self._loss([*found, one]), default=None)
            if best is None or self._loss(found) - self._loss([*found, best]) < least:
                break
            outcome.leads.append(self._lead(found, best := self._fitted(found, best)))
            found = [*found, best]
        return outcome

    def _lead(self, found: Sequence[Fault], fault: Fault) -> Lead:
        good, bad = self._arm(found), None if fault.prompt else self._arm([*found, fault])
        for key, value in fault.values.items():
            bad = with_override(good, key, value)
        variants = self.variant(found), self.variant([*found, fault])
        return Lead(*variants, fault.kind, [fault.name], fault.text, fault.remedy, (good, bad) if bad else None)
