"""Base URLs as people type them."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from enginecompare.base.errors import InputError
from enginecompare.base.secrets import hide

# A word or a version. Some gateways take the key as a part of the path.
_PLAIN_SEGMENT = re.compile(r"[a-z]{0,12}|v\d[a-z\d]{0,6}")
_VERSION = re.compile(r"/v\d")
SECRET_PARAMETER = re.compile(r"key|token|sig|secret|password|credential|code|auth", re.IGNORECASE)
_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")


def with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def shown_url(url: str) -> str:
    """A URL with nothing in it that could be a key."""
    parts = urlsplit(url)
    path = "/".join(segment if _PLAIN_SEGMENT.fullmatch(segment) else "<hidden>" for segment in parts.path.split("/"))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


@dataclass(frozen=True, kw_only=True)
class ServerUrl:
    """A server's URL, taken apart."""

    root: str
    """Without `/v1`, route, query or model."""
    api_paths: tuple[str, ...]
    """What may stand between the root and `/chat/completions`, the likelier first."""
    query: str = field(repr=False)
    model: str | None
    text: str = field(repr=False)
    """A short spelling that means the same."""


def parse_server_url(url: str) -> ServerUrl:
    """It may end in `/v1`, a whole route or neither, and then have a query and `#MODEL`."""
    url = url.strip()
    try:
        parts = urlsplit(with_scheme(url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in (parts.netloc if valid else url):  # a password may be what keeps it from being read
        raise InputError("A base URL may not hold credentials. Give the key with --api-key-file.")
    if not valid:
        start = re.sub(r"(?<![:/])[/?#].*", "", url)  # the rest may hold a key
        raise InputError(f"{start!r} is not a server's URL, such as http://127.0.0.1:8001.")
    for name, _, value in (parameter.partition("=") for parameter in parts.query.split("&")):
        if value and SECRET_PARAMETER.search(name) and not value.startswith("{secret:"):
            hide(value)
            hide(unquote(value))
    origin, typed = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    base = typed.removesuffix("/chat/completions")
    path = base.removesuffix("/v1")
    if (shown := shown_url(origin + path)) != origin + path:
        hide(origin + path, shown)
    deployment = _DEPLOYMENT.search(path)
    api_paths: tuple[str, ...]
    if path != base or not typed:
        api_paths, typed = ("/v1",), base if path else ""
    else:
        api_paths = ("", "/v1") if base != typed or deployment or _VERSION.search(path) else ("/v1", "")
    name = unquote(parts.fragment).strip()
    return ServerUrl(
        root=origin + path,
        api_paths=api_paths,
        query=parts.query,
        model=name or (deployment[1] if deployment else None),
        text=origin + typed + (f"?{parts.query}" if parts.query else "") + (f"#{parts.fragment}" if name else ""),
    )
