"""Turning prompts into requests, and replies into records."""

from dataclasses import dataclass

from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import Endpoint
from enginecompare.engines.dialect import Dialect
from enginecompare.prompts.prompt_set import Prompt
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.blocks import Sampling
from enginecompare.serving.client import CHAT_ROUTE, Exchange
from enginecompare.serving.reply import CONTENT, REASONING, Reply
from enginecompare.serving.request_metrics import request_metrics, usage_count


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

    def record(self, reply: Reply, prompt: Prompt, seed: int, nonce: str) -> Json:
        request = reply.observations() | {
            "prompt_id": prompt.id,
            "prompt_sha256": prompt.sha256,
            "prompt_index": prompt.index,
            "seed": seed,
            "nonce": nonce,
            "thinking": self.sampling.thinking,
            "expected_prompt_tokens": prompt.tokens,
        }
        if usage_count(request, "completion_tokens") is None and self.tokenizer.name and reply.pieces:
            completion = sum(self.tokenizer.counts([reply.text(REASONING), reply.text(CONTENT)]))
            request["counted"] = {
                "tokenizer": self.tokenizer.name,
                "prompt_tokens": prompt.tokens,
                "completion_tokens": completion,
            }
        return request | request_metrics(request)
