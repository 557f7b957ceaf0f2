"""Short answers: an exact text, a contained one, a pattern, a number, or one of several choices."""

import re
import unicodedata

from enginecompare.blocks.long_output.checkers.reply_check import Details, excerpt
from enginecompare.prompts.answers.boxes import last_boxed
from enginecompare.prompts.answers.numerals import NUMBER, as_number, plain_numbers, value_of
from enginecompare.prompts.grading import Checker

_STATED = re.compile(r"####|\banswer\b[*_]*(?::| =|(?: to [^.:\n]{1,80}?)? (?:is|would be)\b:?)", re.IGNORECASE)
_EDGES = " \n\t*_`\"'.!"
_SPACED_LETTER = "0-9a-z\u00c0-\u052f"


def _result(is_right: bool | None, found: str | None = None) -> Details:
    status = "no_answer" if is_right is None else "correct" if is_right else "wrong"
    return {"status": status} | ({"extracted": excerpt(found)} if found else {})


def _folded(text: str) -> str:
    """Without the differences that a keyboard or a spreadsheet makes."""
    quotes = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
    return " ".join(unicodedata.normalize("NFKC", text).translate(quotes).casefold().split())


def _trimmed(text: str) -> str:
    """Without quotes, emphasis or a full stop around it. The point of `.5` belongs to the number."""
    return re.sub(rf"^(?:(?!\.\d)[{_EDGES}])+", "", text).rstrip(_EDGES)


def _holds(text: str, wanted: str) -> bool:
    """As whole words, so that `art` is not in `start`, nor `2 m` in `1.2 m`. Chinese has no spaces to go by."""
    wanted = _trimmed(_folded(wanted)) or _folded(wanted)
    before = (
        rf"(?<![{_SPACED_LETTER}])(?<!\.(?=\d))(?<!\d,(?=\d))" if re.match(rf"\.?[{_SPACED_LETTER}]", wanted) else ""
    )
    after = rf"(?![{_SPACED_LETTER}])(?!(?<=\d)[.,]\d)" if re.search(f"[{_SPACED_LETTER}]$", wanted) else ""
    return bool(wanted and re.search(before + re.escape(wanted) + after, _folded(text)))


def check_exact(reply: str, checker: Checker) -> Details:
    said = _trimmed(_folded(reply))
    return _result(said in (_trimmed(_folded(answer)) for answer in checker.answers) if said else None)


def check_contains(reply: str, checker: Checker) -> Details:
    return _result(any(_holds(reply, answer) for answer in checker.answers) if reply.strip() else None)


def check_pattern(reply: str, checker: Checker) -> Details:
    return _result(any(re.search(answer, reply.strip()) for answer in checker.answers) if reply.strip() else None)


def _stated(reply: str) -> str | None:
    """What the reply itself marks as its answer."""
    _, *later = _STATED.split(reply)
    return last_boxed(reply) or (later[-1].strip().partition("\n")[0] if later else None)


def check_number(reply: str, checker: Checker) -> Details:
    """The number that is stated as the answer, or is the whole first line; or else the last one."""
    reply = plain_numbers(reply)
    first_line = _trimmed(reply.strip().partition("\n")[0])
    stated = NUMBER.search((_stated(reply) or "").rpartition("=")[2]) or NUMBER.fullmatch(first_line)
    if (found := stated or next(reversed(list(NUMBER.finditer(reply))), None)) is None:
        return _result(None)
    return _result(value_of(found) in map(as_number, checker.answers), found[0])


def _opening_label(text: str, choices: dict[str, str], *, is_stated: bool) -> str | None:
    """`A` may as well begin a sentence, so a mark, the end or the choice's own text has to follow it."""
    text = re.sub(r"^(?:[\s*_`($]|\\text\w*\{|(?:option|choice)\b)+", "", text, flags=re.IGNORECASE)
    for label, own in choices.items():
        rest = text[len(label) :]
        is_marked = re.match(r"[ *_`]*(?:$|\n|[).:,;!}$-](?!\d))", rest) or (
            own and _folded(rest).startswith(_folded(own))
        )
        if text[: len(label)].casefold() == label.casefold() and is_marked:
            return label
        if is_stated and text.startswith(f"{label} "):
            return label
    return None


def check_choice(reply: str, checker: Checker) -> Details:
    """The label that is stated or opens the reply; or else the only choice that it names."""
    choices, stated = checker.choices, _stated(reply)
    chosen = _opening_label(stated or "", choices, is_stated=True) or _opening_label(reply, choices, is_stated=False)
    for text in filter(None, (stated, reply)):
        named = [
            label
            for label, own in choices.items()
            if _holds(text, own) or re.search(rf"(?<![\w.]){re.escape(label)}(?:\)|\*\*|\.(?!\w))", text)
        ]
        chosen = chosen or (named[0] if len(named) == 1 else None)
    return _result(chosen == checker.answer if chosen else None, chosen)
