"""Requests and their answers, each a line of JSON. The library's log goes to standard error."""

import ctypes
import json
import mmap
import os
import sys
from typing import Any

from enginecompare.base.errors import MachineError
from enginecompare.libllama.child.common import ServedModel
from enginecompare.libllama.child.context import Context, load_with_settings
from enginecompare.libllama.child.library import Library
from enginecompare.libllama.child.vocabulary import Vocabulary, piece_ends
from enginecompare.libllama.settings import ContextSettings


class Session:
    def load_library(self, paths: list[str], program_folder: str) -> str:
        self._library = Library(paths, program_folder)
        return self._library.system_info()

    def load_model(self, gguf: str, arguments: list[str], settings: list[Any] | None) -> tuple[int, dict[str, int]]:
        if settings:
            loaded = load_with_settings(self._library, gguf, ContextSettings(*settings))
        else:
            self._served = ServedModel(self._library, [*arguments, "--model", gguf])
            loaded = self._served.model, self._served.context
        self._context = Context(self._library, *loaded)
        return self._context.vocab, self._context.counts

    def share(self, descriptor: int) -> None:
        self._shared = ctypes.c_char.from_buffer(mmap.mmap(descriptor, 0))

    def rows(self, step: list[Any] | None, offsets: list[int], place: int) -> None:
        """Some rows of a new step, or else of the last."""
        if step:
            self._context.forward(*step)
        self._context.copy_rows(offsets, ctypes.addressof(self._shared) + place)

    def load_vocabulary(self, gguf: str) -> dict[str, object]:
        self._vocabulary = Vocabulary(self._library, gguf)
        return self._vocabulary.describe()

    def ids(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text.encode())

    def encode(self, text: str, spells_controls: bool) -> tuple[list[int], list[int]]:
        tokens = self._vocabulary.tokenize(data := text.encode(), spells_controls)
        return tokens, list(piece_ends(map(self._vocabulary.piece, tokens), data))

    def count(self, texts: list[str]) -> list[int]:
        return [len(self._vocabulary.tokenize(text.encode())) for text in texts]

    def pieces(self, size: int) -> list[str]:
        return [self._vocabulary.piece(token).hex() for token in range(size)]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some backends print to standard output
    session = Session()
    for line in sys.stdin.buffer:
        request, *arguments = json.loads(line)
        try:
            answer = [None, getattr(session, request)(*arguments)]
        except MachineError as error:
            answer = [str(error), None]
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # a backend's destructors may assert that everything was freed
