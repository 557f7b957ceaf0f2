"""How the reply to a task is to be judged, as far as that follows from its record."""

import json
import re
from functools import cache

from pydantic import Field

from enginecompare.base.chats import ToolFunction
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.base.stored import Stored
from enginecompare.prompts.answers.maths import as_number, last_boxed
from enginecompare.prompts.examples import Example

_OPPOSITES = (("yes", "no"), ("true", "false"))


class Checker(Stored):
    """How a reply to a task is judged. Each kind sets its own fields."""

    kind: str
    answer: str = ""
    also: list[str] = []
    """Other answers that are right."""
    choices: dict[str, str] = {}
    calls: list[ToolFunction] = []
    schemas: dict[str, Json] = {}
    """Of each tool's arguments."""
    n: int = 0
    json_schema: Json = Field(default_factory=dict, alias="schema")
    project: str = ""
    package: str = ""
    tests_sha256: dict[str, str] = {}
    required_words: int | None = None

    @property
    def answers(self) -> list[str]:
        return [self.answer, *self.also]

    def in_words(self) -> str:
        """What is wanted, if that can be said in a few words."""
        if self.kind == "tools":
            return ", ".join(call.in_words() for call in self.calls) or "no call"
        return " or ".join(self.answers)


UNGRADED = Checker(kind="prose", required_words=None)


def end_of_solution(answer: str) -> str:
    """A right answer may be a worked solution, which ends in `#### 28` or in a box."""
    _, mark, last = answer.rpartition("####")
    return last.strip() if mark and last.strip() else last_boxed(answer) or answer


def _kind_for(example: Example) -> str | None:
    if example.calls is not None:
        return "tools"
    if not example.answers:
        return None
    answer = end_of_solution(str(example.answers[0]))
    if example.choices or any(answer.lower() in pair for pair in _OPPOSITES):
        return "choice"
    return "number" if as_number(answer) is not None else "math" if "\\" in answer else "contains"


def checker_for(example: Example, check: str, first_choice: int, place: str) -> Checker:
    """Under `auto`, a record with no answer is not graded."""
    kind = _kind_for(example) if check == "auto" else check
    if kind is None:
        return UNGRADED
    if kind == "tools":
        return _for_tools(example, place)
    if not example.answers:
        raise InputError(f"{place} has no answer to grade by. Give it one, or name its field with `answer_field`.")
    if kind == "choice":
        return _for_choice(example, first_choice, place)
    answers = [str(answer) if kind == "pattern" else end_of_solution(str(answer)) for answer in example.answers]
    for answer in answers:
        if kind == "number" and as_number(answer) is None:
            raise InputError(f"{place}: the answer {answer[:40]!r} is not a number.")
        if kind == "pattern":
            try:
                re.compile(answer)
            except re.error as error:
                raise InputError(f"{place}: the answer is not a regular expression: {error}.") from None
    return Checker(kind=kind, answer=answers[0], also=answers[1:])


def _for_tools(example: Example, place: str) -> Checker:
    functions = [tool.get("function") or {} for tool in example.chat.tools]
    schemas = {str(function.get("name")): function.get("parameters") or {} for function in functions}
    if example.calls is None:
        raise InputError(f"{place} needs `tools`, and the calls that are wanted as its answer. For none, give [].")
    for call in example.calls:
        if call.name not in schemas:
            raise InputError(f"{place} wants a call of {call.name!r}, which is not among its tools.")
        if problem := schema_problem(json.dumps(schemas[call.name])):  # now, and not when the replies are there
            raise InputError(f"{place}, the tool {call.name}: its parameters are not a valid JSON Schema: {problem}")
        parse_json(call.arguments, f"{place}, the arguments of {call.name}")
    return Checker(kind="tools", calls=example.calls, schemas=schemas)


@cache
def schema_problem(text: str) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError, validators

    try:
        validators.validator_for(schema := json.loads(text), default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        return str(error.message)[:100]
    return None


def choice_index(example: Example, number: int = 0) -> int | None:
    """An answer, if it is a choice's number rather than its label or its text."""
    answer = example.answers[number] if example.answers and example.choices else ""
    is_named = str(answer) in example.choices or (isinstance(answer, str) and answer in example.choices.values())
    return int(answer) if str(answer).isdecimal() and not is_named else None


def _for_choice(example: Example, first_choice: int, place: str) -> Checker:
    opposites = next((pair for pair in _OPPOSITES if str(example.answers[0]).casefold() in pair), "ABCDEFGHIJ")
    # Where the question itself lists the choices, only their letters are known.
    choices = example.choices or {label: label if len(label) > 1 else "" for label in opposites}

    def label_of(which: int) -> str:
        answer = str(example.answers[which]).casefold()
        if (index := choice_index(example, which)) is not None:
            labels = [label for number, label in enumerate(choices, first_choice) if number == index]
        else:
            labels = [label for label in choices if label.casefold() == answer.strip("().")]
            labels += [label for label, text in choices.items() if text.casefold() == answer]
        if not labels:
            raise InputError(
                f"{place}: the answer {example.answers[which]!r} is neither the label, the text nor the number of a"
                f" choice. Numbers count from `first_choice`, which is {first_choice}."
            )
        return labels[0]

    answer, *also = dict.fromkeys(map(label_of, range(len(example.answers))))
    checker = Checker(kind="choice", answer=answer, choices=choices)
    return checker.model_copy(update={"also": also}) if also else checker
