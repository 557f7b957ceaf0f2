"""Turning prompts into requests, and replies into records."""

from dataclasses import dataclass

from enginecompare.base.jsonio import Json
from enginecompare.client.exchange import CHAT_ROUTE, Exchange
from enginecompare.client.reply import CONTENT, REASONING, Reply, RequestT
from enginecompare.client.request import Counted
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.dialect import Dialect
from enginecompare.prompts.prompt_set import Prompt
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

    def exchange(self, message: str, max_tokens: int, seed: int, max_chunks: int | None = None) -> Exchange:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": message}],
            "max_tokens": max_tokens,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.sampling.thinking is not None:
            body["chat_template_kwargs"] = {"enable_thinking": self.sampling.thinking}
        body = self.dialect.spell(body) | self.extra_body
        return Exchange(self.endpoint, CHAT_ROUTE, body, self.sampling.idle_timeout_s, max_chunks)

    def record(self, kind: type[RequestT], reply: Reply, prompt: Prompt, **place: object) -> RequestT:
        """`place` holds the seed, the nonce, and the fields that `kind` adds to any request."""
        entry = prompt.entry
        request = reply.record(
            kind,
            prompt_id=entry.id,
            prompt_sha256=entry.sha256,
            prompt_index=entry.prompt_index,
            thinking=self.sampling.thinking,
            expected_prompt_tokens=entry.prompt_tokens,
            **place,
        )
        if request.reported("completion_tokens") is None and self.tokenizer.name and reply.pieces:
            completion = sum(self.tokenizer.counts([reply.text(REASONING), reply.text(CONTENT)]))
            request.counted = Counted(
                tokenizer=self.tokenizer.name, prompt_tokens=entry.prompt_tokens, completion_tokens=completion
            )
        request.derive()
        return request
