"""tpurtell's vLLM fork, started by its own start.sh."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, HostNeed, Server
from enginecompare.engines.containers import (
    Mount,
    docker_needs,
    pinned_image,
    shared_blobs,
    weights_mount,
    without_absent_blobs,
)
from enginecompare.engines.launchers import LauncherServer, hf_home, hub_source, launch_settings, script_needs
from enginecompare.engines.options import weights_of
from enginecompare.engines.processes import is_running
from enginecompare.engines.vllm.capture import CaptureFolders, VllmCapturingEngine

_READY_LINE = "startup warmup complete; container is ready"
_DOCKER_RUN = re.compile(r"^[ \t]*docker run\b", re.MULTILINE)
# Beside start.sh, which finds its other files from its own place.
_SCRIPT_COPY = ".ec-start.sh"
_WEIGHTS = {"model": "/model-repo", "drafter": "/draft-repo"}
# start.sh mounts CACHE_DIR at /root/.cache. The compilers keep their kernels there only if they are told to, and a
# start then takes half as long.
_KERNEL_CACHES = {
    "TILELANG_CACHE_DIR": "/root/.cache/tilelang",
    "TRITON_CACHE_DIR": "/root/.cache/triton",
    "TORCHINDUCTOR_CACHE_DIR": "/root/.cache/torchinductor",
    "CUDA_CACHE_PATH": "/root/.cache/cuda",
}


def _cache_folder(setup: ArmSetup) -> Path:
    return setup.machine.cache_dir / "engine-caches" / "vllm-fork"


@dataclass(kw_only=True)
class ForkServer(LauncherServer):
    folders: CaptureFolders

    @property
    def container_name(self) -> str:
        if not self.setup.arm.container:
            raise InputError(f"Arm {self.setup.name} needs `container`: the name that start.sh gives its container.")
        return self.setup.arm.container

    @property
    def _has_plugin(self) -> bool:
        return self.capture and self.setup.gives_full_rows

    def _settings(self) -> dict[str, str]:
        settings = {"IMAGE": pinned_image(self.setup), **launch_settings(self.setup, self.capture, off="0", on="1")}
        # A bare port would listen on every interface.
        settings |= {"PORT": f"{LOOPBACK}:{self.setup.machine.port}", "HF_HOME": hf_home()}
        declared = dict(pair.split("=", 1) for pair in settings.get("DEBUG_ENV", "").split() if "=" in pair)
        ours = (self.folders.environment(in_container=True) if self._has_plugin else {}) | _KERNEL_CACHES
        variables = declared | {name: value for name, value in ours.items() if name not in declared}
        return settings | {"DEBUG_ENV": " ".join(f"{name}={value}" for name, value in variables.items())}

    def environment(self) -> dict[str, str]:
        return self._settings() | {"CACHE_DIR": str(_cache_folder(self.setup))}

    def mount_of(self, role: str) -> Mount:
        return weights_mount(self.setup.paths[role], _WEIGHTS[role])

    def _extra_mounts(self) -> list[str]:
        blobs = [mount.volume for mount in shared_blobs(weights_of(self.setup).values())]
        return blobs + (self.folders.mounts() if self._has_plugin else [])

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
            "extra_mounts": self._extra_mounts(),
        }

    def start(self) -> Json:
        self.prepare()
        if self._has_plugin:
            self.folders.prepare()
        self._copy_script()
        return self.launch(["bash", f"./{_SCRIPT_COPY}"])

    def _copy_script(self) -> None:
        """start.sh has no option for more mounts, so a copy of it gets them."""
        volumes = "".join(f" --volume {shlex.quote(mount)}" for mount in without_absent_blobs(self._extra_mounts()))
        script, commands = _DOCKER_RUN.subn(lambda match: match[0] + volumes, (self.checkout / "start.sh").read_text())
        if commands != 1:
            raise MachineError(
                f"{self.checkout / 'start.sh'} has {commands} `docker run` commands, so ec cannot add its mounts."
            )
        write_atomic(self.checkout / _SCRIPT_COPY, script.encode())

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
            (self.checkout / _SCRIPT_COPY).unlink(missing_ok=True)


class VllmForkEngine(VllmCapturingEngine):
    def host_needs(self) -> list[HostNeed]:
        return [*docker_needs(gpus=True), *script_needs()]

    def caches(self) -> list[Path]:
        return [_cache_folder(self.setup)]

    def server(self, capture: bool) -> Server:
        return ForkServer(setup=self.setup, capture=capture, folders=self.folders)
