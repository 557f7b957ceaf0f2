"""Servers in containers: what they see of this machine, their health and logs, and the adapter for any image."""

import os
import re
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import mask
from enginecompare.base.text import listing
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, HostNeed, Server
from enginecompare.engines.http import is_serving
from enginecompare.engines.options import as_flags, filled, local_places, weights_of
from enginecompare.engines.processes import end_marked, last_log, new_log, read_log
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.protocol.sources import ImageSource
from enginecompare.sources.images import docker_reference, split_reference

_MOST_LINKS = 40
_BLOBS = PurePosixPath("/blobs")


class Mount(NamedTuple):
    """A folder that a container may read."""

    host: Path
    inside: PurePosixPath

    @property
    def volume(self) -> str:
        return f"{self.host}:{self.inside}:ro"

    def place_of(self, path: Path) -> PurePosixPath:
        return self.inside / path.relative_to(self.host)


def _repository(path: Path) -> Path | None:
    return next((parent.parent for parent in path.parents if parent.name == "snapshots"), None)


def weights_mount(path: Path, inside: str) -> Mount:
    """A Hub snapshot is made of links into its repository, so that is what gets mounted."""
    return Mount(_repository(path) or (path.parent if path.suffix == ".gguf" else path), PurePosixPath(inside))


def shared_blobs(paths: Iterable[Path]) -> list[Mount]:
    """A repository's large files are links to `../../blobs`, which from a repository at the top leads to `/blobs`."""
    hubs = [repository.parent for repository in filter(None, map(_repository, paths))]
    return [Mount(hub / "blobs", _BLOBS) for hub in hubs[:1]]


def _resolves(place: PurePosixPath, mounts: Sequence[Mount]) -> bool:
    """Follows links a name at a time, as the container's kernel would."""
    reached, ahead, links = PurePosixPath("/"), list(place.parts), 0
    on_host: Path | None = None
    while ahead and links < _MOST_LINKS:
        name = ahead.pop(0)
        reached = reached.parent if name == ".." else reached / name
        within = (mount for mount in mounts if reached.is_relative_to(mount.inside))
        on_host = next((mount.host.resolve() / reached.relative_to(mount.inside) for mount in within), None)
        if on_host and on_host.is_symlink():
            reached, links = reached.parent, links + 1
            ahead[:0] = on_host.readlink().parts
    return not ahead and on_host is not None and on_host.exists()


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_symlink() else []
    return sorted(Path(folder, name) for folder, inner, names in os.walk(path) for name in (*inner, *names))


def resolving_need(arm: str, weights: Mapping[Path, Mount], mounts: Sequence[Mount]) -> HostNeed:
    """`weights` holds each checkpoint with the mount that it is found through."""
    lost = [
        file
        for path, mount in weights.items()
        for file in _files_of(path)
        if file.is_symlink() and not _resolves(mount.place_of(file), mounts)
    ]
    remedy = (
        f"{listing(lost, 3)}: a link to something that the container cannot see. Copy the checkpoint with `cp -rL`,"
        " and name the copy under [paths] in ec.toml; or fetch it into a Hub cache of its own with HF_HOME."
    )
    return HostNeed(f"the files of arm {arm} inside its container", not lost, remedy if lost else "")


def without_absent_blobs(volumes: Iterable[str]) -> list[str]:
    """A plan names them whatever the cache holds. Docker would make the folder, and for root."""
    ending = f":{_BLOBS}:ro"
    return [one for one in volumes if not one.endswith(ending) or Path(one.removesuffix(ending)).is_dir()]


_STOP_GRACE_S = 60
# Wider than the rule for a protocol: a setting that is masked for nothing costs little.
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)


def pinned_image(setup: ArmSetup) -> str:
    source = setup.sources.get("image")
    if not isinstance(source, ImageSource):
        raise InputError(f"Arm {setup.name} needs `image`: the source of its container image.")
    return source.reference


def inspect_container(name_or_id: str) -> Json | None:
    from docker.errors import NotFound

    with docker_client() as client, suppress(NotFound):
        return dict(client.api.inspect_container(name_or_id))
    return None


def parsed_arguments(arguments: list[str]) -> Json:
    """Each `--flag` with its value, or True where it has none."""
    flags: Json = {}
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        if argument.startswith("--"):
            name, equals, value = argument.partition("=")
            flags[name] = value if equals else True if following.startswith("--") else following
    return flags


