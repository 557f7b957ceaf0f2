"""A GGUF's chat template, in the language of Ollama's templates.

Ollama up to at least 0.24 runs no Jinja. It picks one of its own templates that looks alike, or uses none.
"""

import json
from pathlib import Path

from enginecompare.base.chat_templates import chat_frame
from enginecompare.base.reasoning import THINK_CLOSE, THINK_OPEN
from enginecompare.sources.gguf_header import GgufHeader, read_gguf, special_token_texts

_ADD_BOS_UNASKED = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}
_MESSAGES = "{{ range .Messages }}{{ .Content }}{{ end }}"
# Ollama learns from this which tags to split a reply's reasoning at.
_MESSAGES_WITH_THINKING = (
    "{{ range .Messages }}{{ if .Thinking }}"
    + THINK_OPEN
    + "{{ .Thinking }}"
    + THINK_CLOSE
    + "{{ end }}{{ .Content }}{{ end }}"
)


def template_of(model: Path) -> str | None:
    """One that frames a single user message as the GGUF's own does. None if the GGUF has none."""
    header = read_gguf(model)
    if (jinja := header.chat_template) is None:
        return None
    tokens = special_token_texts(header)
    added = tokens.get("bos_token", "") if _adds_bos(header) else ""
    messages = _MESSAGES_WITH_THINKING if THINK_CLOSE in jinja else _MESSAGES

    def framed(thinking: bool | None) -> str:
        before, after = chat_frame(jinja, model.name, tokens, thinking)
        return _literal(before.removeprefix(added)) + messages + _literal(after)

    usual, unthinking = framed(None), framed(False)
    if usual == unthinking:
        return usual
    return "{{ if and .IsThinkSet (not .Think) }}" + unthinking + "{{ else }}" + usual + "{{ end }}"


def _adds_bos(header: GgufHeader) -> bool:
    """Whether the runner opens a prompt with that token by itself, so that a template must not."""
    kinds = {header.values.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")}
    return bool(header.values.get("tokenizer.ggml.add_bos_token", kinds & _ADD_BOS_UNASKED))


def _literal(text: str) -> str:
    """As a Go string, so that braces in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
