"""What all servers in containers share, whoever starts them: health, logs, identity and stopping."""

import re
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import write_atomic
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import mask
from enginecompare.engines.adapter import ArmSetup, Endpoint, HostNeed, Server
from enginecompare.engines.mounts import Mount, resolving_need, shared_blobs, weights_of
from enginecompare.engines.processes import end_marked, last_log, read_log
from enginecompare.protocol.sources import ImageSource
from enginecompare.sources.images import split_reference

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
        write_atomic(Path(handle["log"]), mask(DockerServer.log(self, handle)).encode())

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
