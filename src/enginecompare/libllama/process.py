"""The process that holds the library. A failed assertion there aborts, and two builds share their libraries' names."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from enginecompare.base.errors import MachineError
from enginecompare.base.text import printable

_LOG_LINES_SHOWN = 8
# It needs only the standard library, and so starts without looking at what is installed.
_START = "import sys; sys.path.append(sys.argv[1]); from enginecompare.libllama.child.serving import main; main()"


class LibraryProcess:
    """Answers requests in their order. Each is a method of `child.serving.Session`."""

    def __init__(
        self, library: Path, program: Path, env: Mapping[str, str] | None = None, shared: tuple[int, ...] = ()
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
            cwd=library.parent,  # ggml looks for backends here too
            pass_fds=shared,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process, self._log, os.getpid())
        self.system_info: str = self.ask("load_library", str(library), str(program.resolve().parent))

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
