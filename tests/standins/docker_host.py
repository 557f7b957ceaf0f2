"""A Docker host whose containers are local processes: mounts, published ports, restarts, devices and exec.

A path in an argument or a variable is translated through the container's mounts, so what is not mounted is not found.
"""

import json
import re
import struct
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

from docker_api import FakeDocker, _Handler


def _untagged(reference):
    return re.sub(r":[^/:@]+@", "@", reference)


class DockerHost(FakeDocker):
    """`programs` gives the Python file that is each image's entry point. `env` is added to every process."""

    def __init__(self, programs, env=(), pulled=True, image_files=None):
        self.programs = {_untagged(reference): program for reference, program in programs.items()}
        super().__init__(self._run, self.programs if pulled else (), self.programs, image_files)
        self.env, self.restarts, self.execs = dict(env), Counter(), []
        self.log_requests, self.health = 0, "starting"
        self.info = {"Runtimes": {"runc": {}, "nvidia": {}}}

    def __enter__(self):
        super().__enter__()
        self._server.RequestHandlerClass = _HostHandler
        return self

    @property
    def started(self):
        return [container for container in self.containers if container.state != "created"]

    @property
    def present(self):
        return [container for container in self.containers if not container.removed]

    def spawn(self, container, command, variables=()):
        config = container.config
        binds = [bind.split(":")[:2] for bind in config["HostConfig"].get("Binds") or []]

        def on_host(path):
            found = (outer + path.removeprefix(inner) for outer, inner in binds if f"{path}/".startswith(f"{inner}/"))
            return next(found, f"/not-mounted{path}" if path.startswith("/") else path)

        arguments = list(map(on_host, command))
        for inner, [outer] in (config["HostConfig"].get("PortBindings") or {}).items():
            place = arguments.index("--port") + 1
            assert f"{arguments[place]}/tcp" == inner and "0.0.0.0" in arguments, "nothing would reach the server"
            arguments[place] = outer["HostPort"]
        pairs = (entry.split("=", 1) for entry in [*(config.get("Env") or []), *variables])
        env = {name: ":".join(map(on_host, value.split(":"))) for name, value in pairs}
        return subprocess.Popen(
            [sys.executable, "-u", self.programs[_untagged(config["Image"])], *arguments],
            env=env | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def _run(self, container):
        if container.config.get("Entrypoint"):
            return 127
        while True:
            with self.spawn(container, container.config["Cmd"]) as process:
                reader = threading.Thread(target=container.output.extend, args=[process.stdout])
                reader.start()
                while process.poll() is None:
                    if container.stopping.wait(0.02):
                        process.terminate()
                        process.wait()
                reader.join()
            policy = (container.config["HostConfig"].get("RestartPolicy") or {}).get("Name")
            if policy != "unless-stopped" or container.stopping.is_set():
                return process.returncode
            self.restarts[container.id] += 1


class _HostHandler(_Handler):
    def do_GET(self):
        if self.path.endswith("/info"):
            self.reply(200, self.server.docker.info)
        elif match := re.search(r"/exec/(\d+)/json", self.path):
            self.reply(200, self.server.docker.execs[int(match[1])])
        else:
            self.route()

    def do_POST(self):
        docker, match = self.server.docker, re.search(r"/containers/([^/]+)/exec|/exec/(\d+)/start", self.path)
        if not match:
            self.route()
            return
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if match[1]:
            docker.execs.append(body)
            self.reply(201, {"Id": str(len(docker.execs) - 1)})
            return
        request = docker.execs[int(match[2])]
        self.send_response(200)
        self.end_headers()
        with docker.spawn(docker.find(request["Container"]), request["Cmd"], request["Env"] or ()) as process:
            output = process.stdout.read()
        request["ExitCode"] = process.returncode
        self.wfile.write(struct.pack(">BxxxI", 1, len(output)) + output)

    def inspect_image(self, reference):
        by_id = (known for known in self.docker.images if known.endswith(f"@{reference}"))
        return super().inspect_image(next(by_id, _untagged(reference)))

    def create(self):
        config = {"Tty": False} | json.loads(self.body)
        self.body = json.dumps(config | {"Image": _untagged(config["Image"])})
        return super().create()

    def start(self, container):
        for device in container.config["HostConfig"].get("Devices") or []:
            if not Path(path := device["PathOnHost"]).exists():
                return 500, {"message": f'error while adding custom device "{path}": no such file or directory'}
        return super().start(container)

    def logs(self, container):
        self.docker.log_requests += 1
        return super().logs(container)

    def inspect(self, container):
        status, found = super().inspect(container)
        found["State"]["Health"] = {"Status": self.docker.health}
        image = container.config["Image"].rpartition("@")[2]
        return status, found | {"Image": image, "RestartCount": self.docker.restarts[container.id]}