@dataclass(kw_only=True)
class DockerServer(Server):
    """Its handle has the container's `name`, its `id` once that is known, and the `log` file that outlives it."""

    setup: ArmSetup

    @property
    def endpoint(self) -> Endpoint:
        setup = self.setup
        return Endpoint(url=setup.local_url, key=setup.machine.api_key(setup.name), model=setup.arm.served_model)

    @property
    @abstractmethod
    def container_name(self) -> str: ...

    @abstractmethod
    def mount_of(self, role: str) -> Mount:
        """Through which the container finds the arm's `model` or `drafter`."""

    def weight_mounts(self) -> list[Mount]:
        weights = weights_of(self.setup)
        return [*map(self.mount_of, weights), *shared_blobs(weights.values())]

    def file_needs(self) -> list[HostNeed]:
        mounted = {path: self.mount_of(role) for role, path in weights_of(self.setup).items()}
        weights = {path: mount for path, mount in mounted.items() if path.exists() and path.is_relative_to(mount.host)}
        return [resolving_need(self.setup.name, weights, self.weight_mounts())] if weights else []

    def prepare(self) -> None:
        for need in self.file_needs():
            if not need.met:
                raise MachineError(f"Not all of {need.what} can be read. {need.remedy}")
        self.clear_name()

    def inspect(self, handle: Json) -> Json | None:
        """A name may pass to somebody else's container, so the handle takes the id as soon as there is one."""
        if container := inspect_container(handle.get("id") or handle["name"]):
            handle["id"] = container["Id"]
        return container

    def stop_unrecorded(self) -> None:
        end_marked(self.setup.work)
        # A launch makes its log once the name is free, and fills it when it is stopped.
        if (log := last_log(self.setup.work)).is_file() and not log.stat().st_size:
            DockerServer.stop(self, {"name": self.container_name, "log": str(log)})

    def clear_name(self) -> None:
        """Remove a stopped container of this name. A running one is somebody's, and stays."""
        if container := inspect_container(self.container_name):
            if container["State"]["Running"]:
                raise MachineError(
                    f"A container named {self.container_name} is already running, and this run did not start it. "
                    f"Stop it with `docker stop {self.container_name}`, or measure it as it is with --base-url."
                )
            handle = {"id": container["Id"], "log": str(self.setup.work / f"earlier-{container['Id'][:12]}.log")}
            DockerServer.stop(self, handle)

    def failure(self, handle: Json) -> str | None:
        container = self.inspect(handle)
        if container is None:
            return "its container is gone"
        state = container["State"]
        # Under a restart policy a failing server never exits: it loops.
        if container.get("RestartCount") or state.get("Restarting"):
            return f"its container keeps restarting ({container.get('RestartCount', 0)} restarts)"
        if state["Running"] or state.get("Status") == "created":
            return None
        cause = ", out of memory" if state.get("OOMKilled") else ""
        return f"its container has exited with status {state.get('ExitCode')}{cause}"

    def log(self, handle: Json) -> str:
        from docker.errors import NotFound

        with docker_client() as client, suppress(NotFound):
            return str(client.api.logs(handle.get("id") or handle["name"]).decode(errors="replace"))
        return read_log(handle["log"])

    def save_log(self, handle: Json) -> None:
        write_atomic(Path(handle["log"]), mask(DockerServer.log(self, handle), shortest=1).encode())

    def stop(self, handle: Json) -> None:
        if container := self.inspect(handle):
            with docker_client() as client:
                if container["State"]["Running"]:
                    client.api.stop(container["Id"], timeout=_STOP_GRACE_S)
                self.save_log(handle)
                client.api.remove_container(container["Id"], force=True, v=True)

    def observe(self, handle: Json) -> Json:
        container: Any = self.inspect(handle)
        name, digest = split_reference(pinned_image(self.setup))
        with docker_client() as client:
            image = client.api.inspect_image(container["Image"])
        digests = [reference.partition("@")[2] for reference in image.get("RepoDigests") or []]
        if digest not in (*digests, image["Id"]):
            raise MachineError(
                f"The container of arm {self.setup.name} runs the image {', '.join(digests) or container['Image']}, "
                f"not the pinned {digest}. Another release would be measured, so it has been stopped."
            )
        host, arguments = container.get("HostConfig") or {}, container["Config"].get("Cmd") or []
        variables = (entry.partition("=") for entry in container["Config"].get("Env") or [])
        settings = {
            "docker.restart": (host.get("RestartPolicy") or {}).get("Name"),
            "docker.init": host.get("Init"),
            "docker.ipc": host.get("IpcMode"),
            "docker.shm_size": host.get("ShmSize"),
            **parsed_arguments(arguments),
            **{f"env.{key}": value for key, _, value in variables},
        }
        return {
            "version": f"{name.rpartition('/')[2] or 'image'} {digest[7:19]}",
            "image_digest": digest,
            "command": arguments[:1],
            "mounts": host.get("Binds") or [],
            "settings": {key: "<secret>" if _SECRET_NAME.search(key) else value for key, value in settings.items()},
            "pid": container["State"].get("Pid"),
        }


CONTAINER_PORT = 8000
# Docker publishes the port on the host's loopback only, and reaches the server through the container's own address.
EVERY_INTERFACE = "0.0.0.0"


def role_mount(setup: ArmSetup, role: str) -> Mount:
    return weights_mount(setup.paths[role], f"/{role}")


def places_of(setup: ArmSetup) -> dict[str, object]:
    """What each placeholder stands for: inside the arm's container if it has an image, or else on this machine."""
    if not setup.arm.image:
        return local_places(setup)
    weights = {role: role_mount(setup, role).place_of(path) for role, path in weights_of(setup).items()}
    return {"host": EVERY_INTERFACE, "port": CONTAINER_PORT, **weights}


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
            "env": setup.arm.env,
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

    ignored_keys = ("url",)

    def host_needs(self) -> list[HostNeed]:
        return docker_needs(self.setup.arm.gpus != "none")

    def server(self, capture: bool) -> Server:
        setup = self.setup
        arguments = filled([*setup.arm.command, *as_flags(setup.settings(capture))], places_of(setup))
        return ContainerServer(setup=setup, arguments=arguments)
