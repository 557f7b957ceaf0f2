"""The two ways through a proxy that http.client lacks: SOCKS, and TLS inside TLS."""

import socket
import ssl
from collections.abc import Mapping
from typing import cast
from urllib.parse import SplitResult

from requests.utils import get_auth_from_url
from urllib3.connection import HTTPSConnection, ProxyConfig
from urllib3.util import parse_url

Address = tuple[str, int]


def through_socks(proxy: SplitResult, server: Address, timeout_s: float) -> socket.socket:
    import socks  # PySocks, which requests too needs for such a proxy

    username, password = get_auth_from_url(proxy.geturl())
    sock: socket.socket = socks.create_connection(
        server,
        timeout_s,
        proxy_type=socks.SOCKS4 if proxy.scheme.startswith("socks4") else socks.SOCKS5,
        proxy_addr=proxy.hostname,
        proxy_port=proxy.port,
        proxy_rdns=proxy.scheme in ("socks4a", "socks5h"),
        proxy_username=username,
        proxy_password=password,
        socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
    )
    return sock


class NestedTls:
    """A connection to an HTTPS server through an HTTPS proxy. Reading never blocks, but writing does."""

    def __init__(
        self, proxy: Address, server: Address, headers: Mapping[str, str], context: ssl.SSLContext, timeout_s: float
    ) -> None:
        config = ProxyConfig(context, use_forwarding_for_https=False, assert_hostname=None, assert_fingerprint=None)
        connection = HTTPSConnection(
            *proxy, timeout=timeout_s, ssl_context=context, proxy=parse_url(f"https://{proxy[0]}"), proxy_config=config
        )
        connection.set_tunnel(*server, headers, scheme="https")
        connection.connect()
        self._transport, self._timeout_s = cast(socket.socket, connection.sock), timeout_s
        self._transport.settimeout(0)

    def fileno(self) -> int:
        return self._transport.fileno()

    def close(self) -> None:
        self._transport.close()

    def send(self, data: memoryview) -> int:
        # urllib3's transport cannot take up a write that would have blocked.
        self._transport.settimeout(self._timeout_s)
        try:
            self._transport.sendall(data)
        finally:
            self._transport.settimeout(0)
        return len(data)

    def recv(self, size: int) -> bytes:
        """All that has arrived: a selector would not see what is left in the inner layer's buffer."""
        received = b""
        try:
            while piece := self._transport.recv(size):
                received += piece
        except OSError:
            if not received:
                raise
        return received
