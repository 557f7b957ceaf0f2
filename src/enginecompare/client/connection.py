"""A step's connection to its server: who that is, whether it stays the same, and whether it is still there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from enginecompare.base.console import note, warn
from enginecompare.base.earlier import earlier_attempts
from enginecompare.base.errors import MachineError
from enginecompare.base.files import append_durably
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import MAX_JSON_BYTES, Json
from enginecompare.base.text import read_text
from enginecompare.base.urls import parse_server_url, shown_url
from enginecompare.client.conversation import Conversation
from enginecompare.client.exchange import Exchange
from enginecompare.client.ollama import OllamaFacts, inspect_ollama
from enginecompare.client.probe import ProbeRecord, RateLimit, probe_server, short_reply
from enginecompare.client.receipt import Receipt
from enginecompare.client.reply import CONTENT, REASONING, TOOL_CALL, Reply, RequestT
from enginecompare.client.request import Counted, Request
from enginecompare.client.targets import Target
from enginecompare.client.telemetry import Telemetry
from enginecompare.engines.adapter import LLAMA_CPP_NEUTRAL, Dialect
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.failures import ArmFailed, WillNotStart
from enginecompare.engines.http import served_model
from enginecompare.engines.identity import Identity, LaunchRecord
from enginecompare.engines.launch_record import OLLAMA_VERSION, numeric_url
from enginecompare.engines.launches import Launch
from enginecompare.prompts.prompt_set import Prompt, load_tokenizer
from enginecompare.protocol.secrets import with_secrets
from enginecompare.runs.afresh import AnotherEngine
from enginecompare.runs.run import Run, data_folder


class Attempts:
    def __init__(self, data: Path, audience: str) -> None:
        """`audience` names whoever may still have earlier prompts in a cache."""
        self.audience = audience
        self._log = data / "attempts" / f"{fingerprint(audience)[:16]}.log"
        self._counts = earlier_attempts(self._log)
        if self._log.is_file():
            self._counts.update(read_text(self._log, MAX_JSON_BYTES).split("\n"))

    def next(self, item: str) -> int:
        """The number of this attempt, from 1. It is on disk before anything is sent."""
        append_durably(self._log, f"\n{item}".encode())
        self._counts[item] += 1
        return self._counts[item]


# SGLang spells them alike. Every version of both takes -1.
_VLLM_NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_ANY_NEUTRAL = {**dict(LLAMA_CPP_NEUTRAL), "repetition_penalty": 1.0}


class Samplers(NamedTuple):
    neutral: Json
    """What is sent beyond the dialect's own."""
    is_known: bool
    """Whether the server is of a kind that heeds it. Many take any field in silence."""


def samplers_for(dialect: Dialect, server: Identity, *, is_probed: bool) -> Samplers:
    """An unknown server may refuse these fields, and only the probe can then take them out."""
    if dialect.neutral_sampling or dialect.needs_do_sample:
        return Samplers({}, True)
    if OLLAMA_VERSION in server.says:  # it takes none with a request
        return Samplers({}, False)
    if server.is_llama_server:
        return Samplers(dict(LLAMA_CPP_NEUTRAL), True)
    if server.is_like_vllm:
        return Samplers(dict(_VLLM_NEUTRAL), True)
    return Samplers(dict(_ANY_NEUTRAL) if is_probed else {}, False)


_REDO_ALL = "measure it all again with --redo all"


