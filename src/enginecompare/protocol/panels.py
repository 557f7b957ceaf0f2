"""Block Q in a protocol: documents and the panels cut from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from enginecompare.protocol.fields import Count, Name, Record, Seed, Sha256, false_is_none
from enginecompare.protocol.part import Load, Names, Needs, Part, unknown_names
from enginecompare.protocol.toml_file import Problem


class Pool(Record):
    """Code files, shuffled once; documents take them in turn and never share one."""

    source: Name
    """The files are in this source."""
    include: tuple[str, ...] = ("**",)
    """Only files that match these patterns are used."""
    min_bytes: int = Field(0, ge=0)
    """Smaller files are left out."""
    header: str = ""
    """A file is used only if this text occurs in its first five lines."""
    seed: Seed
    """This seeds the shuffle of the files."""
    list_sha256: Sha256 | None = None
    """The sorted list of eligible paths must have this hash."""


class Documents(Record):
    """One document, or one for each file or record that `files` matches."""

    kind: Name = "prose"
    """Results group the documents by this label, such as `prose` or `code`."""
    source: Name | None = None
    """The files are in this source."""
    file: str | None = None
    """In place of a `source`: a file of conversations among the protocol's material, which is published with it."""
    files: tuple[str, ...] = ("**",)
    """Only files that match these patterns are used. A JSON Lines, JSON, CSV or Parquet file gives a document for each
    record."""
    field: str | None = None
    """The field or column of a record that holds the text. Found by its name if left out."""
    chat: bool = False
    """Each record is a conversation. It is rendered by the chat template, and only the assistant's turns are scored.
    Its `category` or `domain`, if it has one, takes the place of `kind`."""
    skip_chars: int = Field(0, ge=0)
    """Start after the first blank line at or beyond this character, to leave front matter out."""
    join: str | None = None
    """Join the files and records into one document, with this between them: for a text that has a record a line."""
    pool: Name | None = None
    """The document is joined from files of this pool, in place of a `source`."""
    tokens: Count | None = None
    """Files of the pool are joined until the document has this many tokens."""

    @model_validator(mode="after")
    def _one_origin(self) -> "Documents":
        if sum(map(bool, (self.source, self.pool, self.file))) != 1 or (self.pool is None) != (self.tokens is None):
            raise ValueError("give either source, or pool and tokens, or file")
        if self.file and not self.chat:
            raise ValueError("file is for conversations; other text comes from a source")
        if self.chat and (self.pool or self.join is not None or self.skip_chars):
            raise ValueError("conversations are taken whole from a source, so pool, join and skip_chars do not apply")
        if self.join is not None and self.pool:
            raise ValueError("join is for a source; a pool's files are joined anyway")
        return self


class BootstrapSettings(Record):
    """How clusters are resampled."""

    iters: int = Field(ge=100, le=200_000)
    """The clusters are resampled this many times."""
    seed: Seed
    """This seeds the generator, which starts anew for every interval."""
    rng: Literal["numpy", "splitmix"]
    """The generator is PCG64, as numpy draws from it, or SplitMix64."""


PanelKind = Literal["teacher", "reference", "pair"]
TEACHER = "teacher"
"""The label of the rows that arms are scored against."""
FIRST_LOOK = 32


