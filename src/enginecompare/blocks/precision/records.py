"""Block Q's records: a panel's windows, each capture of them, and the per-row results."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Number, Stored
from enginecompare.base.text import read_bytes
from enginecompare.base.windows import Array, Draw, Window
from enginecompare.compare.bootstrap import Columns
from enginecompare.engines.identity import Identity, Origin
from enginecompare.layouts.fidelity import Validation
from enginecompare.layouts.positions import Tails
from enginecompare.layouts.row_sources import ReferenceFacts, RowFile, RowSource
from enginecompare.layouts.score_files import (
    Alignment,
    PairScore,
    ReferencePair,
    ReferenceScore,
    TeacherPair,
    TeacherScore,
)
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import BootstrapSettings, PanelKind
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Appendable, Artifact, Input, RecordPath
from enginecompare.runs.run import Run

MAX_COLUMN_FILE_BYTES = 2_000_000_000


@dataclass(frozen=True)
class WindowScores:
    """One arm's results for one window; in a pair panel, one pair's."""

    columns: Columns
    sources: list[RowSource]
    """What was read: the teacher or reference and the arm, or the two arms."""


def selected(columns: Columns, rows: Array) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def primary_rows(table: Columns) -> Array:
    """A reference panel's context rows are kept out of every headline figure."""
    return table["generated"] if "generated" in table else np.ones(len(table["window"]), bool)


def columns_bytes(columns: Columns) -> bytes:
    """An .npz file whose bytes depend on nothing but the columns."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, values in columns.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:
                np.lib.format.write_array(member, np.ascontiguousarray(values), allow_pickle=False)
    return buffer.getvalue()


def columns_sha256(columns: Columns) -> str:
    return sha256_bytes(b"".join(name.encode() + values.tobytes() for name, values in columns.items()))


def read_columns(path: Path) -> Columns:
    data = read_bytes(path, MAX_COLUMN_FILE_BYTES)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > len(data):
                raise ValueError("its columns are larger than the file")
            return {member.filename.removesuffix(".npy"): _column(archive.read(member)) for member in members}
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{path} is not a file of per-row results: {error}.") from error


@lru_cache(64)  # windows are alike, and numpy takes longer over a header than over the values
def _shape_and_type(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any]]:
    shape, _, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return shape, dtype


def _column(data: bytes) -> Array:
    # Not numpy.load, which would set aside whatever size the header claims.
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    header = stream.read(2 + int.from_bytes(data[8:10], "little"))
    shape, dtype = _shape_and_type(header)
    if len(shape) != 1 or dtype.kind not in "biuf":
        raise ValueError("a column is not a list of numbers")
    return np.frombuffer(data, dtype, shape[0], stream.tell())


class WindowRecord(Stored):
    """A window without its tokens. Which labels it has depends on the kind of panel."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    window_id: str
    teacher_file: str = ""
    doc_id: str = ""
    domain: str = ""
    doc_type: str = ""
    length_bucket: str = ""
    token_offset: int = 0
    passage_offset: int = 0
    """In a random sample, `token_offset` counts from this character of the document."""
    score_from: int = 0
    block: str | None = ""
    """In a reference, this is the kind of text."""
    bucket: str = ""
    """In a reference, this is the range of context lengths."""
    gen_rows: int | None = None
    n_score: int = 0
    first_position: int = 0
    last_position: int = 0
    source_file: str = ""
    source_sha256: str = ""
    tokenization: str = ""
    n_tokens: int = 0
    tokens_sha256: str = ""
    first_row: int = 0
    last_row: int = 0
    n_rows: int = 0
    shared_rows: int = 0
    """Scored rows whose text another window scores too."""
    same_opening: int = 0
    """How often it opens with one token, if more than once. Without a BOS, those rows are truly equal."""

    @classmethod
    def of(cls, window: Window) -> "WindowRecord":
        return cls.model_validate(window.describe())

    def noting_opening(self, window: Window) -> "WindowRecord":
        same = int((window.tokens == window.tokens[0]).cumprod().sum())
        return self.model_copy(update={"same_opening": same}) if same > 1 else self

    @property
    def identity(self) -> list[object]:
        return [self.window_id, self.tokens_sha256, self.first_row, self.last_row]


class PublishedRows(Stored):
    """A window's file in a published teacher or reference."""

    file: str
    sha256: str


class TextShare(Stored):
    """How much of a panel's documents its windows hold. Each document is taken from its start."""

    documents: int
    documents_taken: int
    characters: int
    characters_taken: int


class PanelPlan(Artifact):
    """The hashes and labels of a panel's windows."""

    format_name = "panel-plan"

    panel: str
    kind: PanelKind
    source: str | None
    vocab: int
    reference: ReferenceFacts
    published: dict[str, PublishedRows]
    errors: list[str]
    """Faults of the source that did not stop the build."""
    files: dict[str, Input]
    """The files in the data folder that hold the tokens."""
    windows: list[WindowRecord]
    text: TextShare | None = None
    """This says how much of the text the windows hold. Published rows and plans of earlier releases lack it."""
    draw: Draw | None = None
    """A random sample has this in place of `text`. Its windows are in the order in which they were drawn."""
    given_text: str = ""
    """What a given sketch says that its text is."""


# A base, only so that the fingerprint is written first.
class _Fingerprinted(Stored):
    fingerprint: str


class CapturedWindow(RowFile, _Fingerprinted):
    """One window of a capture. An adapter may add fields."""

    seconds: float
    launch: str | None
    build: str | None = None
    """The digest of the capture's identity."""
    own_logprobs: list[tuple[int, Number]] = []
    """For some rows, the log-prob of the next token as the server itself replied."""
    reused_from: str | None = None
    """The uid of the run that captured it."""


