"""Base URLs as people type them."""

from urllib.parse import urlsplit

from enginecompare.base.errors import InputError


def with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def normalise_base_url(url: str) -> str:
    """The URL that `/v1/...` is appended to, whether it was given with `/v1`, a whole route or neither."""
    url = url.strip()
    try:
        parts = urlsplit(with_scheme(url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8001.")
    if parts.username or parts.password or parts.query:
        raise InputError("A base URL may hold neither credentials nor a query. Give the key with --api-key-file.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
