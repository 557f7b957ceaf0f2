"""llama.cpp's own server, and rows from the library that it runs on."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.base.windows import Window
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, Engine, HostNeed, Scorer, Server
from enginecompare.engines.external import OF_A_LAUNCH, given_url, server_at_url
from enginecompare.engines.failures import Broken
from enginecompare.engines.http import call
from enginecompare.engines.llama_cpp.bindings import LLAMA_CPP_DIALECT
from enginecompare.engines.llama_cpp.build import CLEARED_VARIABLES, PROGRAM, SINGLE_PROGRAM, Build
from enginecompare.engines.llama_cpp.cpu_features import BLAS_FROM_TOKENS
from enginecompare.engines.llama_cpp.flags import Flags, with_bare_flash_attention, without
from enginecompare.engines.llama_cpp.over_http import CompletionScorer
from enginecompare.engines.llama_cpp.rows import LibraryScorer, ServerRows
from enginecompare.engines.options import as_flags, bare_or_absent, bare_or_negated, usable_cores, with_paths
from enginecompare.engines.placement import Placement
from enginecompare.engines.processes import ProcessServer, claimed_port, find_program, program_need
from enginecompare.libllama.load_log import LoadLog
from enginecompare.libllama.process import LoadedModel
from enginecompare.protocol.sources import CondaSource, PinnedBuild
from enginecompare.runs.redaction import short_hash
from enginecompare.sources.gguf_header import read_gguf
from enginecompare.sources.known_hashes import known_sha256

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


_ADVICE = "Or name a build for ec to fetch, as in llama-server@9222."
# How the server is reached, what it reaches, and where it logs. None of it is wanted in ec's short look at it.
_OF_THE_TRANSPORT = r"--(ssl-.*|api-prefix|connect.*|agent|tools.*|mcp-.*|log-.*|verbosity)|-lv|-ag"
_checked: dict[str, list[str]] = {}
"""For each build and set of settings that this process has held against its server: the flags that place it alike."""


class LlamaServerEngine(Engine):
    """Its settings are llama-server's flags. With a URL in place of a model, it is a server that is running."""

    dialect = LLAMA_CPP_DIALECT
    model_format, conda_package = "gguf", "llama.cpp"

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        arm = setup.arm
        self._is_running = arm.model is None and given_url(setup) is not None
        self._program, *self._arguments = [with_paths(setup.machine, word) for word in arm.command or [PROGRAM]]
        if Path(self._program).name == SINGLE_PROGRAM and self._arguments[:1] in (["serve"], ["server"]):
            del self._arguments[0]
        self.has_capture_mode = bool(arm.capture_settings) and not self._is_running
        self.ignored_keys = OF_A_LAUNCH if self._is_running else ("url", "image")

    @property
    def _build(self) -> Build | None:
        """None until it is here."""
        setup = self.setup
        if self._is_running:
            return None
        return Build.find(setup.machine, setup.paths.get("build"), self._program, setup.arm.env)

    def host_needs(self) -> list[HostNeed]:
        program = self._build.program.name if self._build and self._program == PROGRAM else self._program
        return [] if self._is_running else [program_need(self.setup, program, _ADVICE)]

    def build_stamp(self) -> object:
        if not ((build := self._build) and build.library):
            return None
        files = [*build.files, *build.config_files]
        return [[known_sha256(path, self.setup.machine.cache_dir) for path in files], self._narrowing(build)]

    def check_settings(self) -> None:
        super().check_settings()
        if (build := self._build) and (self._arguments or self.setup.settings(capture=True)):
            build.require_known(as_understood(build, self._tuning(capture=True)))

    def _is_unfit(self, build: Build) -> bool:
        """Whether ec chose a build that nobody would serve with on this processor."""
        is_pinned = isinstance(self.setup.sources.get("build"), PinnedBuild)
        return is_pinned and self.setup.arm.build not in self.setup.machine.paths and build.is_narrow

    def cannot_be_timed(self) -> str | None:
        if self._build and self._is_unfit(self._build):
            return "the build that ec could fetch lacks this processor's vector instructions"
        return None

    def _narrowing(self, build: Build) -> list[str]:
        """Short passes keep such a build out of BLAS, where a quantised file seems more precise than it is."""
        if not self._is_unfit(build) or Flags.of(self._tuning(capture=True), self.setup.arm.env).last("ubatch"):
            return []
        return ["--ubatch-size", str(BLAS_FROM_TOKENS // 2)] * read_gguf(self.setup.model).is_quantised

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
        return server_at_url(self.setup) if self._is_running else self._server(self.setup, self._tuning(capture))

    def _server(self, setup: ArmSetup, arguments: list[str]) -> ProcessServer:
        fixed: Json = {"model": str(setup.model), "alias": setup.name, "host": LOOPBACK, "port": setup.machine.port}
        return _LlamaServer(
            setup=setup,
            command=[self._program, *arguments, *as_flags(fixed | {"metrics": True, "no-webui": True})],
            cleared_prefixes=CLEARED_VARIABLES,
            ready_route="/health",
            advice=_ADVICE,
            narrowing=self._narrowing,
        )

    @cached_property
    def _flags(self) -> Flags:
        return Flags.of(self._tuning(capture=True), self.setup.arm.env)

    def _why_not_the_library(self) -> str | None:
        """A program that is not here yet is taken to be a recent one with libraries."""
        if self._is_running:
            return "the server is known only by its URL"
        if (build := self._build) and not build.library:
            return f"{build.program.name} is a script or a static build, with no shared libllama"
        if build and not build.reads_flags and (names := self._flags.not_applied):
            return f"{listing(names)} may change the numbers, and this build is too old for its library to read that"
        return None

    @cached_property
    def captures_through_server(self) -> bool:  # type: ignore[override]
        return self._why_not_the_library() is not None

    def cannot_capture(self, top_k: int | None) -> str | None:
        if (reason := self._why_not_the_library()) is None or top_k:
            return None
        return f"{reason}, so it gives only its top log-probs"

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        return nullcontext(CompletionScorer(endpoint, self.setup.arm.shape)) if endpoint else self._library_scorer()

    @contextmanager
    def _library_scorer(self) -> Iterator[Scorer]:
        setup, build = self.setup, required_build(self.setup, self._program)
        if reason := self._why_not_the_library():
            raise InputError(f"Arm {setup.name} gives rows only through its server: {reason}.")
        arguments = without(self._tuning(capture=True), _OF_THE_TRANSPORT)
        files = {path.name: known_sha256(path, setup.machine.cache_dir) for path in self._named_files(build)}
        model = self._checked_model(build, arguments, short_hash(self.build_stamp(), arguments, setup.arm.env, files))
        with closing(model):
            facts = build_facts(setup, build, build.build_info(), model.system_info, model.log)
            settings = model.settings._asdict() | self._flags.switches | ({"files": files} if files else {})
            yield LibraryScorer(model, setup.arm.shape, facts | {"route": "libllama", "settings": settings})

    def _named_files(self, build: Build) -> list[Path]:
        """Such as a LoRA, which changes the rows as a checkpoint does."""
        given = (one.value for one in self._flags.given if one.value and one.has_bearing)
        words = (word for value in given for word in re.split("[,:]", value))
        return [*(Path(word) for word in words if os.path.isfile(word)), *build.config_files]  # noqa: PTH113

    def _checked_model(self, build: Build, arguments: list[str], key: str) -> LoadedModel:
        """The server goes first and alone, since the model may fill the GPU. There, each file is placed in its way."""
        own_key = f"{key} {self.setup.model}"
        if (placing := _checked.get(own_key, _checked.get(key))) is not None:
            return self._load(build, arguments, placing)
        try:
            theirs: ServerRows | MachineError = self._server_rows(build, arguments)
        except MachineError as error:
            theirs = error
        placing = theirs.log.placing_flags() if isinstance(theirs, ServerRows) else []
        model = self._load(build, arguments, placing)
        try:
            window = (
                theirs.window if isinstance(theirs, ServerRows) else Window("check", np.zeros(2, int), np.arange(1))
            )
            rows = np.concatenate([block.copy() for block in LibraryScorer(model, "decode", {}).rows(window)])
            Broken.require_finite(window, rows)  # that is a result, where a server would only fail
            if isinstance(theirs, MachineError):
                raise theirs
            theirs.require_same(model, rows)
        except BaseException:
            model.close()
            raise
        _checked[own_key if placing else key] = placing
        return model

    def _server_rows(self, build: Build, arguments: list[str]) -> ServerRows:
        # With checkpoints, the server cuts a prompt into other passes, and those round otherwise.
        plain = ["--verbose", "--no-warmup", *["--ctx-checkpoints", "0"] * build.knows("--ctx-checkpoints")]
        with claimed_port(0) as port:
            machine = self.setup.machine.model_copy(update={"port": port or self.setup.machine.port})
            setup = replace(self.setup, machine=machine, work=self.setup.work / "check")
            return ServerRows.of(self._server(setup, [*arguments, *plain]))

    def _load(self, build: Build, arguments: list[str], placing: list[str]) -> LoadedModel:
        setup, arguments = self.setup, [*arguments, *self._narrowing(build)]
        assert build.library
        if self._flags.number("parallel", 1) < 0:  # which the server itself turns into these
            arguments += ["--parallel", "4", "--kv-unified"]
        if build.reads_flags:
            fixed = [*placing, "--fit", "off"] if placing else []
            return LoadedModel(
                build.library, build.program, setup.model, [*arguments, *fixed, "--no-warmup"], build.env
            )
        trained = read_gguf(setup.model).of_the_model("context_length") or setup.context_tokens
        settings = Flags.of([*arguments, *placing], setup.arm.env).context_settings(trained)
        return LoadedModel(build.library, build.program, setup.model, settings, build.env)


def required_build(setup: ArmSetup, program: str) -> Build:
    found = Build.find(setup.machine, setup.paths.get("build"), program, setup.arm.env)
    return found or Build(Path(find_program(setup, program, _ADVICE)))


def as_understood(build: Build, arguments: list[str]) -> list[str]:
    is_bare = Flags.of(arguments, {}).last("flash_attention") and re.search(r"--flash-attn {2,}", build.usage)
    return with_bare_flash_attention(arguments) if is_bare else arguments


def build_facts(setup: ArmSetup, build: Build, build_info: object, system_info: str, log: LoadLog) -> Json:
    pinned = setup.sources.get("build")
    # conda-forge's builds count their own number from their recipe's history.
    version = pinned.version if isinstance(pinned, CondaSource) else build_info
    facts = build.facts(version, system_info, setup.machine.cache_dir)
    return facts | ({"placement": Placement.of_llama_cpp(log, read_gguf(setup.model)).as_json()} if log.is_told else {})


@dataclass(kw_only=True)
class _LlamaServer(ProcessServer):
    narrowing: Callable[[Build], list[str]]

    @property
    def _build(self) -> Build:
        return required_build(self.setup, self.command[0])

    def as_started(self) -> list[str]:
        build = self._build
        # Only at this level do new builds say how they loaded the model. Older ones would log the prompts there.
        telling = ["--log-verbosity", "4"] * build.logs_tersely
        return [*build.command, *telling, *as_understood(build, self.command[1:]), *self.narrowing(build)]

    def program_files(self) -> list[Path]:
        return [self._build.program, *self.named_scripts(), *self._build.config_files]

    def observe(self, handle: Json) -> Json:
        properties, text = call(self.endpoint, "/props"), self.log(handle)
        log, system_info = LoadLog(text), re.search(r"system_info: .*", text)
        sizes = {
            "parallel": properties.get("total_slots"),
            "n_ctx": properties.get("default_generation_settings", {}).get("n_ctx"),
        }
        settings = {name: one if isinstance(one, int) else None for name, one in sizes.items()} | log.settings
        said = system_info[0] if system_info else self._build.system_info()
        return build_facts(self.setup, self._build, str(properties.get("build_info")), said, log) | {
            "settings": settings
        }
