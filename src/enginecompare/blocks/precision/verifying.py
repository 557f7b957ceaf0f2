"""Block Q in `ec verify`: every result file is worked out again, and with `--deep` every row is scored again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_file
from enginecompare.base.text import counted
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_figures import PanelFigures, validations_in
from enginecompare.blocks.precision.panel_state import with_rows
from enginecompare.blocks.precision.records import (
    CAPTURE,
    PANEL_PLAN,
    SCORES_INDEX,
    VALIDATION,
    CaptureRecord,
    PanelPlan,
    ScoresIndex,
    columns_sha256,
    positions_file,
    rows_file,
    selected,
)
from enginecompare.blocks.precision.result_files import result_files
from enginecompare.blocks.precision.scored_panel import ScoredPanel, default_bootstrap
from enginecompare.blocks.precision.windows import load_windows
from enginecompare.blocks.records import Records
from enginecompare.compare.bootstrap import Columns
from enginecompare.engines.options import default_jobs
from enginecompare.inspection.inspection import MAX_DRAWS, MAX_ENTRIES, Check, Inspection, require_within
from enginecompare.inspection.tolerance import csv_differences
from enginecompare.layouts.positions import Tails
from enginecompare.prompts.prompt_set import built
from enginecompare.protocol.panels import TEACHER, Panel
from enginecompare.runs.run import Run
from enginecompare.sources.places import source_path

OWN_LOGPROB_TOLERANCE = 1e-3
# What vLLM reports in place of minus infinity.
_LOWEST_LOGPROB = -9999.0
MAX_LABEL_CHARACTERS = 256
MAX_PANEL_ROWS = 4_000_000


def require_small_panels(inspection: Inspection) -> None:
    for name in SCORES_INDEX.paths_in(inspection.folder.root):
        # A file that was refused as an artifact would still be read as a record, and so pass by the limits.
        if name not in inspection.artifacts:
            raise InputError(f"{name}: cannot be read")
        index = ScoresIndex.parse(inspection.artifacts[name], name)
        sides = [*index.series, *index.pairs, *index.repeats.values()]
        require_within(name, "series and pairs", len(sides), MAX_ENTRIES)
        require_within(name, "bootstrap draws", index.bootstrap.iters * len(index.windows), MAX_DRAWS)
        require_within(name, "rows", sum(abs(window.n_rows) for window in index.windows), MAX_PANEL_ROWS)
        # A window's labels are repeated for each of its rows.
        labels = [*(value for window in index.windows for _, value in window), *chain.from_iterable(sides)]
        longest = max((len(str(label)) for label in labels), default=0)
        require_within(name, "characters in a label", longest, MAX_LABEL_CHARACTERS)


def check_panel(
    inspection: Inspection, derived: PanelFigures, spec: Panel, captures: Mapping[str, CaptureRecord]
) -> None:
    panel, index = derived.panel, SCORES_INDEX.path(derived.panel.name)
    frozen = spec.bootstrap or default_bootstrap(spec.kind)
    inspection.require_frozen(index, [("the bootstrap", frozen.model_dump(), panel.bootstrap.model_dump())])
    launches = {arm: [one for one in later if one in spec.arms] for arm, later in panel.repeats.items()}
    by_launch = all(panel.in_mean_of(arm)[1:] == later for arm, later in launches.items())
    used = "passes" if panel.averaged is None else "launches" if by_launch else "other passes"
    inspection.require_frozen(index, [("mean_of", spec.mean_of, used)])
    with inspection.check("provenance") as check, check.on(index):
        check.fail_each(index, _broken_links(panel, inspection.record(PANEL_PLAN, panel.name), captures))
        check.count(sum(map(len, panel.sources.values())), "link")

    with inspection.check("precision") as check:
        files, csv_name = result_files(derived), positions_file(panel.name)
        inspection.covered |= set(map(panel.rows_file, panel.tables))
        for name, record in files.items():
            if isinstance(record, Tails):  # the CSV has its own check, below
                record = record.model_copy(update={"input_sha256": inspection.folder.hashes.get(csv_name, "")})
            inspection.compare(check, name, record)
        if panel.has_rows:
            inspection.covered.add(csv_name)
            with check.on(csv_name):
                check.fail_each(csv_name, csv_differences(inspection.folder.bytes(csv_name), derived.positions[0]))
        check.count(len(files) + panel.has_rows, "file")
        check.count(sum(len(table["window"]) for table in panel.tables.values()), "scored row")
        for label, capture in captures.items():
            with check.on(name := CAPTURE.path(panel.name, label)):
                check.fail_each(name, _against_own_logprobs(panel, label, capture))
            if samples := sum(len(rows.own_logprobs) for rows in capture.windows.values()):
                check.count(samples, "engine's own log-prob")


def _broken_links(panel: ScoredPanel, plan: PanelPlan, captures: Mapping[str, CaptureRecord]) -> Iterator[str]:
    """Rows are not in the run, but what was scored must be what was captured or fetched."""
    size = len(panel.windows) if len(panel.windows) in panel.looks else len(plan.windows)
    if plan.windows[:size] != [window.model_copy(update={"same_opening": 0}) for window in panel.windows]:
        yield f"its windows are not those of {PANEL_PLAN.path(panel.name)}"
    for label, sources in panel.sources.items():
        recorded = captures[label].windows if label in captures else plan.published
        for window_id, source in sources.items():
            if window_id not in recorded or recorded[window_id].sha256 != source.sha256:
                yield f"the rows of {label} for window {window_id} are not those that were recorded"


def _against_own_logprobs(panel: ScoredPanel, label: str, capture: CaptureRecord) -> Iterator[str]:
    """The server's reply is a second witness: rows that were taken from the wrong place cannot agree with it."""
    columns = ("a_nll", "b_nll") if panel.kind == "pair" else ("ref_nll", "nll")
    for series, table in panel.tables.items():
        for window, span in panel.window_spans(table):
            if label not in series or window.window_id not in capture.windows:
                continue
            for row, theirs in capture.windows[window.window_id].own_logprobs:
                ours = -table[columns[series.index(label)]][span][table["row"][span] == row]
                gaps = np.abs(np.maximum(ours, _LOWEST_LOGPROB) - max(theirs, _LOWEST_LOGPROB))
                if not (len(ours) and gaps.max() <= OWN_LOGPROB_TOLERANCE):
                    yield (
                        f"window {window.window_id}, row {row}: the engine gave the log-prob {theirs}, but"
                        f" {series.name} scores {ours[0] if len(ours) else 'no such row'}"
                    )


