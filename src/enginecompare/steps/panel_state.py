"""One panel in a run: what has been captured, what has been scored, and which rows are still needed."""

from functools import cached_property
from pathlib import Path

import numpy as np

from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json, read_json, write_json
from enginecompare.base.version import ANALYSIS_VERSION
from enginecompare.precision.columns import WindowScores, columns_bytes, read_columns
from enginecompare.precision.row_faults import window_spans
from enginecompare.precision.scored_panel import MEAN_OF, TEACHER, ScoredPanel, Series, index_file
from enginecompare.prompts.prompt_set import built
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.places import source_path
from enginecompare.steps.arms import able_arms, arm_fingerprint


class PanelState:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name, self.spec = run, name, run.protocol.panels[name]
        self.meta = built(run, layout.panel_plan(name), "panel-plan")
        self.windows: dict[str, Json] = {window["window_id"]: window for window in self.meta["windows"]}
        self.arms = able_arms(run, name, self.spec.arms)
        self.arm_of = {TEACHER: self.spec.teacher} if self.spec.teacher else {}
        """The arm behind each label that is captured."""
        self.arm_of |= {label: arm for arm in self.arms for label in self.spec.labels(arm)}
        self._records: dict[str, Json] = {}
        self._arm_fingerprints: dict[str, str] = {}

    def window_ids(self, label: str) -> list[str]:
        """The windows that a label covers: a later pass of a pair panel may cover fewer."""
        chosen = self.spec.repeat_documents if label not in (TEACHER, *self.arms) else ()
        return [
            window_id
            for window_id, window in self.windows.items()
            if not chosen
            or window["doc_id"] in chosen
            or window["doc_id"].startswith(tuple(f"{name}-" for name in chosen))
        ]

    def record(self, label: str) -> Json:
        """The capture record, to be changed in place."""
        if label not in self._records:
            self._records[label] = self.run.read(layout.capture(self.name, label), "capture") or {"windows": {}}
        return self._records[label]

    def stored_form(self, label: str) -> tuple[str, int | None]:
        if label == TEACHER:
            return ("reference", self.spec.reference_top_k) if self.spec.kind == "reference" else ("full", None)
        return ("top", self.spec.engine_top_k) if self.spec.engine_top_k else ("full", None)

    def fingerprint(self, label: str, window_id: str) -> str:
        arm = self.arm_of[label]
        if arm not in self._arm_fingerprints:
            self._arm_fingerprints[arm] = arm_fingerprint(self.run, arm, capture=True)
        return fingerprint(
            self._arm_fingerprints[arm], label, self.stored_form(label), self._window_identity(window_id)
        )

    def _window_identity(self, window_id: str) -> list[object]:
        window = self.windows[window_id]
        return [window_id, window["tokens_sha256"], window["first_row"], window["last_row"], self.meta["vocab"]]

    def entry(self, label: str, window_id: str) -> Json | None:
        """The record of a window's rows, if they were captured as the protocol now says."""
        if label not in self.arm_of:
            return dict(self.meta["published"][window_id])
        entry = self.record(label)["windows"].get(window_id)
        return entry if entry and entry["fingerprint"] == self.fingerprint(label, window_id) else None

    def stale(self, label: str) -> list[str]:
        return [w for w in self.window_ids(label) if w in self.record(label)["windows"] and not self.entry(label, w)]

    def rows_folder(self, label: str) -> Path:
        return self.run.data / "rows" / self.name / label

    def rows_path(self, label: str, window_id: str) -> Path:
        if label not in self.arm_of:
            return source_path(self.run, self.meta["source"]) / str(self.meta["published"][window_id]["file"])
        return self.rows_folder(label) / f"{window_id}.safetensors"

    @cached_property
    def repeats(self) -> dict[str, list[str]]:
        found = {arm: self.run.protocol.repeats(self.name, arm)[1:] for arm in self.arms}
        return {
            arm: kept for arm, labels in found.items() if (kept := [label for label in labels if label in self.arm_of])
        }

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        protocol = self.run.protocol
        declared = [
            (comparison.baseline, comparison.candidate)
            for comparison in protocol.comparisons
            if any(measure.rpartition(".")[0] == self.name for measure in comparison.measures)
            and {comparison.baseline, comparison.candidate} <= set(self.arms)
        ]
        own = [arm for arm in self.arms if protocol.arms[arm].relaunch_of not in self.arms]
        pairs = declared + [(own[0], arm) for arm in own[1:] if not any(arm in pair for pair in declared)]
        if self.spec.kind != "pair":
            means = [tuple(MEAN_OF.join([arm, *self.repeats.get(arm, [])]) for arm in pair) for pair in pairs]
            pairs += [(first, second) for first, second in means]
            pairs += [(arm, label) for arm, labels in self.repeats.items() for label in labels]
        return list(dict.fromkeys(pairs))

    @cached_property
    def series(self) -> list[Series]:
        if self.spec.kind != "pair":
            return [Series(TEACHER, label) for label in self.arm_of if label != TEACHER]
        floors = [(arm, label) for arm, labels in self.repeats.items() for label in labels] if self.pairs else []
        return [Series(*pair) for pair in dict.fromkeys([*self.pairs, *floors])]

    def series_in(self, window_id: str) -> list[Series]:
        return [series for series in self.series if window_id in self._covered[series.second]]

    @cached_property
    def _covered(self) -> dict[str, set[str]]:
        return {label: set(self.window_ids(label)) for label in self.arm_of}

    def _scores_path(self, window: list[object], hashes: list[str]) -> Path:
        key = fingerprint(ANALYSIS_VERSION, self.spec.kind, self.spec.engine_top_k, window, hashes)
        return self.run.data / "scores" / f"{key[:32]}.npz"

    def scores_path(self, series: Series, window_id: str) -> Path | None:
        """Where a window's results are kept, named after the rows that they come from; None until both sides exist."""
        entries = [self.entry(label, window_id) for label in series]
        hashes = [entry["sha256"] for entry in entries if entry]
        return self._scores_path(self._window_identity(window_id), hashes) if len(hashes) == len(series) else None

    def is_scored(self, series: Series, window_id: str) -> bool:
        path = self.scores_path(series, window_id)
        return path is not None and path.is_file()

    def rows_are_needed(self, label: str, window_id: str) -> bool:
        return any(label in series and not self.is_scored(series, window_id) for series in self.series_in(window_id))

    def take_over_scores(self, run: Run) -> None:
        """Make the per-row results that a run has published usable again, with or without the rows behind them."""
        index = run.read(layout.panel_file(self.name, index_file(self.name)), "panel-scores")
        if index is None or (index["kind"], index["engine_top_k"]) != (self.spec.kind, self.spec.engine_top_k):
            return
        if index["provenance"]["analysis_version"] != ANALYSIS_VERSION:
            return
        panel = ScoredPanel.from_index(index, lambda file: run.folder / layout.panel_file(self.name, file))
        for series, table in panel.tables.items():
            for window, span in window_spans(panel, table):
                identity = [window[key] for key in ("window_id", "tokens_sha256", "first_row", "last_row")]
                sources = [
                    {k: v for k, v in panel.sources[label][window["window_id"]].items() if k != "path"}
                    for label in series
                ]
                path = self._scores_path(
                    [*identity, panel.reference["vocab"]], [source["sha256"] for source in sources]
                )
                if not path.is_file():
                    columns = {
                        name: np.array(values[span]) for name, values in table.items() if name not in ("window", "row")
                    }
                    keep_scores(path, WindowScores(columns, sources))


def keep_scores(path: Path, scores: WindowScores) -> None:
    write_json(path.with_suffix(".json"), scores.sources)
    write_atomic(path, columns_bytes(scores.columns))


def kept_scores(path: Path) -> WindowScores:
    return WindowScores(read_columns(path), read_json(path.with_suffix(".json")))
