"""The model's tokenizer and chat template."""

import json
import math
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

import numpy as np

from enginecompare.base.chat_templates import chat_joints, render_chat, template_variables
from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.windows import Array
from enginecompare.libllama.process import LibraryProcess
from enginecompare.sources.tokenizer_files import chat_template, end_ids, special_tokens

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
    opening: tuple[int, ...] = ()
    """The ids that the model expects before any text: its BOS, if it has one."""
    closing: tuple[int, ...] = ()
    """Those that it puts after any text."""
    ends: tuple[int, ...] = ()
    """Those that end a reply. The first is the one that the checkpoint names as its own."""
    _template: str | None = None
    _special_tokens: Mapping[str, str] = {}

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, *, spells_controls: bool = False) -> Encoding:
        """With `spells_controls`, the name of a control token is text like any other."""
        ends = np.minimum(np.arange(1, self.count(text) + 1) * _CHARACTERS_PER_TOKEN, len(text))
        return Encoding(np.zeros(len(ends), np.int64), ends)

    def ids(self, text: str) -> Array:
        return self.encode(text).ids

    def count(self, text: str) -> int:
        return self.counts([text])[0]

    def counts(self, texts: Sequence[str]) -> list[int]:
        return [math.ceil(len(text) / _CHARACTERS_PER_TOKEN) for text in texts]

    def chat_frame(self, thinking: bool | None) -> tuple[str, str]:
        """What the chat template puts before and after a single user message."""
        if self._template is None:
            return "", ""
        before, after = chat_joints(self._template, str(self.name), self._special_tokens, thinking, ["user"])
        return before, after

    @cached_property
    def opening_text(self) -> str:
        pieces = self.pieces() if self.opening else []
        return b"".join(pieces[token] for token in self.opening).decode(errors="replace")

    @cached_property
    def reply_ends(self) -> tuple[int, ...]:
        """With the control token first that the template puts after a reply, which is what the model has learnt."""
        after = ""
        with suppress(InputError):
            roles = "user", "assistant", "user"
            after = chat_joints(self._template or "", str(self.name), self._special_tokens, None, roles)[2].lstrip()
        own = [int(self.ids(after)[0])] if after.startswith(self.control_strings) else []
        return tuple(dict.fromkeys([*own, *self.ends]))

    def render(self, chat: Chat, thinking: bool | None, *, day: date | None = None, is_prompt: bool = True) -> str:
        """A chat as the model reads it. Unless it `is_prompt`, it ends without the opening of a next reply."""
        if self._template is None:
            return "\n".join(message.text for message in chat.messages)
        variables = template_variables(self._special_tokens, thinking)
        variables |= {"tools": chat.tools or None, "add_generation_prompt": is_prompt}
        variables |= {"strftime_now": day.strftime} if day else {}
        return render_chat(self._template, str(self.name), [one.for_template() for one in chat.messages], variables)

    def pieces(self) -> list[bytes]:
        """The bytes that each id stands for."""
        return []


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
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        marked = self._tokenizer.encode("a")
        self.opening = tuple(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])
        self.closing = tuple(marked.ids[len(marked.ids) - [*marked.special_tokens_mask[::-1], 0].index(0) :])
        own_end = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        ends = [*([] if own_end is None else [own_end]), *end_ids(folder)]
        self.ends = tuple(token for token in dict.fromkeys(ends) if token < self.size)
        added = (token.content for token in self._tokenizer.get_added_tokens_decoder().values())
        self.control_strings = tuple(text for text in added if text.strip())

    def encode(self, text: str, *, spells_controls: bool = False) -> Encoding:
        self._tokenizer.encode_special_tokens = spells_controls
        encoding = self._tokenizer.encode(_whole_characters(text), add_special_tokens=False)
        self._tokenizer.encode_special_tokens = False
        return Encoding(np.array(encoding.ids, np.int64), np.array([end for _, end in encoding.offsets], np.int64))

    def counts(self, texts: Sequence[str]) -> list[int]:
        encodings = self._tokenizer.encode_batch_fast(list(map(_whole_characters, texts)), add_special_tokens=False)
        return [len(encoding) for encoding in encodings]

    def pieces(self) -> list[bytes]:
        is_byte_level = "ByteLevel" in json.dumps(json.loads(self._tokenizer.to_str())["decoder"])
        spell, pieces = _byte_level_piece if is_byte_level else _sentence_piece, [b""] * self.size
        added = self._tokenizer.get_added_tokens_decoder()
        for text, token in self._tokenizer.get_vocab().items():
            pieces[token] = text.encode() if token in added else spell(text)
        return pieces


# A byte-level vocabulary writes a visible byte as its Latin-1 character, and the others in order from U+0100.
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _VISIBLE_BYTES), 256))


def _byte_level_piece(text: str) -> bytes:
    return text.translate(_HIDDEN_BYTES).encode("latin-1", errors="replace")


def _sentence_piece(text: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
    return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()


class GgufTokenizer(Tokenizer):
    """The tokenizer inside a GGUF, as the library of this llama-server reads it."""

    def __init__(self, name: str, gguf: Path, library: Path, program: Path) -> None:
        self.name = name
        self._process, self._turn = LibraryProcess([library], program), threading.Lock()
        facts = self._process.ask("load_vocabulary", str(gguf.absolute()))
        self.size = facts["size"]
        self.opening, self.closing, self.ends = (tuple(facts[name]) for name in ("opening", "closing", "ends"))
        self.control_strings = tuple(text for text in facts["controls"] if text.strip())
        self._template, self._special_tokens = facts["template"], facts["special_tokens"]

    def ids(self, text: str) -> Array:
        with self._turn:
            return np.array(self._process.ask("ids", _whole_characters(text)), np.int64)

    def encode(self, text: str, *, spells_controls: bool = False) -> Encoding:
        text = _whole_characters(text)
        with self._turn:
            ids, byte_ends = self._process.ask("encode", text, spells_controls)
        character_starts = np.flatnonzero(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80)
        return Encoding(np.array(ids, np.int64), np.searchsorted(character_starts, byte_ends))

    def counts(self, texts: Sequence[str]) -> list[int]:
        with self._turn:
            return list(self._process.ask("count", list(map(_whole_characters, texts))))

    def pieces(self) -> list[bytes]:
        with self._turn:
            return list(map(bytes.fromhex, self._process.ask("pieces", self.size)))


def _whole_characters(text: str) -> str:
    """A reply may hold half a surrogate pair, which the tokenizer cannot take."""
    return text if text.isascii() else text.encode(errors="replace").decode()