# Relative and absolute, by the bytes of a column's type.
ROW_TOLERANCES = {8: 1e-9, 4: 1e-6}


@dataclass
class Rescoring:
    inspection: Inspection
    run: Run
    records: Records
    panel: ScoredPanel

    def check(self, check: Check) -> int:
        """Returns the number of rows that were scored again."""
        from enginecompare.blocks.precision.scoring import in_parallel

        panel, run, not_checked = self.panel, self.run, self.inspection.result.not_checked
        try:
            windows = load_windows(run, built(run, PANEL_PLAN, panel.name))[: len(panel.windows)]
        except InputError:
            not_checked.append(f"the rows of {panel.title}: its windows' tokens are not in {run.data}")
            return 0
        try:
            self.panel = with_rows(run, panel, windows)
        except InputError as error:
            not_checked.append(f"the rows of {panel.title}: {error}")
            return 0
        for series, sums in PanelFigures(self.panel).pooled().sums.items() if panel.sums else ():
            self.inspection.compare(check, panel.rows_file(series), sums)
        panel, scored = self.panel, 0
        if panel.is_sketched:
            check.fail_each(panel.title, self._unlike_their_hashes())
            not_checked.append(f"that the results of {panel.title} follow from the engines' rows, which were not kept")
            return 0
        with check.on(panel.title), progress(f"Scoring {panel.title} again", len(windows)) as advance:
            for rows, problems in in_parallel(
                lambda item: self._score(*item), list(enumerate(windows)), default_jobs()
            ):
                scored += rows
                check.fail_each(panel.title, problems)
                advance(1)
            for validation in validations_in(run, panel):
                if (name := VALIDATION.path(panel.name, validation.arm)) in self.inspection.artifacts:
                    self.inspection.compare(check, name, validation)
        if absent := sum(len(table["window"]) for table in panel.tables.values()) - scored:
            not_checked.append(
                f"{counted(absent, 'row')} of {panel.title}: their files are changed, or not in {run.data} or"
                " the panel's source"
            )
        return scored

    def _unlike_their_hashes(self) -> Iterator[str]:
        """With a sketch, what an arm's capture has recorded is the hash of its results."""
        for series, table in self.panel.tables.items():
            for window, span in self.panel.window_spans(table):
                columns = {name: values[span] for name, values in table.items() if name not in ("window", "row")}
                if columns_sha256(columns) != self.panel.sources[series.second][window.window_id].sha256:
                    yield f"the results of {series.name} for window {window.window_id} do not have the recorded hash"
        for window_id, source in self.panel.sources[TEACHER].items():
            path = rows_file(self.run, self.panel.name, TEACHER, window_id)
            if path.is_file() and sha256_file(path) != source.sha256:
                yield f"the sketch of window {window_id} does not have the recorded hash"

    def _rows_file(self, label: str, window_id: str) -> Path | None:
        key = self.run.protocol.panels[self.panel.name].source
        if label != TEACHER or key is None:
            return rows_file(self.run, self.panel.name, label, window_id)
        try:
            self.records.require_own_place(self.run, key)
            named = self.panel.sources[label][window_id].path.removeprefix(f"<source:{key}>/")
            return inside(source_path(self.run, key), named)
        except InputError:
            return None

    def _score(self, index: int, window: Window) -> tuple[int, list[str]]:
        """The number of rows that were scored again, and what differs."""
        from enginecompare.blocks.precision.scoring import WindowScorer

        panel, files, problems = self.panel, {}, []
        for label, sources in panel.sources.items():
            if window.id in sources and (path := self._rows_file(label, window.id)) and path.is_file():
                if sha256_file(path) == sources[window.id].sha256:
                    files[label] = path
                else:
                    problems.append(f"the rows of {label} for window {window.id} do not have the recorded hash")
        wanted = [series for series in panel.tables if set(series) <= files.keys()]
        scorer = WindowScorer(panel.kind, panel.reference.vocab, panel.top_k)
        for series, scores in scorer.score(window, wanted, files).items():
            stored = selected(panel.tables[series], panel.tables[series]["window"] == index)
            differences = _column_differences(stored, scores.columns | {"row": window.rows})
            problems += [f"{panel.rows_file(series)}, window {window.id}: {text}" for text in differences]
        return len(wanted) * len(window.rows), problems


def _column_differences(stored: Columns, computed: Columns) -> Iterator[str]:
    for name in sorted(stored.keys() - {"window"}):
        if name not in computed:
            yield f"the column {name} does not follow from the rows"
            continue
        old, new = stored[name], computed[name]
        tolerance = ROW_TOLERANCES[new.itemsize] if new.dtype.kind == "f" else 0
        same = np.isclose(old.astype(float), new.astype(float), tolerance, tolerance, equal_nan=True)
        if not same.all():
            first = int(same.argmin())
            yield f"{name} of row {stored['row'][first]} is stored as {old[first]}, but follows as {new[first]}"
