"""The server that a step talks to: an arm's, or any URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import note, warn
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json
from enginecompare.base.text import resolve_name
from enginecompare.base.urls import normalise_base_url
from enginecompare.client.attempts import Attempts
from enginecompare.client.conversation import Conversation
from enginecompare.client.probe import ProbeRecord, probe_server
from enginecompare.client.receipt import Receipt
from enginecompare.client.telemetry import Telemetry
from enginecompare.engines.adapter import LOOPBACK, Endpoint
from enginecompare.engines.arms import arm_engine, arm_fingerprint
from enginecompare.engines.dialect import Dialect
from enginecompare.engines.external import ExternalServer
from enginecompare.engines.http import served_model
from enginecompare.engines.launch_record import ServerState
from enginecompare.engines.launches import Launch, launches, serving
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.protocol.fields import NAME
from enginecompare.protocol.tasks import Sampling
from enginecompare.runs.artifacts import Deviation
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run


@dataclass(frozen=True, kw_only=True)
class Target:
    """Who is measured, and the flags that all commands which send requests have."""

    label: str
    base_url: str | None = None
    """Without it, `label` is an arm, whose server is used or started."""
    model: str | None = None
    out: Path | None = None
    max_tokens: int | None = None
    idle_timeout_s: float | None = None
    probe: bool = True
    redo: Redo = Redo.NONE

    def checked(self, run: Run) -> "Target":
        if self.base_url is None:
            arm = resolve_name("arm", self.label, run.protocol.arms)
            if reason := arm_engine(run, arm).cannot_serve():
                raise InputError(f"Arm {arm} cannot be served: {reason}.")
            return replace(self, label=arm)
        if not NAME.fullmatch(self.label):
            raise InputError(f"The label {self.label!r} may hold only letters, digits and . _ -")
        return replace(self, base_url=normalise_base_url(self.base_url))

    def fingerprint(self, run: Run) -> str:
        """Of the arm as it is declared, also where its server is given by URL; a stranger is known by its label."""
        if self.label in run.protocol.arms:
            return arm_fingerprint(run, self.label, capture=False)
        return fingerprint(self.label)

    def request_settings(self, run: Run) -> list[object]:
        """What the fingerprint of any request begins with."""
        return [self.fingerprint(run), run.protocol.sampling.declared("temperature", "top_p", "thinking")]

    def sampling(self, run: Run) -> Sampling:
        return run.protocol.sampling.model_copy(
            update={"idle_timeout_s": self.idle_timeout_s} if self.idle_timeout_s else {}
        )

    def deviations(self, run: Run) -> list[Deviation]:
        frozen = run.protocol.sampling.idle_timeout_s
        if self.idle_timeout_s in (None, frozen):
            return []
        return [Deviation(key="sampling.idle_timeout_s", frozen=frozen, used=self.idle_timeout_s)]

    def receipt_name(self, in_run: str) -> str | Path:
        return self.out.absolute() if self.out else in_run


@dataclass(frozen=True)
class Connection:
    launch: Launch
    conversation: Conversation
    probe: ProbeRecord | None
    telemetry: Telemetry
    attempts: Attempts

    def begin(self, receipt: Receipt, run: Run, redo: Redo) -> None:
        """Enter in a receipt, new or resumed, whom its requests go to and how."""
        conversation = self.conversation
        model = run.placeholders.apply(conversation.model)
        if redo is not Redo.ALL and receipt.model not in (None, model) and not self.launch.server.launches:
            raise InputError(
                f"{receipt.label} was begun on the model {receipt.model}, and this server has {model}. Use another"
                " label."
            )
        receipt.base_url, receipt.model, receipt.probe = conversation.endpoint.url, model, self.probe
        receipt.temperature, receipt.top_p = conversation.sampling.temperature, conversation.sampling.top_p
        receipt.extra_body = conversation.extra_body
        receipt.nonce_salt = f"{run.uid}:{receipt.block}"
        receipt.nonce_rule = (
            "A request's first line is a nonce from its seed and a salt of run, block, phase and attempt."
        )
        receipt.api_key = "given" if conversation.endpoint.key else "none"
        receipt.begin()


@contextmanager
def connect(run: Run, target: Target, extra_body: Json) -> Iterator[Connection]:
    arm = run.protocol.arms.get(target.label)
    dialect = arm_engine(run, target.label).dialect if arm else Dialect()
    with _reach(run, target) as (launch, audience):
        endpoint = replace(launch.server.endpoint, model=target.model or launch.server.endpoint.model)
        model = served_model(endpoint)
        conversation = Conversation(endpoint, model, dialect, target.sampling(run), extra_body, load_tokenizer(run))
        conversation, probe = probe_server(conversation) if target.probe else (conversation, None)
        if probe:
            for lack in probe.lacks:
                note(f"  {target.label} lacks {lack}")
            if probe.error:
                warn(f"The probe of {target.label} failed: {probe.error}")
        attempts = Attempts(run.data, audience or f"{_numeric(endpoint.url)} {model}")
        yield Connection(launch, conversation, probe, Telemetry(endpoint, launch.state.pid), attempts)


def _numeric(url: str) -> str:
    return url.replace("://localhost:", f"://{LOOPBACK}:")


@contextmanager
def _reach(run: Run, target: Target) -> Iterator[tuple[Launch, str | None]]:
    if target.base_url is None:
        with serving(run, target.label) as launch:
            yield launch, launch.arm if launch.server.launches else None
        return
    for launch in launches(run):
        is_there = launch.server.endpoint.url == _numeric(target.base_url)
        if is_there and launch.server.failure(launch.state.handle) is None:
            if launch.state.capture:
                raise InputError(
                    f"{target.base_url} is arm {launch.arm} in capture mode, whose timings would be wrong."
                )
            yield launch, launch.arm
            return
    endpoint = Endpoint(url=target.base_url, key=run.settings.api_key(target.label))
    yield Launch(ExternalServer(endpoint), ServerState(arm=target.label)), None
