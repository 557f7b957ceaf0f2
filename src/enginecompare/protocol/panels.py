"""Block Q in a protocol: documents and the panels cut from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import Field, model_validator

from enginecompare.protocol.fields import Count, Name, Record, Seed, Sha256
from enginecompare.protocol.part import Load, Names, Needs, Part, unknown_names
from enginecompare.protocol.toml_file import Problem


class Pool(Record):
    """Code files, shuffled once; documents take them in turn and never share one."""

    source: Name
    """Where the files are."""
    include: tuple[str, ...] = ("**",)
    """Patterns of the files."""
    min_bytes: int = Field(0, ge=0)
    """Smaller files are left out."""
    header: str = ""
    """Text that must occur in a file's first five lines."""
    seed: Seed
    """Seeds the shuffle of the files."""
    list_sha256: Sha256 | None = None
    """Expected hash of the sorted list of eligible paths."""


class Documents(Record):
    """One document, or one for each file or record that `files` matches."""

    kind: Name = "prose"
    """A label, such as `prose` or `code`."""
    source: Name | None = None
    """Where the files are."""
    files: tuple[str, ...] = ("**",)
    """Patterns. A JSON Lines, JSON, CSV or Parquet file gives a document for each record."""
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
    """Instead of `source`: join files from this pool."""
    tokens: Count | None = None
    """With `pool`: how long the document must be."""

    @model_validator(mode="after")
    def _one_origin(self) -> "Documents":
        if (self.source is None) == (self.pool is None) or (self.pool is None) != (self.tokens is None):
            raise ValueError("give either source, or pool and tokens")
        if self.chat and (self.pool or self.join is not None or self.skip_chars):
            raise ValueError("conversations are taken whole from a source, so pool, join and skip_chars do not apply")
        if self.join is not None and self.pool:
            raise ValueError("join is for a source; a pool's files are joined anyway")
        return self


class BootstrapSettings(Record):
    """How clusters are resampled."""

    iters: int = Field(ge=100, le=200_000)
    """Replicates."""
    seed: Seed
    """Seeds the generator, which starts anew for every interval."""
    rng: Literal["numpy", "splitmix"]
    """PCG64 as numpy draws from it, or SplitMix64."""


PanelKind = Literal["teacher", "reference", "pair"]
TEACHER = "teacher"
"""The label of the rows that arms are scored against."""


