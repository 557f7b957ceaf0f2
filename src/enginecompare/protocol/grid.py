"""Block T in a protocol: its grid."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from enginecompare.protocol.fields import Count, Name, Record, Seed, false_is_none
from enginecompare.protocol.part import Load, Names, Needs, Part, unknown_names
from enginecompare.protocol.tasks import MAX_STREAMS, PROMPT_ROOM_TOKENS, Content, content_problems, tasks_of
from enginecompare.protocol.toml_file import Key, Problem

MAX_REPLICATES = 100
MAX_ARRIVALS = 50_000
OWN_LENGTH = 0


class Cells(Record):
    """A part of the grid. A key that is left out means all."""

    arms: tuple[Name, ...] = ()
    """Only cells of these arms are meant."""
    lengths: tuple[Count, ...] = ()
    """Only cells with these prompt lengths are meant."""
    contents: tuple[Name, ...] = ()
    """Only cells with these contents are meant."""
    levels: tuple[Count, ...] = ()
    """Only cells with these numbers of streams are meant."""

    def covers(self, arm: str, length: int, content: str, level: int) -> bool:
        chosen = (self.arms, arm), (self.lengths, length), (self.contents, content), (self.levels, level)
        return all(not values or value in values for values, value in chosen)


class Skip(Cells):
    """Cells that are declared as not measured."""

    reason: str
    """This is shown wherever the cells would be."""


class Drift(Cells):
    """Cells that are measured again after all arms, for the noise band. A key that is left out means all."""

    replicates: Count = 2
    """How many of the replicates are repeated."""
    at_once: tuple[Name, ...] = ()
    """These arms repeat the cells right after their own grid, in the same launch, whether or not they are in `arms`."""
    seed: Seed | None = None
    """The repeat uses this seed in place of the grid's."""
    least_band: float = Field(0, ge=0, lt=1)
    """The noise band is at least this share, however little the repeats drift."""


class Warmup(Record):
    """One unmeasured batch before the grid."""

    length: Count = OWN_LENGTH
    """The prompt has this length. Give it only if the grid has lengths."""
    content: Name
    """The prompt is taken from this content."""
    level: Count = 1
    """This many streams are sent together."""
    seed: Seed = 739_000_000
    """The first stream's seed. Each further stream adds 1."""


class CachedCell(Record):
    """One prompt sent several times with one nonce, after the grid. The first send is the primer."""

    length: Count = OWN_LENGTH
    """The prompt has this length. Give it only if the grid has lengths."""
    content: Name
    """The prompt is taken from this content."""
    requests: int = Field(4, ge=2, le=100)
    """The prompt is sent this many times, counting the primer."""
    seed: Seed = 738_000_000
    """The first send's seed. Each further send adds 1."""


class CacheProbe(Record):
    """Raw completions of one text, sent repeatedly, to find from what length the prefix cache works."""

    arms: tuple[Name, ...] = Field(min_length=1)
    """These arms are probed. They must serve `/v1/completions`."""
    document: Name
    """The prompts are cut from this document. Each length starts at another place in it."""
    lengths: tuple[Count, ...] = Field(min_length=1)
    """Prompts of these numbers of tokens are tried."""
    sends: int = Field(3, ge=2, le=100)
    """How often the prompt of each length is sent."""
    max_tokens: Count = 16
    """The most tokens that a reply may have."""


class Rounds(Record):
    """Arms take turns in shuffled order and are launched afresh each round, until every verdict is decided."""

    cap: int = Field(32, ge=4, le=MAX_REPLICATES)
    """There are at most this many rounds. The cap sets the level of each look, so changing it makes measured rounds
    stale."""
    side_by_side: bool = False
    """Whether all arms stay launched during a round, and take turns at each cell. Say so only if that changes nothing
    for them: no smaller KV cache, and no idle server that spins. Arms that are all given by URL always do."""
    most_passes: int = Field(8, ge=1, le=MAX_REPLICATES)
    """A round repeats the grid up to this often, until measuring takes about as long as launching."""


