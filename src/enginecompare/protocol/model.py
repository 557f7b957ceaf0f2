"""A whole protocol."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from pydantic import ByteSize, Field
from pydantic.json_schema import JsonSchemaValue

from enginecompare.base.text import listing
from enginecompare.protocol.fields import Count, Name, Record, Scalar
from enginecompare.protocol.generated import GENERATED, Generated
from enginecompare.protocol.grid import BlockT
from enginecompare.protocol.panels import Documents, Panel, Pool, panel_title
from enginecompare.protocol.part import AddedBlock, Part
from enginecompare.protocol.sources import Source
from enginecompare.protocol.stages import BlockL
from enginecompare.protocol.tasks import Prompts, Recall, Sampling, Tasks

ARMS_IN_TITLE = "{arms}"
Pair = tuple[str, str]
"""A baseline and a candidate."""


def with_default_pairs(labels: Sequence[str], declared: Sequence[Pair] = ()) -> list[Pair]:
    """The declared pairs, and then each label that is in none of them against the first label."""
    others = [(labels[0], label) for label in labels[1:] if not any(label in pair for pair in declared)]
    return list(dict.fromkeys([*declared, *others]))


class Arm(Record):
    """One way to run the model."""

    engine: str
    """The name of the adapter that starts the engine."""
    about: str = ""
    """Results describe the arm with these words."""
    like: Name | None = None
    """The arm takes the keys of this earlier arm as its defaults."""
    relaunch_of: Name | None = None
    """The arm is a second launch of this earlier arm. It takes that arm's keys, and counts among its repeats."""
    model: Name | None = None
    """The name of the source that holds the checkpoint."""
    drafter: Name | None = None
    """The name of the source that holds the draft model."""
    image: Name | None = None
    """The name of the source that is the container image."""
    checkout: Name | None = None
    """The name of the source that holds the engine's launcher."""
    build: Name | None = None
    """The name of the source that holds the engine itself. Its programs are used in place of those on PATH."""
    config: str | None = None
    """The path of a launch file among the protocol's material."""
    container: str | None = None
    """The name that the engine's launcher gives its container."""
    gpus: str = Field("all", pattern=r"^(all|none|\d+(,\d+)*)$")
    """The GPUs of a container that ec itself starts: `all`, `none`, or indexes such as `0,1`. No others are
    watched for the arm."""
    command: tuple[str, ...] = ()
    """The program and its arguments, or a container's arguments. `{model}`, `{drafter}`, `{host}`, `{port}` and
    `{secret:NAME}` are filled in."""
    url: str | None = None
    """The arm is a server that is already running at this URL. `[urls]` in ec.toml overrides it."""
    served_model: str | None = None
    """The model's name in requests. Default: what follows `#` in its URL, or the only one that the server lists."""
    settings: dict[str, Scalar] = {}
    """These are the engine's own settings. `false` turns one off, as the engine spells that."""
    capture_settings: dict[str, Scalar] = {}
    """These are added to `settings` while rows are captured."""
    env: dict[str, str] = {}
    """The server gets these environment variables. Write a key as `{secret:NAME}`."""
    expect: dict[str, Scalar] = {}
    """The running server should turn out to have these settings. A difference is recorded and reported."""
    shape: Literal["prefill", "decode"] = "prefill"
    """Whether rows are captured in one pass over the window, or token by token as in generation."""
    ready_timeout_s: float = Field(600, gt=0)
    """A launch fails if the server is not ready after this many seconds."""

    @property
    def sources(self) -> list[str]:
        return [key for key in (self.model, self.drafter, self.image, self.checkout, self.build) if key]


