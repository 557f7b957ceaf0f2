"""The boxed answer of a text, and whether it equals another."""

import re

from enginecompare.prompts.answers.maths_process import MathsProcess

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
