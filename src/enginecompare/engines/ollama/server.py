"""Ollama, as a private server with one model, or as a URL."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import replacing, require_space
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Engine, HostNeed, Server
from enginecompare.engines.external import given_url, server_at_url
from enginecompare.engines.http import call
from enginecompare.engines.ollama import api
from enginecompare.engines.ollama.options import OF_THE_SERVER, OllamaOptions
from enginecompare.engines.ollama.template import template_of
from enginecompare.engines.options import checked_options, usable_cores
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.runs.door import as_name
from enginecompare.sources.gguf_header import shards_of
from enginecompare.sources.known_hashes import known_sha256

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
        if given_url(setup) and setup.arm.settings:
            raise InputError(f"Arm {setup.name} is an Ollama that is already running, so ec cannot give it settings.")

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
        found = _logged_settings(self.log(handle))
        if isinstance(context := entry.get("context_length"), int):
            found["num_ctx"] = context
        differences = [
            {"key": name, "declared": self.settings[name], "found": value}
            for name, value in found.items()
            if self.settings.get(name, value) != value
        ]
        sizes = {name: entry[name] for name in ("size", "size_vram") if isinstance(entry.get(name), int)}
        version = f"Ollama {as_name(api.ollama_version(self.endpoint))}"
        return {"version": version, "settings": found, "memory_bytes": sizes, "differences": differences}


def _logged_settings(log: str) -> Json:
    request = dict(re.findall(r"(\w+):(\w*)", "".join(_LOAD_REQUEST.findall(log)[-1:])))
    words = {name: request[field] for name, field in _IN_LOAD_REQUEST.items() if field in request}
    return {name: int(word) if word.isdigit() else _LOGGED_WORDS.get(word, word) for name, word in words.items()}
