"""Selecting records and wrapping them as tasks."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import PurePosixPath
from typing import Any, Protocol

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import JsonValue

from enginecompare.base.chats import Chat, Message
from enginecompare.base.console import tracked
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout, parse_json
from enginecompare.prompts.answers.maths import is_answer, last_boxed
from enginecompare.prompts.contexts import cut_context, filler_document
from enginecompare.prompts.documents import Document, Library, matching_files
from enginecompare.prompts.examples import Example, example_of, prompt_records
from enginecompare.prompts.grading import UNGRADED, Checker, checker_for, end_of_solution
from enginecompare.prompts.records import TextRecord
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.tasks import NoncePlace, Recall, Tasks
from enginecompare.sources.fetching import Fetched
from enginecompare.sources.patterns import matching

_COLOURS = ("amber", "black", "blue", "brown", "golden", "grey", "orange", "pink", "purple", "red", "white", "violet")
_THINGS = ("chest", "door", "drawer", "gate", "locker", "safe", "suitcase", "vault")
_FACT = "The code of the {} is {}."
_QUESTION = "Read this text, and then answer the question.\n\n{}\n\nWhat is the code of the {}? Give only the code."
_SENTENCE_START = re.compile(r"(?<=[.!?]\s)|(?<=\n)")


def _planted(context: str, facts: list[tuple[float, str]]) -> str:
    """Each fact goes before the sentence that begins nearest to its depth."""
    starts = [0, *(start.end() for start in _SENTENCE_START.finditer(context)), len(context)]
    text = context
    for depth, fact in sorted(facts, reverse=True):
        at = min(starts, key=lambda start: abs(start - depth * len(context)))
        text = f"{text[:at]} {fact}{text[at:]}" if at == len(context) else f"{text[:at]}{fact} {text[at:]}"
    return text


def _recall_prompt(
    recall: Recall, depth: float, number: int, context: Document, count: Callable[[Chat], int]
) -> tuple[Chat, int]:
    """With the code that it asks for."""
    generator = random.Random(f"{recall.seed}:{recall.length}:{depth}:{number}")
    things = generator.sample([" ".join(pair) for pair in product(_COLOURS, _THINGS)], recall.facts)
    codes = generator.sample(range(10_000, 100_000), recall.facts)
    depths = [depth, *(generator.random() for _ in things[1:])]
    facts = [(at, _FACT.format(thing, code)) for at, thing, code in zip(depths, things, codes, strict=True)]

    def chat(text: str) -> Chat:
        return Chat.of(_QUESTION.format(_planted(text, facts), things[0]))

    cut = cut_context(context, lambda text: count(chat(text)), recall.length, "A recall prompt")
    return chat(cut.text), codes[0]


_TEMPLATES = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_TEMPLATES.filters["json"] = json.dumps


@dataclass(frozen=True)
class TaskOrigin:
    """Which record a task is."""

    source: str | None
    file: str
    index: int
    id: JsonValue


@dataclass(frozen=True)
class Task:
    chat: Chat
    item: TaskOrigin
    checker: Checker
    later_turns: Sequence[str] = ()
    depth: float | None = None
    """Of the fact that a recall task asks for."""


class Counting(Protocol):
    def count(self, chat: Chat, place: NoncePlace = "start") -> int: ...

    def framed(self, chat: Chat, context: str) -> Chat: ...


def filler_of(template: str, name: str) -> Callable[..., str]:
    """A function that fills a template in one pass, so that braces in the values stay text."""

    def fill(**values: Any) -> str:
        try:
            return compiled.render(values)
        except TemplateError as error:
            raise InputError(f"Cannot fill {name}: {error}.") from error

    try:
        compiled = _TEMPLATES.from_string(template)
    except TemplateError as error:
        raise InputError(f"{name} is not a valid Jinja template: {error}.") from error
    return fill


@dataclass
class TaskSelector:
    bundle: Bundle
    tokenizer: Tokenizer
    locate: Callable[[str], Fetched]
    library: Library
    counting: Counting

    def select_all(self) -> dict[str, list[Task]]:
        selected: dict[str, list[Task]] = {}
        for name in self.bundle.protocol.used_tasks:
            spec = self.bundle.protocol.tasks[name]
            taken = [task.item for task in selected[spec.without]] if spec.without else []
            tasks = self._recalling(spec.recall) if spec.recall else self._from_records(spec, taken)
            fitting = (task for task in tasks if not spec.max_tokens or self._tokens(task) <= spec.max_tokens)
            selected[name] = list(islice(fitting, spec.skip, spec.take and spec.skip + spec.take))
            if len(selected[name]) < (spec.take or 1):
                problem = f"{len(selected[name])} records pass this selection, which needs {spec.take or 1}."
                raise self.bundle.error(("tasks", name), problem)
        return selected

    def _tokens(self, task: Task) -> int:
        """With template, nonce line and an empty context."""
        return self.counting.count(self.counting.framed(task.chat, ""))

    def _recalling(self, recall: Recall) -> Iterator[Task]:
        """The depths take turns, so that any first few tasks cover them all."""
        context = (
            self.library.joined(recall.context) if recall.context else filler_document(self.tokenizer, recall.length)
        )
        for index, (number, depth) in enumerate(product(range(recall.per_depth), recall.depths)):
            chat, code = _recall_prompt(recall, depth, number, context, lambda one: self.counting.count(one, "none"))
            checker = Checker(kind="contains", answer=str(code))
            yield Task(chat, TaskOrigin(None, "recall", index, index), checker, depth=depth)

    def _from_records(self, spec: Tasks, taken: list[TaskOrigin]) -> Iterator[Task]:
        for record in self._candidates(spec, taken):
            fields = record.fields | self._derived_fields(record, spec)
            if example := self._example(spec, record, fields):
                item = TaskOrigin(
                    spec.source, record.file, record.index, record.get(spec.id_field) if spec.id_field else record.index
                )
                yield Task(example.chat, item, self._checker(spec, record, fields, example), example.later_turns)

    def _candidates(self, spec: Tasks, taken: list[TaskOrigin]) -> Iterator[TextRecord]:
        if spec.source:
            files = list(matching_files(self.locate(spec.source), (spec.file,)))
        else:
            files = [(name, self.bundle.files[name]) for name in matching(self.bundle.files, [spec.file])]
        records = [record for name, data in files for record in prompt_records(name, data, spec.field, spec.split)]
        left_out = {(item.file, item.index) for item in taken}
        with expecting_layout(spec.file, "a file whose records can be filtered and sorted as the protocol says"):
            records = [
                record
                for record in records
                if all(str(record.get(name)) == str(value) for name, value in spec.where.items())
                and all(float(record.get(name)) >= least for name, least in spec.at_least.items())
                and (record.file, record.index) not in left_out
            ]
            if field := spec.order_by:
                key = _number_in if spec.order == "number" else lambda value: value
                records.sort(key=lambda record: key(record.get(field)), reverse=spec.order == "descending")
        if spec.seed is not None:
            # Blank ones take no place.
            records = [one for one in records if spec.wrapper or example_of(one, spec.field, is_graded=False)]
            random.Random(spec.seed).shuffle(records)
        for record in records if spec.take else tracked("Reading the prompts", records):
            if not spec.solution_field or is_answer(
                last_boxed(record.get(spec.solution_field)), str(record.get("answer"))
            ):
                yield record

    def _example(self, spec: Tasks, record: TextRecord, fields: Json) -> Example | None:
        if not spec.wrapper:
            return example_of(record, spec.field, spec.answer_field, is_graded=spec.has_answers)
        text = filler_of(self.bundle.text(spec.wrapper), f"{spec.wrapper} from {record.place}")(**fields)
        if not spec.has_answers:
            return Example(Chat.of(text.strip()))
        # The wrapper has put the question together. The rest of the record still says what is right.
        example = example_of(replace(record, fields=record.fields | {"text": text}), "text", spec.answer_field)
        return example and replace(
            example,
            chat=example.chat.with_message(example.chat.last_of_user, Message(role="user", content=text.strip())),
        )

    def _derived_fields(self, record: TextRecord, spec: Tasks) -> Json:
        if spec.check == "code":
            project = str(PurePosixPath(record.file).parent)
            packages = {name.partition("/")[0] for name in self.bundle.under(f"{project}/reference") if "/" in name}
            if len(packages) != 1 or not self.bundle.under(f"{project}/tests"):
                raise InputError(f"The code task {project} needs tests/, and reference/ with one package in it.")
            return {"project": project, "package": packages.pop()}
        if spec.check != "json":
            return {}
        schema = record.get("schema")
        if isinstance(schema, str):
            schema = parse_json(filler_of(schema, f"the schema of {record.place}")(**record.fields), record.place)
        if "cap" not in record.fields:
            return {"schema": schema, "n": int(record.get("n"))}
        per_record = 2 + self.tokenizer.count(json.dumps(parse_json(record.get("example"), record.place)))
        return {"schema": schema, "n": 10 * max(1, round(record.get("cap") * record.get("fraction") / per_record / 10))}

    def _checker(self, spec: Tasks, record: TextRecord, fields: Json, example: Example) -> Checker:
        match spec.check:
            case "math":
                return Checker(kind="math", answer=end_of_solution(str(record.get(spec.answer_field or "answer"))))
            case "json":
                if not isinstance(fields["schema"], dict):
                    raise InputError(f"{record.place}: the field 'schema' should hold a JSON Schema.")
                return Checker(kind="json", n=fields["n"], json_schema=fields["schema"])
            case "code":
                tests = self.bundle.under(f"{fields['project']}/tests")
                hashes = {name: sha256_bytes(data) for name, data in tests.items()}
                return Checker(kind="code", project=fields["project"], package=fields["package"], tests_sha256=hashes)
            case "prose":
                return Checker(kind="prose", required_words=int(record.get("length")))
        return checker_for(example, spec.check, spec.first_choice, record.place) if spec.check else UNGRADED


def _number_in(value: Any) -> Any:
    return int(re.findall(r"\d+", str(value))[-1])
