"""The process that holds the library. A failed assertion there aborts, and two builds share their libraries' names."""

import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from enginecompare.base.errors import MachineError
from enginecompare.base.text import printable
from enginecompare.base.windows import Array
from enginecompare.libllama.finding import common_library
from enginecompare.libllama.load_log import LoadLog
from enginecompare.libllama.settings import ContextSettings, confirmed, in_force

_LOG_LINES_SHOWN = 8
# It needs only the standard library, and so starts without looking at what is installed.
_START = "import sys; sys.path.append(sys.argv[1]); from enginecompare.libllama.child.serving import main; main()"


class LibraryProcess:
    """Answers requests in their order. Each is a method of `child.serving.Session`."""

    def __init__(
        self, libraries: Sequence[Path], program: Path, env: Mapping[str, str] | None = None, shared: Sequence[int] = ()
    ) -> None:
        """`shared` are file descriptors that it inherits."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, Path(__file__).parents[2]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # A backtrace would push the cause out of the log's end.
            env={**(os.environ if env is None else env), "GGML_NO_BACKTRACE": "1"},
            # ggml looks for backends here too. The server's flags may name files from where the server would start.
            cwd=None if libraries[1:] else libraries[0].parent,
            pass_fds=shared,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process, self._log, os.getpid())
        self.system_info: str = self.ask("load_library", list(map(str, libraries)), str(program.resolve().parent))

    def send(self, request: str, *arguments: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` says why
            self._process.stdin.write(json.dumps([request, *arguments]).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        line = self._process.stdout.readline()
        error, result = json.loads(line) if line.endswith(b"\n") else (_ending(self._process.wait()), None)
        if error:
            lines = [printable(line) for line in self.log().splitlines() if line.strip()][-_LOG_LINES_SHOWN:]
            self.close()
            raise MachineError("\n  ".join([f"{error} Its log ends:", *lines]) if lines else error)
        return result

    def ask(self, request: str, *arguments: object) -> Any:
        self.send(request, *arguments)
        return self.receive()

    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def _ending(status: int) -> str:
    if status >= 0:
        return f"llama.cpp ended with status {status}."
    causes: dict[int, str] = {
        signal.SIGKILL: ", perhaps for lack of memory",
        signal.SIGILL: ", so it may be built for another processor",
    }
    return f"llama.cpp crashed ({signal.strsignal(-status)}){causes.get(-status, '')}."


def _end(process: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # a fork's copy
        return
    with suppress(BrokenPipeError), log, process:
        process.kill()


# Room for most of a window, so that the library goes on to the next while these rows are read.
_SLOTS, _SLOT_BYTES = 8, 8 << 20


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
        self, library: Path, program: Path, gguf: Path, told: list[str] | ContextSettings, env: Mapping[str, str]
    ) -> None:
        """It is `told` the server's arguments if it has a library that reads them, and otherwise settings."""
        asked = told if isinstance(told, ContextSettings) else None
        libraries = [library, *filter(None, [None if asked else common_library(library)])]
        with _memory_file() as file:
            self._process = LibraryProcess(libraries, program, env, shared=(file.fileno(),))
            self.system_info = self._process.system_info
            try:
                self.vocab, counts = self._process.ask("load_model", str(gguf.absolute()), [] if asked else told, asked)
                self.log = LoadLog(self._process.log())
                self.settings = confirmed(asked, counts, self.log) if asked else in_force(counts, self.log)
                batch, ubatch = self.settings.batch, self.settings.ubatch
                self.step_tokens = batch if batch % ubatch else ubatch
                """The library splits a batch into passes of this size anyway, so rows are the same in less memory."""
                rows = max(1, _SLOT_BYTES // (4 * self.vocab))
                file.truncate(_SLOTS * rows * self.vocab * 4)
                self._process.ask("share", file.fileno())
            except BaseException:
                self.close()
                raise
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._slots = np.frombuffer(memory, np.float32).reshape(_SLOTS, rows, self.vocab)
        self._asked: deque[Array] = deque()

    def blocks(self, steps: Iterable[DecodeStep]) -> Iterator[Array]:
        """The wanted rows, some at a time, which last until the next are asked for. A new call ends the one before."""
        while self._asked:
            self._take()
        rows = self._slots.shape[1]
        parts = ((step, start) for step in steps for start in range(0, len(step.wanted) or 1, rows))
        for (step, start), slot in zip(parts, cycle(range(_SLOTS))):
            offsets = step.wanted[start : start + rows]
            self._process.send("rows", None if start else step, offsets, slot * self._slots[0].nbytes)
            self._asked.append(self._slots[slot, : len(offsets)])
            if len(self._asked) == _SLOTS:
                yield self._take()
        while self._asked:
            yield self._take()

    def _take(self) -> Array:
        self._process.receive()
        return self._asked.popleft()

    def close(self) -> None:
        self._process.close()
