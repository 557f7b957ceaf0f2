"""HTTP for timed streams: a connection that is opened early, a request in one piece, and a reply parsed as it comes."""

import codecs
import http.client
import socket
import ssl
import zlib
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast
from urllib.parse import SplitResult, urlsplit

import certifi
import httptools
import requests
from requests.utils import get_auth_from_url, select_proxy
from urllib3.connection import HTTPSConnection, ProxyConfig
from urllib3.util import parse_url

from enginecompare.base.urls import with_scheme
from enginecompare.engines.http import session_for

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


@dataclass(frozen=True)
class Route:
    """The way to a URL, through the proxy and with the certificates that the environment names."""

    url: SplitResult
    proxy: SplitResult | None
    certificates: str

    @staticmethod
    @cache
    def to(url: str) -> "Route":
        url = requests.Request("POST", url).prepare().url or url  # in ASCII
        with session_for(url) as session:
            settings = session.merge_environment_settings(url, {}, stream=True, verify=None, cert=None)
        proxy, verify = select_proxy(url, settings["proxies"]), settings["verify"]
        certificates = verify if isinstance(verify, str) else certifi.where()
        return Route(urlsplit(url), urlsplit(with_scheme(proxy)) if proxy else None, certificates)

    def _proxy_headers(self) -> dict[str, str]:
        if self.proxy is None or self.proxy.username is None:
            return {}
        credentials = ":".join(get_auth_from_url(self.proxy.geturl()))
        return {"Proxy-Authorization": f"Basic {b64encode(credentials.encode()).decode()}"}

    def post(self, headers: Mapping[str, str], body: bytes) -> bytes:
        """A whole request."""
        target = self.url.path + (f"?{self.url.query}" if self.url.query else "")
        fields = {"Host": self.url.netloc, "Content-Length": str(len(body)), **headers}
        if self.proxy and not self.proxy.scheme.startswith("socks") and self.url.scheme == "http":
            target, fields = self.url.geturl(), fields | self._proxy_headers()
        lines = [f"POST {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    def connect(self, timeout_s: float) -> socket.socket | NestedTls:
        """A socket that does not block, with any tunnel and TLS in place."""
        proxy, server, is_secure = self.proxy, _address(self.url), self.url.scheme == "https"
        if proxy and proxy.scheme == "https" and is_secure:
            return NestedTls(_address(proxy), server, self._proxy_headers(), _tls(self.certificates), timeout_s)
        if proxy and proxy.scheme.startswith("socks"):
            sock = through_socks(proxy, server, timeout_s)
            if is_secure:
                sock = _tls(self.certificates).wrap_socket(sock, server_hostname=server[0])
        else:
            sock = self._connect_by_http(timeout_s)
        sock.setblocking(False)
        return sock

    def _connect_by_http(self, timeout_s: float) -> socket.socket:
        first_hop = self.proxy or self.url
        if first_hop.scheme not in ("http", "https"):
            raise ConnectionError(f"timed requests cannot reach this URL through a {first_hop.scheme}:// proxy")
        host, port = _address(first_hop)
        connection = http.client.HTTPConnection(host, port, timeout_s)
        if "https" in (self.url.scheme, first_hop.scheme):
            connection = http.client.HTTPSConnection(host, port, timeout=timeout_s, context=_tls(self.certificates))
        if self.proxy and self.url.scheme == "https":
            connection.set_tunnel(*_address(self.url), self._proxy_headers())
        connection.connect()
        sock: socket.socket = connection.sock
        return sock


def _address(url: SplitResult) -> Address:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


@cache
def _tls(certificates: str) -> ssl.SSLContext:
    if Path(certificates).is_dir():
        return ssl.create_default_context(capath=certificates)
    return ssl.create_default_context(cafile=certificates)


class ResponseReader:
    """One response, from bytes that may be split anywhere. httptools calls the methods that begin with `on_`."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.ended = False
        self._parser = httptools.HttpResponseParser(self)
        self.headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._inflate: Callable[[bytes], bytes] | None = None

    def feed(self, received: bytes) -> bytes:
        """The part of the body that these bytes hold. No bytes mean that the connection has closed."""
        if received:
            self._parser.feed_data(received)
        elif self.status is None or self.headers.keys() & {"content-length", "transfer-encoding"}:
            raise ConnectionError("the connection closed before the end of the response")
        else:
            self.ended = True
        body, self._pieces = b"".join(self._pieces), []
        return self._inflate(body) if self._inflate else body

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # a lower one only announces the response
            self.status = status
        if self.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):  # unasked, as some proxies do
            self._inflate = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.ended = self.status is not None


_DATA = (b"data", codecs.BOM_UTF8 + b"data")


class EventParser:
    def __init__(self) -> None:
        self._partial_line = b""
        self._data: list[bytes] = []
        self._ended_in_cr = False

    def feed(self, received: bytes) -> list[bytes]:
        """The payload of each event that these bytes complete."""
        if not received:
            return []
        # A CR ends its line at once, so that no event waits for the next read; an LF after it is then passed over.
        start = self._ended_in_cr and received.startswith(b"\n")
        self._ended_in_cr = received.endswith(b"\r")
        text = self._partial_line + received[start:]
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._partial_line = text.split(b"\n")
        payloads = []
        for line in lines:
            name, _, value = line.partition(b":")
            if name in _DATA:
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                payloads.append(b"\n".join(self._data))
                self._data = []
        return payloads

    def finish(self) -> list[bytes]:
        """The last event, if the stream closed without a blank line after it."""
        self._ended_in_cr = False
        return self.feed(b"\n\n")
