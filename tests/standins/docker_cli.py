"""As much of the `docker` command as the stand-in launchers use, spoken to the socket that DOCKER_HOST names."""

import argparse
import json
import os
import socket
import sys


def ask(method, path, body=None):
    data = b"" if body is None else json.dumps(body).encode()
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
        daemon.sendall(f"{method} {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        head, _, reply = daemon.makefile("rb").read().partition(b"\r\n\r\n")
    if int(head.split()[1]) >= 400:
        print(f"docker: Error response from daemon: {json.loads(reply)['message']}", file=sys.stderr)
        sys.exit(125)
    return reply


def run(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for names in (["--detach", "-d"], ["--init"]):
        parser.add_argument(*names, action="store_true")
    for name in ("--name", "--restart", "--gpus", "--ipc", "--shm-size", "--network", "--user"):
        parser.add_argument(name)
    for names in (["--volume", "-v"], ["--env"], ["--device"], ["--publish"]):
        parser.add_argument(*names, action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    published = [["", *text.split(":")][-3:] for text in options.publish]
    host = {
        "Binds": options.volume,
        "Init": options.init,
        "IpcMode": options.ipc,
        "NetworkMode": options.network,
        "RestartPolicy": {"Name": options.restart},
        "Devices": [{"PathOnHost": path} for path in options.device if path.startswith("/")],
        "PortBindings": {f"{inner}/tcp": [{"HostIp": ip, "HostPort": outer}] for ip, outer, inner in published},
    }
    config = {"Image": options.image, "Cmd": options.command, "Env": options.env, "HostConfig": host}
    identity = json.loads(ask("POST", f"/containers/create?name={options.name}", config))["Id"]
    ask("POST", f"/containers/{identity}/start")
    print(identity)


def main(verb, *arguments):
    container = f"/containers/{arguments[-1]}"
    match verb:
        case "run":
            run(arguments)
        case "image":
            ask("GET", f"/images/{arguments[-1]}/json")
        case "inspect":
            print(json.dumps(json.loads(ask("GET", f"{container}/json"))["State"]["Running"]))
        case "stop":
            ask("POST", f"{container}/stop")
        case "rm":
            ask("DELETE", f"{container}?force={'-f' in arguments}")
        case "logs":
            frames = ask("GET", f"{container}/logs")
            while frames:
                end = 8 + int.from_bytes(frames[4:8], "big")
                sys.stdout.buffer.write(frames[8:end])
                frames = frames[end:]
        case _:
            sys.exit(f"docker: the stand-in lacks {verb}")


if __name__ == "__main__":
    main(*sys.argv[1:])
