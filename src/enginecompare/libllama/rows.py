"""Rows of logits from the library. It works ahead, so that it need not wait while rows are stored and scored."""

import mmap
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.libllama.process import LibraryProcess
from enginecompare.libllama.settings import ContextSettings, confirmed

_SLOTS = 2


class DecodeStep(NamedTuple):
    """One forward pass. At position 0 it begins a new sequence."""

    position: int
    tokens: list[int]
    wanted: list[int]
    """The offsets among the tokens whose rows are computed."""


def _memory_file() -> IO[bytes]:
    return os.fdopen(os.memfd_create("rows"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


class LoadedModel:
    """Rows come through shared memory, which takes one copy: the library fills one slot while another is read."""

    def __init__(
        self, library: Path, program: Path, gguf: Path, asked: ContextSettings, env: Mapping[str, str] | None = None
    ) -> None:
        with _memory_file() as file:
            self._process = LibraryProcess(library, program, env, shared=(file.fileno(),))
            self.system_info = self._process.system_info
            try:
                self.vocab, counts = self._process.ask("load_model", str(gguf.absolute()), asked)
                self.settings = confirmed(asked, counts, self._process.log())
                batch, ubatch = self.settings.batch, self.settings.ubatch
                self.step_tokens = batch if batch % ubatch else ubatch
                """The library splits a batch into passes of this size anyway, so rows are the same in less memory."""
                file.truncate(_SLOTS * self.step_tokens * self.vocab * 4)
                self._process.ask("share", file.fileno())
            except BaseException:
                self.close()
                raise
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._slots = np.frombuffer(memory, np.float32).reshape(_SLOTS, self.step_tokens, self.vocab)
        self._asked: deque[Array] = deque()

    def blocks(self, steps: Iterable[DecodeStep]) -> Iterator[Array]:
        """The wanted rows of each step, which last until the next are asked for. A new call ends the one before."""
        while self._asked:
            self._take()
        for step, slot in zip(steps, cycle(range(_SLOTS))):
            self._process.send("forward", *step, slot * self._slots[0].nbytes)
            self._asked.append(self._slots[slot, : len(step.wanted)])
            if len(self._asked) == _SLOTS:
                yield self._take()
        while self._asked:
            yield self._take()

    def _take(self) -> Array:
        self._process.receive()
        return self._asked.popleft()

    def close(self) -> None:
        self._process.close()
