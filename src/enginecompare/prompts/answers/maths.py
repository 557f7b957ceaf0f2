"""Numbers and boxed answers as people and models write them, and whether two are equal.

math-verify's own timeouts are signals, which reach only the main thread and cannot stop one long multiplication.
"""

import json
import re
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from fractions import Fraction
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


_MARKER = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])")
_BARE_ANSWER = re.compile(r" +([^\s$]+)")
SHARED_PROCESS = MathsProcess()


def last_boxed(text: str) -> str | None:
    """The argument of the last \\boxed or \\fbox, unless that is never closed."""
    start = max((marker.end() for marker in _MARKER.finditer(text)), default=None)
    if start is None:
        return None
    rest = text[start:].lstrip()
    if not rest.startswith("{"):
        bare = _BARE_ANSWER.match(text, start)
        return bare[1] if bare else None
    depth = 0
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[1 : brace.start()]
    return None


def is_answer(boxed: str | None, answer: str, process: MathsProcess = SHARED_PROCESS) -> bool | None:
    """None if the comparison gave up."""
    return boxed is not None and (boxed.strip() == answer.strip() or process.equal(answer, boxed))


_DIGITS = r"(?:\d{1,3}(?:[,\u00a0\u202f]\d{3})+(?!\d)|\d{1,30})(?:\.\d{1,30})?|\.\d{1,30}"
_POWER = r"[eE]([-+]?\d{1,3})|\s?(?:[x\u00d7*]|\\times|\\cdot)\s?10\^[{(]?([-+]?\d{1,3})[})]?"
# A dash after a word or a number is a range or a subtraction, and no sign.
NUMBER = re.compile(rf"(?<![\w.])((?<![\w)])-)?[$\u20ac\u00a3]?({_DIGITS})(?:{_POWER}|/([1-9]\d{{0,15}}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def plain_numbers(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text).replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$")


def value_of(match: re.Match[str]) -> Fraction:
    sign, digits, exponent, power, divisor = match.groups()
    value = Fraction(re.sub(r"[^\d.]", "", digits)) * Fraction(10) ** int(exponent or power or 0) / int(divisor or 1)
    return -value if sign else value


def as_number(text: str) -> Fraction | None:
    """If the whole text is one number. A spreadsheet of many countries writes 2.5 as 2,5."""
    text = re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$|^(-?0),(\d+)$", r"\1\3.\2\4", plain_numbers(text).strip())
    match = NUMBER.fullmatch(text.removesuffix(".").removesuffix("%").strip())
    return value_of(match) if match else None
