"""A few short requests before measuring: how the server wants to be spoken to, and what it lacks."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urljoin

from enginecompare.base.chats import THINK_CLOSE
from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.stored import Stored
from enginecompare.base.text import counted
from enginecompare.base.urls import shown_url
from enginecompare.client.conversation import Conversation
from enginecompare.client.exchange import CHAT_ROUTE
from enginecompare.client.reply import CONTENT, NO_QUOTA, REASONING, Reply
from enginecompare.engines.adapter import Dialect
from enginecompare.engines.http import LONGEST_WAIT_S, no_answer, url_of

_FIRST_WAIT_S = 1.0
# Most limits count by the minute.
_LONGEST_BACKOFF_S = 64.0
_MOST_WAITS = 7
_TRIES_WITHOUT_GAIN = 4
_CLOCK_SLACK_S = 0.05


class RateLimit:
    """That of one server."""

    def __init__(self, label: str) -> None:
        self._label, self._resumed = label, 0.0
        self._admitted: list[int] = []
        """How many requests got through in each try since a whole group last did."""

    def wait_out(self, replies: Sequence[Reply]) -> float | None:
        limited = [reply for reply in replies if reply.is_rate_limited]
        if not limited:
            self._admitted = []
            return None
        if all(reply.t_end < self._resumed for reply in limited):  # the last wait was for these too
            return 0.0
        self._admitted.append(len(replies) - len(limited))
        asked = max(reply.retry_after_s or 0.0 for reply in limited)
        if reason := self._why_hopeless(limited, asked, len(replies)):
            raise MachineError(
                f"The rate limit of {self._label} refuses its requests (HTTP 429): {reason}\nWhat was finished is"
                " saved, and the same command goes on from there."
            )
        # Retry-After says when there is room for one more request, which may not be room for a group.
        backoff = max(_FIRST_WAIT_S, asked if len(replies) > 1 else 0.0) * 2 ** (len(self._admitted) - 1)
        seconds: float = max(asked, min(backoff, _LONGEST_BACKOFF_S)) + _CLOCK_SLACK_S
        note(f"  {self._label} has reached its rate limit (HTTP 429). Waiting {format_duration(seconds)}.")
        time.sleep(seconds)
        self._resumed = time.monotonic()
        return seconds

    def _why_hopeless(self, limited: Sequence[Reply], asked_s: float, group: int) -> str | None:
        if any(str(reply.error).endswith(NO_QUOTA) for reply in limited):
            return f"{NO_QUOTA}, and waiting does not help. Add credit, or use another key."
        if asked_s > LONGEST_WAIT_S:
            return f"it asks for a wait of {format_duration(asked_s)}. Come back then, or have the limit raised."
        waits, latest = len(self._admitted) - 1, self._admitted[-_TRIES_WITHOUT_GAIN:]
        is_stuck = asked_s and latest[0] and latest == [latest[0]] * _TRIES_WITHOUT_GAIN
        if waits < _MOST_WAITS and not is_stuck:
            return None
        if most := max(self._admitted):
            return (
                f"after {counted(waits, 'wait')}, at most {most} of a group of {group} got through. Declare fewer"
                " requests at once, or have the limit raised."
            )
        return (
            f"none got through after {counted(waits, 'wait')}. The quota may be used up, or one request may hold more"
            " tokens than the limit allows."
        )


# Some APIs refuse to give fewer.
_TOKENS = 16
_MORE_TOKENS = 64
_IDLE_S = 120.0
# At a study's own settings, a reasoning model often opens every reply with the same dozen tokens.
_HOT = {"temperature": 2.0, "top_p": 1.0}
_OPTIONAL_FIELDS = ("chat_template_kwargs", "stream_options", "seed", "top_p", "temperature")
_OTHER_LIMIT, _HIGHER_LIMIT = "the other name of the limit", "a higher limit"
_LIMIT_CONCESSIONS = (_OTHER_LIMIT, _HIGHER_LIMIT, "max_tokens")
_REFUSED = (400, 422)


class ProbeRecord(Stored):
    """What a few short requests found out about the server."""

    dialect: Dialect = Dialect()
    lacks: list[str]
    error: str | None


class _Probe:
    def __init__(self, conversation: Conversation, limit: RateLimit | None = None) -> None:
        self.conversation, self._given, self._limit = conversation, conversation, limit
        self._message = f"{secrets.randbelow(10**12)}.\nInvent twenty odd names for a cat."
        self._tokens = _TOKENS

    @property
    def max_chunks(self) -> int:
        return 3 * self._tokens

    def ask(self, conversation: Conversation | None = None, seed: int = 1) -> Reply:
        chosen = conversation or self.conversation
        patient = chosen.sampling.model_copy(update={"idle_timeout_s": min(_IDLE_S, chosen.sampling.idle_timeout_s)})
        while True:
            reply = (
                replace(chosen, sampling=patient).exchange(self._message, self._tokens, seed, self.max_chunks).send()
            )
            if not self._limit or self._limit.wait_out([reply]) is None:
                return reply

    def sample(self, conversation: Conversation, seed: int) -> Reply:
        return self.ask(replace(conversation, sampling=conversation.sampling.model_copy(update=_HOT)), seed)

    def speaking(self, **changes: object) -> Conversation:
        return replace(self.conversation, dialect=replace(self.conversation.dialect, **changes))  # type: ignore[arg-type]

    def _concede(self, concessions: Sequence[str]) -> None:
        """Each is a field to leave out, or a change to the output limit."""
        given = self._given.dialect
        left_out = [name for name in concessions if name not in (_OTHER_LIMIT, _HIGHER_LIMIT)]
        self._tokens = _MORE_TOKENS if _HIGHER_LIMIT in concessions else _TOKENS
        self.conversation = self.speaking(
            limit_field="max_completion_tokens" if _OTHER_LIMIT in concessions else given.limit_field,
            rejected_fields=(*given.rejected_fields, *left_out),
        )

    def first_accepted(self) -> Reply:
        """Give up what the server refuses: first what its error names, then each optional thing in turn."""
        samplers = list(self._given.neutral)
        possible = [*samplers, *_OPTIONAL_FIELDS, *_LIMIT_CONCESSIONS]
        made: list[str] = []
        reply = self.ask()
        if reply.is_server_error and any(name in reply.error_text for name in samplers):
            self._concede(made := list(samplers))
            reply = self.ask()
        while reply.http_status in _REFUSED:
            if not (remaining := [name for name in possible if name not in made]):
                return reply
            names_limit = any(name in reply.error_text for name in ("max_tokens", "max_completion", "max_output"))
            named = [
                name for name in remaining if (names_limit if name in _LIMIT_CONCESSIONS else name in reply.error_text)
            ]
            made.append((named or remaining)[0])
            self._concede(made)
            reply = self.ask()
        for name in made[:-1]:  # some may have been made for nothing; the last one helped
            self._concede(fewer := [other for other in made if other != name])
            if not (trial := self.ask()).error:
                made, reply = fewer, trial
        self._concede(made)
        return reply

    def overran(self, reply: Reply) -> bool:
        return max(reply.chunks, (reply.usage or {}).get("completion_tokens") or 0) > self._tokens + 1

    def limit_lacks(self, reply: Reply) -> list[str]:
        if "max_tokens" in self.conversation.dialect.rejected_fields:
            return ["output limit: the field is refused"]
        if not self.overran(reply):
            return []
        other = self.speaking(limit_field="max_completion_tokens")
        if not (trial := self.ask(other)).error and not self.overran(trial):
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


def short_reply(conversation: Conversation) -> Reply:
    """It tells whether a server is alive, which its list of models does not: that may well outlive its engine."""
    return _Probe(conversation).ask()


def probe_server(conversation: Conversation, limit: RateLimit) -> tuple[Conversation, ProbeRecord]:
    """The conversation in the server's dialect, and a record of what was found."""
    probe = _Probe(conversation, limit)
    reply = probe.first_accepted()
    url = url_of(conversation.endpoint, CHAT_ROUTE)
    if reply.http_status and 300 <= reply.http_status < 400:
        place = shown_url(urljoin(url, reply.location)) if reply.location else "a place that it does not name"
        raise InputError(
            f"{url} redirects to {place} (HTTP {reply.http_status}). A timed request follows no redirect, which would"
            " count towards its first token. Give the final URL, or if that is a page to sign in on, a key."
        )
    if reply.http_status in (401, 403):
        raise InputError(
            f"{url} answered {reply.whole_error}\nGive the server's key with --api-key-file or EC_API_KEY."
        )
    if reply.http_status in (*_REFUSED, 404, 405):
        raise InputError(f"{url} refuses even a short request: {reply.whole_error}")
    if reply.http_status is None and not reply.timed_out:
        raise MachineError(no_answer(url, str(reply.error)))
    if reply.error:  # a failing server is a result, which the block itself will count
        return conversation, ProbeRecord(dialect=conversation.dialect, lacks=[], error=reply.error)

    lacks = probe.limit_lacks(reply)
    if probe.overran(reply) and not lacks:
        reply = probe.ask()
    if not reply.usage and reply.chunks < probe.max_chunks:  # a reply that we broke off never came to its usage
        counted = conversation.tokenizer.name
        lacks.append("usage: the protocol's tokenizer counts instead" if counted else "usage: token rates are unknown")
    refused = probe.conversation.dialect.rejected_fields
    lacks += [f"{name}: the field is refused, and left out" for name in ("temperature", "top_p") if name in refused]
    lacks += probe.sampling_lacks() + probe.thinking_lacks()
    return probe.conversation, ProbeRecord(dialect=probe.conversation.dialect, lacks=lacks, error=None)
