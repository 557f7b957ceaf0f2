"""The ways a timed request can travel and a reply can be framed, against servers and proxies on this machine."""

import gzip
import select
import socket
import ssl
import subprocess
from base64 import b64encode
from socketserver import BaseRequestHandler

import pytest
from scripted_server import Call, ScriptedServer
from support import needs_program

from enginecompare.client.exchange import CHAT_ROUTE, Exchange
from enginecompare.client.reply import CONTENT
from enginecompare.client.wire import Route
from enginecompare.engines.adapter import Endpoint

EVENTS = b'data: {"choices": [{"delta": {"content": "oak"}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
ZIPPED = gzip.compress(EVENTS)
# A name that is never looked up: only a proxy is asked for it.
FAR = "engine.invalid"
needs_openssl = needs_program("openssl", "openssl")


def ask(url):
    Route.to.cache_clear()
    body = {"messages": [{"role": "user", "content": "Name a tree."}], "max_tokens": 3}
    return Exchange(Endpoint(url=url), CHAT_ROUTE, body, 5, None).send()


def sending(response):
    def script(call):
        call.wfile.write(response)
        call.close_connection = True

    return ScriptedServer(script)


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    names = f"subjectAltName=IP:127.0.0.1,DNS:{FAR}"
    request = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext {names} -keyout - -out -"
    path.write_bytes(subprocess.run(request.split(), check=True, capture_output=True).stdout)
    return path


def secured(server, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return server


@pytest.fixture
def secure_server(certificate):
    with secured(ScriptedServer(), certificate) as server:
        yield server


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + EVENTS,
        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(EVENTS), EVENTS),
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + EVENTS,
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED),
    ],
    ids=["until closed", "by length", "announced", "gzip"],
)
def test_every_framing_gives_the_same_reply(response):
    with sending(response) as server:
        reply = ask(server.url)
    assert (reply.error, reply.http_status, reply.text(CONTENT)) == (None, 200, "oak")


@pytest.mark.parametrize(
    "response",
    [b"", b"SSH-2.0-OpenSSH\r\n", b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + EVENTS],
    ids=["nothing", "not HTTP", "not gzip"],
)
def test_a_broken_response_is_a_failed_request(response):
    with sending(response) as server:
        assert ask(server.url).error


@needs_openssl
def test_tls_needs_a_certificate_that_is_trusted(secure_server, certificate, monkeypatch):
    url = secure_server.url.replace("http", "https")
    assert "CERTIFICATE_VERIFY_FAILED" in ask(url).error
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    reply = ask(url)
    assert (reply.error, reply.chunks) == (None, 3)


def test_a_proxy_is_given_the_whole_url_and_its_password(monkeypatch):
    with ScriptedServer(prefix=f"http://{FAR}") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        reply = ask(f"http://{FAR}")
    assert (reply.error, reply.chunks) == (None, 3)
    assert proxy.calls[0].headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


def relay(near, server):
    with socket.create_connection(server.server_address) as far:
        other = {far: near, near: far}
        while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
            other[ready].sendall(data)


def tunnelling(server, asked):
    class Tunnel(Call):
        def do_CONNECT(self):
            asked.append(self.path)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(self.connection, server)

    proxy = ScriptedServer()
    proxy.RequestHandlerClass = Tunnel
    return proxy


@needs_openssl
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_tls_goes_through_a_proxys_tunnel(scheme, secure_server, certificate, monkeypatch):
    proxy = tunnelling(secure_server, asked := [])
    with secured(proxy, certificate) if scheme == "https" else proxy:
        monkeypatch.setenv("https_proxy", proxy.url.replace("http", scheme))
        assert "CERTIFICATE_VERIFY_FAILED" in ask(f"https://{FAR}").error
        asked.clear()
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        reply = ask(f"https://{FAR}")
    assert (reply.error, reply.chunks, asked) == (None, 3, [f"{FAR}:443"])


@pytest.mark.parametrize("scheme", ["http", pytest.param("https", marks=needs_openssl)])
def test_a_socks_proxy_is_given_the_servers_name(scheme, request, monkeypatch):
    class Socks5(BaseRequestHandler):
        def handle(self):
            self.request.recv(256)
            self.request.sendall(b"\5\0")
            asked.append(self.request.recv(256)[5:-2].decode())
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            relay(self.request, server)

    asked, server = [], ScriptedServer()
    if scheme == "https":
        secured(server, certificate := request.getfixturevalue("certificate"))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    with server, ScriptedServer() as proxy:
        proxy.RequestHandlerClass = Socks5
        monkeypatch.setenv("all_proxy", proxy.url.replace("http", "socks5h"))
        reply = ask(f"{scheme}://{FAR}")
    assert (reply.error, reply.chunks, asked) == (None, 3, [FAR])


def test_a_proxy_of_another_kind_is_named(monkeypatch):
    with ScriptedServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http", "ftp"))
        assert "ftp:// proxy" in ask(f"http://{FAR}").error
