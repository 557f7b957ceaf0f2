"""The real Docker daemon, with images that are made of this machine's own programs and a registry on loopback.

Every image bears a label with a token of this test run, and so does every container that is started from one. Only what
has that label is ever removed.
"""

import io
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import docker
import pytest
from support import STANDINS, free_port, needs, wait_for

from enginecompare.engines.processes import port_is_taken

needs_docker = needs(all(map(shutil.which, ("docker", "docker-registry"))), "needs docker and docker-registry on PATH")
PROGRAMS = "/opt/standins"
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_UNWANTED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "ensurepip", "lib2to3"}


def _files_below(folder):
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in _UNWANTED and not name.startswith("config-")]
        yield from (Path(parent, name) for name in names if not re.search(r"\.opt-\d\.pyc$", name))


def libraries_of(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return {os.path.normpath(path): Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}


def _archive(files):
    """Of paths in an image, each with its bytes or a file of this machine. Anyone may read and run them."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name.lstrip("/"))
            data = content if isinstance(content, bytes) else content.read_bytes()
            member.size, member.mode = len(data), 0o755
            member.mtime = 0 if isinstance(content, bytes) else int(content.stat().st_mtime)  # so that bytecode holds
            archive.addfile(member, io.BytesIO(data))
    buffer.seek(0)
    return buffer


def python_files():
    standard = sysconfig.get_path("stdlib")
    files = {str(path): path for path in (PYTHON, *_files_below(standard)) if path.is_file()}
    files[f"{PYTHON.parent}/python3"] = PYTHON
    return files | libraries_of([PYTHON, *Path(standard).glob("lib-dynload/*.so")])


class Daemon:
    def __init__(self, client, registry):
        self.client, self.registry, self.token = client, registry, secrets.token_hex(4)
        self._labelled = {"label": f"ec-test={self.token}"}
        self.env = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
        self._ours, self._heard = self._labelled | {"type": "container"}, []

    @contextmanager
    def listening(self):
        """The daemon keeps only its last 256 events, those of other test runs among them, so ours are kept here."""

        def keep(stream):
            for event in stream:
                self._heard.append(event)

        with closing(self.client.events(filters=self._ours, decode=True)) as stream:
            threading.Thread(target=keep, args=[stream], daemon=True).start()
            yield

    def admit(self, ec):
        """Lets a runner of `ec` reach the daemon, which by default it cannot."""
        del ec.env["DOCKER_HOST"]
        ec.env |= self.env
        return ec

    def image(self, files, *instructions, base=None):
        """The id of a new image. `instructions` are lines of a Dockerfile."""
        if base is None:
            return self.image_of(_archive(files), *instructions)
        lines = [f"FROM {base}", *(["COPY root /"] if files else []), *instructions]
        context = _archive(
            {f"root{name}": data for name, data in files.items()} | {"Dockerfile": "\n".join(lines).encode()}
        )
        return self.client.images.build(fileobj=context, custom_context=True, rm=True, forcerm=True)[0].id

    def image_of(self, archive, *instructions):
        changes = [f"LABEL ec-test={self.token}", *instructions]
        chunks = iter(lambda: archive.read(2**20), b"")
        return re.search(r"sha256:\w{64}", self.client.api.import_image_from_data(chunks, changes=changes))[0]

    def push(self, image, name, tag="1"):
        """Its pin in the registry."""
        repository = f"{self.registry}/{name}"
        self.client.api.tag(image, repository, tag)
        [digest] = re.findall(r"digest: (sha256:\w{64})", self.client.api.push(repository, tag))
        return f"{repository}:{tag}@{digest}"

    @cached_property
    def python(self):
        """An image with this Python, `find`, and on its PYTHONPATH the stand-ins with the packages that they use."""
        files = python_files()
        packages = [Path(find_spec(name).origin).parent for name in ("numpy", "safetensors", "tokenizers")]
        for folder in (*packages, packages[0].with_name("numpy.libs")):
            files |= {f"{PROGRAMS}/{path.relative_to(folder.parent)}": path for path in _files_below(folder)}
        files |= {f"{PROGRAMS}/{path.name}": path for path in STANDINS.glob("*.py")}
        find = Path(shutil.which("find"))
        compiled = [path for path in files.values() if path.suffix == ".so"]
        files |= {"/usr/bin/find": find} | libraries_of([find, *compiled])
        return self.image(files, f"ENV PATH={PYTHON.parent}:/usr/bin PYTHONPATH={PROGRAMS} PYTHONUNBUFFERED=1")

    @property
    def present(self):
        return self.client.containers.list(all=True, filters=self._labelled, ignore_removed=True)

    def events(self, kind, since):
        """The attributes of each event of our containers. An exec's also hold its command."""
        # The newest may not have been heard yet, and those the daemon still has.
        newest = list(self.client.events(f"{since:.6f}", f"{time.time():.6f}", self._ours, decode=True))
        events = {event["timeNano"]: event for event in [*self._heard, *newest]}
        return [
            event["Actor"]["Attributes"] | {"command": event["Action"].partition(": ")[2]}
            for at, event in sorted(events.items())
            if at >= since * 1e9 and event["Action"].partition(": ")[0] == kind
        ]

    def remove_containers(self):
        for container in self.present:
            with suppress(docker.errors.NotFound):
                container.remove(force=True, v=True)

    def remove_images(self):
        while images := self.client.api.images(filters=self._labelled):
            for image in images:
                for name in [*(image["RepoTags"] or []), *(image["RepoDigests"] or []), image["Id"]]:
                    with suppress(docker.errors.APIError):  # gone with another name, or the parent of one that is left
                        self.client.api.remove_image(name)
            assert self.client.api.images(filters=self._labelled) != images, "some test images cannot be removed"


@contextmanager
def running_daemon(folder):
    try:
        client = docker.from_env(timeout=600)
    except docker.errors.DockerException:
        (pytest.fail if os.environ.get("EC_TEST_EVERYTHING") else pytest.skip)("needs a Docker daemon")
    port = free_port()
    storage, http = {"filesystem": {"rootdirectory": str(folder / "store")}}, {"addr": f"127.0.0.1:{port}"}
    (folder / "registry.yml").write_text(json.dumps({"version": "0.1", "storage": storage, "http": http}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], **quiet) as registry:
        daemon = Daemon(client, f"127.0.0.1:{port}")
        try:
            wait_for(lambda: port_is_taken(port))
            with daemon.listening():
                yield daemon
        finally:
            registry.terminate()
            daemon.remove_containers()
            daemon.remove_images()
            client.close()
