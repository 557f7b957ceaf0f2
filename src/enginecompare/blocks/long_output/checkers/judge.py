"""One verdict for each reply, from the checker that its task names."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from enginecompare.base.chats import THINK_CLOSE, ToolFunction, final_answer, split_reasoning
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.blocks.long_output.checkers.code import CodeChecker
from enginecompare.blocks.long_output.checkers.reply_check import Details, ReplyCheck, excerpt
from enginecompare.blocks.long_output.checkers.sandbox import DEFAULT_LIMITS, Limits
from enginecompare.prompts.answers.maths import (
    NUMBER,
    SHARED_PROCESS,
    MathsProcess,
    as_number,
    is_answer,
    last_boxed,
    plain_numbers,
    value_of,
)
from enginecompare.prompts.grading import Checker, schema_problem


def check_math(final_text: str, answer: str, process: MathsProcess = SHARED_PROCESS) -> Details:
    boxed = last_boxed(final_text)
    equal = is_answer(boxed, answer, process)
    return {
        "status": "no_answer" if boxed is None else "correct" if equal else "wrong",
        "correct": bool(equal),
        "extracted": boxed and excerpt(boxed),
        "gold": answer,
        "gave_up": equal is None,
    }


def check_prose(final_text: str, required_words: int | None) -> Details:
    words = len(final_text.split())
    ratio = round(words / required_words, 4) if required_words else None
    return {"status": "finished", "words": words, "required_words": required_words, "ratio": ratio}


_FENCED = re.compile(r"```[A-Za-z]*[ \t]*\r?\n(.*)```", re.DOTALL)


def unfenced(text: str) -> tuple[str, bool]:
    """The trimmed text, out of its fence if all of it is one fenced block; and whether it was."""
    block = _FENCED.fullmatch(text.strip())
    return (block[1].strip(), True) if block and "```" not in block[1] else (text.strip(), False)


def check_json(final_text: str, n: int, schema: Json) -> Details:
    text, fenced = unfenced(final_text)
    result = {"valid": False, "fenced": fenced, "n_expected": n, "n_found": None, "count_ok": False}
    result |= {"records_valid": 0, "ids_ok": None, "skus_unique": None}
    try:
        records = parse_json(text, "The reply")
        json.loads(text, parse_constant=_refuse_constant)
    except InputError as error:
        return result | {"status": "parse_error", "first_error": excerpt(str(error), 200)}
    if not isinstance(records, list):
        return result | {"status": "not_array", "first_error": "The reply is not an array."}

    errors = schema_errors(records, schema)
    fields = schema.get("properties", {})
    flags = {
        "count_ok": len(records) == n,
        "ids_ok": _ids_count_up(records) if "id" in fields else None,
        "skus_unique": _skus_differ(records) if "sku" in fields else None,
    }
    valid = not errors and False not in flags.values()
    counts = {"n_found": len(records), "records_valid": len(records) - len(errors)}
    verdict = {"status": "valid" if valid else "invalid", "valid": valid, "first_error": errors[0] if errors else None}
    return result | flags | counts | verdict


def _refuse_constant(name: str) -> None:
    raise InputError(f"The reply: not valid JSON ({name} is not a JSON number).")


def schema_errors(records: list[Any], schema: Json) -> list[str]:
    """The first error of each record that has one."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if fault := schema_problem(json.dumps(schema)):
        raise MachineError(f"The task's schema is not a valid JSON Schema: {excerpt(fault)}")
    kind = validators.validator_for(schema, default=Draft202012Validator)
    validator = kind(schema, registry=Registry())  # the default registry fetches a $ref from the network
    errors = []
    for number, record in enumerate(records, 1):
        try:
            if problem := next(validator.iter_errors(record), None):
                errors.append(excerpt(f"Record {number}, {problem.json_path}: {problem.message}", 200))
        except (ArithmeticError, ValueError, RecursionError):
            errors.append(f"Record {number} holds a value that is too large to validate.")
        except Unresolvable as error:
            raise MachineError("The task's schema has a $ref that is not inside it, and none is fetched.") from error
    return errors


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else None


def _ids_count_up(records: list[Any]) -> bool:
    ids = [_field(record, "id") for record in records]
    return all(given == number and given is not True for number, given in enumerate(ids, 1))


def _skus_differ(records: list[Any]) -> bool:
    return len({str(_field(record, "sku")) for record in records}) == len(records)


_STATED = re.compile(r"####|\banswer\b[*_]*(?::| =|(?: to [^.:\n]{1,80}?)? (?:is|would be)\b:?)", re.IGNORECASE)
_EDGES = " \n\t*_`\"'.!"
_ONE_LETTER = re.compile(r"\(?([A-Za-z])[).]*")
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


