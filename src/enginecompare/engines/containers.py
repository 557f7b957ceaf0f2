"""Any image that serves the OpenAI chat API, started through the docker SDK."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, HostNeed, Server
from enginecompare.engines.docker_server import DockerServer, pinned_image
from enginecompare.engines.http import is_serving
from enginecompare.engines.mounts import Mount, weights_mount, without_absent_blobs
from enginecompare.engines.options import as_flags, filled
from enginecompare.engines.processes import new_log
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.sources.images import docker_reference

CONTAINER_PORT = 8000
# Docker publishes the port on the host's loopback only, and reaches the server through the container's own address.
EVERY_INTERFACE = "0.0.0.0"


def role_mount(setup: ArmSetup, role: str) -> Mount:
    return weights_mount(setup.paths[role], f"/{role}")


def container_path(setup: ArmSetup, role: str) -> str:
    """Where the arm's `model` or `drafter` lies inside the container."""
    return str(role_mount(setup, role).place_of(setup.paths[role]))


def docker_needs(gpus: bool, cdi: bool = False) -> list[HostNeed]:
    try:
        with docker_client() as client:
            daemon = client.info()
    except MachineError as error:
        return [HostNeed("a Docker daemon", False, str(error))]
    needs = [HostNeed("a Docker daemon", True, "")]
    if gpus:
        is_there = (
            "nvidia" in (daemon.get("Runtimes") or {}) or shutil.which("nvidia-container-runtime-hook") is not None
        )
        remedy = "Install it, run `nvidia-ctk runtime configure --runtime=docker`, and restart Docker."
        needs.append(HostNeed("the NVIDIA container toolkit", is_there, remedy))
    if cdi:
        # A daemon that has CDI switched off lists no folder.
        folders = daemon.get("CDISpecDirs") or []
        remedy = (
            f"Run `nvidia-ctk cdi generate --output={folders[0]}/nvidia.yaml` as root."
            if folders
            else "Docker reads none: run `nvidia-ctk runtime configure --runtime=docker --cdi.enabled`, and restart it."
        )
        is_there = any("nvidia" in path.name for folder in folders for path in Path(folder).glob("*"))
        needs.append(HostNeed("NVIDIA CDI specifications", is_there, remedy))
    return needs


@dataclass(kw_only=True)
class ContainerServer(DockerServer):
    arguments: list[str]
    env: dict[str, str] = field(default_factory=dict)
    mounts: list[str] = field(default_factory=list)
    """As `host:container[:ro]`, beside those of the model and the drafter."""
    ready_route: str = "/v1/models"
    describe: Callable[[Endpoint], Json] | None = None
    before_start: Callable[[], object] | None = None

    @property
    def container_name(self) -> str:
        return f"ec-{self.setup.name}-{self.setup.machine.port}"

    def mount_of(self, role: str) -> Mount:
        return role_mount(self.setup, role)

    def plan(self) -> Json:
        setup = self.setup
        return {
            "image": pinned_image(setup),
            "container": self.container_name,
            "arguments": self.arguments,
            "env": self.env | setup.arm.env,
            "mounts": [*(mount.volume for mount in self.weight_mounts()), *self.mounts],
            "gpus": setup.arm.gpus,
            "publish": f"{LOOPBACK}:{setup.machine.port}:{CONTAINER_PORT}",
        }

    def start(self) -> Json:
        from docker.types import DeviceRequest

        plan, gpus = self.plan(), self.setup.arm.gpus
        self.prepare()
        if self.before_start:
            self.before_start()
        chosen: Json = {"count": -1} if gpus == "all" else {"device_ids": gpus.split(",")}
        log = new_log(self.setup.work)
        log.touch()
        with docker_client() as client:
            container = client.containers.create(
                docker_reference(plan["image"]),
                plan["arguments"] or None,
                name=plan["container"],
                environment=plan["env"],
                volumes=without_absent_blobs(plan["mounts"]),
                ports={f"{CONTAINER_PORT}/tcp": (LOOPBACK, self.setup.machine.port)},
                device_requests=[] if gpus == "none" else [DeviceRequest(capabilities=[["gpu"]], **chosen)],
                ipc_mode="host",  # tensor parallelism needs more shared memory than Docker's default
                init=True,
            )
            try:
                container.start()
            except BaseException:
                container.remove(force=True, v=True)
                raise
        return {"name": plan["container"], "id": container.id, "log": str(log)}

    def is_ready(self, handle: Json) -> bool:
        return is_serving(self.endpoint, self.ready_route)

    def observe(self, handle: Json) -> Json:
        observed, described = super().observe(handle), self.describe(self.endpoint) if self.describe else {}
        return observed | described | {"settings": observed["settings"] | described.get("settings", {})}


class ContainerEngine(PromptLogprobsEngine):
    """`command` holds the image's arguments, which must make it listen on `{host}` and `{port}`."""

    def host_needs(self) -> list[HostNeed]:
        return docker_needs(self.setup.arm.gpus != "none")

    def server(self, capture: bool) -> Server:
        setup = self.setup
        model = container_path(setup, "model") if "model" in setup.paths else None
        arguments = filled(
            [*setup.arm.command, *as_flags(setup.settings(capture))],
            port=CONTAINER_PORT,
            model=model,
            host=EVERY_INTERFACE,
        )
        return ContainerServer(setup=setup, arguments=arguments)
