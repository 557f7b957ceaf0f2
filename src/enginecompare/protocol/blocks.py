"""Blocks T and L in a protocol: tasks, the grid and the stages."""

from typing import Any, Literal

from pydantic import Field, model_validator

from enginecompare.protocol.fields import Count, Name, Record, Scalar, Seed

MAX_STREAMS = 4096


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
    """Of the check that nonces keep the token count."""
    frame: str = "stage0/wrappers/context.jinja"
    """The template that puts a context before a Block T task."""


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


class Content(Record):
    """One kind of request."""

    tasks: tuple[Name, ...] = Field(min_length=1)
    """Selections whose tasks, in order, are prompts 0, 1, ..."""
    context: Name | None = None
    """Block T: the document whose start fills the prompt to its length. Default: seeded filler words."""
    lengths: tuple[Count, ...] = ()
    """Block T: the lengths of this content, where it has fewer than the grid."""


class Cells(Record):
    """A part of the grid. A key that is left out means all."""

    arms: tuple[Name, ...] = ()
    """Arms."""
    lengths: tuple[Count, ...] = ()
    """Prompt lengths."""
    contents: tuple[Name, ...] = ()
    """Contents."""
    levels: tuple[Count, ...] = ()
    """Numbers of streams."""

    def covers(self, arm: str, length: int, content: str, level: int) -> bool:
        chosen = (self.arms, arm), (self.lengths, length), (self.contents, content), (self.levels, level)
        return all(not values or value in values for values, value in chosen)


class Skip(Cells):
    """Cells that are declared as not measured."""

    reason: str
    """Shown wherever the cells would be."""


class Drift(Cells):
    """Cells that are measured again after all arms, for the noise band. A key that is left out means all."""

    replicates: Count = 2
    """How many of the replicates are repeated."""


class Warmup(Record):
    """One unmeasured batch before the grid."""

    length: Count
    """Prompt length."""
    content: Name
    """Content."""
    level: Count = 1
    """Number of streams."""
    seed: Seed = 739_000_000
    """Of the first stream."""


class CachedCell(Record):
    """One prompt sent several times with one nonce, after the grid. The first send is the primer."""

    length: Count
    """Prompt length."""
    content: Name
    """Content."""
    requests: int = Field(4, ge=2, le=100)
    """Sends, with the primer."""
    seed: Seed = 738_000_000
    """Of the first send."""


class CacheProbe(Record):
    """Raw completions of one text, sent repeatedly, to find from what length the prefix cache works."""

    arms: tuple[Name, ...] = Field(min_length=1)
    """Arms that serve `/v1/completions`."""
    document: Name
    """The text. Each length starts at another place in it."""
    lengths: tuple[Count, ...] = Field(min_length=1)
    """In tokens."""
    sends: int = Field(3, ge=2, le=100)
    """Of each length."""
    max_tokens: Count = 16
    """Of each reply."""


class BlockT(Record):
    """Throughput."""

    arms: tuple[Name, ...] = Field(min_length=1)
    """In the order of measurement."""
    lengths: tuple[Count, ...] = Field(min_length=1, max_length=8)
    """Prompt lengths in tokens, counting everything that the engine sees."""
    contents: dict[Name, Content] = Field(min_length=1, max_length=10)
    """Kinds of request."""
    levels: tuple[Count, ...] = Field(min_length=1, max_length=10)
    """Numbers of streams released together. Level 1 sends each of the content's prompts in turn."""
    replicates: int = Field(3, ge=1, le=100)
    """Passes over the grid."""
    max_tokens: Count
    """Of each reply."""
    seed: Seed = 730_000_000
    """A request's seed is this + 10^7 replicate + 10^6 length + 10^5 content + 10^4 level (as indexes) + stream."""
    extra_body: dict[str, Any] = {}
    """More fields for every request, such as a `logit_bias` that forces the length."""
    skips: tuple[Skip, ...] = ()
    """Declared skips."""
    warmup: Warmup | None = None
    """The warm-up."""
    cached: CachedCell | None = None
    """The cached cell."""
    drift: Drift | None = None
    """The drift repeat."""
    cache_probe: CacheProbe | None = None
    """The prefix-cache probe."""

    @model_validator(mode="after")
    def _sendable(self) -> "BlockT":
        if max(self.levels) > MAX_STREAMS:
            raise ValueError(f"a level may be at most {MAX_STREAMS}")
        return self

    def lengths_of(self, content: str) -> tuple[int, ...]:
        return self.contents[content].lengths or self.lengths


Gate = Literal["errors", "log", "memory"]


class Stage(Record):
    """One stage of Block L."""

    cap: Count
    """`max_tokens` of each request."""
    workers: int = Field(1, ge=1, le=MAX_STREAMS)
    """Requests in flight."""
    replicates: int = Field(1, ge=1, le=100)
    """Requests for each prompt."""
    first_replicate: int = Field(0, ge=0, le=899)
    """The number of the first replicate, which goes into its seed."""
    prompts: Count | None = None
    """Use only the first few prompts of each content."""
    arms: tuple[Name, ...] = ()
    """Only these arms run the stage. Default: all."""
    gates: tuple[Gate, ...] = ("errors", "log", "memory")
    """What stops later stages: a failed request, an error in the engine's log, GPU memory that ran out."""


class Analysis(Record):
    """Window sizes for the analysis of a reply, in tokens."""

    ngram: Count = 50
    """Length of a repeated run in the study's loop detector."""
    window: Count = 4096
    """Its window."""
    min_loop: Count = 64
    """The shortest repetition that counts as a loop."""
    rate_bucket: Count = 2048
    """Decode rate is given for each bucket of this many tokens."""


class BlockL(Record):
    """Long output."""

    arms: tuple[Name, ...] = Field(min_length=1)
    """In the order of measurement."""
    contents: dict[Name, Content] = Field(min_length=1, max_length=10)
    """Kinds of request."""
    stages: dict[Name, Stage] = Field(min_length=1)
    """In the order in which they run."""
    seed: Seed = 740_000_000
    """A request's seed is this + 10^6 stage + 10^5 content (as indexes) + 1,000 prompt + replicate."""
    extra_body: dict[str, Any] = {}
    """More fields for every request."""
    analysis: Analysis = Analysis()
    """Window sizes."""
    sandbox_image: Name | None = None
    """An image with Python 3.10 or later, in which reply code runs where bubblewrap does not work."""
