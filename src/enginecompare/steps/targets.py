"""The server that a Block T or L step talks to: an arm's, or any URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import note, warn
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, read_object, write_json
from enginecompare.base.text import resolve_name
from enginecompare.base.urls import normalise_base_url
from enginecompare.engines.adapter import LOOPBACK, Endpoint
from enginecompare.engines.dialect import Dialect
from enginecompare.engines.external import ExternalServer
from enginecompare.engines.http import served_model
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.protocol.blocks import Sampling
from enginecompare.runs import layout
from enginecompare.runs.artifacts import deviation
from enginecompare.runs.run import Run
from enginecompare.serving.conversation import Conversation
from enginecompare.serving.probe import probe_server
from enginecompare.serving.telemetry import Telemetry
from enginecompare.steps.arms import arm_engine, arm_fingerprint
from enginecompare.steps.redo import Redo
from enginecompare.steps.serve import Launch, launches, serving


@dataclass(frozen=True, kw_only=True)
class Target:
    """Who is measured, and what the two blocks' commands have in common."""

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
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", self.label):
            raise InputError(f"The label {self.label!r} may hold only letters, digits and . _ -")
        return replace(self, base_url=normalise_base_url(self.base_url))

    def fingerprint(self, run: Run) -> str:
        """Of the arm as it is declared, also where its server is given by URL; a stranger is known by its label."""
        return (
            arm_fingerprint(run, self.label, capture=False)
            if self.label in run.protocol.arms
            else fingerprint(self.label)
        )

    def sampling(self, run: Run) -> Sampling:
        return run.protocol.sampling.model_copy(
            update={"idle_timeout_s": self.idle_timeout_s} if self.idle_timeout_s else {}
        )

    def deviations(self, run: Run) -> list[Json]:
        frozen = run.protocol.sampling.idle_timeout_s
        return (
            [deviation("sampling.idle_timeout_s", frozen, self.idle_timeout_s)]
            if self.idle_timeout_s not in (None, frozen)
            else []
        )

    def receipt_name(self, in_run: str) -> str | Path:
        return self.out.absolute() if self.out else in_run


@dataclass(frozen=True)
class Connection:
    launch: Launch
    conversation: Conversation
    probe: Json | None
    telemetry: Telemetry
    audience: str
    """Names whoever may still have earlier prompts in a cache."""

    def head(self, run: Run, target: Target, block: str, earlier: Json) -> Json:
        """The start of a receipt, in the study's fields."""
        conversation = self.conversation
        model = run.placeholders.apply(conversation.model)
        if target.redo is not Redo.ALL and earlier.get("model", model) != model and not self.launch.server.launches:
            raise InputError(
                f"{target.label} was begun on the model {earlier['model']}, and this server has {model}. Use another"
                " label."
            )
        return {
            "label": target.label,
            "block": block.upper(),
            "base_url": conversation.endpoint.url,
            "model": model,
            f"{block}_index_sha256": run.inputs(layout.prompt_index(block))[layout.prompt_index(block)],
            "temperature": conversation.sampling.temperature,
            "top_p": conversation.sampling.top_p,
            "extra_body": conversation.extra_body,
            "nonce_salt": f"{run.uid}:{block.upper()}",
            "nonce_rule": (
                "A request's first line is a nonce from its seed and a salt of run, block, phase and attempt."
            ),
            "api_key": "given" if conversation.endpoint.key else "none",
            "probe": self.probe,
        }


@contextmanager
def connect(run: Run, target: Target, extra_body: Json) -> Iterator[Connection]:
    arm = run.protocol.arms.get(target.label)
    dialect = arm_engine(run, target.label).dialect if arm else Dialect()
    with _reach(run, target) as (launch, audience):
        endpoint = replace(launch.server.endpoint, model=target.model or launch.server.endpoint.model)
        model = served_model(endpoint)
        conversation = Conversation(endpoint, model, dialect, target.sampling(run), extra_body, load_tokenizer(run))
        conversation, probe = probe_server(conversation) if target.probe else (conversation, None)
        for lack in probe["lacks"] if probe else ():
            note(f"  {target.label} lacks {lack}")
        if probe and probe["error"]:
            warn(f"The probe of {target.label} failed: {probe['error']}")
        audience = audience or f"{_numeric(endpoint.url)} {model}"
        yield Connection(launch, conversation, probe, Telemetry(endpoint, launch.state["pid"]), audience)


def _numeric(url: str) -> str:
    return url.replace("://localhost:", f"://{LOOPBACK}:")


@contextmanager
def _reach(run: Run, target: Target) -> Iterator[tuple[Launch, str | None]]:
    if target.base_url is None:
        with serving(run, target.label) as launch:
            yield launch, launch.arm if launch.server.launches else None
        return
    for own in launches(run):
        if own.server.endpoint.url == _numeric(target.base_url) and own.server.failure(own.handle) is None:
            if own.state["capture"]:
                raise InputError(f"{target.base_url} is arm {own.arm} in capture mode, whose timings would be wrong.")
            yield own, own.arm
            return
    endpoint = Endpoint(url=target.base_url, key=run.settings.api_key(target.label))
    yield Launch(ExternalServer(endpoint), {"arm": target.label, "handle": {}, "record": None, "pid": None}), None


def next_attempt(run: Run, connection: Connection, item: str) -> int:
    """How often this server has been sent an item before, counting this time. Noted before anything is sent.

    A first attempt has the same nonces on every arm; a later one has nonces that the server has never seen.
    """
    path = run.data / "attempts" / f"{fingerprint(connection.audience)[:16]}.json"
    attempts = read_object(path) if path.is_file() else {}
    attempts[item] = attempts.get(item, 0) + 1
    write_json(path, attempts)
    return int(attempts[item])


def prompt_counts(run: Run, block: str) -> dict[str, int]:
    """Prompts for each content: as built, or before that as the protocol's selections promise."""
    spec = run.protocol.block_t if block == "t" else run.protocol.block_l
    if spec is None:
        raise InputError(f"This protocol has no Block {block.upper()}.")
    index = run.read(layout.prompt_index(block), "prompt-index") or {}
    entries = index.get("cells") or index.get("prompts") or []
    counts = {entry["content"]: entry["prompt_index"] + 1 for entry in entries}
    for name, content in spec.contents.items():
        takes = [run.protocol.tasks[key].take for key in content.tasks]
        if name not in counts and not all(takes):
            raise InputError(
                f"The prompts of {name} cannot be counted before they are built. Next: {run.command('build-prompts')}"
            )
        counts.setdefault(name, sum(filter(None, takes)))
    return counts