@dataclass
class Connection:
    run: Run
    target: Target
    launch: Launch
    identity: Identity
    """It gains what the replies say of themselves."""
    conversation: Conversation
    probe: ProbeRecord | None
    telemetry: Telemetry
    attempts: Attempts
    rate_limit: RateLimit
    samplers_known: bool
    ollama: OllamaFacts | None
    has_worked: bool = False

    def require_same(self, earlier: Identity, what: str, remedy: str = _REDO_ALL) -> None:
        """Hold the server against the one that made earlier observations, now and in every reply."""
        if changes := earlier.changes(self.identity):
            raise AnotherEngine(
                f"{what} was begun on another server: {'; '.join(changes)}.\nTwo servers cannot share a figure. Go back"
                f" to the first, or {remedy}."
            )
        self.identity = self.identity.adding(
            answers_as=earlier.answers_as, system_fingerprint=earlier.system_fingerprint
        )

    def begin(self, receipt: Receipt, extra_body: Json) -> None:
        """Enter in a receipt, new or resumed, whom its requests go to and how."""
        conversation, redactor, now = self.conversation, self.run.redactor, self.identity
        if receipt.origins:
            self.require_same(receipt.engine(self.run).identity, f"Block {receipt.block} of {receipt.label}")
        if not (receipt.origins and receipt.identity):
            receipt.identity = now
        receipt.base_url = redactor.foreign(shown_url(conversation.endpoint.url))
        receipt.model, receipt.probe = now.model, self.probe
        receipt.temperature, receipt.top_p = conversation.sampling.temperature, conversation.sampling.top_p
        receipt.extra_body = extra_body
        self._settle_samplers(receipt)
        self._settle_ollama(receipt)
        receipt.nonce_salt = f"{self.run.uid}:{receipt.block}"
        receipt.nonce_rule = (
            "A request's first line is a nonce from its seed and a salt of run, block, phase and attempt."
        )
        receipt.api_key = "given" if conversation.endpoint.key else "none"
        receipt.begin()

    def _settle_samplers(self, receipt: Receipt) -> None:
        """All requests of a receipt sample alike, also if it was begun before neutral values were sent."""
        conversation = self.conversation
        if receipt.origins:
            self.conversation = replace(conversation, neutral=receipt.neutral_sampling or {})
        elif not conversation.sampling.as_in_study:
            refused = conversation.neutral.keys() & conversation.dialect.rejected_fields
            receipt.neutral_sampling = {
                name: value for name, value in conversation.neutral.items() if name not in refused
            }
            receipt.samplers_known = (self.samplers_known and not refused) or "top_k" in conversation.extra_body

    def _settle_ollama(self, receipt: Receipt) -> None:
        """A receipt that was begun before Ollama was recognised goes on as it began."""
        if self.ollama and not receipt.origins:
            receipt.ollama = self.ollama
            if receipt.samplers_known is not None:
                receipt.samplers_known = self.ollama.samplers == {}
        elif self.ollama and not receipt.ollama:
            self.conversation = replace(self.conversation, thinks_by_effort=False)

    def require_room(self, tokens: int, what: str) -> None:
        """Beyond its KV pool a server queues or refuses requests, and that would pass for its speed."""
        state = self.launch.state
        record = self.run.read(state.record, LaunchRecord) if state.record else None
        if (pool := record and record.observed.get("pool_tokens")) and pool < tokens:
            reason = f"its KV pool holds {pool:,} tokens, and {what} needs {tokens:,}"
            advice = "Give it more memory, or declare a smaller load."
            raise WillNotStart(f"Arm {state.arm} is refused: {reason}. {advice}", reason)

    def hear(self, request: Request) -> None:
        """Refuse a reply that names another model or build than those before it."""
        origin, self.has_worked = request.origin(None, None), self.has_worked or not request.failed
        said = Identity(answers_as=origin.served_model, system_fingerprint=origin.system_fingerprint)
        if changes := self.identity.changes(said):
            is_routed = " via " in (said.answers_as or "")
            remedy = "Hold the router to one provider, in `extra_body`" if is_routed else "Bring the first one back"
            raise AnotherEngine(
                f"The server of {self.target.label} has changed: {'; '.join(changes)}.\nTwo servers cannot share a"
                f" figure. {remedy}, or {_REDO_ALL}."
            )
        self.identity = self.identity.adding(answers_as=said.answers_as, system_fingerprint=said.system_fingerprint)

    def record(self, kind: type[RequestT], reply: Reply, prompt: Prompt, **place: object) -> RequestT:
        """`place` holds the seed, the nonce, and the fields that `kind` adds to any request."""
        entry, tokenizer = prompt.entry, self.conversation.tokenizer
        request = reply.record(
            kind,
            self.run,
            prompt_id=entry.id,
            prompt_sha256=entry.sha256,
            prompt_index=entry.prompt_index,
            thinking=self.conversation.sampling.thinking,
            expected_prompt_tokens=entry.prompt_tokens,
            **place,
        )
        if request.reported("completion_tokens") is None and tokenizer.name and reply.pieces:
            completion = sum(tokenizer.counts([reply.text(kind) for kind in (REASONING, CONTENT, TOOL_CALL)]))
            request.counted = Counted(
                tokenizer=tokenizer.name, prompt_tokens=entry.prompt_tokens, completion_tokens=completion
            )
        reply.note_delivery(request, tokenizer)
        if self.conversation.sampling.as_in_study:
            request.by_study_formula = True
        request.derive()
        self.hear(request)
        return request

    def wait_out(self, replies: Sequence[Reply]) -> float | None:
        """If a rate limit refused any of these, wait until they can be sent again, and return the seconds waited."""
        if any(reply.is_rate_limited for reply in replies):
            self.telemetry.stop_asking()
        return self.rate_limit.wait_out(replies)

    def patiently(self, prepare: Callable[[], Exchange]) -> Reply:
        """Send one request, and again for as long as a rate limit refuses it."""
        while self.wait_out([reply := prepare().send()]) is not None:
            pass
        return reply

    def _looks_down(self, reply: Reply) -> bool:
        """A server that has sent errors from the start is a result, which the block counts."""
        return reply.is_unanswered or (reply.is_server_error and self.has_worked)

    def outage(self, failed: list[Reply], is_busy: Callable[[], bool] = lambda: False) -> MachineError | None:
        """After some failures: the error with which to stop, if they came from the server being dead or hung.

        A server that `is_busy` with other replies may keep a new request waiting, and be sound.
        """
        launch = self.launch
        reason = launch.server.failure(launch.state.handle) if failed and launch.server.launches else None
        if reason is None and any(map(self._looks_down, failed)):
            trial = short_reply(self.conversation)
            if self._looks_down(trial) and not trial.chunks and not (trial.timed_out and is_busy()):
                reason = f"even a short request now ends in {trial.error}"
        if reason is None:
            return None
        stopping = self.run.command("serve", launch.arm, "--stop")
        advice = f" Stop it with: {stopping}\n" if launch.server.launches and launch.state.kept else " "
        return ArmFailed(
            f"{launch.is_down(reason)}{advice}What was finished is saved, and the same command goes on with the"
            " requests that were lost.",
            "its server went down",
        )


