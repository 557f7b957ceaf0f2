"""A server that is already running somewhere."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.urls import shown_url
from enginecompare.engines.adapter import ArmSetup, Endpoint, Engine, Scorer, Server
from enginecompare.engines.http import send
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.protocol.secrets import with_secrets

OF_A_LAUNCH = ("settings", "capture_settings", "command", "env", "config", "drafter", "image", "expect")
"""The keys of an arm that mean nothing to a server that somebody else has started."""


@dataclass
class ExternalServer(Server):
    """Neither started nor stopped, and its log is not ours to read."""

    address: Endpoint
    launches = False

    @property
    def endpoint(self) -> Endpoint:
        return self.address

    def plan(self) -> Json:
        return {"url": shown_url(self.address.url)}

    def start(self) -> Json:
        return {}

    def failure(self, handle: Json) -> str | None:
        try:
            send(self.address, "/v1/models")
        except MachineError as error:
            return str(error)
        return None

    def is_ready(self, handle: Json) -> bool:
        return True

    def log(self, handle: Json) -> str:
        return ""

    def stop(self, handle: Json) -> None:
        pass


def given_url(setup: ArmSetup) -> str | None:
    return setup.machine.urls.get(setup.name, setup.arm.url)


def server_at_url(setup: ArmSetup) -> Server:
    name, machine = setup.name, setup.machine
    if (url := given_url(setup)) is None:
        raise InputError(f'Say where arm {name} is served: put `{name} = "URL"` under [urls] in ec.toml.')
    url = with_secrets(url, partial(machine.secret, arm=name))
    return ExternalServer(Endpoint.at(url, machine.api_key(name), setup.arm.served_model))


class UrlEngine(PromptLogprobsEngine):
    ignored_keys = OF_A_LAUNCH

    def server(self, capture: bool) -> Server:
        return server_at_url(self.setup)


class SketchEngine(Engine):
    """A teacher that somebody else has run. Its `model` is the file of its sketches, which is all that it can give."""

    def cannot_capture(self, top_k: int | None) -> str | None:
        return None if top_k is None else "a sketch holds only the rows of its own text"

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        raise InputError(f"Arm {self.setup.name} is a sketch, and can only teach a panel that has `windows_from` it.")