class Comparison(Record):
    """A question that is declared before anything is measured. Each measure gets one verdict."""

    baseline: Name
    """The candidate is held against this arm, which may be a panel's teacher."""
    candidate: Name
    """This arm is judged. Differences are candidate minus baseline, and ratios are candidate over baseline."""
    measures: tuple[str, ...] = Field(min_length=1)
    """Each of these gets a verdict. A panel has `<panel>.kl`, `.top1`, `.nll` and `.kl-in-<bucket>`; in a pair panel
    the first two are those between the two arms. Generated text has `gen.regret`, `.blunders` and `.top-kl`. Block T
    has `t.decode`, `.aggregate`, `.ttft`, `.prefill`, `.errors`, `.goodput` and `.goodput-at-<rate>`, and each speed in
    one cell, as in `t.decode-in-<content>-<length>x<streams>`. Block L has `l.passed`, `.loops`, `.errors`, `.length`
    and `.reasoning`."""
    unit: Literal["document", "window"] = "document"
    """An interval of precision treats these as independent of each other. In a random sample it is the window."""

    @property
    def pair(self) -> Pair:
        return self.baseline, self.candidate

    def metrics_of(self, part: str) -> list[str]:
        return [name.rpartition(".")[2] for name in self.measures if name.rpartition(".")[0] == part]


class Margins(Record):
    """The largest change for the worse that does not matter, for verdicts and for `ec gate`."""

    kl: float = Field(0.005, gt=0)
    """Mean KL, or regret, may rise by this many nats."""
    nll: float = Field(0.01, gt=0)
    """Mean NLL may rise by this many nats."""
    top1: float = Field(0.02, gt=0)
    """Top-1 agreement may fall by this share of the rows."""
    blunders: float = Field(0.005, gt=0)
    """This share more of the generated tokens may have a regret above 1 nat."""
    temperature: float = Field(0.2, gt=0)
    """The temperature that a server uses may be off by this share."""
    cut: float = Field(0.5, gt=0, lt=1)
    """This share of the unlikely tokens that are due may be missing, or of those that top-p should cut may be sent."""
    penalty: float = Field(0.25, gt=0)
    """A sampler may shift tokens that it has seen before by this many nats."""
    speed: float = Field(0.10, gt=0, lt=1)
    """A rate may fall, or a time may grow, by this share of the baseline's."""
    goodput: float = Field(0.05, gt=0)
    """This share fewer of the requests may be within the limits of sustained load."""
    errors: float = Field(0.10, gt=0)
    """This share more of the requests may fail, or bring garbage."""
    loops: float = Field(0.15, gt=0)
    """This share more of the replies may loop."""
    passed: float = Field(0.15, gt=0)
    """This share fewer of the graded replies may be correct."""
    length: float = Field(0.25, gt=0)
    """Replies, or their reasoning, may grow by this share."""


