"""Maths answers: the last box of a reply against the task's answer."""

import re

from enginecompare.base.jsonio import Json
from enginecompare.checkers.maths_process import MathsProcess
from enginecompare.checkers.reply_text import excerpt

_MARKER = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])")
_BARE_ANSWER = re.compile(r" +([^\s$]+)")
_SHARED_PROCESS = MathsProcess()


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


def check_math(final_text: str, answer: str, process: MathsProcess = _SHARED_PROCESS) -> Json:
    boxed = last_boxed(final_text)
    equal = boxed is not None and (boxed.strip() == answer.strip() or process.equal(answer, boxed))
    return {
        "status": "no_answer" if boxed is None else "correct" if equal else "wrong",
        "correct": bool(equal),
        "extracted": boxed and excerpt(boxed),
        "gold": answer,
        "gave_up": equal is None,
    }
