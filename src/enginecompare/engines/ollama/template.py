"""A GGUF's chat template, in the language of Ollama's templates.

Ollama up to at least 0.24 runs no Jinja. It picks one of its own templates that looks alike, or uses none.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from enginecompare.base.chat_templates import chat_joints
from enginecompare.base.errors import InputError
from enginecompare.base.reasoning import THINK_CLOSE, THINK_OPEN
from enginecompare.sources.gguf_header import GgufHeader, read_gguf, special_token_texts

_ADD_BOS_UNASKED = {"llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken"}
_LONGER_CHATS = (("system", "user"), ("user", "assistant", "user"))
# Ollama learns from this which tags to split a reply's reasoning at.
_THINKING = "{{ if .Thinking }}" + THINK_OPEN + "{{ .Thinking }}" + THINK_CLOSE + "{{ end }}"


def template_of(model: Path) -> str | None:
    """One that frames a chat as the GGUF's own does, but knows no tools. None if the GGUF has none."""
    header = read_gguf(model)
    if (jinja := header.chat_template) is None:
        return None
    tokens = special_token_texts(header)
    added = tokens.get("bos_token", "") if _adds_bos(header) else ""
    message = _THINKING + "{{ .Content }}" if THINK_CLOSE in jinja else "{{ .Content }}"

    def translated(thinking: bool | None) -> str:
        opening, ending = chat_joints(jinja, model.name, tokens, thinking, ["user"])
        joints = {("", "user"): opening.removeprefix(added)}
        for roles in _LONGER_CHATS:
            with suppress(InputError):  # a template may refuse a system message
                first, *between, _ = chat_joints(jinja, model.name, tokens, thinking, roles)
                joints.setdefault(("", roles[0]), first.removeprefix(added))
                joints |= zip(pairwise(roles), between, strict=True)
        return _each_message(joints, message) + _literal(ending)

    usual, unthinking = translated(None), translated(False)
    if usual == unthinking:
        return usual
    return "{{ if and .IsThinkSet (not .Think) }}" + unthinking + "{{ else }}" + usual + "{{ end }}"


def _each_message(joints: Mapping[tuple[str, str], str], message: str) -> str:
    """`joints` has what stands before a message, by the role of the one before it and by its own."""
    choices = "".join(
        f'{{{{ if and (eq $last "{last}") (eq .Role "{role}") }}}}{_literal(joint)}{{{{ end }}}}'
        for (last, role), joint in joints.items()
    )
    return '{{ $last := "" }}{{ range .Messages }}' + choices + message + "{{ $last = .Role }}{{ end }}"


def _adds_bos(header: GgufHeader) -> bool:
    """Whether the runner opens a prompt with that token by itself, so that a template must not."""
    kinds = {header.values.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")}
    return bool(header.values.get("tokenizer.ggml.add_bos_token", kinds & _ADD_BOS_UNASKED))


def _literal(text: str) -> str:
    """As a Go string, so that braces in it stay text."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
