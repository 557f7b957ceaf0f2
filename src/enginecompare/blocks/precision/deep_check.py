"""Block Q in `ec verify --deep`: rows are scored again, where this machine has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_file
from enginecompare.base.text import counted
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.columns import selected
from enginecompare.blocks.precision.fidelity import validations_in
from enginecompare.blocks.precision.panel_plans import load_windows
from enginecompare.blocks.precision.records import PANEL_PLAN, VALIDATION, rows_file
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.blocks.records import Records
from enginecompare.engines.options import default_jobs
from enginecompare.inspection.inspection import Inspection
from enginecompare.inspection.outcome import Check
from enginecompare.prompts.prompt_set import built
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.run import Run
from enginecompare.sources.places import source_path
from enginecompare.stats.groups import Columns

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
            windows = load_windows(run, built(run, PANEL_PLAN, panel.name))
        except InputError:
            not_checked.append(f"the rows of {panel.title}: its windows' tokens are not in {run.data}")
            return 0
        scored = 0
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
        if absent := sum(len(table["row"]) for table in panel.tables.values()) - scored:
            not_checked.append(
                f"{counted(absent, 'row')} of {panel.title}: their files are changed, or not in {run.data} or"
                " the panel's source"
            )
        return scored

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
