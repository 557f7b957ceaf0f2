"""llama.cpp's own server, and rows from the library that it runs on."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, Engine, HostNeed, Scorer, Server
from enginecompare.engines.external import given_url, server_at_url
from enginecompare.engines.http import call
from enginecompare.engines.llama_cpp.bindings import LLAMA_CPP_DIALECT
from enginecompare.engines.llama_cpp.builds import CLEARED_VARIABLES, Build
from enginecompare.engines.llama_cpp.flags import Flags, with_bare_flash_attention
from enginecompare.engines.llama_cpp.from_library import LibraryScorer
from enginecompare.engines.llama_cpp.over_http import CompletionScorer
from enginecompare.engines.llama_cpp.switches import switch
from enginecompare.engines.options import as_flags, usable_cores, with_paths
from enginecompare.engines.processes import ProcessServer, find_program, program_need
from enginecompare.libllama.rows import LoadedModel
from enginecompare.sources.gguf_header import read_gguf
from enginecompare.sources.programs import program_path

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
