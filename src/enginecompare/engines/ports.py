"""A port for a server that is about to start, and whether the one that listens there is that server."""

import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import psutil

from enginecompare.engines.adapter import LOOPBACK

# A server that one of these starts is no child of ours, and neither is the process that holds its port.
_GO_BETWEEN = re.compile(r"docker|podman|nerdctl|rootless|slirp|pasta|conmon|sudo|ssh|kubectl|systemctl|systemd-run")


def port_is_taken(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as a server would, to pass a lingering close
        try:
            trial.bind((LOOPBACK, port))
        except OSError:
            return True
    return False


@contextmanager
def claimed_port(wanted: int) -> Iterator[int | None]:
    """The port, or any for 0, kept from every other ec while an engine loads. None if it is taken.

    The claim is the UDP port of the same number, which holds for all users and ends with the process.
    """
    with closing(socket.socket(type=socket.SOCK_DGRAM)) as claim:
        try:
            claim.bind((LOOPBACK, wanted))
            port = claim.getsockname()[1]
        except OSError:
            port = None
        yield None if port is None or port_is_taken(port) else port


def stranger_at(port: int, pid: int) -> str | None:
    """Who listens on a port, if that is known to be neither the process `pid` nor one that it has started."""
    with suppress(psutil.Error):
        listeners = {
            connection.pid
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
            and connection.laddr
            and connection.laddr.port == port
            and connection.laddr.ip.removeprefix("::ffff:") in (LOOPBACK, "0.0.0.0", "::")
        }
        ours = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        others = [psutil.Process(other) for other in listeners if other]
        if not listeners or set(ours) & set(others) or any(_GO_BETWEEN.search(one.name()) for one in ours + others):
            return None
        return f"process {others[0].pid} ({others[0].name()})" if others else "a process of another user"
    return None
