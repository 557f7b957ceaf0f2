"""tpurtell's vLLM fork, started by its own start.sh."""

import re
import shlex
from dataclasses import dataclass

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, HostNeed, Server
from enginecompare.engines.containers import docker_needs
from enginecompare.engines.docker_server import pinned_image
from enginecompare.engines.launchers import LauncherServer, hf_home, hub_source, launch_settings, script_needs
from enginecompare.engines.processes import is_running
from enginecompare.engines.vllm.capture import CaptureFolders, VllmCapturingEngine

_READY_LINE = "startup warmup complete; container is ready"
_DOCKER_RUN = re.compile(r"^[ \t]*docker run\b", re.MULTILINE)
# Beside start.sh, which finds its other files from its own place.
_CAPTURE_SCRIPT = ".ec-start-capture.sh"


@dataclass(kw_only=True)
class ForkServer(LauncherServer):
    folders: CaptureFolders

    @property
    def container_name(self) -> str:
        if not self.setup.arm.container:
            raise InputError(f"Arm {self.setup.name} needs `container`: the name that start.sh gives its container.")
        return self.setup.arm.container

    def _settings(self) -> dict[str, str]:
        settings = {"IMAGE": pinned_image(self.setup), **launch_settings(self.setup, self.capture)}
        # A bare port would listen on every interface.
        settings |= {"PORT": f"{LOOPBACK}:{self.setup.machine.port}", "HF_HOME": hf_home()}
        if self.capture:
            declared = dict(pair.split("=", 1) for pair in settings.get("DEBUG_ENV", "").split() if "=" in pair)
            variables = declared | {
                name: value
                for name, value in self.folders.environment(in_container=True).items()
                if name not in declared
            }
            settings["DEBUG_ENV"] = " ".join(f"{name}={value}" for name, value in variables.items())
        return settings

    def environment(self) -> dict[str, str]:
        # Kept between launches: with its compiled kernels, a start takes half as long.
        return self._settings() | {"CACHE_DIR": str(self.setup.machine.cache_dir / "engine-caches" / "vllm-fork")}

    def stop_command(self) -> list[str]:
        return ["bash", "./stop.sh"]

    def plan(self) -> Json:
        hub_source(self.setup, "model")
        return {
            "command": ["./start.sh"],
            "checkout": str(self.checkout),
            "container": self.container_name,
            "settings": self._settings(),
            "cache_dir": self.environment()["CACHE_DIR"],
            "extra_mounts": self.folders.mounts() if self.capture else [],
        }

    def start(self) -> Json:
        self.clear_name()
        return self.launch(["bash", f"./{self._capture_script()}" if self.capture else "./start.sh"])

    def _capture_script(self) -> str:
        """start.sh has no option for more mounts, so a copy of it gets them."""
        self.folders.prepare()
        volumes = "".join(f" --volume {shlex.quote(mount)}" for mount in self.folders.mounts())
        script, commands = _DOCKER_RUN.subn(lambda match: match[0] + volumes, (self.checkout / "start.sh").read_text())
        if commands != 1:
            raise MachineError(
                f"{self.checkout / 'start.sh'} has {commands} `docker run` commands, so the plugin cannot be mounted."
            )
        write_atomic(self.checkout / _CAPTURE_SCRIPT, script.encode())
        return _CAPTURE_SCRIPT

    def is_ready(self, handle: Json) -> bool:
        """HTTP answers about a minute early, while the image's own warm-up still runs."""
        container = None if is_running(handle["process"]) else self.inspect(handle)
        if container is None:
            return False
        return (container["State"].get("Health") or {}).get("Status") == "healthy" or _READY_LINE in self.log(handle)

    def observe(self, handle: Json) -> Json:
        observed = super().observe(handle)
        # The launcher chooses its checkpoints from its profile, not from our pins.
        revision, served = hub_source(self.setup, "model").revision, "".join(observed["command"])
        if not served.endswith(revision):
            raise MachineError(
                f"Arm {self.setup.name} serves {served}, not the pinned revision {revision}. Check MODEL_PROFILE."
            )
        drafts = re.search(r"/snapshots/([0-9a-f]{40})", str(observed["settings"].get("--speculative-config")))
        if (
            drafts
            and "drafter" in self.setup.sources
            and drafts[1] != (pin := hub_source(self.setup, "drafter").revision)
        ):
            raise MachineError(f"Arm {self.setup.name} drafts with revision {drafts[1]}, not the pinned {pin}.")
        capacity = re.findall(r"GPU KV cache size: ([\d,]+) tokens", self.log(handle))
        return observed | {"pool_tokens": int(capacity[-1].replace(",", "")) if capacity else None}

    def stop(self, handle: Json) -> None:
        try:
            super().stop(handle)
        finally:
            (self.checkout / _CAPTURE_SCRIPT).unlink(missing_ok=True)


class VllmForkEngine(VllmCapturingEngine):
    def host_needs(self) -> list[HostNeed]:
        return [*docker_needs(gpus=True), *script_needs()]

    def server(self, capture: bool) -> Server:
        return ForkServer(setup=self.setup, capture=capture, folders=self.folders)
