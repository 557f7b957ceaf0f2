"""A change, and the one table that says on which paths it can act."""

import re
from collections.abc import Iterable
from typing import Literal

from enginecompare.base.stored import Stored
from enginecompare.engines.options import PATH_PLACEHOLDER

EnginePath = Literal[
    "prefill", "decoding", "long", "tokenising", "rendering", "stopping", "drafting", "cache", "load", "sampling"
]
PATHS: dict[EnginePath, str] = {
    "prefill": "prefill",
    "decoding": "decoding",
    "long": "a long context",
    "tokenising": "tokenising",
    "rendering": "the chat template",
    "stopping": "where replies end",
    "drafting": "drafting",
    "cache": "cache hits",
    "load": "load",
    "sampling": "sampling",
}
"""The ways through an engine that a fault can lie on, each in words."""
LONG_TOKENS = 4096

Kind = Literal[
    "types",
    "trained",
    "tensor",
    "header",
    "tokenising",
    "rendering",
    "stopping",
    "unread",
    "setting",
    "build",
    "everything",
    "told",
]
_OF_TEXT: tuple[EnginePath, ...] = ("tokenising", "rendering", "stopping")
_COMPUTING: tuple[EnginePath, ...] = ("prefill", "decoding")
# Whether a server drafts cannot be seen from outside. If it does, its text shows that too.
_ALL = tuple(path for path in PATHS if path != "drafting")
_OF_KIND: dict[Kind, tuple[EnginePath, ...]] = {
    "types": ("prefill",),
    "trained": ("prefill",),
    "unread": _OF_TEXT,
    "build": _COMPUTING,
    "everything": _ALL,
    "told": (),
    **{path: (path,) for path in _OF_TEXT},  # type: ignore[misc]
}
_OF_POSITIONS = re.compile(r"rope|sliding|window|context|position|attention\.temperature")

PLACING = """
    ngl (n-)?gpu-layers num-gpu dev device gpus sm split-mode ts tensor-split mg main-gpu ot override-tensor n?cmoe
    (n-)?cpu-(moe|ffn) ncffn moe-cache-.* fit[tc]? fit-.* n?kvo (kv|op)-offload host rpc cpu-offload-gb
"""
SAMPLER_DEFAULTS = """
    temp(erature)? top-[kp] min-p repeat-penalty (presence|frequency)-penalty (override-)?generation-config
"""
# Names of llama.cpp, Ollama, vLLM, SGLang and transformers, without their dashes. The first that matches holds.
_OF_SETTING: list[tuple[tuple[EnginePath, ...], str]] = [
    (("drafting",), "spec-.* speculative.* .*draft.* md ngld ct[kv]d devd otd n?cmoed lc[sd] lookup-cache-.*"),
    (("long",), """
        rope-.* yarn-.* ct[kv] cache-type-[kv] kv-(cache-)?d?type swa-full .*sliding-window context-shift keep num-keep
        calculate-kv-scales
    """),
    (_COMPUTING, f"""
        {PLACING} (tensor|pipeline|data)-parallel-size [tpe]p(-size)? expert-parallel enforce-eager .*cuda-?graph.*
        compilation-config .*attention-backend
    """),
    (("prefill",), """
        u?b (n-|num-)?u?batch(-size)? fa flash-att(n|ention) attn-implementation chunk-tokens lora.* control-vector.*
        dtype quantization nr repack max-num-batched-tokens chunked-prefill.* override-kv hf-overrides
    """),
    (("rendering",), "jinja (default-)?chat-template.* template reasoning.* rea think.* .*-parser prefill-assistant"),
    (("stopping",), "ignore-eos r reverse-prompt n (n-)?predict"),
    (("cache",), """
        cache-(prompt|reuse|ram|idle-slots) cram ctxcp (ctx|swa)-checkpoints checkpoint-.* prefix-caching.* radix-cache
        sps slot-prompt-similarity
    """),
    (("load",), """
        np (n-|num-)?parallel kvu kv-unified.* cb nocb cont(inuous)?-batching max-num-seqs max-running-requests
        async-scheduling
    """),
    (("sampling",), f"""
        {SAMPLER_DEFAULTS} samplers? sampl(er|ing)-seq top-n-?sigma typical.* xtc-.* repeat-last-n dry-.* dynatemp-.*
        mirostat.* adaptive-.* l logit-bias bs backend-sampling
    """),
    ((), """
        a alias served-model-name tags port api-.* ssl-.* cors-.* to timeout metrics props slots (web)?ui.* log-.* v
        verbose lv verbosity offline perf warmup sleep-idle-seconds s seed t tb (n-|num-)?threads?(-batch|-http)?
        prio.* poll.* cpu-(mask|range|strict).* numa (use-)?mmap mlock n?dio direct-io l[z]?m (load|lazy)-mode
        check-tensors c ctx-size (n|num)-ctx max-model-len context-length gpu-memory-utilization mem-fraction-static
        max-logprobs trust-remote-code mm mmproj.* omp-num-threads
    """),
]  # fmt: skip


def is_among(name: str, patterns: str) -> bool:
    return bool(re.fullmatch("|".join(patterns.split()), re.sub("^(no|enable|disable)-", "", name)))


class Change(Stored):
    """One way in which a candidate differs from its baseline, or an arm from the model."""

    kind: Kind
    """`types` is the weights' types or their rounding, `trained` other values in many tensors, and `tensor` any other
    difference in them. `unread` stands for a tokenizer or a template that could not be tried. `told` is what a server
    says of itself."""
    name: str
    first: str = ""
    second: str = ""
    """This and the first are the two values, if they can be put in a few words."""

    @property
    def paths(self) -> tuple[EnginePath, ...]:
        if self.kind in ("header", "tensor"):
            return ("long",) if _OF_POSITIONS.search(self.name) else ("prefill",)
        if self.kind != "setting":
            return _OF_KIND[self.kind]
        if self.name in ("override-kv", "hf-overrides"):  # it acts as the header's key would
            keys = f"{self.first} {self.second}"
            return _OF_TEXT if "token" in keys else ("long",) if _OF_POSITIONS.search(keys) else ("prefill",)
        return next((paths for paths, patterns in _OF_SETTING if is_among(self.name, patterns)), _ALL)

    @property
    def is_of_text(self) -> bool:
        """Whether it was found by trying both, and so is a difference in behaviour already."""
        return self.kind in _OF_TEXT

    def in_words(self) -> str:
        first = PATH_PLACEHOLDER.sub("a file", self.first)
        second = PATH_PLACEHOLDER.sub("a file" if first == self.first else "another file", self.second)
        return f"{self.name}: {second} for {first}" if first or second else self.name


def paths_of(changes: Iterable[Change]) -> list[EnginePath]:
    acted_on = {path for change in changes for path in change.paths}
    return [path for path in PATHS if path in acted_on]
