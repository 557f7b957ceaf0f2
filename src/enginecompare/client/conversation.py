"""Turning prompts into requests, also those of several turns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date

from enginecompare.base.chats import Chat, Message, ToolFunction, final_answer
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.client.exchange import CHAT_ROUTE, Exchange
from enginecompare.client.reply import CONTENT, Reply, assembled, call_pieces
from enginecompare.engines.adapter import Dialect, Endpoint
from enginecompare.engines.http import call
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.tasks import Sampling

_RAW_ROUTE = CHAT_ROUTE.replace("/chat", "")


@dataclass(frozen=True)
class Conversation:
    """How one block talks to one server."""

    endpoint: Endpoint
    model: str
    dialect: Dialect
    sampling: Sampling
    extra_body: Json
    tokenizer: Tokenizer
    neutral: Json = field(default_factory=dict)
    """Values that turn off the server's own samplers."""
    thinks_by_effort: bool = False
    """Ollama passes nothing on to a template. It thinks where it can, unless it is asked for no effort."""

    is_raw: bool = False
    """Whether chats are rendered here, and sent as plain completions."""

    def exchange(self, chat: Chat | str, max_tokens: int, seed: int, max_chunks: int | None = None) -> Exchange:
        body = self.body(Chat.of(chat) if isinstance(chat, str) else chat, max_tokens, seed)
        route = _RAW_ROUTE if self.is_raw else CHAT_ROUTE
        return Exchange(self.endpoint, route, body, self.sampling.idle_timeout_s, max_chunks)

    def _as_sent(self, chat: Chat) -> Json:
        if not self.is_raw:
            return chat.as_json()
        text = self.tokenizer.render(chat, self.sampling.thinking, day=date.today())
        return {"prompt": text.removeprefix(self.tokenizer.opening_text)}  # the server adds that

    def unstreamed_calls(self, chat: Chat, max_tokens: int, seed: int) -> list[ToolFunction] | None:
        """The tool calls of a reply that comes whole, or None if none comes."""
        body = {name: value for name, value in self.body(chat, max_tokens, seed).items() if name != "stream_options"}
        with suppress(MachineError, LookupError, TypeError, AttributeError):
            reply = call(self.endpoint, CHAT_ROUTE, body | {"stream": False}, self.sampling.idle_timeout_s)
            pieces = call_pieces(reply["choices"][0]["message"])
            return assembled(piece | {"index": index} for index, piece in enumerate(pieces))
        return None

    def adding(self, fields: Json) -> "Conversation":
        """With more fields in every request. Those of the protocol come first."""
        return replace(self, extra_body=fields | self.extra_body)

    def body(self, chat: Chat, max_tokens: int, seed: int) -> Json:
        body = {
            "model": self.model,
            **self._as_sent(chat),
            "max_tokens": max_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.thinks_by_effort:
            body |= {"reasoning_effort": "none"} if self.sampling.thinking is False else {}
        elif self.sampling.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": self.sampling.thinking}
        return self.dialect.spell(self.neutral | body) | self.extra_body


class Dialogue:
    """Its reply is that to the last turn, or to the first that failed."""

    def __init__(self, chat: Chat, later_turns: Sequence[str], prepare: Callable[[Chat], Exchange]) -> None:
        self._chat, self._later_turns, self._prepare = chat, later_turns, prepare
        self.reply = Reply()

    def send(self) -> Reply:
        chat = self._chat
        for turn in self._later_turns:
            if self._ask(chat).error:
                return self.reply
            said = Message(role="assistant", content=final_answer(self.reply.text(CONTENT)))
            chat = chat.followed_by(said, Message(role="user", content=turn))
        return self._ask(chat)

    def _ask(self, chat: Chat) -> Reply:
        exchange = self._prepare(chat)
        self.reply = exchange.reply
        return exchange.send()
