"""Ollama, as a private server with one model, or as a URL.

Ollama up to at least 0.24 runs no Jinja. It picks one of its own templates that looks alike, or uses none.
"""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field, PositiveInt

from enginecompare.base.chat_templates import chat_joints
from enginecompare.base.chats import THINK_CLOSE, THINK_OPEN
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import replacing, require_space
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Engine, HostNeed, Server
from enginecompare.engines.external import OF_A_LAUNCH, given_url, server_at_url
from enginecompare.engines.http import call
from enginecompare.engines.ollama import api
from enginecompare.engines.options import checked_options, usable_cores
from enginecompare.engines.placement import Placement
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.libllama.load_log import LoadLog
from enginecompare.protocol.fields import Record
from enginecompare.runs.redaction import as_name
from enginecompare.sources.gguf_header import GgufHeader, read_gguf, shards_of, special_token_texts
from enginecompare.sources.known_hashes import known_sha256

OF_THE_SERVER = ("num_parallel", "flash_attention", "kv_cache_type")


class OllamaOptions(Record):
    """Those in `OF_THE_SERVER` become its variables, and the others but `template` parameters of the model.

    Temperature, top-p, seed and length come with each request, and would override a parameter.
    """

    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True)

    template: Literal["gguf", "ollama"] = "gguf"
    num_parallel: PositiveInt | None = None
    flash_attention: bool | None = None
    kv_cache_type: Literal["f16", "q8_0", "q4_0"] | None = None
    num_ctx: PositiveInt | None = None
    num_thread: PositiveInt | None = None
    num_batch: PositiveInt | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    num_keep: int | None = None
    use_mmap: bool | None = None
    top_k: int = Field(0, ge=0)
    repeat_penalty: float = 1.0
    repeat_last_n: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


_ADD_BOS_UNASKED = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}
_LONGER_CHATS = (("system", "user"), ("user", "assistant", "user"))
# Ollama learns from this which tags to split a reply's reasoning at.
_THINKING = "{{ if .Thinking }}" + THINK_OPEN + "{{ .Thinking }}" + THINK_CLOSE + "{{ end }}"


def template_of(model: Path) -> str | None:
    """One that frames a chat as the GGUF's own does, but knows no tools. None if the GGUF has none."""
    header = read_gguf(model)
    if (jinja := header.chat_template) is None:
        return None
    tokens = special_token_texts(header)
    added = tokens.get("bos_token", "") if _adds_bos(header) else ""
    message = _THINKING + "{{ .Content }}" if THINK_CLOSE in jinja else "{{ .Content }}"

    def translated(thinking: bool | None) -> str:
        opening, ending = chat_joints(jinja, model.name, tokens, thinking, ["user"])
        joints = {("", "user"): opening.removeprefix(added)}
        for roles in _LONGER_CHATS:
            with suppress(InputError):  # a template may refuse a system message
                first, *between, _ = chat_joints(jinja, model.name, tokens, thinking, roles)
                joints.setdefault(("", roles[0]), first.removeprefix(added))
                joints |= zip(pairwise(roles), between, strict=True)
        return _each_message(joints, message) + _literal(ending)

    usual, unthinking = translated(None), translated(False)
    if usual == unthinking:
        return usual
    return "{{ if and .IsThinkSet (not .Think) }}" + unthinking + "{{ else }}" + usual + "{{ end }}"


def _each_message(joints: Mapping[tuple[str, str], str], message: str) -> str:
    """`joints` has what stands before a message, by the role of the one before it and by its own."""
    choices = "".join(
        f'{{{{ if and (eq $last "{last}") (eq .Role "{role}") }}}}{_literal(joint)}{{{{ end }}}}'
        for (last, role), joint in joints.items()
    )
    return '{{ $last := "" }}{{ range .Messages }}' + choices + message + "{{ $last = .Role }}{{ end }}"