class SustainedLoad(Record):
    """Requests that arrive at random times, whether or not earlier ones have been answered. It needs `rounds`."""

    rates: tuple[Annotated[float, Field(ge=0.001)], ...] = Field(min_length=1, max_length=10)
    """Requests arrive at each of these mean rates a second, once in every round."""
    length: Count = OWN_LENGTH
    """The prompts have this length. Give it only if the grid has lengths."""
    content: Name
    """The prompts are taken from this content."""
    seconds: float = Field(20, gt=0)
    """How long requests keep arriving at each rate. A queue starts empty, so allow many times the limit."""
    ttft_limit_s: float | None = Field(None, gt=0)
    """A request is within the limits if its first token comes at most this long after it was due."""
    token_limit_s: float | None = Field(None, gt=0)
    """It must also take at most this long for each later token, on average."""
    streams: int = Field(8, ge=1, le=MAX_STREAMS)
    """A launched server is sized for this many requests at once. The client has no such limit."""
    seed: Seed = 600_000_000
    """This seeds the times. A request's seed is this + 10^6 round + 10^5 rate (as an index) + its number."""

    @model_validator(mode="after")
    def _measurable(self) -> "SustainedLoad":
        if self.ttft_limit_s is None and self.token_limit_s is None:
            raise ValueError("give `ttft_limit_s`, `token_limit_s` or both")
        if max(self.rates) * self.seconds > MAX_ARRIVALS:
            raise ValueError(f"a rate times `seconds` may be at most {MAX_ARRIVALS:,} requests")
        return self


