"""A stand-in for the Docker Engine API on a unix socket. It isolates nothing: the test says what a container does.

    with FakeDocker(behaviour, images=["name@sha256:..."]) as docker:
        monkeypatch.setenv("DOCKER_HOST", docker.host)

`behaviour(container)` runs in a thread when a container starts, and returns its exit status. It can read `config`
and `files`, call `log`, and wait on `stopping`. To add an endpoint, add a row to ROUTES and a method to _Handler.
"""

import base64
import io
import json
import re
import struct
import tarfile
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import PurePosixPath
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qsl, unquote, urlsplit

VERSION = "27.0.0-standin"
ROUTES = [
    ("GET", "/(?:version|_ping)", "version"),
    ("POST", "/images/create", "pull"),
    ("GET", "/images/(.+)/json", "inspect_image"),
    ("POST", "/containers/create", "create"),
    ("GET", "/containers/([^/]+)/json", "inspect"),
    ("POST", "/containers/([^/]+)/start", "start"),
    ("POST", "/containers/([^/]+)/wait", "wait"),
    ("POST", "/containers/([^/]+)/(?:stop|kill)", "stop"),
    ("GET", "/containers/([^/]+)/logs", "logs"),
    ("PUT", "/containers/([^/]+)/archive", "put_archive"),
    ("GET", "/containers/([^/]+)/archive", "get_archive"),
    ("DELETE", "/containers/([^/]+)", "remove"),
]


@dataclass
class Container:
    id: str
    name: str
    config: dict
    """The body of the request that created it."""
    files: dict
    """Bytes by absolute path."""
    output: list = field(default_factory=list)
    state: str = "created"
    exit_status: int = 0
    removed: bool = False
    stopping: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    def log(self, data):
        self.output.append(data)

    def run(self, behaviour):
        try:
            self.exit_status = behaviour(self)
        finally:
            self.state = "exited"
            self.ended.set()

    def stop(self):
        self.stopping.set()
        if self.state == "running":
            self.ended.wait()


class FakeDocker:
    def __init__(self, behaviour, images=(), pullable=(), image_files=None):
        self.behaviour, self.images, self.pullable = behaviour, set(images), set(pullable)
        self.image_files = image_files or {}
        self.containers = []

    def __enter__(self):
        # A socket's path must be shorter than pytest's folders can be.
        self._folder = tempfile.TemporaryDirectory()
        self.host = f"unix://{self._folder.name}/docker.sock"
        self._server = ThreadingUnixStreamServer(self.host.removeprefix("unix://"), _Handler)
        self._server.docker, self._server.daemon_threads = self, True
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        for container in self.containers:
            container.stop()
        self._server.shutdown()
        self._server.server_close()
        self._folder.cleanup()

    def find(self, key):
        return next((each for each in self.containers if key in (each.id, each.name) and not each.removed), None)


class _Handler(BaseHTTPRequestHandler):
    def route(self):
        url = urlsplit(self.path)
        path = re.sub(r"^/v[\d.]+/", "/", unquote(url.path))
        self.docker, self.query = self.server.docker, dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for method, pattern, name in ROUTES:
            if method == self.command and (match := re.fullmatch(pattern, path)):
                arguments = [self.docker.find(key) if "containers" in pattern else key for key in match.groups()]
                if None in arguments:
                    return self.reply(404, {"message": f"No such container: {match[1]}"})
                return self.reply(*getattr(self, name)(*arguments))
        return self.reply(501, {"message": f"The stand-in lacks {self.command} {path}"})

    do_GET = do_POST = do_PUT = do_DELETE = route

    def log_message(self, *_):
        """Keeps requests out of the test's output."""

    def reply(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):  # the client may have given up waiting
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def version(self):
        return 200, {"Version": VERSION, "ApiVersion": "1.46"}

    def pull(self):
        reference = self.query["fromImage"] + ("@" if ":" in self.query["tag"] else ":") + self.query["tag"]
        if reference not in self.docker.pullable:
            return 404, {"message": f"manifest for {reference} not found"}
        self.docker.images.add(reference)
        chunk = json.dumps({"status": "Pull complete", "id": "layer"}).encode()
        return 200, b"%x\r\n%s\r\n0\r\n\r\n" % (len(chunk), chunk), {"Transfer-Encoding": "chunked"}

    def inspect_image(self, reference):
        if reference not in self.docker.images:
            return 404, {"message": f"No such image: {reference}"}
        return 200, {"Id": reference.rpartition("@")[2], "RepoDigests": [reference]}

    def create(self):
        config, identity = json.loads(self.body), f"{len(self.docker.containers) + 1:064x}"
        name = self.query.get("name", identity)
        if config["Image"] not in self.docker.images:
            return self.inspect_image(config["Image"])
        if self.docker.find(name):
            return 409, {"message": f"Conflict. The container name {name} is already in use"}
        self.docker.containers.append(Container(identity, name, config, dict(self.docker.image_files)))
        return 201, {"Id": identity}

    def inspect(self, container):
        state = {"Status": container.state, "Running": container.state == "running", "ExitCode": container.exit_status}
        config = {"Config": container.config, "HostConfig": container.config.get("HostConfig")}
        return 200, {"Id": container.id, "Name": f"/{container.name}", "State": state, **config}

    def start(self, container):
        container.state = "running"
        threading.Thread(target=container.run, args=[self.docker.behaviour], daemon=True).start()
        return (204,)

    def wait(self, container):
        container.ended.wait()
        return 200, {"StatusCode": container.exit_status}

    def stop(self, container):
        container.stop()
        return (204,)

    def logs(self, container):
        return 200, b"".join(struct.pack(">BxxxI", 1, len(data)) + data for data in container.output)

    def put_archive(self, container):
        with tarfile.open(fileobj=io.BytesIO(self.body)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                container.files[f"{self.query['path']}/{member.name}"] = archive.extractfile(member).read()
        return (200,)

    def get_archive(self, container):
        top, buffer = PurePosixPath(self.query["path"]), io.BytesIO()
        paths = [path for path in map(PurePosixPath, container.files) if path.is_relative_to(top)]
        if not paths:
            return 404, {"message": f"Could not find the file {top} in container"}
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path in paths:
                member, data = tarfile.TarInfo(str(path.relative_to(top.parent))), container.files[str(path)]
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        stat = base64.b64encode(json.dumps({"name": top.name}).encode()).decode()
        return 200, buffer.getvalue(), {"X-Docker-Container-Path-Stat": stat}

    def remove(self, container):
        if container.state == "running" and self.query.get("force", "").lower() not in ("true", "1"):
            return 409, {"message": "You cannot remove a running container"}
        container.stop()
        container.removed = True
        return (204,)