def _gives(reply: str, answer: str) -> bool:
    """One letter stands in most replies, as an article or in a list of choices, so it has to be the one chosen."""
    if not (letter := _ONE_LETTER.fullmatch(answer)):
        return _holds(reply, answer)
    if letter[1].islower():
        reply = re.sub(r"(?<![\w'\u2019])[a-z]\b", lambda found: found[0].upper(), reply)
    return _chosen(reply, dict.fromkeys(string.ascii_uppercase, "")) == letter[1].upper()


def check_contains(reply: str, checker: Checker) -> Details:
    return _result(any(_gives(reply, answer) for answer in checker.answers) if reply.strip() else None)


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


_LEAD_IN = r"(?:[\s*_`($:]|\\text\w*\{|(?:option|choice|letter)\b)*"
_CONCLUDING = re.compile(
    rf"{_STATED.pattern}|\b(?:correct|right|best) (?:option|choice|one|letter)(?: is| would be|:)"
    r"|\b(?:so|therefore|thus|hence|actually|leaves|choose|pick|select|go with)\b,?(?: it(?:'s| is| must be))?",
    re.IGNORECASE,
)
_ENDORSING = r"[)*_`]* is (?:the )?(?:correct|right|best|answer)\b"
_DENYING = re.compile(r"n't\b|\b(?:not|never|cannot|wrong|incorrect|whereas|unlike|rules? out|ruled out)\b", re.I)
_CLAUSE_END = re.compile(r"\n|;|(?<=\w\w)[.!?,]\s")


def _opening_label(text: str, choices: dict[str, str]) -> str | None:
    """`A` may as well begin a sentence, so a mark, the end, a reason or the choice's own text has to follow it."""
    text = re.sub(f"^{_LEAD_IN}", "", text, flags=re.IGNORECASE)
    for label, own in choices.items():
        rest = text[len(label) :]
        is_marked = re.match(r"[ *_`]*(?:$|\n|[).:,;!}$-](?!\d))| (?:because|since|as\b|\()", rest)
        if text[: len(label)].casefold() == label.casefold() and (
            is_marked or (own and _folded(rest).startswith(_folded(own)))
        ):
            return label
    return None


def _labels_in(text: str, choices: dict[str, str]) -> set[str]:
    """`A` and `I` count only with a mark, or among other labels."""

    def pattern(label: str) -> str:
        end = r"(?=[)*,]|\.(?!\w)|$| (?:or|and|is)\b)" if label in "AI" or label.isdigit() else r"(?![\w'-])"
        return rf"(?<![\w.°-]){re.escape(label)}{end}"

    return {label for label in choices if re.search(pattern(label), text, re.IGNORECASE if len(label) > 1 else 0)}


def _upheld(text: str, choices: dict[str, str]) -> set[str]:
    """The choices that it names and does not deny: by label, or else by their text."""
    clauses = [clause for clause in _CLAUSE_END.split(text) if not _DENYING.search(clause)]
    by_text = {label for label, own in choices.items() if any(_holds(clause, own) for clause in clauses)}
    return {label for clause in clauses for label in _labels_in(clause, choices)} or by_text


def _conclusions(reply: str, choices: dict[str, str]) -> Iterator[tuple[int, set[str]]]:
    """Each statement of an answer, by its place. One that hedges has several labels."""
    for found in _CONCLUDING.finditer(reply):
        clause = _CLAUSE_END.split(reply[found.end() :].lstrip())[0]
        label, is_hedged = _opening_label(clause, choices), re.match(r"\W*\w+\W* (?:or|and) ", clause)
        named = _upheld(clause, choices) if is_hedged or (_STATED.match(found[0]) and not label) else {label or ""}
        if named := named - {""}:
            yield found.end(), named
    for label in choices:
        for found in re.finditer(rf"(?<![\w.]){re.escape(label)}{_ENDORSING}", reply):
            before = _CLAUSE_END.split(reply[: found.start()])[-1]
            if not (_DENYING.search(before) or re.search(r"\b(?:if|whether|neither|nor|or)\b", before, re.I)):
                yield found.start(), {label}


