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
    gates: tuple[StopCondition, ...] = ("errors", "log", "memory")
    """What stops later stages: a failed request, an error in the engine's log, GPU memory that ran out; and with
    `host`, less host memory than `min_host_memory_gib`, which also stops the stage itself."""


class AnalysisSizes(Record):
    """Window sizes for the analysis of a reply, in tokens."""

    ngram: Count = 50
    """Length of a repeated run in the study's loop detector."""
    window: Count = 4096
    """The stretch over which that detector takes the share of repeated runs."""
    min_loop: Count = 64
    """The shortest repetition that counts as a loop."""
    rate_bucket: Count = 2048
    """Decode rate is given for each bucket of this many tokens."""


class BlockL(Part):
    """Long output."""

    contents: dict[Name, Content] = Field(min_length=1, max_length=10)
    """Kinds of request."""
    stages: dict[Name, Stage] = Field(min_length=1)
    """In the order in which they run."""
    seed: Seed = 740_000_000
    """A request's seed is this + 10^6 stage + 10^5 content (as indexes) + 1,000 prompt + replicate."""
    greedy: bool = False
    """Send temperature 0, whatever `[sampling]` says. Graded answers then change only where the arms differ."""
    extra_body: dict[str, Any] = {}
    """More fields for every request."""
    min_host_memory_gib: float = Field(10, gt=0)
    """For the gate `host`: the memory that must stay available."""
    idle_timeout_s: dict[Name, Annotated[float, Field(gt=0)]] = {}
    """By arm, in place of the one in `[sampling]`."""
    analysis: AnalysisSizes = AnalysisSizes()
    """Window sizes."""
    sandbox_image: Name | None = None
    """An image with Python 3.10 or later, in which reply code runs where bubblewrap does not work."""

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
