"""A GGUF's tokenizer, loaded without its weights."""

import ctypes
from collections.abc import Iterable, Iterator
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from functools import cache

from enginecompare.base.errors import MachineError
from enginecompare.libllama.child.library import Library

_CONTROL_OR_USER_DEFINED = 1 << 3 | 1 << 4
_MOST_SKIPPED_BYTES = 64


class Vocabulary:
    def __init__(self, library: Library, gguf: str) -> None:
        self._library, self._model = library, library.load_model(gguf, vocab_only=True)
        self._vocab, self._size = library.vocabulary_of(self._model)
        self._tokenize = library.function(
            "llama_tokenize", c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool
        )
        self._to_piece = library.function(
            "llama_token_to_piece", c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool
        )
        self.piece = cache(self._piece)
        if not library.function("llama_vocab_type", c_int32, c_void_p)(self._vocab):
            raise MachineError(f"{gguf} holds no tokenizer.")

    def describe(self) -> dict[str, object]:
        function, vocab = self._library.function, self._vocab
        attributes = function("llama_vocab_get_attr", c_int32, c_void_p, c_int32)
        controls = [token for token in range(self._size) if attributes(vocab, token) & _CONTROL_OR_USER_DEFINED]
        special = {role: function(f"llama_vocab_{role}", c_int32, c_void_p)(vocab) for role in ("bos", "eos", "pad")}
        template = function("llama_model_chat_template", c_char_p, c_void_p, c_char_p)(self._model, None)
        try:
            template = template.decode() if template else None
        except UnicodeDecodeError:
            raise MachineError("The chat template in the GGUF file is not UTF-8 text.") from None
        is_end = function("llama_vocab_is_eog", c_bool, c_void_p, c_int32)
        named_ends = special["eos"], function("llama_vocab_eot", c_int32, c_void_p)(vocab)
        return {
            "size": self._size,
            "ends": [token for token in dict.fromkeys([*named_ends, *controls]) if token >= 0 and is_end(vocab, token)],
            "closing": [special["eos"]] if function("llama_vocab_get_add_eos", c_bool, c_void_p)(vocab) else [],
            "opening": [special["bos"]] if function("llama_vocab_get_add_bos", c_bool, c_void_p)(vocab) else [],
            "controls": list(map(self._text, controls)),
            "special_tokens": {f"{role}_token": self._text(token) for role, token in special.items() if token >= 0},
            "template": template,
        }

    def tokenize(self, text: bytes, spells_controls: bool = False) -> list[int]:
        """No control token is added, as by the model's own tokenizer."""
        room = len(text) + 2
        while True:
            tokens = (c_int32 * room)()
            if (count := self._tokenize(self._vocab, text, len(text), tokens, room, False, not spells_controls)) >= 0:
                return tokens[:count]
            room = -count

    def _piece(self, token: int) -> bytes:
        size = -self._to_piece(self._vocab, token, None, 0, 0, True)
        piece = ctypes.create_string_buffer(size)
        self._to_piece(self._vocab, token, piece, size, 0, True)
        return piece.raw

    def _text(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")


def piece_ends(pieces: Iterable[bytes], text: bytes) -> Iterator[int]:
    """The byte at which each piece ends. A tokenizer may put a space before a word, and drop or rewrite characters."""
    end = 0
    for piece in pieces:
        if text.startswith(piece, end):
            end += len(piece)
        elif text.startswith(bare := piece.removeprefix(b" "), end):
            end += len(bare)
        elif (start := text.find(bare, end, end + len(piece) + _MOST_SKIPPED_BYTES)) >= 0:
            end = start + len(bare)
        yield end