def _adds_bos(header: GgufHeader) -> bool:
    """Whether the runner opens a prompt with that token by itself, so that a template must not."""
    kinds = {header.values.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")}
    return bool(header.values.get("tokenizer.ggml.add_bos_token", kinds & _ADD_BOS_UNASKED))


def _literal(text: str) -> str:
    """As a Go string, so that braces in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


_PROGRAM = ("ollama", "serve")
_ADVICE = "conda-forge has it in the package ollama."
_MODEL = "model"
# What the log's last request to the runner says, which no route does.
_LOAD_REQUEST = re.compile(r'msg=load request="\{Operation:commit (.*)')
_IN_LOAD_REQUEST = {
    "num_parallel": "Parallel",
    "num_batch": "BatchSize",
    "num_thread": "NumThreads",
    "kv_cache_type": "KvCacheType",
    "flash_attention": "FlashAttention",
}
_LOGGED_WORDS: Json = {"": "f16", "Enabled": True, "true": True, "Disabled": False, "false": False, "Auto": "auto"}


def _copies(setup: ArmSetup) -> Path:
    """Of the run's GGUFs, shared by its arms. No arm's name starts with a dot."""
    return setup.work.parent / ".ollama"


class OllamaEngine(Engine):
    model_format, conda_package = "gguf", "ollama"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self._options = checked_options(OllamaOptions, setup, capture=False)
        self.ignored_keys = OF_A_LAUNCH if given_url(setup) else ("url", "image")

    def host_needs(self) -> list[HostNeed]:
        program = (self.setup.arm.command or _PROGRAM)[0]
        return [] if given_url(self.setup) else [program_need(self.setup, program, _ADVICE)]

    def cannot_capture(self, top_k: int | None) -> str | None:
        return "Ollama takes no token ids, and gives no log-probs for a prompt"

    def cannot_serve(self) -> str | None:
        if not given_url(self.setup) and len(shards_of(self.setup.model)) > 1:
            return "ec gives Ollama one file, and this GGUF is split (`llama-gguf-split --merge` joins it)"
        return None

    def caches(self) -> list[Path]:
        return [_copies(self.setup)]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if given_url(setup):
            return server_at_url(setup)
        sizes = {"num_parallel": setup.streams, "num_ctx": setup.context_tokens, "num_thread": usable_cores()}
        settings = sizes | self._options.model_dump(exclude_none=True, exclude={"template"})
        home = setup.work / "home"
        env = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": f"{LOOPBACK}:{setup.machine.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            **{f"OLLAMA_{name.upper()}": str(settings[name]).lower() for name in OF_THE_SERVER if name in settings},
        }
        return OllamaServer(
            setup=setup,
            command=list(setup.arm.command or _PROGRAM),
            env=env,
            cleared_prefixes=("OLLAMA_", "LLAMA_ARG_"),
            ready_route="/api/version",
            model=_MODEL,
            advice=_ADVICE,
            settings=settings,
            template=self._options.template,
        )


@dataclass(kw_only=True)
class OllamaServer(ProcessServer):
    """It is ready once its model is created and in memory. Its handle holds the request that creates it."""

    settings: Json
    template: str

    @property
    def _name(self) -> str:
        return self.endpoint.model or _MODEL

    @property
    def _parameters(self) -> Json:
        return {name: value for name, value in self.settings.items() if name not in OF_THE_SERVER}

    def plan(self) -> Json:
        return super().plan() | {
            "model": str(self.setup.model),
            "parameters": self._parameters,
            "template": self.template,
        }

    def start(self) -> Json:
        files = {"model.gguf": f"sha256:{self._store_weights()}"}
        creation: Json = {"model": self._name, "files": files, "parameters": self._parameters, "stream": False}
        if template := self.template == "gguf" and template_of(self.setup.model):
            # Ollama would add the stop strings of the template that it guessed, and so end replies early.
            creation |= {"template": template, "parameters": self._parameters | {"stop": []}}
        return super().start() | {"creation": creation}

    def _store_weights(self) -> str:
        """Put the GGUF among Ollama's blobs, and return its hash. Only the first launch copies it.

        A link to the file itself will not do: Ollama sets the time of a blob, and the file would count as changed.
        """
        setup = self.setup
        digest = known_sha256(setup.model, setup.machine.cache_dir)
        copy, blob = _copies(setup) / digest, Path(self.env["OLLAMA_MODELS"]) / "blobs" / f"sha256-{digest}"
        if not copy.is_file():
            require_space(copy.parent, setup.model.stat().st_size, "Ollama needs a copy of the model.")
            with replacing(copy) as partial:
                shutil.copyfile(setup.model, partial)
        with replacing(blob) as partial:
            partial.symlink_to(copy.absolute())
        return digest

    def failure(self, handle: Json) -> str | None:
        return super().failure(handle) or handle.get("refusal")

    def is_ready(self, handle: Json) -> bool:
        if not super().is_ready(handle):
            return False
        # A stranger at the port is given no model. Whoever waits for the launch turns it away.
        if "creation" in handle and not self.stranger(handle):
            timeout_s = self.setup.arm.ready_timeout_s
            try:
                call(self.endpoint, "/api/create", handle.pop("creation"), timeout_s)
                api.load(self.endpoint, self._name, timeout_s)
            except MachineError as error:
                handle["refusal"] = f"it cannot load the model: {error}"
        return "refusal" not in handle

    def observe(self, handle: Json) -> Json:
        """Ollama lowers a setting that the model or the device does not allow, and only logs that."""
        entry = api.loaded(self.endpoint, self._name) or {}
        log = self.log(handle)
        found = _logged_settings(log)
        if isinstance(context := entry.get("context_length"), int):
            found["num_ctx"] = context
        differences = [
            {"key": name, "declared": self.settings[name], "found": value}
            for name, value in found.items()
            if self.settings.get(name, value) != value
        ]
        version = f"Ollama {as_name(api.ollama_version(self.endpoint))}"
        facts = {"version": version, "settings": found, "differences": differences}
        return facts | ({"placement": _placement(entry, LoadLog(log)).as_json()} if "size" in entry else {})


def _placement(loaded: Json, log: LoadLog) -> Placement:
    if not (on_gpu := loaded.get("size_vram")):
        return Placement(devices=[])
    devices, (gpu_layers, layers) = list(map(log.description_of, log.gpu_bytes)), log.offloaded or (None, None)
    spilled = max(0, loaded["size"] - on_gpu)
    return Placement(devices=devices or ["a GPU"], gpu_layers=gpu_layers, layers=layers, spilled_bytes=spilled)


def _logged_settings(log: str) -> Json:
    if not _LOAD_REQUEST.search(log):  # from 0.30 the runner is llama-server, whose log it passes on
        runner = LoadLog(log)
        told = runner.count("n_seq_max"), runner.settings.get("cache_type_k"), runner.flash_attention
        named = zip(("num_parallel", "kv_cache_type", "flash_attention"), told, strict=True)
        return {name: value for name, value in named if value is not None}
    request = dict(re.findall(r"(\w+):(\w*)", "".join(_LOAD_REQUEST.findall(log)[-1:])))
    words = {name: request[field] for name, field in _IN_LOAD_REQUEST.items() if field in request}
    return {name: int(word) if word.isdigit() else _LOGGED_WORDS.get(word, word) for name, word in words.items()}