class CaptureItem(Stored):
    """One window, as a line of a capture's journal."""

    window_id: str
    rows: CapturedWindow


class CaptureRecord(Appendable):
    """The engine behind one pass over a panel, and the hash of each window's rows."""

    format_name = "capture"
    item_kind = CaptureItem

    panel: str
    label: str
    arm: str
    score_path: str = ""
    """`prefill` or `decode`."""
    form: str = ""
    """`full`, `top`, `reference` or `sketch`. In the last, an arm's hashes are those of its results by row."""
    top_k: int | None = None
    engine: Json | None
    """What the adapter says of its version, build and settings."""
    identity: Identity | None = None
    """The engine with which it was begun. Every window in it must come from the same."""
    complete: bool = False
    windows: dict[str, CapturedWindow]

    def take_in(self, items: Sequence[CaptureItem]) -> None:
        self.windows |= {item.window_id: item.rows for item in items}

    @property
    def origins(self) -> dict[str, list[Origin]]:
        return {window_id: [Origin(rows.launch, rows.build)] for window_id, rows in self.windows.items()}


class ScoresIndex(Artifact):
    """What a panel's files of per-row results are of. It also versions them."""

    format_name = "panel-scores"

    panel: str
    kind: PanelKind
    engine_top_k: int | None
    bootstrap: BootstrapSettings
    reference: ReferenceFacts
    series: list[Pair]
    """The two sides of each file of per-row results."""
    pairs: list[Pair]
    repeats: dict[str, list[str]]
    """For an arm: the labels of its later passes and launches."""
    averaged: dict[str, list[str]] | None = None
    """For an arm: the repeats that enter its mean, where the panel's `mean_of` chooses them."""
    errors: list[str]
    windows: list[WindowRecord]
    sources: dict[str, dict[str, RowSource]]
    """This gives the file that was read for each label and window."""
    has_rows: bool = True
    """If not, the text may be private, and each series has only its sums by window."""


class Faults(Stored):
    """What is wrong with the rows of a series."""

    alignment: dict[str, dict[str, Alignment]]
    """This is by window, and then by side."""
    errors: list[str]
    notes: list[str]
    of_the_text: list[str] = []
    """Those of the errors that the text explains. They fail nothing."""

    @property
    def grave(self) -> list[str]:
        return [error for error in self.errors if error not in self.of_the_text]


class KlSpread(Stored):
    """How KL is spread over the rows that count. The last three fields have an entry for each window."""

    quantiles: list[tuple[float, Number]]
    """Each is a share of the rows, and the KL that they exceed."""
    by_position: list[tuple[float, Number]]
    """Each is the mean position and the mean KL in a range of positions."""
    by_context: dict[str, Number]
    """This is the mean KL in each range of context."""
    growth: list[Number]
    """The mean KL in the last of those ranges, less that in the first."""
    beyond_p99: list[Number]
    """The share of rows that lie beyond the panel's 99th percentile."""
    large: list[Number]
    """The share of rows with a KL above 1 nat."""


class WindowSums(Artifact):
    """A series on a text that may be private. No value in it is that of one token."""

    format_name = "window-sums"

    windows: list[int]
    """For each entry of the sums: its window, by its place in the index. A reference has an entry for each role."""
    rows: list[int]
    sums: dict[str, list[Number]]
    spread: KlSpread | None
    faults: Faults | None


PANEL_PLAN = RecordPath(f"{layout.PROMPTS}/<panel>.meta.json", PanelPlan)
CAPTURE = RecordPath("q/captures/<panel>/<label>.json", CaptureRecord)
SCORES_INDEX = RecordPath("q/<panel>/<panel>.scores.json", ScoresIndex)
WINDOW_SUMS = RecordPath("q/<panel>/<panel>-<series>.sums.json", WindowSums)
TEACHER_SCORE = RecordPath("q/<panel>/<panel>-<label>.json", TeacherScore)
TEACHER_PAIR = RecordPath("q/<panel>/<panel>-pair-<a>-vs-<b>.json", TeacherPair)
REFERENCE_SCORE = RecordPath("q/<panel>/<panel>-<label>.json", ReferenceScore)
REFERENCE_PAIR = RecordPath("q/<panel>/<panel>-pair-<a>-<b>.json", ReferencePair)
PAIR_SCORE = RecordPath("q/<panel>/<panel>-<a>-vs-<b>.json", PairScore)
VALIDATION = RecordPath("q/<panel>/<panel>-<label>.validation.json", Validation)
TAILS = RecordPath("q/tails/<panel>-tails.json", Tails)


def positions_file(panel: str) -> str:
    return f"q/rows/{panel}-rows.csv"


def scores_file(panel: str, series: str) -> str:
    return f"q/{panel}/{panel}-{series}.rows.npz"


SCORES_FILE = re.compile(r"q/[^/]+/[^/]+\.rows\.npz")


def rows_folder(run: Run, panel: str, label: str) -> Path:
    return inside(run.data, f"rows/{panel}/{label}")


def rows_file(run: Run, panel: str, label: str, window_id: str) -> Path:
    return inside(rows_folder(run, panel, label), f"{window_id}.safetensors")


def engine_scores_file(run: Run, panel: str, label: str, window_id: str) -> Path:
    """Of an engine that scores its own rows too."""
    return inside(rows_folder(run, panel, label), f"{window_id}.records.json")
