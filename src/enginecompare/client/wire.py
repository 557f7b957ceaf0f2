"""HTTP for timed streams: a connection that is opened early, a request in one piece, and a reply parsed as it comes."""

import http.client
import socket
import ssl
import zlib
from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import certifi
import httptools
import requests
from requests.utils import get_auth_from_url, select_proxy

from enginecompare.base.urls import with_scheme
from enginecompare.client.tunnels import Address, NestedTls, through_socks
from enginecompare.engines.http import session_for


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
