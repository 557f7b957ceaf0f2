"""The sandbox made of a container, from the image that the protocol pins."""

import io
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import MachineError
from enginecompare.blocks.long_output.checkers.sandbox import (
    ENVIRONMENT,
    NOBODY,
    PYTHON_FLAGS,
    SCRATCH_BYTES,
    WORK_FOLDER,
    Ended,
    Limits,
)
from enginecompare.sources.images import docker_reference, has_image

if TYPE_CHECKING:
    from docker import DockerClient
    from docker.models.containers import Container

# The runtime needs a few tasks to start a container. The tests then limit themselves to one.
_MAX_TASKS = 32


@dataclass(frozen=True)
class ContainerSandbox:
    image: str
    label: str

    @classmethod
    def find(cls, reference: str | None) -> "ContainerSandbox":
        if reference is None:
            raise MachineError("the protocol names no block_l.sandbox_image")
        try:
            present = has_image(reference)
            with docker_client() as client:
                version = client.version()["Version"]
        except MachineError as error:
            # The SDK's message may name the socket, and reasons are published.
            raise MachineError("Docker does not answer") from error
        if not present:
            raise MachineError("Docker lacks the sandbox image, which `ec fetch` pulls")
        image = docker_reference(reference)
        return cls(image, f"docker {version}, {image}")

    def run(self, files: Mapping[str, bytes], arguments: list[str], limits: Limits) -> Ended:
        from requests import RequestException

        try:
            with docker_client() as client:
                container = self._create(client, arguments, limits)
                try:
                    container.put_archive(WORK_FOLDER, _archive(files))
                    container.start()
                    try:
                        status = container.wait(timeout=limits.seconds)["StatusCode"]
                    except RequestException:
                        container.kill()  # fails if the wait ended for another reason than time
                        status = None
                    return Ended(status, container.logs()[: limits.output_bytes])
                finally:
                    container.remove(force=True, v=True)
        except MachineError as error:
            raise MachineError("Docker failed to run the sandbox container") from error

    def _create(self, client: "DockerClient", arguments: list[str], limits: Limits) -> "Container":
        from docker.types import LogConfig, Mount

        # An image's PYTHONPATH would bring in its packages, and its PYTHONOPTIMIZE take out the tests' asserts.
        variables = (entry.partition("=")[0] for entry in client.api.inspect_image(self.image)["Config"]["Env"] or [])
        cleared = {name: "" for name in variables if name.startswith("PYTHON") and name != "PYTHONHOME"}
        return client.containers.create(
            self.image,
            [*PYTHON_FLAGS, *arguments],
            entrypoint=["python3"],
            environment=cleared | ENVIRONMENT | {"NVIDIA_VISIBLE_DEVICES": "void"},
            use_config_proxy=False,  # proxy addresses often hold passwords
            user=f"{NOBODY}:{NOBODY}",
            working_dir="/tmp",
            network_mode="none",
            ipc_mode="none",
            read_only=True,
            # Files can be copied into a volume of a read-only container, and nothing of the host is mounted.
            mounts=[Mount(WORK_FOLDER, None)],
            # Its owner is named, since the runtime gives it the mode of the image's own /tmp.
            tmpfs={"/tmp": f"size={SCRATCH_BYTES},uid={NOBODY},gid={NOBODY}"},
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=limits.memory_bytes,
            memswap_limit=limits.memory_bytes,
            pids_limit=_MAX_TASKS,
            init=True,  # as process 1, Python would not be ended by the signal for too much output
            log_config=LogConfig(type="json-file", config={"max-size": str(limits.output_bytes)}),
        )


def _archive(files: Mapping[str, bytes]) -> bytes:
    """Files that root owns, and that the container's user can therefore only read."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o444
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
