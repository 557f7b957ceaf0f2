"""The Docker daemon, reached through its SDK."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from enginecompare.base.errors import MachineError

if TYPE_CHECKING:
    from docker import DockerClient

# Stopping a large engine or copying out of a large image takes minutes.
_TIMEOUT_S = 600


@contextmanager
def docker_client() -> Iterator["DockerClient"]:
    """A client for the daemon that DOCKER_HOST names; whatever fails in it becomes a MachineError."""
    import docker
    from requests import RequestException

    try:
        client = docker.from_env(timeout=_TIMEOUT_S)
    except docker.errors.DockerException as error:
        raise MachineError(
            f"Docker does not answer ({error}). Start the daemon, join the docker group or set DOCKER_HOST."
        ) from error
    try:
        with closing(client):
            yield client
    except (docker.errors.DockerException, RequestException) as error:
        raise MachineError(f"Docker failed: {error}") from error
