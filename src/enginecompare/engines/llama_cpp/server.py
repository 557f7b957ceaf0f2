"""llama.cpp's own server, and rows from the library that it runs on."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.base.windows import Array, Window
from enginecompare.engines.adapter import (
    LOOPBACK,
    ArmSetup,
    CaptureJob,
    Endpoint,
    Engine,
    HostNeed,
    Scorer,
    Server,
    forward_steps,
)
from enginecompare.engines.external import given_url, server_at_url
from enginecompare.engines.http import call
from enginecompare.engines.llama_cpp.bindings import LLAMA_CPP_DIALECT
from enginecompare.engines.llama_cpp.cpu_features import feature_facts, offered_features
from enginecompare.engines.llama_cpp.flags import Flags, with_bare_flash_attention
from enginecompare.engines.llama_cpp.over_http import CompletionScorer
from enginecompare.engines.options import as_flags, bare_or_absent, bare_or_negated, usable_cores, with_paths
from enginecompare.engines.processes import ProcessServer, find_program, inherited_environment, program_need
from enginecompare.libllama.finding import find_library, library_files
from enginecompare.libllama.process import DecodeStep, LoadedModel
from enginecompare.protocol.sources import CondaSource
from enginecompare.runs.redaction import as_name, short_hash
from enginecompare.sources.gguf_header import read_gguf
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.places import program_path

CLEARED_VARIABLES = ("LLAMA_ARG_", "LLAMA_API_KEY")
_VERSION = re.compile(r"^version: (?:(\d+) \(|.*\(build (\d+), commit )(\w+)\)", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    setup: ArmSetup
    program: Path

    @property
    def env(self) -> dict[str, str]:
        return inherited_environment(*CLEARED_VARIABLES) | self.setup.arm.env

    @property
    def library(self) -> Path | None:
        return find_library(self.program, self.setup.arm.env.get("LD_LIBRARY_PATH"))

    def says(self, flag: str) -> str:
        done = subprocess.run([self.program, flag], capture_output=True, env=self.env, check=False)
        return os.fsdecode(done.stdout + done.stderr)

    def build_info(self) -> str | None:
        """As a running server words it."""
        said = _VERSION.search(self.says("--version"))
        return f"b{said[1] or said[2]}-{said[3]}" if said else None

    def facts(self, build_info: object, system_info: str) -> Json:
        """The same for a server and for a capture, so that a change between the two shows."""
        pinned = self.setup.sources.get("build")
        # conda-forge's builds count their own number from their recipe's history.
        version = pinned.version if isinstance(pinned, CondaSource) else build_info
        facts: Json = {"version": f"llama-server {as_name(version)}"} if version else {}
        if library := self.library:
            files = library_files(library, self.program)
            hashes = {path.name: known_sha256(path, self.setup.machine.cache_dir) for path in files}
            packages = (library.parent.parent / "conda-meta").glob("llama.cpp-*.json")
            parts = [*(f"conda package {path.stem}" for path in packages), f"libraries {short_hash(hashes)}"]
            facts |= {"build": ", ".join(parts), "libraries": hashes}
        return facts | feature_facts(system_info, offered_features())


_TAKE_ON_OR_OFF = "-fa --flash-attn -fit --fit --log-colors -rea --reasoning".split()  # noqa: SIM905
# Off unless they are given. Any other flag is negated, so that one which is missing here fails and is not ignored.
_PLAIN = """
    --swa-full --no-host --mlock -cmoe --cpu-moe --check-tensors --log-disable -v --verbose --log-verbose --offline
    --ignore-eos -bs --backend-sampling --spec-draft-cpu-moe -cmoed --cpu-moe-draft -sp --special --spm-infill
    --reuse-port --embedding --embeddings --rerank --reranking --metrics --props --lora-init-without-apply
    --spec-default
