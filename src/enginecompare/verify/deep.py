"""`--deep`: rows are scored and replies are judged again, where this machine has them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enginecompare.audit.records import Records
from enginecompare.base.console import progress
from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, read_json, strict
from enginecompare.base.text import counted
from enginecompare.base.windows import Window
from enginecompare.engines.options import usable_cores
from enginecompare.precision.cli_records import validate_against_cli
from enginecompare.precision.columns import Columns, selected
from enginecompare.precision.scored_panel import TEACHER, ScoredPanel
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer, load_windows
from enginecompare.protocol.sources import DerivedSource, LocalSource
from enginecompare.runs import layout
from enginecompare.runs.opening import RunChoice, planned_run, stored_run
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE
from enginecompare.serving.long_output import replies_of
from enginecompare.serving.reply_judging import ReplyJudging, judge_for
from enginecompare.sources.places import source_path
from enginecompare.verify.compare import Comparer
from enginecompare.verify.outcome import Check

# Relative and absolute, by the bytes of a column's type.
ROW_TOLERANCES = {8: 1e-9, 4: 1e-6}
_MOST_JOBS = 8


def run_on_this_machine(choice: RunChoice) -> Run:
    """Where the run was made here, its original protocol knows the local sources."""
    run = stored_run(choice)
    with suppress(EcError):
        original = planned_run(choice)
        run = original if original.bundle.sha256 == run.bundle.sha256 else run
    return run


@dataclass
class Deep:
    run: Run
    records: Records
    not_at_hand: list[str] = field(default_factory=list)
    covered: set[str] = field(default_factory=set)

    def _require_own_place(self, key: str) -> None:
        """A path in the run's copy of the protocol is a stranger's, and is not followed."""
        source = self.run.protocol.sources[key]
        is_copy = self.run.bundle.folder.resolve().is_relative_to(self.run.folder.resolve())
        if isinstance(source, LocalSource | DerivedSource) and is_copy and key not in self.run.settings.paths:
            raise InputError(f"Say where the source {key} is, under [paths] in {SETTINGS_FILE}.")
        for name in self.records.sources.get(key, {}).get("files", ()):
            inside(source_path(self.run, key), name)

    def _rows_file(self, panel: ScoredPanel, label: str, window_id: str) -> Path | None:
        key = self.run.protocol.panels[panel.name].source
        if label != TEACHER or key is None:
            path = inside(self.run.data, f"rows/{panel.name}/{label}/{window_id}.safetensors")
            return path if path.is_file() else None
        try:
            self._require_own_place(key)
            named = panel.sources[label][window_id]["path"].removeprefix(f"<source:{key}>/")
            path = inside(source_path(self.run, key), named)
        except InputError:
            return None
        return path if path.is_file() else None

    def check_rows(self, check: Check) -> None:
        from enginecompare.precision.scoring import in_parallel

        scored = 0
        for name, panel in self.records.panels.items():
            try:
                windows = load_windows(self.run, name)
            except InputError:
                self.not_at_hand.append(f"the rows of panel {name}: its windows' tokens are not in {self.run.data}")
                continue
            own, jobs = 0, min(_MOST_JOBS, usable_cores())
            with check.on(f"panel {name}"), progress(f"Scoring {name} again", len(windows)) as advance:
                work = [(panel, index, window) for index, window in enumerate(windows)]
                for count, problems in in_parallel(lambda item: self._score_window(*item), work, jobs):
                    own += count
                    check.fail_each(f"panel {name}", problems)
                    advance(1)
                self._check_validations(check, panel)
            if absent := sum(len(table["row"]) for table in panel.tables.values()) - own:
                self.not_at_hand.append(
                    f"{counted(absent, 'row')} of panel {name}: their files are changed, or not in {self.run.data} or"
                    " the panel's source"
                )
            scored += own
        check.detail = f"{counted(scored, 'row')} scored again"

    def _score_window(self, panel: ScoredPanel, index: int, window: Window) -> tuple[int, list[str]]:
        """The number of rows that were scored again, and what differs."""
        from enginecompare.precision.scoring import WindowScorer

        files, problems = {}, []
        for label, sources in panel.sources.items():
            if window.id in sources and (path := self._rows_file(panel, label, window.id)):
                if sha256_file(path) == sources[window.id]["sha256"]:
                    files[label] = path
                else:
                    problems.append(f"the rows of {label} for window {window.id} do not have the recorded hash")
        wanted = [series for series in panel.tables if set(series) <= files.keys()]
        scorer = WindowScorer(panel.kind, panel.reference["vocab"], panel.top_k)
        for series, scores in (scorer.score(window, wanted, files) if wanted else {}).items():
            stored = selected(panel.tables[series], panel.tables[series]["window"] == index)
            differences = _column_differences(stored, scores.columns | {"row": window.rows})
            problems += [f"{panel.rows_file(series)}, window {window.id}: {text}" for text in differences]
        return len(wanted) * len(window.rows), problems

    def _check_validations(self, check: Check, panel: ScoredPanel) -> None:
        for label in panel.arms:
            name = layout.panel_file(panel.name, f"{panel.name}-{label}.validation.json")
            paths = [inside(self.run.data, f"rows/{panel.name}/{label}/{w}.records.json") for w in panel.sources[label]]
            if all(path.is_file() for path in paths) and (stored := self.run.read(name, "pb-validation")):
                score = {"records": [record for path in paths for record in read_json(path)]}
                computed = validate_against_cli(panel, label, score, same_dump=True)
                check.fail_each(name, Comparer.for_artifact(stored).of_artifact(stored, computed))
                self.covered.add(name)

    def check_replies(self, check: Check) -> None:
        protocol, judged = self.run.protocol, 0
        assert protocol.block_l
        try:
            checkers = {prompt.id: prompt.checker or {} for prompt in load_prompts(self.run, "l").prompts}
            if protocol.tokenizer:
                self._require_own_place(protocol.tokenizer)
            tokenizer = load_tokenizer(self.run)
        except EcError as error:
            self.not_at_hand.append(f"the replies, whose outcomes were only recounted: {error}")
            check.detail = "0 replies judged again"
            return
        for label, receipt in self.records.long_output.items():
            name = layout.analysis_beside(layout.long_output_receipt(label))
            folder = inside(self.run.data, receipt.content["text_dir"].removeprefix("<data>/"))
            judging = ReplyJudging(tokenizer, protocol.block_l.analysis, judge_for(self.run.bundle), checkers, folder)
            replies = [reply for reply in replies_of(receipt, self.records.analyses.get(label)) if reply["analysis"]]
            here = [reply for reply in replies if inside(folder, reply["text_file"]).is_file()]
            if absent := len(replies) - len(here):
                self.not_at_hand.append(
                    f"{counted(absent, 'reply', 'replies')} of {label}: the text is not in {folder}"
                )
            with progress(f"Judging the replies of {label} again", len(here)) as advance:
                for reply in here:
                    with check.on(name):
                        check.fail_each(name, self._reply_differences(label, reply, judging))
                    advance(1)
            judged += len(here)
        check.detail = f"{counted(judged, 'reply', 'replies')} judged again"

    def _reply_differences(self, label: str, reply: Json, judging: ReplyJudging) -> Iterator[str]:
        stored, computed = reply["analysis"], self.run.placeholders.apply(strict(judging.result(reply)))
        if "unchecked" in (stored["check"]["status"], computed["check"]["status"]):
            reason = computed["check"].get("reason", "the run left it unchecked")
            self.not_at_hand.append(f"the answer of {reply['request_id']}: {reason}")
            computed["check"] = stored["check"]
        return Comparer.for_artifact(self.records.analyses[label]).differences(stored, computed, reply["request_id"])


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
