"""SGLang, as a container, a local process or a URL."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, Engine, HostNeed, Scorer, Server
from enginecompare.engines.containers import (
    CONTAINER_PORT,
    EVERY_INTERFACE,
    ContainerServer,
    container_path,
    docker_needs,
)
from enginecompare.engines.external import given_url, server_at_url
from enginecompare.engines.options import as_flags, filled, with_drafter
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.sglang.info import describe
from enginecompare.engines.sglang.scorer import SglangScorer

_SERVE = ("sglang", "serve")
# The images of every version have this, and start a shell unless they are given a command.
_SERVE_IN_IMAGE = ("python3", "-m", "sglang.launch_server")
_ADVICE = "Install SGLang in an environment of its own."
_READY = "/ready"


class SglangEngine(Engine):
    """Its settings are the long flags of `sglang serve`. In them, `{drafter}` stands for the draft model's folder."""

    model_format = "safetensors"
    captures_through_server = True

    def __init__(self, setup: ArmSetup) -> None:
        super().__init__(setup)
        self.has_capture_mode = bool(setup.arm.capture_settings)

    def host_needs(self) -> list[HostNeed]:
        arm = self.setup.arm
        if given_url(self.setup):
            return []
        if arm.image:
            return docker_needs(arm.gpus != "none")
        return [program_need(self.setup, (arm.command or _SERVE)[0], _ADVICE)]

    def cannot_capture(self, top_k: int | None) -> str | None:
        return "prompt log-probs are prefill-shaped" if self.setup.arm.shape == "decode" else None

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        assert endpoint
        return nullcontext(SglangScorer(endpoint))

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if given_url(setup):
            return server_at_url(setup)
        # Few of its flags have a negative form. So one that is false is left out, and its value is read back.
        switches = {name: value for name, value in setup.settings(capture).items() if isinstance(value, bool)}
        described = partial(describe, switches=switches)
        if setup.arm.image:
            folders = {role: container_path(setup, role) for role in ("model", "drafter") if role in setup.paths}
            arguments = self._arguments(_SERVE_IN_IMAGE, capture, folders, EVERY_INTERFACE, CONTAINER_PORT)
            return ContainerServer(setup=setup, arguments=arguments, ready_route=_READY, describe=described)
        folders = {role: str(path) for role, path in setup.paths.items()}
        return ProcessServer(
            setup=setup,
            command=self._arguments(_SERVE, capture, folders, LOOPBACK, setup.machine.port),
            # Its workers would otherwise look for the machine's outer address, and meet there.
            env={"SGLANG_HOST_IP": LOOPBACK},
            cleared_prefixes=("SGLANG_", "SGL_"),
            ready_route=_READY,
            advice=_ADVICE,
            describe=described,
        )

    def _arguments(
        self, program: tuple[str, ...], capture: bool, folders: dict[str, str], host: str, port: int
    ) -> list[str]:
        setup, model = self.setup, folders.get("model") or str(self.setup.model)
        # Without the report, a reply does not say whether its prompt came from the cache.
        defaults = {"served-model-name": setup.arm.served_model or setup.name, "enable-cache-report": True}
        own = {name.replace("_", "-"): value for name, value in setup.settings(capture).items()}
        fixed: Json = {"model-path": model, "host": host, "port": port}
        flags = as_flags({**defaults, **own, **fixed})
        arguments = filled([*(setup.arm.command or program), *flags], port=port, model=model, host=host)
        return with_drafter(arguments, folders)