class Panel(Part):
    """A set of windows and the way they are scored."""

    kind: PanelKind
    """`teacher`: against full rows (P-A). `reference`: against top-k plus tail (P-B). `pair`: arm against arm (Q2)."""
    about: str = ""
    """What the panel is for."""
    like: Name | None = None
    """Another panel whose keys are the defaults of this one."""
    passes: dict[Name, Count] = {}
    """Arms that are captured more than once in a launch. Later passes are labelled `<arm>r`, `<arm>r2`, ..."""
    teacher: Name | None = None
    """The arm that makes the teacher's rows or the reference."""
    source: Name | None = None
    """Instead of `teacher` and `documents`: a published teacher set or reference, with its own windows."""
    folder: str = ""
    """The folder of `source` that holds it."""
    documents: tuple[Name, ...] = ()
    """The documents that windows are cut from."""
    lengths: tuple[Count, ...] = ()
    """Tokens in a window. A pair panel takes each length from each document; the others use them in turn."""
    cut: Literal["consecutive", "llama-perplexity"] | None = None
    """`consecutive`: each window goes on where its document's last one ended. `llama-perplexity`: that program's chunks
    and rows. Default: `consecutive`, but in a pair panel every window starts where its document does."""
    windows: Count | Literal["all"] | None = None
    """How many windows, taken from the documents in turn, or `all`; in a pair panel without `cut`, how many documents.
    Default: one each."""
    scored_rows: Count | None = None
    """Score only this many rows at the end of each window."""
    bos: bool = True
    """Open each window with what the tokenizer puts before any text, if anything. It counts towards the length."""
    reference_top_k: Count = 1024
    """Entries in each row of a reference made here."""
    engine_top_k: Count | None = None
    """Capture only this many log-probs a row, and score a coarser KL: for engines that give no more."""
    prefill_context: bool = False
    """Let CuteAFD take the tokens before the first scored row as an ordinary prompt, which is far quicker."""
    mean_of: Literal["passes", "launches"] = "passes"
    """An arm's rows in a verdict: the mean of all its passes, or of each launch's first, with the rest as a floor."""
    buckets: tuple[Literal["0-2K", "2-8K", "8-16K", "16K+"], ...] = ()
    """In a reference panel, lengths of context that get a measure of their own, such as `pb.kl-in-8-16K`."""
    repeat_documents: tuple[Name, ...] = ()
    """In a pair panel, later passes cover only these documents."""
    text_origin: Literal["human", "sampled", "greedy", "unknown"] = "human"
    """Who wrote the scored text: people, or a model by sampling or greedily."""
    bootstrap: BootstrapSettings | None = None
    """Default: the study's, for this kind of panel."""
    resample: bool = True
    """Whether an interval over ten windows or more is the study's bootstrap, which runs narrow, or else Student's."""
    tokens_sha256: dict[str, Sha256] = {}
    """Expected token hash, by window. A build that differs is refused."""
    file_sha256: dict[str, Sha256] = {}
    """Expected hash of a built file, by name. A difference is reported."""

    @model_validator(mode="after")
    def _complete(self) -> "Panel":
        if self.kind == "pair" and (self.teacher or self.source or len(self.arms) < 2):
            raise ValueError("a pair panel takes two or more arms, and neither teacher nor source")
        if self.kind != "pair" and (self.teacher is None) == (self.source is None):
            raise ValueError("give either teacher (an arm) or source (published rows)")
        if self.source is None and not (self.documents and self.lengths and min(self.lengths) >= 2):
            raise ValueError("give documents, and lengths of 2 tokens or more")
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
        return Needs(documents=self.documents, prompt_sources=[self.source] if self.source else [])

    def load(self, arm: str) -> Load:
        return Load(max(self.lengths, default=0), full_rows=arm == self.teacher or not self.engine_top_k)

    def can_do_with(self, arms: Sequence[str]) -> bool:
        return len(arms) > (1 if self.kind == "pair" else 0)

    def title(self, name: str) -> str:
        return f"panel {name}"

    def problems(self, name: str, names: Names) -> Iterator[Problem]:
        key = "panels", name
        yield from unknown_names((*key, "arms"), "arm", self.arms, names.arms)
        yield from unknown_names((*key, "teacher"), "arm", [self.teacher], names.arms)
        yield from unknown_names((*key, "passes"), "arm of this panel", self.passes, self.arms)
        yield from unknown_names((*key, "source"), "source", [self.source], names.sources)
        yield from unknown_names((*key, "documents"), "document", self.documents, names.documents)
        repeated = self.repeat_documents
        yield from unknown_names((*key, "repeat_documents"), "document of this panel", repeated, self.documents)
        if name.casefold() in ("t", "l", "rows", "tails", "captures"):
            yield key, f"The name {name!r} is taken by a block or a folder of the run."
        is_plain = self.kind != "reference" and not (
            self.takes_prefixes or self.scored_rows or self.cut == "llama-perplexity"
        )
        if not is_plain and any(name in names.chats for name in self.documents):
            yield key, "Conversations choose their own rows. Score them in a teacher panel, or a pair panel with `cut`."
        if self.source is None and not names.has_tokenizer:
            yield key, "Windows are cut with the model's tokenizer: set `tokenizer`."
        for label, times in Counter(label.casefold() for arm in self.arms for label in self.labels(arm)).items():
            if times > 1 or label == TEACHER:
                problem = f"The label {label!r} is taken, by the teacher or by another arm or pass. Rename the arm."
                yield (*key, "arms"), problem


def pass_label(arm: str, number: int) -> str:
    return arm + ("" if number == 1 else "r" if number == 2 else f"r{number - 1}")
