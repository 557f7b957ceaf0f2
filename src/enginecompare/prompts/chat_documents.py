"""Conversations as texts to score: rendered by the chat template, with the stretches that the assistant wrote."""

import re
from collections.abc import Sequence

from enginecompare.base.chats import Chat
from enginecompare.prompts.examples import Example
from enginecompare.prompts.tokenizer import Tokenizer

_MOST_DOMAINS = 32


def assistant_spans(chat: Chat, tokenizer: Tokenizer, thinking: bool | None) -> tuple[str, list[tuple[int, int]]]:
    """The whole text, and where each of the assistant's turns begins and ends, with the token that closes it."""

    def rendered(messages: int, *, is_prompt: bool) -> str:
        return tokenizer.render(
            chat.model_copy(update={"messages": chat.messages[:messages]}), thinking, is_prompt=is_prompt
        )

    text, spans = rendered(len(chat.messages), is_prompt=False), list[tuple[int, int]]()
    for place, message in enumerate(chat.messages):
        if message.role != "assistant" or not place:
            continue
        before, with_it = rendered(place, is_prompt=True), rendered(place + 1, is_prompt=False)
        if with_it.startswith(before) and text.startswith(with_it):
            spans.append((len(before), len(with_it.rstrip())))
        # Some templates rewrite a turn once another follows it, and then only its words can be found again.
        elif (words := message.text.strip()) and (
            start := text.find(words, len(rendered(place, is_prompt=False)) - 1)
        ) >= 0:
            spans.append((start, start + len(words)))
    return text, spans


def domains_of(examples: Sequence[Example], default: str) -> list[str]:
    """They are published, so a field with very many values is taken for text, and not for a label."""
    names = [re.sub(r"[^\w.-]+", "-", example.domain).strip("-")[:40] or default for example in examples]
    return names if len(set(names)) <= _MOST_DOMAINS else [default] * len(names)
