"""What is sent to a server: tasks, what they are wrapped in, and how replies are sampled."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, get_args

from pydantic import Field, model_validator

from enginecompare.base.text import MAX_COUNT
from enginecompare.protocol.fields import Count, Name, Record, Scalar, Seed
from enginecompare.protocol.part import Names, unknown_names
from enginecompare.protocol.toml_file import Problem

MAX_STREAMS = 4096
# Room for a prompt whose length is not declared.
PROMPT_ROOM_TOKENS = 2048


NoncePlace = Literal["start", "last-message", "none"]
Split = Literal["lines", "paragraphs"]
AnswerCheck = Literal["auto", "exact", "contains", "pattern", "number", "choice", "tools"]


class Recall(Record):
    """Tasks that are made up: facts are planted in a context, and one of them is asked for."""

    length: Count
    """Each prompt has this many tokens."""
    depths: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field((0, 0.25, 0.5, 0.75, 1), min_length=1)
    """Where the fact that is asked for stands, from 0 at the start of the context to 1 at its end."""
    per_depth: int = Field(4, ge=1, le=1000)
    """How many tasks there are for each depth."""
    facts: int = Field(4, ge=1, le=64)
    """How many facts each context holds. The others stand at random depths."""
    context: Name | None = None
    """The document that the context is cut from. Default: seeded filler words."""
    seed: Seed = 0
    """This seeds the facts and their places."""


class Tasks(Record):
    """A selection of records, each of which becomes one task. The keys apply in the order listed."""

    source: Name | None = None
    """`file` lies in this source. Without one, `file` is material of the protocol, and is frozen with it."""
    file: str = "**"
    """The records are read from this file or pattern. It may be JSON Lines, JSON, CSV, Parquet, TOML or text, and may
    be compressed."""
    recall: Recall | None = None
    """The tasks are made-up facts to recall, in place of records from a file."""
    split: Split | None = None
    """A text file gives a task for each of these. By default the whole file is one task."""
    field: str | None = None
    """The field that holds the question or the messages, where there is no wrapper. Found by its name if left out."""
    wrapper: str | None = None
    """A Jinja template, among the protocol's material, that is filled with the record's fields."""
    id_field: str | None = None
    """The field that names a record. Default: its index in the file."""
    where: dict[str, Scalar] = {}
    """Keep records whose fields have these values."""
    at_least: dict[str, float] = {}
    """Keep records whose fields reach these values."""
    without: Name | None = None
    """Leave out what this earlier selection took."""
    order_by: str | None = None
    """Sort by this field; ties keep the file's order."""
    order: Literal["ascending", "descending", "number"] = "ascending"
    """`number` sorts by the number inside the field."""
    seed: Seed | None = None
    """Shuffle with this seed."""
    max_tokens: Count | None = None
    """Keep tasks that fit in this many tokens with template, nonce and an empty context."""
    solution_field: str | None = None
    """Keep records whose own solution, in this field, passes the maths checker."""
    skip: int = Field(0, ge=0)
    """The first so many records are passed over."""
    take: Count | None = None
    """This many records are taken. By default all are."""
    check: Literal["prose", "math", "json", "code", AnswerCheck] | None = None
    """How a Block L reply is judged; the record supplies what the checker needs. With `auto`, each record's answer
    decides, and one without an answer is not graded."""
    answer_field: str | None = None
    """The field that holds the right answer. Found by its name if left out."""
    first_choice: Literal[0, 1] = 0
    """The number of the first choice, where an answer is a choice's number."""
    expect: tuple[int | str, ...] = ()
    """The ids that should come out. A difference is reported."""

    @model_validator(mode="after")
    def _one_origin(self) -> "Tasks":
        if self.recall and (others := sorted(self.model_fields_set - {"recall", "skip", "take"})):
            raise ValueError(f"recall tasks are made up, so {', '.join(others)} does not apply")
        return self

    @property
    def has_answers(self) -> bool:
        """Whether its replies are graded as short answers."""
        return self.recall is not None or self.check in get_args(AnswerCheck)


class Prompts(Record):
    """What every prompt is wrapped in."""

    nonce_line: str = Field("{nonce}.", pattern=r"\{nonce\}")
    """The line that opens a request's prompt, so that no cache has seen it. A content's `nonce` says where it goes."""
    nonce_seed: Seed = 261006
    """This seeds the trial nonces with which the build checks that a nonce keeps a prompt's token count."""
    frame: str = "stage0/wrappers/context.jinja"
    """The template that puts a context before a task."""
    longest: int = Field(PROMPT_ROOM_TOKENS, ge=PROMPT_ROOM_TOKENS, le=MAX_COUNT)
    """The servers that ec starts are sized for prompts of this many tokens, where no length is declared."""


class Sampling(Record):
    """Sent with every request of Blocks T and L."""

    temperature: float = Field(1.0, ge=0)
    """Replies are sampled at this temperature."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Replies are sampled from the likeliest tokens that hold this much probability."""
    thinking: bool | None = None
    """If given, this is sent as `chat_template_kwargs.enable_thinking`."""
    idle_timeout_s: float = Field(1800, gt=0)
    """A request fails after this long without an event."""
    as_in_study: bool | None = None
    """This keeps the published study's formula for decode rates, and leaves a server's own samplers on. By default it
    holds only in the built-in protocols that repeat the published study, and in those that extend them."""


class Content(Record):
    """One kind of request."""

    tasks: tuple[Name, ...] = Field(min_length=1)
    """The tasks of these selections are the prompts, in order."""
    context: Name | None = None
    """In Block T, the start of this document fills the prompt to its length. By default seeded filler words do."""
    lengths: tuple[Count, ...] = ()
    """In Block T, the content is sent only at these of the grid's lengths."""
    nonce: NoncePlace | None = None
    """Where the nonce goes: at the `start` of the first message, or of the user's `last-message`, which keeps a shared
    prefix cacheable. Block L may have `none`. Default: `start`, but `none` for Block L's short answers."""


def tasks_of(contents: Mapping[str, Content]) -> list[str]:
    return [name for content in contents.values() for name in content.tasks]


def content_problems(section: str, contents: Mapping[str, Content], names: Names) -> Iterator[Problem]:
    for name, content in contents.items():
        key = section, "contents", name
        yield from unknown_names((*key, "tasks"), "task selection", content.tasks, names.tasks)
        yield from unknown_names((*key, "context"), "document", [content.context], names.documents)