""".split()  # noqa: SIM905
_LONG_NAMES = {
    "-e": "--escape",
    "-kvo": "--kv-offload",
    "-nkvo": "--no-kv-offload",
    "-kvu": "--kv-unified",
    "-cb": "--cont-batching",
    "-nocb": "--no-cont-batching",
    "-dio": "--direct-io",
}


def switch(flag: str, on: bool) -> list[str]:
    if flag in _TAKE_ON_OR_OFF:
        return [flag, "on" if on else "off"]
    return bare_or_absent(flag, on) if on or flag in _PLAIN else bare_or_negated(_LONG_NAMES.get(flag, flag), on)


class LibraryScorer(Scorer):
    """While one window of a pass is stored and scored, the library has begun on the next."""

    def __init__(self, model: LoadedModel, shape: str, facts: Json) -> None:
        self._model, self._shape, self._facts = model, shape, facts
        self._coming: deque[Window] = deque()
        self._blocks: Iterator[Array] = iter(())

    def facts(self) -> Json:
        return self._facts

    def begin(self, job: CaptureJob) -> None:
        self._start(job.windows)

    def _start(self, windows: Sequence[Window]) -> None:
        context = self._model.settings.context
        for window in windows:
            window.require_vocabulary(self._model.vocab)
            if len(window.tokens) > context:
                raise InputError(
                    f"Window {window.id} has {len(window.tokens)} tokens, but a slot holds {context}. Raise ctx-size."
                )
        self._coming = deque(windows)
        self._blocks = self._model.blocks(chain.from_iterable(map(self._steps, windows)))

    def _steps(self, window: Window) -> Iterator[DecodeStep]:
        position, end = 0, int(window.rows[-1]) + 1
        for tokens, scored in forward_steps(window, self._shape, self._model.step_tokens):
            if position < end:
                yield DecodeStep(position, tokens[: end - position].tolist(), scored.tolist())
            position += len(tokens)

    def rows(self, window: Window) -> Iterator[Array]:
        if not self._coming or self._coming[0] is not window:
            self._start([window])
        # If this window is left unfinished, nothing is coming, and the next starts afresh.
        later, self._coming = self._coming, deque()
        later.popleft()
        due = len(window.rows)
        while due:
            if len(block := next(self._blocks)):
                due -= len(block)
                yield block
        self._coming = later


_ADVICE = "conda-forge has it in the package llama.cpp."


class LlamaServerEngine(Engine):
    """Its settings are llama-server's flags. With a URL in place of a model, it is a server that is running."""

    dialect = LLAMA_CPP_DIALECT
    model_format, conda_package = "gguf", "llama.cpp"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        arm = setup.arm
        self._is_running = arm.model is None and given_url(setup) is not None
        self._program, *self._arguments = [with_paths(setup.machine, word) for word in arm.command or ["llama-server"]]
        self.has_capture_mode = bool(arm.capture_settings) and not self._is_running

    def host_needs(self) -> list[HostNeed]:
        return [] if self._is_running else [program_need(self.setup, self._program, _ADVICE)]

    def build_stamp(self) -> object:
        program = (
            None if self._is_running else program_path(self.setup.machine, self.setup.paths.get("build"), self._program)
        )
        return program and Build(self.setup, program).facts(None, "").get("libraries")

    def _tuning(self, capture: bool) -> list[str]:
        """The arm's own arguments, with ec's choice of what they leave open."""
        setup, settings = self.setup, self.setup.settings(capture)
        own = Flags.of([*self._arguments, *as_flags(settings, switch)], setup.arm.env)
        slots = own.number("parallel", setup.streams)
        # The context is divided among the slots.
        defaults = {"parallel": slots, "ctx-size": max(1, slots) * setup.context_tokens, "threads": usable_cores()}
        earlier = Flags.of(self._arguments, setup.arm.env)  # these would lose to a later flag
        for flag, setting in (("parallel", "parallel"), ("ctx-size", "context"), ("threads", "threads")):
            if earlier.last(setting):
                del defaults[flag]
        ours = ("model", "alias", "host", "port", "metrics", "no-webui")
        return [*self._arguments, *as_flags({k: v for k, v in (defaults | settings).items() if k not in ours}, switch)]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if self._is_running:
            return server_at_url(setup)
        fixed: Json = {"model": str(setup.model), "alias": setup.name, "host": LOOPBACK, "port": setup.machine.port}
        return _LlamaServer(
            setup=setup,
            command=[self._program, *self._tuning(capture), *as_flags(fixed | {"metrics": True, "no-webui": True})],
            cleared_prefixes=CLEARED_VARIABLES,
            ready_route="/health",
            advice=_ADVICE,
        )

    @cached_property
    def _flags(self) -> Flags:
        return Flags.of(self._tuning(capture=True), self.setup.arm.env)

    def _why_not_the_library(self) -> str | None:
        """A program that is not here yet is taken to have one, as conda-forge's has."""
        if self._is_running:
            return "the server is known only by its URL"
        program = program_path(self.setup.machine, self.setup.paths.get("build"), self._program)
        if program and not Build(self.setup, program).library:
            return f"{program.name} is a script or a static build, with no shared libllama"
        if names := self._flags.not_applied:
            return f"{listing(names)} may change the numbers, and ec cannot pass that to llama.cpp's library"
        return None

    @cached_property
    def captures_through_server(self) -> bool:  # type: ignore[override]
        return self._why_not_the_library() is not None

    def cannot_capture(self, top_k: int | None) -> str | None:
        if (reason := self._why_not_the_library()) is None:
            try:
                self._flags.context_settings(self.setup.context_tokens)
            except InputError as error:
                raise InputError(f"Arm {self.setup.name} (llama-server): {error}") from None
        if reason is None or top_k:
            return None
        return f"{reason}, so it gives only its top log-probs, over HTTP; a panel with engine_top_k can take those"

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        return nullcontext(CompletionScorer(endpoint, self.setup.arm.shape)) if endpoint else self._library_scorer()

    @contextmanager
    def _library_scorer(self) -> Iterator[Scorer]:
        setup = self.setup
        build = Build(setup, Path(find_program(setup, self._program, _ADVICE)))
        if (reason := self._why_not_the_library()) or not build.library:
            raise InputError(f"Arm {setup.name} gives rows only through its server: {reason}.")
        trained = read_gguf(setup.model).of_the_model("context_length")
        settings = self._flags.context_settings(trained or setup.context_tokens)
        with ThreadPoolExecutor(1) as pool:
            build_info = pool.submit(build.build_info)
            model = LoadedModel(build.library, build.program, setup.model, settings, build.env)
        with closing(model):
            facts = build.facts(build_info.result(), model.system_info)
            facts |= {"route": "libllama", "settings": model.settings._asdict()}
            yield LibraryScorer(model, setup.arm.shape, facts)


class _LlamaServer(ProcessServer):
    def as_started(self, program: str) -> list[str]:
        arguments = self.command[1:]
        if Flags.of(arguments, {}).last("flash_attention"):
            usage = Build(self.setup, Path(program)).says("--help")
            if re.search(r"--flash-attn {2,}", usage):
                arguments = with_bare_flash_attention(arguments)
        return [program, *arguments]

    def observe(self, handle: Json) -> Json:
        properties = call(self.endpoint, "/props")
        settings = {
            "parallel": properties.get("total_slots"),
            "n_ctx": properties.get("default_generation_settings", {}).get("n_ctx"),
        }
        system_info = re.search(r"system_info: .*", self.log(handle))
        build = Build(self.setup, Path(find_program(self.setup, self.command[0])))
        facts = build.facts(str(properties.get("build_info")), system_info[0] if system_info else "")
        return facts | {"settings": {name: one if isinstance(one, int) else None for name, one in settings.items()}}