class Protocol(Record):
    """Everything that decides a study's results."""

    format: Literal[1, 2]
    """The version of this file's format. Write 2: format 1 has the same keys, and poorer defaults."""
    title: str = ARMS_IN_TITLE
    """The heading of the summary. `{arms}` stands for the arms that are compared, and follows any that are added."""
    extends: str | None = None
    """The protocol starts from this one, which is built in or a folder relative to its own. Tables merge key by key,
    and other values replace."""
    without: tuple[str, ...] = ()
    """These dotted keys are dropped from the extended protocol, such as `block_l` or `panels.q2`."""
    notes: tuple[str, ...] = ()
    """These sentences join the caveats of the results."""
    tokenizer: Name | None = None
    """The source that holds `tokenizer.json` and the chat template, or a GGUF. Without one, prompt lengths are
    estimates."""
    llama_cpp: Name | None = None
    """The build of llama.cpp that reads a GGUF's tokenizer and makes quantisations. Default: that of this machine."""
    vocab: Count | None = None
    """Only this many columns of a row count, and any beyond are cut as padding. The default is the tokenizer's size."""
    gpus: int = Field(0, ge=0)
    """`ec doctor` checks that the machine has this many GPUs."""
    gpu_memory_gb: float = Field(0, ge=0)
    """`ec doctor` checks that each GPU has this much memory."""
    sources: dict[Name, Source] = {}
    """Each source is something that `ec fetch` brings or makes."""
    arms: dict[Name, Arm] = Field(min_length=1)
    """Each arm is one way to run the model."""
    pools: dict[Name, Pool] = {}
    """Each pool is a set of code files that documents are joined from."""
    documents: dict[Name, Documents] = {}
    """Windows and contexts are cut from these texts."""
    panels: dict[Name, Panel] = {}
    """Block Q scores the arms' rows in each of these panels."""
    generated: Generated | None = None
    """Block Q scores the arms' generated text as this says."""
    tasks: dict[Name, Tasks] = {}
    """These tasks are sent to the arms as prompts."""
    prompts: Prompts = Prompts()
    """This says what every prompt is wrapped in."""
    sampling: Sampling = Sampling()
    """This says how the replies of Blocks T and L are sampled."""
    block_t: BlockT | None = None
    """Block T measures throughput as this says."""
    block_l: BlockL | None = None
    """Block L measures long output as this says."""
    blocks: dict[Name, AddedBlock] = {}
    """Other packages add these blocks, each under the name of its entry point."""
    comparisons: tuple[Comparison, ...] = ()
    """These are the questions that get verdicts."""
    margins: Margins = Margins()
    """Each margin is the largest change for the worse that does not matter."""
    max_size: ByteSize | None = None
    """Among files of different sizes, the answer picks the closest to the teacher that is no larger, as in "4.5GB"."""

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

    def _source_of(self, documents: Documents) -> str | None:
        return self.pools[documents.pool].source if documents.pool else documents.source

    def text_sources(self, panel: str) -> list[str]:
        """The sources of a panel's text. What is among the protocol's own material has none."""
        spec = self.panels[panel]
        keys = [*spec.needs.prompt_sources, *(self._source_of(self.documents[name]) for name in spec.documents)]
        return list(dict.fromkeys(filter(None, keys)))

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
    def arms_in_words(self) -> str:
        """For a title. A teacher is named only if it is the baseline of a single arm."""
        names = list(dict.fromkeys(arm for comparison in self.comparisons for arm in comparison.pair))
        if len(names) == 2:
            return f"{names[1]} against {names[0]}"
        return listing([arm for arm in self.arms if any(arm in part.arms for part in self.parts.values())], 8)

    @property
    def names_panels(self) -> bool:
        """A reader is spared the name of a panel that is the only one."""
        return len(self.panels) > 1

    def title_of(self, part: str) -> str:
        return panel_title(part, self.names_panels) if part in self.panels else self.parts[part].title(part)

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
    def seen_sources(self) -> list[str]:
        """The texts that went into making an arm's file, and would flatter it."""
        made = self.with_origins([key for name in self.used_arms for key in self.arms[name].sources])
        origins = (self.sources[key].origins for key in made if self.panels)
        return list(dict.fromkeys(one[role] for one in origins for role in ("calibration", "tuned_on") if role in one))

    @property
    def prompt_sources(self) -> list[str]:
        """The sources that `ec build-prompts` reads."""
        used = {name for part in self.parts.values() for name in part.needs.documents}
        used |= {recall.context for recall in self._recalls if recall.context}
        documents = [spec for name, spec in self.documents.items() if name in used]
        keys = [self.tokenizer and self.llama_cpp, self.tokenizer, *map(self._source_of, documents)]
        keys += [self.tasks[name].source for name in self.used_tasks]
        keys += [key for part in self.parts.values() for key in part.needs.prompt_sources]
        return list(dict.fromkeys(filter(None, [*keys, *self.seen_sources])))

    @property
    def used_sources(self) -> list[str]:
        for_arms = [key for name in self.used_arms for key in self.arms[name].sources]
        others = [key for part in self.parts.values() for key in part.needs.other_sources]
        return self.with_origins([*filter(None, [self.llama_cpp]), *self.prompt_sources, *for_arms, *others])


def editor_schema() -> JsonSchemaValue:
    """No key is required: a file may extend another, or an entry be `like` another, and inherit it."""
    schema = Protocol.model_json_schema()
    for table in (schema, *schema["$defs"].values()):
        table.pop("required", None)
    for source in schema["properties"]["sources"]["patternProperties"].values():
        source["anyOf"] = source.pop("oneOf")
        del source["discriminator"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
