"""Turning prompts into requests."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from enginecompare.base.chats import Chat, ToolFunction
from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.client.exchange import CHAT_ROUTE, Exchange
from enginecompare.client.tool_calls import assembled, call_pieces
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.dialect import Dialect
from enginecompare.engines.http import call
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.tasks import Sampling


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

    def exchange(self, chat: Chat | str, max_tokens: int, seed: int, max_chunks: int | None = None) -> Exchange:
        body = self.body(Chat.of(chat) if isinstance(chat, str) else chat, max_tokens, seed)
        return Exchange(self.endpoint, CHAT_ROUTE, body, self.sampling.idle_timeout_s, max_chunks)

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
            **chat.as_json(),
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
