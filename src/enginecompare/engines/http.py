"""Plain requests to a server: readiness, facts and scoring calls."""

import json
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.secrets import mask
from enginecompare.base.text import listing, printable
from enginecompare.base.urls import is_local
from enginecompare.engines.adapter import Endpoint

LONGEST_WAIT_S = 900.0
_QUICK_S = 10.0
_LISTING_WAITS = 6
_NO_SUCH_ROUTE = (404, 405)
_CERTIFICATES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_NAME_IT = "Name the model as URL#MODEL, with --model, or as the arm's `served_model`."

_api_paths: dict[tuple[str, tuple[str, ...]], str] = {}


def session_for(url: str) -> requests.Session:
    """A session that reaches a local server directly, whatever proxy the environment names."""
    session = requests.Session()
    session.trust_env = not is_local(url)
    session.verify = next(filter(None, map(os.environ.get, _CERTIFICATES)), True)  # which that would switch off too
    return session


def url_of(endpoint: Endpoint, route: str, *, with_query: bool = False) -> str:
    """Routes of the OpenAI API are given with `/v1`, whatever this server has in its place."""
    if route.startswith("/v1/"):
        route = _api_path(endpoint) + route.removeprefix("/v1")
    return (
        endpoint.url
        + route
        + (f"{'&' if '?' in route else '?'}{endpoint.query}" if with_query and endpoint.query else "")
    )


def _api_path(endpoint: Endpoint) -> str:
    """A URL's path may be a whole base or a prefix to `/v1`, and only the server can say which."""
    paths, key = endpoint.api_paths, (endpoint.url, endpoint.api_paths)
    if len(paths) > 1 and key not in _api_paths:
        chat = {"model": endpoint.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
        choices = {path: replace(endpoint, api_paths=(path,)) for path in paths}
        with suppress(MachineError):  # the request itself will say what is wrong
            lists = (path for path, one in choices.items() if _models_in(_patient_listing(one)))
            chats = (
                path
                for path, one in choices.items()
                if endpoint.model and send(one, "/v1/chat/completions", chat, 120).status_code not in _NO_SUCH_ROUTE
            )
            found = next(lists, None)
            _api_paths[key] = next(chats, paths[0]) if found is None else found
    return _api_paths.get(key, paths[0])


def send(endpoint: Endpoint, route: str, body: Any = None, timeout_s: float = _QUICK_S) -> requests.Response:
    """GET, or POST if there is a body. Any status is returned; no answer is a MachineError."""
    url, headers = url_of(endpoint, route, with_query=True), endpoint.credentials
    try:
        with session_for(url) as session:
            # Of the headers with a key, requests keeps only Authorization from the host that a redirect names.
            return session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                headers=headers,
                timeout=timeout_s,
                allow_redirects="api-key" not in headers,
            )
    except OSError as error:  # the errors of requests, and a missing file of certificates
        raise MachineError(no_answer(_without_query(url), root_cause(error))) from error


def no_answer(url: str, cause: str) -> str:
    advice = "\nTo trust a private certificate, name its file in REQUESTS_CA_BUNDLE." if "certificate" in cause else ""
    return f"{url} does not answer: {cause}{advice}"


def _without_query(url: str) -> str:
    return url.partition("?")[0]


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """How long a response asks to be left alone. The names are in lower case."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := unit * float(headers.get(name, ""))):
                return max(0.0, seconds)
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(headers.get("retry-after", "")):
            now = parsedate_tz(headers.get("date", ""))  # by the server's clock, which may differ from ours
            return max(0.0, mktime_tz(until) - (mktime_tz(now) if now else time.time()))
    return None


def root_cause(error: BaseException) -> str:
    """The innermost reason, without the layers that requests and urllib3 wrap it in."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return mask(f"{type(error).__name__}: {error}")


def refusal(reply: requests.Response) -> str:
    return (
        f"{_without_query(reply.url)} answered HTTP {reply.status_code}: {mask(reply.text, shortest=1)[:500].strip()}"
    )


