"""The model's tokenizer and chat template."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Array
from enginecompare.sources.tokenizer_files import chat_template, special_tokens

# A template that prints the date must not make the prompt set depend on the day of its build.
_TEMPLATE_DATE = datetime(2026, 1, 15)
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Encoding:
    ids: Array
    ends: Array
    """The offset, in code points, at which each token ends."""


class Tokenizer:
    """The stand-by where a protocol names no tokenizer: four characters make a token, and no count is exact."""

    name: str | None = None
    size = 0
    control_strings: tuple[str, ...] = ()
    has_template = False
    opening: tuple[int, ...] = ()
    """The ids that the model expects before any text: its BOS, if it has one."""

    def encode(self, text: str) -> Encoding:
        ends = np.minimum(np.arange(1, self.count(text) + 1) * _CHARACTERS_PER_TOKEN, len(text))
        return Encoding(np.zeros(len(ends), np.int64), ends)

    def count(self, text: str) -> int:
        return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)

    def counts(self, texts: Sequence[str]) -> list[int]:
        return [self.count(text) for text in texts]

    def chat_frame(self, thinking: bool | None) -> tuple[str, str]:
        """What the chat template puts before and after a single user message."""
        return "", ""


class ModelTokenizer(Tokenizer):
    def __init__(self, name: str, folder: Path) -> None:
        import tokenizers

        self.name = name
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"Cannot load tokenizer.json of the source {name} from {folder}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template, self._special_tokens = chat_template(folder), special_tokens(folder)
        self.has_template = self._template is not None
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        marked = self._tokenizer.encode("a")
        self.opening = tuple(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        self.control_strings = tuple(text for text in added if text.strip())

    def encode(self, text: str) -> Encoding:
        encoding = self._tokenizer.encode(_whole_characters(text), add_special_tokens=False)
        return Encoding(np.array(encoding.ids, np.int64), np.array([end for _, end in encoding.offsets], np.int64))

    def count(self, text: str) -> int:
        return self.counts([text])[0]

    def counts(self, texts: Sequence[str]) -> list[int]:
        encodings = self._tokenizer.encode_batch_fast(list(map(_whole_characters, texts)), add_special_tokens=False)
        return [len(encoding) for encoding in encodings]

    def chat_frame(self, thinking: bool | None) -> tuple[str, str]:
        if self._template is None:
            return "", ""
        marker = "MESSAGE0MARKER"
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        try:
            text = environment.from_string(self._template).render(
                messages=[{"role": "user", "content": marker}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=_TEMPLATE_DATE.strftime,
                **self._special_tokens,
                **({} if thinking is None else {"enable_thinking": thinking}),
            )
        except TemplateError as error:
            raise InputError(f"The chat template of {self.name} cannot be rendered: {error}") from error
        if text.count(marker) != 1:
            raise InputError(f"The chat template of {self.name} does not hold the user's message exactly once.")
        before, _, after = text.partition(marker)
        return before, after


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _whole_characters(text: str) -> str:
    """A reply may hold half a surrogate pair, which the tokenizer cannot take."""
    return text if text.isascii() else text.encode(errors="replace").decode()
