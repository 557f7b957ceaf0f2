"""A whole protocol."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from pydantic import Field

from enginecompare.protocol.fields import Count, Name, Record, Scalar
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.grid import BlockT
from enginecompare.protocol.panels import Documents, Panel, Pool
from enginecompare.protocol.part import AddedBlock, Part
from enginecompare.protocol.sources import Source
from enginecompare.protocol.stages import BlockL
from enginecompare.protocol.tasks import Prompts, Recall, Sampling, Tasks

Pair = tuple[str, str]
"""A baseline and a candidate."""


def with_default_pairs(labels: Sequence[str], declared: Sequence[Pair] = ()) -> list[Pair]:
    """The declared pairs, and then each label that is in none of them against the first label."""
    others = [(labels[0], label) for label in labels[1:] if not any(label in pair for pair in declared)]
    return list(dict.fromkeys([*declared, *others]))


class Arm(Record):
    """One way to run the model."""

    engine: str
    """The adapter's name."""
    about: str = ""
    """How the arm is described in results."""
    like: Name | None = None
    """Another arm whose keys are the defaults of this one."""
    relaunch_of: Name | None = None
    """As `like`, and declares this arm a second launch of that one: it counts among its repeats."""
    model: Name | None = None
    """The checkpoint's source."""
    drafter: Name | None = None
    """The draft model's source."""
    image: Name | None = None
    """The container image's source."""
    checkout: Name | None = None
    """The source of the checkout that holds the engine's launcher."""
    build: Name | None = None
    """The source of the engine itself, whose programs are used in place of those on PATH."""
    config: str | None = None
    """A launch file among the protocol's material."""
    container: str | None = None
    """The name that the engine's launcher gives its container."""
    gpus: str = Field("all", pattern=r"^(all|none|\d+(,\d+)*)$")
    """The GPUs of a container that ec itself starts: `all`, `none`, or indexes such as `0,1`. No others are
    watched for the arm."""
    command: tuple[str, ...] = ()
    """The program and its arguments, or a container's arguments. `{model}`, `{host}`, `{port}` and `{secret:NAME}` are
    filled in."""
    url: str | None = None
    """A server that is already running. `[urls]` in ec.toml overrides it."""
    served_model: str | None = None
    """The model's name in requests. Default: what follows `#` in its URL, or the only one that the server lists."""
    settings: dict[str, Scalar] = {}
    """The engine's own settings. `false` turns one off, as the engine spells that."""
    capture_settings: dict[str, Scalar] = {}
    """Added to them in capture mode."""
    env: dict[str, str] = {}
    """Environment variables of the server. A key is written as `{secret:NAME}`."""
    expect: dict[str, Scalar] = {}
    """Settings that the running server should turn out to have. A difference is recorded and reported."""
    shape: Literal["prefill", "decode"] = "prefill"
    """Whether rows are captured in one pass over the window, or token by token as in generation."""
    ready_timeout_s: float = Field(600, gt=0)
    """How long a launch may take."""

    @property
    def sources(self) -> list[str]:
        return [key for key in (self.model, self.drafter, self.image, self.checkout, self.build) if key]


class Comparison(Record):
    """A question that is declared before anything is measured. Each measure gets one verdict."""

    baseline: Name
    """An arm, or a panel's teacher."""
    candidate: Name
    """Differences are candidate minus baseline, and ratios candidate over baseline."""
    measures: tuple[str, ...] = Field(min_length=1)
    """`<panel>.kl`, `.top1`, `.nll`, `.kl-in-<bucket>`; `gen.regret`, `.blunders`, `.top-kl`;
    `t.decode`, `.aggregate`, `.ttft`, `.prefill`, `.errors`,
    `.goodput`; a speed in one cell, as `t.decode-in-<content>-<length>x<streams>`; `t.goodput-at-<rate>`;
    `l.passed`, `.loops`, `.errors`, `.length`, `.reasoning`. In a pair panel,
    `.kl` and `.top1` are those between the two arms."""
    unit: Literal["document", "window"] = "document"
    """What a precision interval treats as independent."""

    @property
    def pair(self) -> Pair:
        return self.baseline, self.candidate

    def metrics_of(self, part: str) -> list[str]:
        return [name.rpartition(".")[2] for name in self.measures if name.rpartition(".")[0] == part]


