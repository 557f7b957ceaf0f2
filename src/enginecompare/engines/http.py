"""Plain requests to a server: readiness, facts and scoring calls."""

import os
from typing import Any

import requests

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.secrets import authorization, mask
from enginecompare.base.urls import is_local
from enginecompare.engines.adapter import Endpoint

_QUICK_S = 10.0


def session_for(url: str) -> requests.Session:
    """A session that reaches a local server directly, whatever proxy the environment names."""
    session = requests.Session()
    session.trust_env = not is_local(url)
    session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or True  # which that would switch off too
    return session


def send(endpoint: Endpoint, route: str, body: Any = None, timeout_s: float = _QUICK_S) -> requests.Response:
    """GET, or POST if there is a body. Any status is returned; no answer is a MachineError."""
    url = endpoint.url + route
    try:
        with session_for(url) as session:
            method = "GET" if body is None else "POST"
            return session.request(method, url, json=body, headers=authorization(endpoint.key), timeout=timeout_s)
    except requests.RequestException as error:
        raise MachineError(f"{url} does not answer: {root_cause(error)}") from error


def root_cause(error: BaseException) -> str:
    """The innermost reason, without the layers that requests and urllib3 wrap it in."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return mask(f"{type(error).__name__}: {error}")


def refusal(reply: requests.Response) -> str:
    return f"{reply.url} answered HTTP {reply.status_code}: {mask(reply.text)[:500].strip()}"


class Refused(MachineError):
    """A reply that is no result. Where the request held a user's text, only `status` may be shown."""

    def __init__(self, reply: requests.Response) -> None:
        super().__init__(refusal(reply))
        self.status, self.text = f"{reply.url} answered HTTP {reply.status_code}", reply.text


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


def is_serving(endpoint: Endpoint, route: str) -> bool:
    """Some builds of llama-server list their model while they load it, and only /health says so."""
    try:
        return send(endpoint, route).status_code == 200 and (
            route == "/health" or send(endpoint, "/health").status_code != 503
        )
    except MachineError:
        return False


def served_model(endpoint: Endpoint) -> str:
    """The model's name in requests: the one given, or else the first that the server lists."""
    if endpoint.model:
        return endpoint.model
    reply = send(endpoint, "/v1/models", timeout_s=30)
    if reply.status_code in (401, 403):
        raise InputError(f"{refusal(reply)}\nGive the server's key with --api-key-file or EC_API_KEY.")
    try:
        return str(reply.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{refusal(reply)}\nThat is no list of models. Check the URL, or name the model with --model."
        ) from None
