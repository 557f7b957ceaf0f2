"""A stand-in for the Docker Engine API on a unix socket, for what a real daemon without a GPU cannot be made to say.

    with FakeDocker({"GET /info": (200, {...})}) as docker:
        monkeypatch.setenv("DOCKER_HOST", docker.host)

Each route is a pattern with its status and body. Any other request fails with status 500.
"""

import json
import re
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import unquote, urlsplit

IMAGE_IS_THERE = {"GET /images/.+/json": (200, {"Id": "sha256:" + "0" * 64, "Config": {"Env": None}})}


class FakeDocker:
    def __init__(self, routes):
        self.routes = {"GET /version": (200, {"Version": "27.0.0-standin", "ApiVersion": "1.46"}), **routes}
        self.bodies = {}
        """The last that each route was sent."""

    def __enter__(self):
        # A socket's path must be shorter than pytest's folders can be.
        self._folder = tempfile.TemporaryDirectory()
        self.host = f"unix://{self._folder.name}/docker.sock"
        self._server = ThreadingUnixStreamServer(self.host.removeprefix("unix://"), _Handler)
        self._server.docker, self._server.daemon_threads = self, True
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._folder.cleanup()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        docker, path = self.server.docker, re.sub(r"^/v[\d.]+/", "/", unquote(urlsplit(self.path).path))
        request = f"{self.command} {path}"
        docker.bodies[request] = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        answers = (answer for pattern, answer in docker.routes.items() if re.fullmatch(pattern, request))
        status, body = next(answers, (500, {"message": f"the stand-in fails {request}"}))
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        """Keeps requests out of the test's output."""
