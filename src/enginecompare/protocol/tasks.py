"""What is sent to a server: tasks, what they are wrapped in, and how replies are sampled."""

from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import Field

from enginecompare.base.text import MAX_COUNT
from enginecompare.protocol.fields import Count, Name, Record, Scalar, Seed
from enginecompare.protocol.part import Names, unknown_names
from enginecompare.protocol.toml_file import Problem

MAX_STREAMS = 4096
# Room for a prompt whose length is not declared.
PROMPT_ROOM_TOKENS = 2048


NoncePlace = Literal["start", "last-message", "none"]


class Tasks(Record):
    """A selection of records, each of which becomes one task. The keys apply in the order listed."""

    source: Name | None = None
    """Where `file` is. Without it, `file` is material of the protocol, frozen with it."""
    file: str = "**"
    """JSON Lines, JSON, CSV, Parquet or TOML records; or text files, one task each. May be a pattern."""
    field: str | None = None
    """The field that holds the task, where there is no wrapper. Found by its name if left out."""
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
    """Pass over this many."""
    take: Count | None = None
    """Take this many. Default: all."""
    check: Literal["prose", "math", "json", "code"] | None = None
    """How a Block L reply is judged; the record supplies what the checker needs."""
    expect: tuple[int | str, ...] = ()
    """The ids that should come out. A difference is reported."""


class Prompts(Record):
    """What every prompt is wrapped in."""

    nonce_line: str = Field("{nonce}.", pattern=r"\{nonce\}")
    """The first line of every request."""
    nonce_seed: Seed = 261006
    """Seeds the trial nonces with which the build checks that a nonce keeps a prompt's token count."""
    frame: str = "stage0/wrappers/context.jinja"
    """The template that puts a context before a task."""
    longest: int = Field(PROMPT_ROOM_TOKENS, ge=PROMPT_ROOM_TOKENS, le=MAX_COUNT)
    """The servers that ec starts are sized for prompts of this many tokens, where no length is declared."""


class Sampling(Record):
    """Sent with every request of Blocks T and L."""

    temperature: float = Field(1.0, ge=0)
    """Sampling temperature."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Nucleus size."""
    thinking: bool | None = None
    """Sent as `chat_template_kwargs.enable_thinking`, if given."""
    idle_timeout_s: float = Field(1800, gt=0)
    """A request fails after this long without an event."""
    as_in_study: bool | None = None
    """Keep the study's formula for decode rates, and leave a server's own samplers on. Default: only in the built-in
    protocols that repeat the study, and those that extend them."""


class Content(Record):
    """One kind of request."""

    tasks: tuple[Name, ...] = Field(min_length=1)
    """Selections whose tasks, in order, are prompts 0, 1, ..."""
    context: Name | None = None
    """Block T: the document whose start fills the prompt to its length. Default: seeded filler words."""
    lengths: tuple[Count, ...] = ()
    """Block T: the lengths of this content, where it has fewer than the grid."""


def tasks_of(contents: Mapping[str, Content]) -> list[str]:
    return [name for content in contents.values() for name in content.tasks]


def content_problems(section: str, contents: Mapping[str, Content], names: Names) -> Iterator[Problem]:
    for name, content in contents.items():
        key = section, "contents", name
        yield from unknown_names((*key, "tasks"), "task selection", content.tasks, names.tasks)
        yield from unknown_names((*key, "context"), "document", [content.context], names.documents)