class Refused(MachineError):
    """A reply that is no result. Where the request held a user's text, only `status` may be shown."""

    def __init__(self, reply: requests.Response) -> None:
        super().__init__(refusal(reply))
        self.status, self.text = f"{_without_query(reply.url)} answered HTTP {reply.status_code}", reply.text


def call(endpoint: Endpoint, route: str, body: Any = None, timeout_s: float = _QUICK_S) -> Any:
    """The JSON of a request that has to succeed."""
    reply = send(endpoint, route, body, timeout_s)
    try:
        if reply.status_code == 200:
            return reply.json()
    except ValueError:
        pass
    raise Refused(reply)


def optional_text(endpoint: Endpoint, route: str) -> str | None:
    """The body of a route that a server may lack."""
    try:
        reply = send(endpoint, route)
    except MachineError:
        return None
    return reply.text if reply.status_code == 200 else None


def optional_json(endpoint: Endpoint, route: str) -> Any:
    with suppress(ValueError):
        return json.loads(optional_text(endpoint, route) or "")
    return None


def is_serving(endpoint: Endpoint, route: str) -> bool:
    try:
        status = send(endpoint, route).status_code
        if route == "/ready" and status == 404:  # an earlier version of the server
            return is_serving(endpoint, "/health")
        # Some builds of llama-server list their model while they load it, and only /health says so.
        return status == 200 and (route in ("/health", "/ready") or send(endpoint, "/health").status_code != 503)
    except MachineError:
        return False


def _patient_listing(endpoint: Endpoint) -> requests.Response:
    """A hosted API may count this request too against its rate limit."""
    for waits in range(_LISTING_WAITS):
        reply = send(endpoint, "/v1/models", timeout_s=30)
        if reply.status_code != 429 or (seconds := retry_after_s(reply.headers) or 2**waits) > LONGEST_WAIT_S:
            return reply
        note(f"  The list of models is behind a rate limit (HTTP 429). Waiting {format_duration(seconds)}.")
        time.sleep(seconds)
    return send(endpoint, "/v1/models", timeout_s=30)


def listed_models(document: Any) -> list[dict[str, Any]]:
    """The entries of a list of models, which may be a bare array."""
    entries = document.get("data") if isinstance(document, dict) else document
    named = ({"id": one} if isinstance(one, str) else one for one in entries) if isinstance(entries, list) else ()
    return [entry for entry in named if isinstance(entry, dict) and entry.get("id")]


def _models_in(reply: requests.Response) -> list[dict[str, Any]]:
    with suppress(ValueError):
        return listed_models(reply.json()) if reply.status_code == 200 else []
    return []


def only_model(entries: list[dict[str, Any]]) -> dict[str, Any] | None:
    """vLLM lists a model once for each of its names, all with the same root."""
    return entries[0] if len({str(entry.get("root") or entry["id"]) for entry in entries}) == 1 else None


def served_model(endpoint: Endpoint) -> str:
    """The model's name in requests: the one given, or else the only one that the server lists."""
    if endpoint.model:
        return endpoint.model
    reply = _patient_listing(endpoint)
    if reply.status_code in (401, 403):
        raise InputError(f"{refusal(reply)}\nGive the server's key with --api-key-file or EC_API_KEY.")
    if not (entries := _models_in(reply)):
        raise InputError(f"{refusal(reply)}\nThat is no list of models. Check the URL. {_NAME_IT}")
    if only := only_model(entries):
        return str(only["id"])
    names = printable(listing((entry["id"] for entry in entries), 30))
    raise InputError(f"{endpoint.url} serves {len(entries)} models: {names}.\n{_NAME_IT}")


def metric_totals(page: str, wanted: re.Pattern[str]) -> dict[str, float]:
    """Each metric whose whole name fits `wanted`, summed over its labels."""
    totals: dict[str, float] = {}
    # A line at a time: a page has thousands, and one that is malformed must not hide the others.
    for line in page.splitlines():
        name = line.partition(" ")[0].partition("{")[0]
        if wanted.fullmatch(name):
            with suppress(ValueError, IndexError):
                [family] = text_string_to_metric_families(line)
                if math.isfinite(value := family.samples[0].value):
                    totals[name] = totals.get(name, 0.0) + value
    return totals