def connect(
    run: Run, target: Target, launch: Launch, extra_body: Json, earlier: Connection | None = None
) -> Connection:
    """To a server that is running. What an `earlier` launch of the arm was probed for is not asked again."""
    dialect = arm_engine(run, target.label).dialect if target.label in run.protocol.arms else Dialect()
    body = with_secrets(extra_body, lambda name: run.settings.secret(name, target.label))
    named = target.model or (parse_server_url(target.base_url).model if target.base_url else None)
    endpoint = replace(launch.server.endpoint, model=named or launch.server.endpoint.model)
    model = served_model(endpoint)
    identity, rate_limit = launch.identity(run).adding(model=run.redactor.name(model)), RateLimit(target.label)
    samplers = samplers_for(dialect, identity, is_probed=target.probe)
    ollama_version = identity.says.get(OLLAMA_VERSION)
    if earlier:
        conversation, probe = replace(earlier.conversation, endpoint=endpoint, model=model), earlier.probe
    else:
        sampling = target.sampling(run)
        neutral = {} if sampling.as_in_study else samplers.neutral
        conversation = Conversation(
            endpoint, model, dialect, sampling, body, load_tokenizer(run), neutral, bool(ollama_version)
        )
        conversation, probe = _probed(launch, conversation, rate_limit) if target.probe else (conversation, None)
    if probe and not earlier:
        if refused := probe.dialect.rejected_fields:
            note(f"  {target.label} refuses {', '.join(refused)}; requests to it leave that out")
        for lack in probe.lacks:
            note(f"  {target.label} lacks {lack}")
        if probe.error:
            warn(f"The probe of {target.label} failed: {probe.error}")
    ollama = inspect_ollama(conversation, str(ollama_version)) if ollama_version else None
    for text in ollama.warnings().values() if ollama and target.probe and not earlier else ():
        warn(f"{target.label} is an Ollama that {text}")
    # Copies of a run share the count, since they would send the same nonces.
    audience = launch.arm if launch.server.launches else f"{numeric_url(endpoint.url)} {model}"
    attempts = earlier.attempts if earlier else Attempts(data_folder(run.settings, run.uid), audience)
    arm = run.protocol.arms.get(target.label)
    telemetry = Telemetry(endpoint, launch.state.pid, arm.gpus if arm else "all")
    return Connection(
        run,
        target,
        launch,
        identity,
        conversation,
        probe,
        telemetry,
        attempts,
        rate_limit,
        samplers.is_known,
        ollama,
        bool(probe and not probe.error),
    )


def _probed(launch: Launch, conversation: Conversation, limit: RateLimit) -> tuple[Conversation, ProbeRecord]:
    try:
        return probe_server(conversation, limit)
    except MachineError as error:
        if not launch.server.launches:
            raise
        raise MachineError(launch.with_log(str(error))) from error