class Panel(Part):
    """A set of windows and the way they are scored."""

    kind: PanelKind
    """A `teacher` panel scores the arms against a teacher's full rows, and a `reference` panel against its top k and
    the rest. A `pair` panel scores them against each other."""
    about: str = ""
    """This says what the panel is for."""
    text: str = ""
    """This says what its text is, in place of the names of its sources."""
    like: Name | None = None
    """The panel takes the keys of this earlier panel as its defaults."""
    passes: dict[Name, Count] = {}
    """These arms are captured so many times in one launch. Later passes are labelled `<arm>r`, `<arm>r2` and so on."""
    teacher: Name | None = None
    """The arm that makes the teacher's rows or the reference."""
    teacher_is_right: bool = True
    """If false, the teacher is only a baseline: an arm that lies far from it differs, and is not worse. That is also so
    if its checkpoint is quantised."""
    sketch: bool = False
    """Keep a sketch of each of the teacher's rows, and no row of any arm. With `false`, all rows are stored whole.
    It is true by default in a teacher panel whose arms give full rows."""
    windows_from: Name | None = None
    """This source is a sketch that somebody has made. Its windows take the place of `documents`."""
    source: Name | None = None
    """This published teacher set or reference, with its own windows, takes the place of `teacher` and `documents`."""
    folder: str = ""
    """The folder of `source` that holds it."""
    documents: tuple[Name, ...] = ()
    """The documents that windows are cut from."""
    lengths: tuple[Count, ...] = ()
    """A window has this many tokens. A pair panel takes each length from each document, and the others use them in
    turn."""
    cut: Literal["random", "consecutive", "llama-perplexity"] | None = None
    """With `random`, the whole text is cut into windows, which are taken in a random order. With `consecutive`, the
    documents take turns from their starts. With `llama-perplexity`, the chunks and rows are that program's. A teacher
    panel with one length is `random` by default, unless a comparison declares documents as its unit. Others are
    `consecutive`, but in a pair panel every window starts where its document does."""
    windows: Count | Literal["all"] | None = None
    """This many windows are taken, or `all`. With a `goal` it is the most. By default a random sample has up to 256,
    and any other one for each document. In a pair panel without `cut`, it counts documents."""
    goal: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, BeforeValidator(false_is_none)] = None
    """A random sample is doubled from 32 windows on, until each arm's interval reaches no further than this share of
    its KL and the declared decisions are made. It is 0.1 by default, unless `windows` is given."""
    seed: Seed = 0
    """This seeds the order of a random sample."""
    scored_rows: Count | None = None
    """Score only this many rows at the end of each window."""
    shape: Literal["decode"] | None = None
    """With `decode`, the arms give these rows token by token, whatever their own `shape`. The teacher keeps its own."""
    bos: bool = True
    """Open each window with what the tokenizer puts before any text, if anything. It counts towards the length."""
    reference_top_k: Count = 1024
    """Each row of a reference that is made here keeps this many entries."""
    engine_top_k: Count | None = None
    """Capture only this many log-probs a row, and score a coarser KL: for engines that give no more."""
    prefill_context: bool = False
    """Let CuteAFD take the tokens before the first scored row as an ordinary prompt, which is far quicker."""
    mean_of: Literal["passes", "launches"] = "passes"
    """In a verdict, an arm's rows are the mean of all its `passes`, or of the first pass of its `launches`. The other
    passes then give the noise floor."""
    buckets: tuple[Literal["0-2K", "2-8K", "8-16K", "16K+"], ...] = ()
    """In a reference panel, these lengths of context get a measure of their own, such as `pb.kl-in-8-16K`."""
    repeat_documents: tuple[Name, ...] = ()
    """In a pair panel, later passes cover only these documents."""
    text_origin: Literal["human", "sampled", "greedy", "unknown"] = "human"
    """This says whether people wrote the scored text, or a model by sampling or greedily."""
    bootstrap: BootstrapSettings | None = None
    """The result files resample as this says. By default they do as the published study did for this kind of panel."""
    resample: bool = False
    """If true, an interval over ten windows or more is the published study's bootstrap, which runs narrow. Otherwise it
    is Student's."""
    tokens_sha256: dict[str, Sha256] = {}
    """The tokens of each window that is named here must have this hash, or the build is refused."""
    file_sha256: dict[str, Sha256] = {}
    """Each built file that is named here should have this hash. A difference is reported."""

    @model_validator(mode="after")
    def _complete(self) -> "Panel":
        if self.kind == "pair" and (self.teacher or self.source or len(self.arms) < 2):
            raise ValueError("a pair panel takes two or more arms, and neither teacher nor source")
        if self.kind != "pair" and (self.teacher is None) == (self.source is None):
            raise ValueError("give either teacher (an arm) or source (published rows)")
        if self.windows_from and (self.documents or self.cut or self.windows or self.goal or self.source):
            raise ValueError("a sketch has its own windows, so documents, cut, windows, goal and source do not apply")
        if not (self.source or self.windows_from or (self.documents and self.lengths and min(self.lengths) >= 2)):
            raise ValueError("give documents, and lengths of 2 tokens or more")
        if (self.sketch or self.windows_from) and not self.can_be_sketched:
            raise ValueError("a sketch is for a teacher panel whose teacher is an arm, and that has no engine_top_k")
        if self.cut == "random" and len(self.lengths) > 1:
            raise ValueError("a random sample has one length")
        if self.goal and (self.cut not in (None, "random") or self.kind != "teacher"):
            raise ValueError('a goal is for a teacher panel with cut = "random"')
        if self.cut and self.source:
            raise ValueError("published rows have their own windows, so cut does not apply")
        if self.cut == "llama-perplexity" and (len(self.lengths) > 1 or self.lengths[0] < 4 or self.scored_rows):
            raise ValueError("llama-perplexity has one length, of 4 tokens or more, and chooses its own rows")
        if self.repeat_documents and self.kind != "pair":
            raise ValueError("repeat_documents is for pair panels")
        if self.buckets and self.kind != "reference":
            raise ValueError("buckets is for reference panels")
        return self

    @property
    def takes_prefixes(self) -> bool:
        """Then the windows of a document overlap, and only documents are independent."""
        return self.kind == "pair" and self.cut is None

    @property
    def can_be_sketched(self) -> bool:
        return self.kind == "teacher" and self.teacher is not None and self.engine_top_k is None

    def looks(self, windows: int) -> list[int]:
        """The sizes at which its sample may end, if its text gives so many windows."""
        sizes = (FIRST_LOOK << doublings for doublings in range(windows.bit_length() if self.goal else 0))
        return [*(size for size in sizes if size < windows), windows]

    def labels(self, arm: str) -> list[str]:
        """The label of each pass of an arm."""
        return [pass_label(arm, number) for number in range(1, self.passes.get(arm, 1) + 1)]

    def repeats_document(self, doc_id: str) -> bool:
        """Whether later passes cover a document. Its id is the name of its `documents`, alone or with more after it."""
        names = [name for name in self.documents if doc_id == name or doc_id.startswith(f"{name}-")]
        return not self.repeat_documents or max(names, key=len, default=None) in self.repeat_documents

    @property
    def measured_arms(self) -> list[str]:
        return list(dict.fromkeys([self.teacher, *self.arms] if self.teacher else self.arms))

    @property
    def needs(self) -> Needs:
        return Needs(documents=self.documents, prompt_sources=list(filter(None, [self.source, self.windows_from])))

    def load(self, arm: str) -> Load:
        return Load(max(self.lengths, default=0), full_rows=arm == self.teacher or not self.engine_top_k)

    def can_do_with(self, arms: Sequence[str]) -> bool:
        return len(arms) > (1 if self.kind == "pair" else 0)

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        key = "panels", name
        yield from unknown_names((*key, "arms"), "arm", self.arms, names.arms)
        yield from unknown_names((*key, "teacher"), "arm", [self.teacher], names.arms)
        yield from unknown_names((*key, "passes"), "arm of this panel", self.passes, self.arms)
        yield from unknown_names((*key, "source"), "source", [self.source], names.sources)
        yield from unknown_names((*key, "windows_from"), "source", [self.windows_from], names.sources)
        yield from unknown_names((*key, "documents"), "document", self.documents, names.documents)
        repeated = self.repeat_documents
        yield from unknown_names((*key, "repeat_documents"), "document of this panel", repeated, self.documents)
        if name.casefold() in ("t", "l", "rows", "tails", "captures"):
            yield key, f"The name {name!r} is taken by a block or a folder of the run."
        is_plain = self.kind != "reference" and not (
            self.takes_prefixes or self.scored_rows or self.cut == "llama-perplexity"
        )
        if self.goal and self.cut is None:
            yield (*key, "goal"), 'A goal is for a panel with cut = "random".'
        if self.windows_from and not (self.sketch and self.lengths):
            yield key, "A panel that takes its windows from a sketch needs sketch = true, and their `lengths`."
        if not is_plain and any(name in names.chats for name in self.documents):
            yield key, "Conversations choose their own rows. Score them in a teacher panel, or a pair panel with `cut`."
        if self.source is None and not names.has_tokenizer:
            yield key, "Windows are cut with the model's tokenizer: set `tokenizer`."
        for label, times in Counter(label.casefold() for arm in self.arms for label in self.labels(arm)).items():
            if times > 1 or label == TEACHER:
                problem = f"The label {label!r} is taken, by the teacher or by another arm or pass. Rename the arm."
                yield (*key, "arms"), problem


def panel_title(name: str, is_named: bool) -> str:
    return f"panel {name}" if is_named else "Block Q"


def pass_label(arm: str, number: int) -> str:
    return arm + ("" if number == 1 else "r" if number == 2 else f"r{number - 1}")
