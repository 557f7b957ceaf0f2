"""A few short requests before measuring: how the server wants to be spoken to, and what it lacks."""

import secrets
from dataclasses import replace

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.reasoning import THINK_CLOSE
from enginecompare.base.stored import Stored
from enginecompare.client.conversation import Conversation
from enginecompare.client.exchange import CHAT_ROUTE
from enginecompare.client.reply import CONTENT, REASONING, Reply
from enginecompare.engines.dialect import Dialect

_TOKENS = 12
_MAX_CHUNKS = 3 * _TOKENS
_IDLE_S = 120.0
# At a study's own settings, a reasoning model often opens every reply with the same dozen tokens.
_HOT = {"temperature": 2.0, "top_p": 1.0}
_OPTIONAL_FIELDS = ("chat_template_kwargs", "stream_options", "seed")
_REFUSED = (400, 422)


class ProbeRecord(Stored):
    """What a few short requests found out about the server."""

    dialect: Dialect = Dialect()
    lacks: list[str]
    error: str | None


class _Probe:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._message = f"{secrets.randbelow(10**12)}.\nInvent twenty odd names for a cat."

    def ask(self, conversation: Conversation | None = None, seed: int = 1) -> Reply:
        chosen = conversation or self.conversation
        patient = chosen.sampling.model_copy(update={"idle_timeout_s": min(_IDLE_S, chosen.sampling.idle_timeout_s)})
        return replace(chosen, sampling=patient).exchange(self._message, _TOKENS, seed, _MAX_CHUNKS).send()

    def sample(self, conversation: Conversation, seed: int) -> Reply:
        return self.ask(replace(conversation, sampling=conversation.sampling.model_copy(update=_HOT)), seed)

    def speaking(self, **changes: object) -> Conversation:
        return replace(self.conversation, dialect=replace(self.conversation.dialect, **changes))  # type: ignore[arg-type]

    def first_accepted(self) -> Reply:
        """Leave out what the server refuses: first what its error names, then each optional field in turn."""
        reply = original = self.ask()
        while reply.http_status in _REFUSED:
            dialect, reason = self.conversation.dialect, reply.error_text
            remaining = [name for name in _OPTIONAL_FIELDS if name not in dialect.rejected_fields]
            if "max_completion_tokens" in reason and dialect.limit_field == "max_tokens":
                self.conversation = self.speaking(limit_field="max_completion_tokens")
            elif remaining:
                named = [name for name in remaining if name in reason] or remaining
                self.conversation = self.speaking(rejected_fields=(*dialect.rejected_fields, named[0]))
            else:
                return original
            reply = self.ask()
        rejected = self.conversation.dialect.rejected_fields
        for name in rejected if len(rejected) > 1 else ():  # some may have been left out for nothing
            fewer = self.speaking(
                rejected_fields=tuple(n for n in self.conversation.dialect.rejected_fields if n != name)
            )
            if not (trial := self.ask(fewer)).error:
                self.conversation, reply = fewer, trial
        return reply

    def limit_lacks(self, reply: Reply) -> list[str]:
        if not _overran(reply):
            return []
        other = self.speaking(limit_field="max_completion_tokens")
        if not (trial := self.ask(other)).error and not _overran(trial):
            self.conversation = other
            return []
        return ["output limit: replies run past max_tokens"]

    def sampling_lacks(self) -> list[str]:
        if self.conversation.sampling.temperature == 0:
            return []
        if "seed" in self.conversation.dialect.rejected_fields:
            return ["seed: the field is refused"]
        replies = [self.sample(self.conversation, seed) for seed in (1, 1, 2)]
        if any(reply.error for reply in replies):
            return []
        first, again, other = map(_text, replies)
        if first != again:
            return ["seed: two requests with one seed got different replies"]
        if first != other:
            return []
        forced = self.speaking(needs_do_sample=True)
        if (
            not self.conversation.dialect.needs_do_sample
            and not (trial := self.sample(forced, 2)).error
            and _text(trial) != first
        ):
            self.conversation = forced
            return self.sampling_lacks()
        return ["sampling: every seed got the same reply"]

    def thinking_lacks(self) -> list[str]:
        sampling = self.conversation.sampling
        if sampling.thinking is None:
            return []
        on, off = (
            self.ask(replace(self.conversation, sampling=sampling.model_copy(update={"thinking": thinking})))
            for thinking in (True, False)
        )
        prompt_tokens = {(reply.usage or {}).get("prompt_tokens") for reply in (on, off)}
        if (
            on.text(REASONING)
            and not off.text(REASONING)
            and ((prompt_tokens != {None} and len(prompt_tokens) == 1) or THINK_CLOSE in _text(off))
        ):
            return ["thinking switch: turned off, the prompt stays the same and the reasoning arrives as content"]
        if bool(on.text(REASONING)) == bool(off.text(REASONING)) and len(prompt_tokens) == 1:
            return ["thinking switch: it changes neither the prompt nor the reply"]
        return []


def _text(reply: Reply) -> str:
    return reply.text(REASONING) + reply.text(CONTENT)


def _overran(reply: Reply) -> bool:
    return max(reply.chunks, (reply.usage or {}).get("completion_tokens") or 0) > _TOKENS + 1


def short_reply(conversation: Conversation) -> Reply:
    """It tells whether a server is alive, which its list of models does not: that may well outlive its engine."""
    return _Probe(conversation).ask()


def probe_server(conversation: Conversation) -> tuple[Conversation, ProbeRecord]:
    """The conversation in the server's dialect, and a record of what was found."""
    probe = _Probe(conversation)
    reply = probe.first_accepted()
    url = conversation.endpoint.url + CHAT_ROUTE
    if reply.http_status in (401, 403):
        raise InputError(
            f"{url} answered {reply.whole_error}\nGive the server's key with --api-key-file or EC_API_KEY."
        )
    if reply.http_status in (*_REFUSED, 404, 405):
        raise InputError(f"{url} refuses even a short request: {reply.whole_error}")
    if reply.http_status is None and not reply.timed_out:
        raise MachineError(f"{url} does not answer: {reply.error}")
    if reply.error:  # a failing server is a result, which the block itself will count
        return conversation, ProbeRecord(dialect=conversation.dialect, lacks=[], error=reply.error)

    lacks = probe.limit_lacks(reply)
    if _overran(reply) and not lacks:
        reply = probe.ask()
    if not reply.usage and reply.chunks < _MAX_CHUNKS:  # a reply that we broke off never came to its usage
        counted = conversation.tokenizer.name
        lacks.append("usage: the protocol's tokenizer counts instead" if counted else "usage: token rates are unknown")
    lacks += probe.sampling_lacks() + probe.thinking_lacks()
    return probe.conversation, ProbeRecord(dialect=probe.conversation.dialect, lacks=lacks, error=None)
