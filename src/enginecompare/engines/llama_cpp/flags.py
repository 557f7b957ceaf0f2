"""What llama-server's flags and their variables mean, for ec's defaults and for a library that cannot read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from enginecompare.base.errors import InputError
from enginecompare.base.text import unknown_name
from enginecompare.engines.options import usable_cores
from enginecompare.libllama.settings import CACHE_TYPES, SWITCHES, ContextSettings

_VARIABLE = "LLAMA_ARG_"
_ALL_LAYERS = 999
ON, OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")

# Each setting that is applied, with its flags and its variable.
_SPELLINGS = {
    "context": "-c --ctx-size LLAMA_ARG_CTX_SIZE",
    "parallel": "-np --parallel LLAMA_ARG_N_PARALLEL",
    "threads": "-t --threads LLAMA_ARG_THREADS",
    "threads_batch": "-tb --threads-batch",
    "batch": "-b --batch-size LLAMA_ARG_BATCH",
    "ubatch": "-ub --ubatch-size LLAMA_ARG_UBATCH",
    "cache_type_k": "-ctk --cache-type-k LLAMA_ARG_CACHE_TYPE_K",
    "cache_type_v": "-ctv --cache-type-v LLAMA_ARG_CACHE_TYPE_V",
    "flash_attention": "-fa --flash-attn LLAMA_ARG_FLASH_ATTN",
    "gpu_layers": "-ngl --gpu-layers --n-gpu-layers LLAMA_ARG_N_GPU_LAYERS",
    "kv_offload": "-kvo --kv-offload LLAMA_ARG_KV_OFFLOAD",
    "no kv_offload": "-nkvo --no-kv-offload LLAMA_ARG_NO_KV_OFFLOAD",
    "op_offload": "--op-offload",
    "no op_offload": "--no-op-offload",
    "kv_unified": "-kvu --kv-unified LLAMA_ARG_KV_UNIFIED",
    "no kv_unified": "-no-kvu --no-kv-unified",
    "swa_full": "--swa-full LLAMA_ARG_SWA_FULL",
}
_SETTING_OF = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}

# What cannot change the logits of a given sequence. A name is matched without its dashes, its "no-" or its prefix.
_WITHOUT_BEARING = re.compile(
    "|".join(
        """
        m model a alias tags host port reuse-port path api-.* ssl-.* to timeout threads-http metrics props slots
        endpoint-.* slot-.* sps webui.* ui ui-.* log-.* v verbose lv verbosity offline perf sleep-idle-seconds
        mmap mlock dio ndio direct-io check-tensors warmup numa prio.* poll.* C Cr Cb Crb cpu-(mask|range|strict).*
        cb nocb cont-batching cache-(prompt|reuse|ram|idle-slots) cram ctxcp (ctx|swa)-checkpoints cpent
        checkpoint-every-.* context-shift keep dt defrag-thold n predict n-predict
        jinja chat-template.* reasoning.* rea think.* prefill-assistant skip-chat-parsing sp special e escape
        s seed samplers sampler-seq sampling-seq temp temperature top-(k|p|nsigma|n-sigma) min-p typical.* xtc-.*
        repeat-.* (presence|frequency)-penalty dry-.* dynatemp-.* mirostat.* adaptive-.* ignore-eos l logit-bias
        grammar.* j jf json-schema.* spec-.* draft.* .*-draft md ngld ctkd ctvd devd
        """.split()  # noqa: SIM905
    )
)


class Given(NamedTuple):
    spelling: str
    """A flag or a variable."""
    value: str | None

    @property
    def setting(self) -> str | None:
        return _SETTING_OF.get(self.spelling)

    @property
    def has_bearing(self) -> bool:
        name = self.spelling
        name = name.removeprefix(_VARIABLE).lower().replace("_", "-") if name.startswith(_VARIABLE) else name
        return not _WITHOUT_BEARING.fullmatch(name.lstrip("-").removeprefix("no-"))

    def switch(self) -> bool:
        if self.value is not None and self.value.lower() not in (*ON, *OFF):
            raise InputError(f"{self.spelling} is on or off, and not {self.value!r}.")
        return self.value is None or self.value.lower() in ON

    def number(self, least: int) -> int:
        if not re.fullmatch(r"-?[0-9]{1,9}", self.value or "") or int(self.value or 0) < least:
            raise InputError(f"{self.spelling} needs a whole number from {least} up, and not {self.value!r}.")
        return int(self.value or 0)


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--?[A-Za-z][\w.-]*", word))


def _in_order(arguments: Sequence[str], env: Mapping[str, str]) -> Iterator[Given]:
    yield from (Given(name, value) for name, value in env.items() if name.startswith(_VARIABLE))
    for before, word, after in zip(["", *arguments], arguments, [*arguments[1:], None], strict=False):
        if is_flag(word):
            spelling = word.replace("_", "-") if word.startswith("--") else word
            yield Given(spelling, None if after is None or is_flag(after) else after)
        elif not is_flag(before):
            yield Given(word, None)


@dataclass(frozen=True)
class Flags:
    """All that a server is told. The last of each setting holds, and flags come after variables."""

    given: list[Given]

    @classmethod
    def of(cls, arguments: Sequence[str], env: Mapping[str, str]) -> "Flags":
        return cls(list(_in_order(arguments, env)))

    @property
    def not_applied(self) -> list[str]:
        """Those that may change the rows, and that the library cannot be given."""
        return [one.spelling for one in self.given if not one.setting and one.has_bearing]

    def last(self, setting: str) -> Given | None:
        return next((one for one in reversed(self.given) if one.setting in (setting, f"no {setting}")), None)

    def number(self, setting: str, default: int, least: int = -1) -> int:
        return given.number(least) if (given := self.last(setting)) else default

    def _switch(self, setting: str, default: bool) -> bool:
        return given.switch() == (given.setting == setting) if (given := self.last(setting)) else default

    def _cache_type(self, setting: str) -> str:
        name = str(given.value) if (given := self.last(setting)) else "f16"
        if name not in CACHE_TYPES:
            raise InputError(unknown_name("cache type", name, CACHE_TYPES))
        return name

    def _gpu_layers(self) -> int | None:
        given = self.last("gpu_layers")
        if given is None or given.value in ("auto", "-1"):
            return None
        return _ALL_LAYERS if given.value in ("all", "-2") else given.number(0)

    @property
    def switches(self) -> dict[str, bool]:
        return {name: self._switch(name, ContextSettings._field_defaults[name]) for name in SWITCHES}

    def context_settings(self, trained_context: int) -> ContextSettings:
        """Of one slot. `trained_context` is the model's own, which a size of 0 stands for."""
        slots, defaults = self.number("parallel", 1), ContextSettings._field_defaults
        context = self.number("context", 0, least=0) or trained_context
        threads = count if (count := self.number("threads", 0)) > 0 else usable_cores()
        flash = self.last("flash_attention")
        return ContextSettings(
            context=context if slots < 1 or self._switch("kv_unified", False) else context // slots,
            threads=threads,
            threads_batch=count if (count := self.number("threads_batch", threads)) > 0 else usable_cores(),
            batch=self.number("batch", defaults["batch"], least=1),
            ubatch=self.number("ubatch", defaults["ubatch"], least=1),
            cache_type_k=self._cache_type("cache_type_k"),
            cache_type_v=self._cache_type("cache_type_v"),
            flash_attention=None if flash is None or flash.value in ("auto", "-1") else flash.switch(),
            gpu_layers=self._gpu_layers(),
            **self.switches,
        )


def with_bare_flash_attention(arguments: Sequence[str]) -> list[str]:
    """For a build from before the flag took a value, in which it is off unless given."""
    respelt = []
    for given in _in_order(arguments, {}):
        if given.setting != "flash_attention":
            respelt += [word for word in given if word is not None]
        elif given.value not in ("auto", "-1") and given.switch():
            respelt.append(given.spelling)
    return respelt


def without(arguments: Sequence[str], pattern: str) -> list[str]:
    """Less the flags that match, with their values."""
    kept = (given for given in _in_order(arguments, {}) if not re.fullmatch(pattern, given.spelling))
    return [word for given in kept for word in given if word is not None]