class BlockT(Part):
    """Throughput."""

    lengths: tuple[Count, ...] = Field((OWN_LENGTH,), min_length=1, max_length=8)
    """Prompts are filled up to each of these numbers of tokens, counting everything that the engine sees. Default:
    each prompt is sent at its own length, which records write as 0."""
    contents: dict[Name, Content] = Field(min_length=1, max_length=10)
    """Each content is one kind of request."""
    levels: tuple[Count, ...] = Field(min_length=1, max_length=10)
    """Each level is a number of streams that are released together. Level 1 sends each of the content's prompts in
    turn."""
    replicates: int = Field(3, ge=1, le=MAX_REPLICATES)
    """Without rounds, each arm is sent the grid this many times."""
    rounds: Annotated[Rounds | None, BeforeValidator(false_is_none, json_schema_input_type=Rounds | Literal[False])] = (
        None
    )
    """The arms take turns in rounds. That is the default, unless `replicates` or `drift` is given. With `false` they
    are measured one after another, as in the published study, and speeds are decided only with a `drift` repeat."""
    sustained: SustainedLoad | None = None
    """Each round also sends requests at random times."""
    max_tokens: Count
    """The most tokens that a reply may have."""
    seed: Seed = 730_000_000
    """A request's seed is this + 10^7 replicate + 10^6 length + 10^5 content + 10^4 level (as indexes) + stream."""
    extra_body: dict[str, Any] = {}
    """These fields are added to every request, such as a `logit_bias` that forces the length."""
    launch: Literal["serve", "capture"] = "serve"
    """With `capture`, every arm is timed as it is launched for Block Q. Such speeds are not those of serving."""
    skips: tuple[Skip, ...] = ()
    """These cells are left out, each with a reason."""
    warmup: Annotated[Warmup | None, BeforeValidator(false_is_none, json_schema_input_type=Warmup | Literal[False])] = (
        None
    )
    """One batch is sent before the grid, and is not measured. By default it is one request of the first cell, and
    `false` leaves it out."""
    cached: CachedCell | None = None
    """One prompt is sent several times after the grid, to time cache hits."""
    drift: Drift | None = None
    """Some cells are measured again after all arms, to show how far the machine drifts."""
    cache_probe: CacheProbe | None = None
    """A probe finds the length from which the prefix cache works."""

    @model_validator(mode="after")
    def _sendable(self) -> "BlockT":
        if max(self.levels) > MAX_STREAMS:
            raise ValueError(f"a level may be at most {MAX_STREAMS}")
        return self

    def lengths_of(self, content: str) -> tuple[int, ...]:
        return self.contents[content].lengths or self.lengths

    @property
    def needs(self) -> Needs:
        documents = [content.context for content in self.contents.values() if content.context]
        if self.cache_probe:
            documents.append(self.cache_probe.document)
        return Needs(documents=documents, tasks=tasks_of(self.contents), frames_tasks=True)

    def load(self, arm: str) -> Load:
        probed = self.cache_probe.lengths if self.cache_probe else ()
        # Without a tokenizer, a length is only an estimate.
        tokens = max((*self.lengths, *probed)) + self.max_tokens + PROMPT_ROOM_TOKENS // 4
        streams = max(*self.levels, self.sustained.streams if self.sustained else 1)
        return Load(tokens, streams, reply_tokens=self.max_tokens if OWN_LENGTH in self.lengths else 0)

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        yield from unknown_names(("block_t", "arms"), "arm", self.arms, names.arms)
        yield from content_problems("block_t", self.contents, names)
        yield from unknown_names(("block_t", "lengths"), "length", self.lengths, self.lengths)
        yield from unknown_names(("block_t", "levels"), "level", self.levels, self.levels)
        for key, content in self.contents.items():
            yield from unknown_names(("block_t", "contents", key, "lengths"), "length", content.lengths, self.lengths)
            if content.nonce == "none":
                yield ("block_t", "contents", key, "nonce"), "Without a nonce, Block T would time the server's cache."
            if content.context and OWN_LENGTH in self.lengths:
                yield (
                    ("block_t", "contents", key, "context"),
                    "A context fills a prompt up to a length: give `lengths`.",
                )
        selections: dict[Key, Cells] = {("block_t", "skips", index): skip for index, skip in enumerate(self.skips)}
        if self.drift:
            selections["block_t", "drift"] = self.drift
            yield from unknown_names(("block_t", "drift", "at_once"), "arm", self.drift.at_once, self.arms)
        for place, cells in selections.items():
            for axis in ("arms", "lengths", "contents", "levels"):
                yield from unknown_names((*place, axis), axis[:-1], getattr(cells, axis), getattr(self, axis))
        if self.rounds and self.drift:
            yield ("block_t", "drift"), "Rounds need no drift repeat: leave out `drift` or `rounds`."
        if self.rounds and "replicates" in self.model_fields_set:
            yield ("block_t", "replicates"), "Rounds take the place of replicates: leave out `replicates` or `rounds`."
        if sustained := self.sustained:
            names_of_rates = [f"{rate:g}" for rate in sustained.rates]
            yield from unknown_names(("block_t", "sustained", "rates"), "rate", names_of_rates, names_of_rates)
            if not self.rounds:
                yield ("block_t", "sustained"), "Sustained load is sent in rounds: add `rounds = {}`."
        for key, cell in (("warmup", self.warmup), ("cached", self.cached), ("sustained", self.sustained)):
            if cell:
                yield from unknown_names(("block_t", key, "content"), "content", [cell.content], self.contents)
            if cell and cell.length == OWN_LENGTH and OWN_LENGTH not in self.lengths:
                yield ("block_t", key), "Give it a `length`, one of the grid's."
            elif cell and cell.content in self.contents:
                lengths = self.lengths_of(cell.content)
                yield from unknown_names(("block_t", key, "length"), "length", [cell.length], lengths)
        if probe := self.cache_probe:
            place = "block_t", "cache_probe"
            yield from unknown_names((*place, "arms"), "arm", probe.arms, self.arms)
            yield from unknown_names((*place, "document"), "document", [probe.document], names.documents)
            if not names.has_tokenizer:
                yield place, "The probe is cut with the model's tokenizer: set `tokenizer`."
