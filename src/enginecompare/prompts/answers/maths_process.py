"""A process that compares answers, and that an answer such as 9^{9^{9^9}} may kill.

math-verify's own timeouts are signals, which reach only the main thread and cannot stop one long multiplication.
"""

import json
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from enginecompare.base.errors import MachineError

_WORKER = Path(__file__).with_name("compare_answers.py")


class MathsProcess:
    def __init__(self, cpu_seconds: float = 10) -> None:
        self._cpu_seconds = cpu_seconds
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def equal(self, gold: str, answer: str) -> bool | None:
        """None if the comparison ran out of time or memory."""
        with self._lock:
            worker, self._worker = self._worker, None
            if worker is None or worker.poll() is not None:
                worker = self._start()
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([gold, answer]), file=worker.stdin, flush=True)
            if verdict := worker.stdout.readline():
                # Kept only once it has answered, so that an interrupt cannot leave a verdict for the next question.
                self._worker = worker
                return bool(json.loads(verdict))
            _stop(worker)
            return None

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, str(_WORKER), str(self._cpu_seconds)]
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        weakref.finalize(self, _stop, worker)
        assert worker.stdout
        if worker.stdout.readline() != "ready\n":
            raise MachineError("math-verify does not work. Install it again: `pip install --upgrade math-verify`.")
        return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()
