"""Selecting records and wrapping them as tasks."""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import Field, JsonValue

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout, parse_json
from enginecompare.base.stored import Stored
from enginecompare.prompts.answers.boxes import is_answer, last_boxed
from enginecompare.prompts.documents import matching_files
from enginecompare.prompts.records import TextRecord, read_records
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.tasks import Tasks
from enginecompare.sources.fetching import Fetched
from enginecompare.sources.patterns import matching

_TEMPLATES = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_TEMPLATES.filters["json"] = json.dumps


class Checker(Stored):
    """How a reply to a task is judged. Each kind sets its own fields."""

    kind: str
    answer: str = ""
    n: int = 0
    json_schema: Json = Field(default_factory=dict, alias="schema")
    project: str = ""
    package: str = ""
    tests_sha256: dict[str, str] = {}
    required_words: int | None = None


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
    prompt_tokens: Callable[[Chat], int]
    """Of a task with template, nonce line and an empty context."""

    def select_all(self) -> dict[str, list[Task]]:
        selected: dict[str, list[Task]] = {}
        for name in self.bundle.protocol.used_tasks:
            spec = self.bundle.protocol.tasks[name]
            taken = [task.item for task in selected[spec.without]] if spec.without else []
            tasks = (self._task(spec, record) for record in self._candidates(spec, taken))
            fitting = (
                task for task in tasks if not spec.max_tokens or self.prompt_tokens(task.chat) <= spec.max_tokens
            )
            selected[name] = list(islice(fitting, spec.skip, spec.take and spec.skip + spec.take))
            if len(selected[name]) < (spec.take or 1):
                problem = f"{len(selected[name])} records pass this selection, which needs {spec.take or 1}."
                raise self.bundle.error(("tasks", name), problem)
        return selected

    def _candidates(self, spec: Tasks, taken: list[TaskOrigin]) -> Iterator[TextRecord]:
        if spec.source:
            files = list(matching_files(self.locate(spec.source), (spec.file,)))
        else:
            files = [(name, self.bundle.files[name]) for name in matching(self.bundle.files, [spec.file])]
        records = [record for name, data in files for record in read_records(name, data, spec.field)]
        left_out = {(item.file, item.index) for item in taken}
        with expecting_layout(spec.file, "a file whose records can be filtered and sorted as the protocol says"):
            records = [
                record
                for record in records
                if all(str(record.get(name)) == str(value) for name, value in spec.where.items())
                and all(float(record.get(name)) >= least for name, least in spec.at_least.items())
                and (record.file, record.index) not in left_out
                and (spec.wrapper or record.text(spec.field).strip())
            ]
            if field := spec.order_by:
                key = _number_in if spec.order == "number" else lambda value: value
                records.sort(key=lambda record: key(record.get(field)), reverse=spec.order == "descending")
        if spec.seed is not None:
            random.Random(spec.seed).shuffle(records)
        for record in records:
            if not spec.solution_field or is_answer(
                last_boxed(record.get(spec.solution_field)), str(record.get("answer"))
            ):
                yield record

    def _task(self, spec: Tasks, record: TextRecord) -> Task:
        fields = record.fields | self._derived_fields(record, spec)
        if spec.wrapper:
            text = filler_of(self.bundle.text(spec.wrapper), f"{spec.wrapper} from {record.place}")(**fields)
        else:
            text = record.text(spec.field)
        identity = record.get(spec.id_field) if spec.id_field else record.index
        item = TaskOrigin(spec.source, record.file, record.index, identity)
        return Task(Chat.of(text.strip()), item, self._checker(spec, record, fields))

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

    def _checker(self, spec: Tasks, record: TextRecord, fields: Json) -> Checker:
        match spec.check:
            case "math":
                return Checker(kind="math", answer=str(record.get("answer")))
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
        return Checker(kind="prose", required_words=None)


def _number_in(value: Any) -> Any:
    return int(re.findall(r"\d+", str(value))[-1])
