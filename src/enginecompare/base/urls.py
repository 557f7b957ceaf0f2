"""Base URLs as people type them."""

import re
from urllib.parse import urlsplit

from enginecompare.base.errors import InputError
from enginecompare.base.secrets import hide

# A word or a version. Some gateways take the key as a part of the path.
_PLAIN_SEGMENT = re.compile(r"[a-z]{0,12}|v\d[a-z\d]{0,6}")


def with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def is_local(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def shown_url(url: str) -> str:
    """A URL with nothing in it that could be a key."""
    parts = urlsplit(url)
    path = "/".join(segment if _PLAIN_SEGMENT.fullmatch(segment) else "<hidden>" for segment in parts.path.split("/"))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def normalise_base_url(url: str) -> str:
    """The URL that `/v1/...` is appended to, whether it was given with `/v1`, a whole route or neither."""
    url = url.strip()
    try:
        parts = urlsplit(with_scheme(url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        start = re.sub(r"(?<=://)[^/]*@|(?<![:/])[/?].*", "", url)  # the rest may hold a key
        raise InputError(f"{start!r} is not a server's URL, such as http://127.0.0.1:8001.")
    if parts.username or parts.password or parts.query:
        raise InputError("A base URL may hold neither credentials nor a query. Give the key with --api-key-file.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    base = f"{parts.scheme}://{parts.netloc}{path}"
    if (shown := shown_url(base)) != base:
        hide(base, shown)
    return base