def _chosen(reply: str, choices: dict[str, str]) -> str | None:
    """The last answer that it states; or else the label that opens it, or the only choice that it upholds.

    A reply that goes through the choices, or upholds two, has given no answer.
    """
    boxed, opening = _opening_label(last_boxed(reply) or "", choices), _opening_label(reply, choices)
    if boxed:
        named = {boxed}
    elif stated := sorted(_conclusions(reply, choices), key=lambda one: one[0]):
        named = stated[-1][1]
    elif sum(
        bool(re.search(rf"(?:^|\s|\(){re.escape(one)}[).:]", reply)) for one in list(choices)[:2]
    ) > 1 and opening == next(iter(choices)):
        named = set()
    elif opening:
        named = {opening} | (_upheld(reply, dict.fromkeys(choices, "")) if len(opening) == 1 else set())
    else:
        named = _upheld(reply, choices)
    return named.pop() if len(named) == 1 else None


def check_choice(reply: str, checker: Checker) -> Details:
    chosen = _chosen(reply, checker.choices)
    return _result(chosen in checker.answers if chosen else None, chosen)


def _whole_if_it_is(text: str) -> float | int:
    return int(value) if (value := float(text)).is_integer() else value


def _arguments(call: ToolFunction) -> Json | None:
    try:
        value = json.loads(call.arguments.strip() or "{}", parse_float=_whole_if_it_is)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _meaning(call: ToolFunction, schema: Json) -> str:
    """An argument that is left out means its default."""
    properties = schema.get("properties") or {}
    defaults = {name: one["default"] for name, one in properties.items() if isinstance(one, dict) and "default" in one}
    both = ToolFunction(arguments=json.dumps(defaults | (_arguments(call) or {})))
    return json.dumps([call.name, _arguments(both)], sort_keys=True)


def call_status(calls: Sequence[ToolFunction], checker: Checker) -> str:
    """Several calls may come in any order."""
    if not (calls and checker.calls):
        return "unwanted_call" if calls else "no_call" if checker.calls else "correct"
    if Counter(call.name for call in calls) != Counter(call.name for call in checker.calls):
        return "wrong_function"
    if any(_arguments(call) is None for call in calls):
        return "broken_arguments"
    if any(schema_errors([_arguments(call)], checker.schemas[call.name]) for call in calls):
        return "invalid_arguments"
    made, wanted = (sorted(_meaning(one, checker.schemas[one.name]) for one in side) for side in (calls, checker.calls))
    return "correct" if made == wanted else "wrong_arguments"


def has_changed_rule(checker: Checker) -> bool:
    """Whether method 1 may have judged a reply otherwise."""
    has_letter = checker.kind == "contains" and any(map(_ONE_LETTER.fullmatch, checker.answers))
    return has_letter or checker.kind == "choice" or (checker.kind == "math" and bool(checker.also))


_PASSING = ("correct", "valid", "all_pass")
_WITHOUT_MARK = ("finished", "unchecked")
_SHORT_ANSWERS = {
    "exact": check_exact,
    "contains": check_contains,
    "pattern": check_pattern,
    "number": check_number,
    "choice": check_choice,
}


class Judge:
    """No reply makes it raise."""

    def __init__(
        self, material: Callable[[str], dict[str, bytes]], sandbox_image: str | None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._code = CodeChecker(material, sandbox_image, limits)

    def judge(
        self, checker: Checker, content: str, reasoning: str = "", calls: Sequence[ToolFunction] = ()
    ) -> ReplyCheck:
        leaked, answer = split_reasoning(content)[0], final_answer(content)
        try:
            details = self._check(checker, answer, reasoning or (leaked if answer else ""), calls)
        except MachineError as error:
            details = {"status": "unchecked", "reason": str(error)}
        passed = None if details["status"] in _WITHOUT_MARK else details["status"] in _PASSING
        head = {"kind": checker.kind, "passed": passed, "content_had_think_close": THINK_CLOSE in content}
        return ReplyCheck.model_validate({**head, **details})

    def _check(self, checker: Checker, answer: str, reasoning: str, calls: Sequence[ToolFunction]) -> Details:
        if checker.kind in _SHORT_ANSWERS:
            return _SHORT_ANSWERS[checker.kind](answer, checker)
        match checker.kind:
            case "math":
                boxed = last_boxed(reasoning)
                results = [check_math(answer, gold) for gold in checker.answers]
                return {
                    **max(results, key=lambda one: bool(one["correct"])),
                    "reasoning_boxed": boxed and excerpt(boxed),
                }
            case "json":
                return check_json(answer, checker.n, checker.json_schema)
            case "code":
                return self._code.check(answer, checker)
            case "tools":
                return {"status": call_status(calls, checker), "calls": len(calls)}
            case "prose":
                return check_prose(answer, checker.required_words)
        raise MachineError(f"This ec has no checker of the kind {checker.kind!r}. Upgrade it.")
