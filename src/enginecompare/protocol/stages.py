"""Block L in a protocol: its stages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from enginecompare.protocol.fields import Count, Name, Record, Seed
from enginecompare.protocol.part import Load, Names, Needs, Part, unknown_names
from enginecompare.protocol.tasks import MAX_STREAMS, Content, content_problems, tasks_of
from enginecompare.protocol.toml_file import Problem

StopCondition = Literal["errors", "log", "memory", "host"]


class Stage(Record):
    """One stage of Block L."""

    cap: Count
    """A reply may have at most this many tokens."""
    workers: int = Field(1, ge=1, le=MAX_STREAMS)
    """This many requests are in flight at once."""
    replicates: int = Field(1, ge=1, le=100)
    """Each prompt is sent this many times."""
    first_replicate: int = Field(0, ge=0, le=899)
    """The number of the first replicate, which goes into its seed."""
    prompts: Count | None = None
    """Only the first so many prompts of each content are sent."""
    arms: tuple[Name, ...] = ()
    """Only these arms run the stage. By default all do."""
    gates: tuple[StopCondition, ...] = ("errors", "log", "memory")
    """These stop the later stages. `errors` is a failed request, `log` an error in the engine's log, and `memory` GPU
    memory that ran out. `host` is less host memory than `min_host_memory_gib`, and also stops the stage itself. If
    every prompt has an answer, the default leaves out `errors`, since a refused prompt is then a result."""


class AnalysisSizes(Record):
    """Window sizes for the analysis of a reply, in tokens."""

    ngram: Count = 50
    """The published study's loop detector looks for repeated runs of this length."""
    window: Count = 4096
    """That detector takes the share of repeated runs over a stretch of this length."""
    min_loop: Count = 64
    """A repetition counts as a loop from this length on."""
    rate_bucket: Count = 2048
    """Decode rate is given for each bucket of this many tokens."""


class BlockL(Part):
    """Long output."""

    contents: dict[Name, Content] = Field(min_length=1, max_length=10)
    """Each content is one kind of request."""
    stages: dict[Name, Stage] = Field(min_length=1)
    """The stages run in this order."""
    seed: Seed = 740_000_000
    """A request's seed is this + 10^6 stage + 10^5 content (as indexes) + 1,000 prompt + replicate."""
    greedy: bool = False
    """Send temperature 0, whatever `[sampling]` says. Graded answers then change only where the arms differ, so it is
    the default if every prompt has an answer."""
    extra_body: dict[str, Any] = {}
    """These fields are added to every request."""
    min_host_memory_gib: float = Field(10, gt=0)
    """The gate `host` closes if less memory than this is available."""
    idle_timeout_s: dict[Name, Annotated[float, Field(gt=0)]] = {}
    """An arm that is named here has this time limit in place of the one in `[sampling]`."""
    analysis: AnalysisSizes = AnalysisSizes()
    """Replies are analysed with these sizes. If the table is left out, they shrink to fit the first stage's cap."""
    sandbox_image: Name | None = None
    """Where bubblewrap does not work, reply code runs in this image. It needs Python 3.10 or later."""

    @property
    def needs(self) -> Needs:
        return Needs(tasks=tasks_of(self.contents), other_sources=[self.sandbox_image] if self.sandbox_image else [])

    def load(self, arm: str) -> Load:
        stages = self.stages.values()
        return Load(streams=max(stage.workers for stage in stages), reply_tokens=max(stage.cap for stage in stages))

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        yield from unknown_names(("block_l", "arms"), "arm", self.arms, names.arms)
        yield from unknown_names(("block_l", "idle_timeout_s"), "arm", self.idle_timeout_s, self.arms)
        yield from content_problems("block_l", self.contents, names)
        yield from unknown_names(("block_l", "sandbox_image"), "image", [self.sandbox_image], names.images)
        for key, stage in self.stages.items():
            yield from unknown_names(("block_l", "stages", key, "arms"), "arm", stage.arms, self.arms)
        for key, content in self.contents.items():
            if content.context or content.lengths:
                yield ("block_l", "contents", key), "Block L prompts have neither a context nor lengths."
