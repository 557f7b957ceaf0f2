"""A scored panel: per-row results and what they are of. Every Block Q figure is a pure function of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.base.windows import Array, Window
from enginecompare.precision.columns import Columns, WindowScores, concatenated, read_columns
from enginecompare.protocol.panels import BootstrapSettings, PanelKind
from enginecompare.stats.bootstrap import NUMPY_BOOTSTRAP, SPLITMIX_BOOTSTRAP

TEACHER = "teacher"
MEAN_OF = "+"
"""Joins the labels of passes whose per-row mean is one side of a pair."""


class Series(NamedTuple):
    """Two sides that are scored against each other: the teacher and an arm, or two arms."""

    first: str
    second: str

    @property
    def name(self) -> str:
        return self.second if self.first == TEACHER else f"{self.first}-vs-{self.second}"


def default_bootstrap(kind: PanelKind) -> BootstrapSettings:
    return SPLITMIX_BOOTSTRAP if kind == "reference" else NUMPY_BOOTSTRAP


@dataclass
class ScoredPanel:
    name: str
    kind: PanelKind
    top_k: int | None
    bootstrap: BootstrapSettings
    windows: list[Json]
    """As `Window.describe` gives them."""
    reference: Json
    """Facts about the teacher or the reference."""
    pairs: list[tuple[str, str]]
    repeats: dict[str, list[str]] = field(default_factory=dict)
    """For an arm: the labels of its later passes and launches."""
    errors: list[str] = field(default_factory=list)
    """Faults of the inputs that did not stop the scoring."""
    tables: dict[Series, Columns] = field(default_factory=dict)
    """With the columns `window` (an index into `windows`) and `row`."""
    sources: dict[str, dict[str, Json]] = field(default_factory=dict)
    """By label and window: the file that was read."""

    def add(
        self, series: Series, scored: Sequence[tuple[Window, WindowScores]], paths: Callable[[str, Window], str]
    ) -> None:
        places = {window["window_id"]: index for index, window in enumerate(self.windows)}
        parts = []
        for window, scores in scored:
            where = {
                "window": np.full(len(window.rows), places[window.id], np.int32),
                "row": window.rows.astype(np.int32),
            }
            parts.append(where | scores.columns)
            for label, source in zip(series, scores.sources, strict=True):
                self.sources.setdefault(label, {})[window.id] = {"path": paths(label, window), **source}
        self.tables[series] = concatenated(parts)

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(label for series in self.tables for label in series if label != TEACHER))

    def table(self, side: str) -> Columns:
        """An arm's rows against the teacher; for `A+B`, the per-row mean of those passes."""
        tables = [self.tables[Series(TEACHER, label)] for label in side.split(MEAN_OF)]
        if len(tables) == 1:
            return tables[0]
        averaged = ("kl", "nll", "top1", "top3", "agree_text", "entropy", "cover", "floored")
        shared = {name: values for name, values in tables[0].items() if name != "argmax"}
        return shared | {
            name: np.mean([table[name] for table in tables], axis=0) for name in averaged if name in shared
        }

    def label_of_rows(self, table: Columns, label: str) -> Array:
        """A label of the windows, such as `doc_id`, for each row."""
        return np.asarray(np.array([str(window[label]) for window in self.windows])[table["window"]])

    @property
    def kl_kind(self) -> str:
        if self.kind == "reference":
            whole = f"{'qualified-' * self.reference.get('qualified', False)}top{self.reference['top_k']}-plus-tail"
            return f"engine-top{self.top_k}-of-{whole}" if self.top_k else whole
        if self.kind == "teacher":
            return f"engine-top{self.top_k}-plus-rest" if self.top_k else "full-vocabulary"
        return f"shared-top{self.top_k}-plus-rest-between-arms" if self.top_k else "full-vocabulary-between-arms"

    @property
    def kl_field(self) -> str:
        """KL of another kind has another name, in JSON as in CSV, so that the two are never laid side by side."""
        names = {"teacher": "kl_e{}", "reference": "kl_pb{}", "pair": "kl{}"}
        return names[self.kind].format(self.top_k) if self.top_k else "kl"

    @property
    def kl_column(self) -> str:
        names = {"teacher": "kl{}", "reference": "klpb{}", "pair": "kl{}n"}
        return names[self.kind].format(self.top_k) if self.top_k else "kl"

    def rows_file(self, series: Series) -> str:
        return f"{self.name}-{series.name}.rows.npz"

    def index(self) -> Json:
        """Everything but the tables, as it is stored."""
        return {
            "panel": self.name,
            "kind": self.kind,
            "engine_top_k": self.top_k,
            "bootstrap": self.bootstrap.model_dump(),
            "reference": self.reference,
            "series": [list(series) for series in self.tables],
            "pairs": [list(pair) for pair in self.pairs],
            "repeats": self.repeats,
            "errors": self.errors,
            "windows": self.windows,
            "sources": self.sources,
        }

    @classmethod
    def from_index(cls, index: Mapping[str, object], find: Callable[[str], Path]) -> "ScoredPanel":
        stored: Json = dict(index)
        with expecting_layout(index_file(str(index.get("panel"))), "an index of scores"):
            head = stored["panel"], stored["kind"], stored["engine_top_k"], BootstrapSettings(**stored["bootstrap"])
            pairs = [(first, second) for first, second in stored["pairs"]]
            panel = cls(*head, stored["windows"], stored["reference"], pairs, stored["repeats"], stored["errors"])
            panel.sources = stored["sources"]
            for series in map(Series._make, stored["series"]):
                path = find(panel.rows_file(series))
                panel.tables[series] = read_columns(path)
                panel._check_rows(series, path)
        return panel

    def _check_rows(self, series: Series, path: Path) -> None:
        table = self.tables[series]
        covered = [w["n_rows"] * all(w["window_id"] in self.sources[label] for label in series) for w in self.windows]
        planned = sum(covered) == len(table["window"]) and np.array_equal(
            table["window"], np.repeat(range(len(covered)), covered)
        )
        if not planned or any(len(values) != len(table["row"]) for values in table.values()):
            raise InputError(f"{path} does not hold exactly the planned rows of the panel's windows.")


def index_file(panel: str) -> str:
    return f"{panel}.scores.json"