class Margins(Record):
    """The largest change for the worse that does not matter, for verdicts and for `ec gate`."""

    kl: float = Field(0.005, gt=0)
    """Nats of KL, or of regret."""
    nll: float = Field(0.01, gt=0)
    """Nats."""
    top1: float = Field(0.02, gt=0)
    """Share of rows."""
    blunders: float = Field(0.005, gt=0)
    """Share of generated tokens whose regret is above 1 nat."""
    speed: float = Field(0.10, gt=0, lt=1)
    """Share of the baseline's rate or time."""
    goodput: float = Field(0.05, gt=0)
    """Share of requests that are within the limits of sustained load."""
    errors: float = Field(0.10, gt=0)
    """Share of requests that fail."""
    loops: float = Field(0.15, gt=0)
    """Share of replies that loop."""
    passed: float = Field(0.15, gt=0)
    """Share of checked replies that are correct."""
    length: float = Field(0.25, gt=0)
    """Share by which replies, or their reasoning, may grow."""


class Protocol(Record):
    """Everything that decides a study's results."""

    format: Literal[1]
    """The version of this file's format."""
    title: str
    """The heading of the summary."""
    extends: str | None = None
    """A built-in protocol, or a folder relative to this one. Tables merge key by key; other values replace."""
    without: tuple[str, ...] = ()
    """Dotted keys to drop from the extended protocol, such as `block_l` or `panels.q2`."""
    notes: tuple[str, ...] = ()
    """Caveats that are printed with the results."""
    tokenizer: Name | None = None
    """The source that holds `tokenizer.json` and the chat template, or a GGUF. Without one, prompt lengths are
    estimates."""
    llama_cpp: Name | None = None
    """The build of llama.cpp that reads a GGUF's tokenizer and makes quantisations. Default: that of this machine."""
    vocab: Count | None = None
    """Columns of a row that count; any beyond are padding and are cut. Default: the tokenizer's size."""
    gpus: int = Field(0, ge=0)
    """GPUs that the study needs, for `ec doctor`."""
    gpu_memory_gb: float = Field(0, ge=0)
    """Memory that each must have."""
    sources: dict[Name, Source] = {}
    """What `ec fetch` brings or makes."""
    arms: dict[Name, Arm] = Field(min_length=1)
    """The ways to run the model."""
    pools: dict[Name, Pool] = {}
    """Pools of code files."""
    documents: dict[Name, Documents] = {}
    """Texts for windows and contexts."""
    panels: dict[Name, Panel] = {}
    """Block Q."""
    generated: Generated | None = None
    """Block Q's panel of generated text."""
    tasks: dict[Name, Tasks] = {}
    """The tasks that are sent to the arms as prompts."""
    prompts: Prompts = Prompts()
    """Nonce line and context frame."""
    sampling: Sampling = Sampling()
    """Sampling settings."""
    block_t: BlockT | None = None
    """Block T."""
    block_l: BlockL | None = None
    """Block L."""
    blocks: dict[Name, AddedBlock] = {}
    """Blocks that other packages add, by the name of their entry point."""
    comparisons: tuple[Comparison, ...] = ()
    """The declared comparisons."""
    margins: Margins = Margins()
    """The margins."""

    def with_origins(self, keys: list[str]) -> list[str]:
        """Sources, each after those that it is made from or with."""
        ordered: list[str] = []
        for key in keys:
            source = self.sources[key]
            build = [self.llama_cpp] if self.llama_cpp and source.kind == "gguf" else []
            ordered += [*build, *self.with_origins([*source.origins.values()]), key]
        return list(dict.fromkeys(ordered))

    def repeats(self, panel: str, arm: str) -> list[str]:
        """The labels of every pass and launch of an arm in a panel."""
        spec = self.panels[panel]
        launches = [name for name in spec.arms if arm in (name, self.arms[name].relaunch_of)]
        return [label for name in launches for label in spec.labels(name)]

    def scores_chats(self, panel: str) -> bool:
        return any(self.documents[name].chat for name in self.panels[panel].documents)

    def named_parts(self) -> Iterator[tuple[str, Part]]:
        yield from self.panels.items()
        if self.generated:
            yield GENERATED, self.generated
        if self.block_t:
            yield "t", self.block_t
        if self.block_l:
            yield "l", self.block_l
        yield from self.blocks.items()

    @property
    def parts(self) -> dict[str, Part]:
        """The panels and blocks, by the name that their measures begin with."""
        return dict(self.named_parts())

    @property
    def own_questions(self) -> list[Comparison]:
        """Each holds an arm under some condition against itself."""
        return [
            Comparison(baseline=arm, candidate=arm, measures=tuple(measures))
            for name, part in self.named_parts()
            if (measures := part.own_measures(name))
            for arm in part.arms
        ]

    @property
    def questions(self) -> list[Comparison]:
        """All that gets a verdict."""
        return [*self.comparisons, *self.own_questions]

    def declared_pairs(self, part: str, among: Collection[str]) -> list[Pair]:
        return [c.pair for c in self.comparisons if c.metrics_of(part) and set(c.pair) <= set(among)]

    def unit_of(self, part: str, pair: Pair) -> str:
        """What an interval treats as independent: as declared for this pair, or else for this panel, or else at all."""
        ranked = sorted(self.comparisons, key=lambda one: (set(one.pair) != set(pair), not one.metrics_of(part)))
        for_the_part = [one for one in ranked if one.metrics_of(part)]
        return next((one.unit for one in for_the_part or ranked), "document")

    @property
    def frames_tasks(self) -> bool:
        return any(part.needs.frames_tasks for part in self.parts.values())

    @property
    def used_tasks(self) -> list[str]:
        used = {name for part in self.parts.values() for name in part.needs.tasks}
        for name in reversed(self.tasks):
            if name in used and (earlier := self.tasks[name].without):
                used.add(earlier)
        return [name for name in self.tasks if name in used]

    @property
    def _recalls(self) -> list[Recall]:
        return [recall for name in self.used_tasks if (recall := self.tasks[name].recall)]

    @property
    def longest_prompt(self) -> int:
        """Of those that are sent at their own length."""
        return max([self.prompts.longest, *(recall.length for recall in self._recalls)])

    @property
    def used_arms(self) -> list[str]:
        used = {arm for part in self.parts.values() for arm in part.measured_arms}
        return [name for name in self.arms if name in used]

    @property
    def prompt_sources(self) -> list[str]:
        """The sources that `ec build-prompts` reads."""
        used = {name for part in self.parts.values() for name in part.needs.documents}
        used |= {recall.context for recall in self._recalls if recall.context}
        documents = [spec for name, spec in self.documents.items() if name in used]
        keys = [
            self.tokenizer and self.llama_cpp,
            self.tokenizer,
            *(spec.source or self.pools[spec.pool or ""].source for spec in documents),
        ]
        keys += [self.tasks[name].source for name in self.used_tasks]
        keys += [key for part in self.parts.values() for key in part.needs.prompt_sources]
        return list(dict.fromkeys(filter(None, keys)))

    @property
    def used_sources(self) -> list[str]:
        for_arms = [key for name in self.used_arms for key in self.arms[name].sources]
        others = [key for part in self.parts.values() for key in part.needs.other_sources]
        return self.with_origins([*filter(None, [self.llama_cpp]), *self.prompt_sources, *for_arms, *others])
