"""`ec score` in a run. A window is scored afterwards, beside a capture, or while its rows arrive."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import psutil

from enginecompare.base.console import progress, warn
from enginecompare.base.errors import InputError
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_figures import PanelFigures, validations_in
from enginecompare.blocks.precision.panel_state import PanelState, keep_scores, kept_scores, score_coverages
from enginecompare.blocks.precision.records import (
    CAPTURE,
    PANEL_PLAN,
    SCORES_INDEX,
    TAILS,
    WindowScores,
    positions_file,
)
from enginecompare.blocks.precision.result_files import Scored, write_panel
from enginecompare.blocks.precision.row_files import PassingRows
from enginecompare.blocks.precision.row_writer import CheckedRows
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.tables import arms_table
from enginecompare.display.table import Table
from enginecompare.engines.arms import awaits_sources
from enginecompare.prompts.prompt_set import built
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.run import Command
from enginecompare.schedule.step import Progress, Step

if TYPE_CHECKING:
    from enginecompare.blocks.precision.scoring import WindowScorer


def _scorer(state: PanelState) -> "WindowScorer":
    from enginecompare.blocks.precision.scoring import WindowScorer  # numba is slow to load

    return WindowScorer(state.spec.kind, state.plan.vocab, state.spec.engine_top_k)


def is_here(state: PanelState, label: str, window_id: str) -> bool:
    return bool(state.rows_sha256(label, window_id)) and state.rows_path(label, window_id).is_file()


def ready_series(state: PanelState, window_id: str) -> list[Series]:
    """The series that lack this window's results, and whose rows are here."""
    return [
        series
        for series in state.series_in(window_id)
        if not state.spec.sketch
        and not state.is_scored(series, window_id)
        and all(is_here(state, label, window_id) for label in series)
    ]


def score_window(state: PanelState, window: Window) -> str:
    wanted = ready_series(state, window.id)
    files = {label: state.rows_path(label, window.id) for series in wanted for label in series}
    for series, scores in _scorer(state).score(window, wanted, files).items():
        keep_if_recorded(state, series, window, scores)
    return window.id


def keep_if_recorded(state: PanelState, series: Series, window: Window, scores: WindowScores) -> None:
    for label, source in zip(series, scores.sources, strict=True):
        if source.sha256 != state.rows_sha256(label, window.id):
            path, command = state.rows_path(label, window.id), state.run.command("run")
            raise InputError(f"{path} has changed since it was recorded. Delete it. Next: {command}")
    kept = state.scores_path(series, window.id)
    assert kept
    keep_scores(kept, scores)


def score_and_discard(state: PanelState, window: Window) -> None:
    """Score what can be scored of a window, and delete the rows that are then no longer needed."""
    score_window(state, window)
    for label in state.arm_of:
        is_full_size = state.stored_form(label)[0] in ("full", "top")
        if is_full_size and state.rows_sha256(label, window.id) and not state.rows_are_needed(label, window.id):
            state.rows_path(label, window.id).unlink(missing_ok=True)


def only_use(state: PanelState, label: str, window_id: str) -> Series | None:
    """The one series that a label's full rows are for, if its other side is here. They then need not be stored."""
    uses = [series for series in state.series_in(window_id) if label in series]
    if label == TEACHER or state.stored_form(label)[0] not in ("full", "sketch") or len(uses) != 1:
        return None
    return uses[0] if all(side == label or is_here(state, side, window_id) for side in uses[0]) else None


def score_in_passing(state: PanelState, series: Series, label: str, rows: CheckedRows) -> WindowScores:
    sides = {side: PassingRows(rows) if side == label else state.rows_path(side, rows.window.id) for side in series}
    return _scorer(state).score(rows.window, [series], sides)[series]


class SpareScoring(ThreadPoolExecutor):
    """Scores on cores that the engine leaves idle. What it leaves, or fails at, the score step does."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        self._jobs, self._begun = jobs, list[Future[str]]()
        psutil.cpu_percent()

    def offer(self, state: PanelState, window: Window) -> None:
        self._begun = [future for future in self._begun if not future.done()]
        idle_cores = (psutil.cpu_count() or 1) * (1 - psutil.cpu_percent() / 100)
        if len(self._begun) < self._jobs and idle_cores >= 1 and ready_series(state, window.id):
            self._begun.append(self.submit(score_window, state, window))


def score_what_is_ready(state: PanelState, threads: int) -> None:
    if todo := [window for window in state.load_windows() if ready_series(state, window.id)]:
        from enginecompare.blocks.precision.scoring import in_parallel

        with progress(f"Scoring {state.title}", len(todo)) as advance:
            for _ in in_parallel(partial(score_window, state), todo, threads):
                advance(1)


class ScoreStep(Step):
    """Scores what has been captured whole, and writes the panel's results."""

    observes = False

    def __init__(self, state: PanelState, jobs: int) -> None:
        super().__init__(state.run, Command("score", panel=state.name), [])
        self._state, self._threads = state, jobs
        self.scored: Scored | None = None
        """What was written, if there was anything."""

    def progress(self) -> list[Progress]:
        state = self._state
        if not state.series:
            return [Progress(self.command, "done")]
        waits = any(awaits_sources(state.run, arm) for arm in state.arm_of.values())
        if waits or not state.run.has(SCORES_INDEX.path(state.name)):
            return [Progress(self.command, "to do")]
        is_current = all(coverage.is_whole for coverage in score_coverages(state))
        return [Progress(self.command, "done" if is_current else "stale")]

    def finish(self) -> None:
        state, windows = self._state, self._state.load_windows()
        state.take_over_scores(state.run)
        score_what_is_ready(state, self._threads)
        self.scored = _write_results(state, windows)

    def failures(self) -> list[str]:
        return self.scored.failures if self.scored else []

    def preview(self) -> list[Table]:
        return [arms_table(self.scored.derived, {})] if self.scored else []


def _write_results(state: PanelState, windows: list[Window]) -> Scored | None:
    run = state.run
    panel = scored_panel(state, windows)
    if left_out := [series.name for series in state.series if series not in panel.tables]:
        warn(f"In {state.title}, not captured whole, or stale, and so left out: {', '.join(left_out)}.")

    if not panel.tables or (panel.kind == "pair" and not panel.pairs):
        return None
    captures = [CAPTURE.path(state.name, label) for label in panel.sources if label in state.arm_of]
    inputs = run.inputs(PANEL_PLAN.path(state.name), *captures)
    validations = list(validations_in(run, panel)) if panel.has_rows else []
    if panel.has_rows and not state.is_public:
        panel = PanelFigures(panel).pooled()
    scored = write_panel(panel, run, str, inputs, validations)
    scored.derived.protocol = run.protocol
    folder = (run.folder / SCORES_INDEX.path(state.name)).parent
    for path in (*folder.iterdir(), run.folder / positions_file(state.name), run.folder / TAILS.path(state.name)):
        if path.relative_to(run.folder).as_posix() not in scored.files:  # of arms, pairs or rows that are gone
            path.unlink(missing_ok=True)
    return scored


def scored_panel(state: PanelState, windows: list[Window]) -> ScoredPanel:
    """Of the series that are scored whole."""
    whole = [one for one in state.series if all(state.is_scored(one, w) for w in state.window_ids(one.second))]
    if whole != state.series and state.is_summed:
        panel = ScoredPanel.from_index(built(state.run, SCORES_INDEX, state.name), state.run.folder)
    else:
        panel = _assemble(state, windows, whole)
    panel.heed(state.spec, state.plan, is_named=state.run.protocol.names_panels)
    return panel


def _assemble(state: PanelState, windows: list[Window], whole: list[Series]) -> ScoredPanel:
    spec, plan, labels = state.spec, state.plan, {label for series in whole for label in series}
    if spec.kind == "pair":
        pairs = [pair for pair in state.pairs if Series(*pair) in whole]
        repeats = {arm: [one for one in later if (arm, one) in whole] for arm, later in state.repeats.items()}
    else:
        pairs = [pair for pair in state.pairs if set(MEAN_OF.join(pair).split(MEAN_OF)) <= labels]
        repeats = {
            arm: [one for one in later if one in labels] for arm, later in state.repeats.items() if arm in labels
        }
    reference = plan.reference.model_copy(update={"teacher": spec.teacher, "source": spec.source, "vocab": plan.vocab})
    bootstrap = spec.bootstrap or default_bootstrap(spec.kind)
    records = [record.noting_opening(window) for record, window in zip(plan.windows, windows, strict=False)]
    panel = ScoredPanel(
        state.name, spec.kind, spec.engine_top_k, bootstrap, records, reference, pairs, repeats, plan.errors
    )
    panel.averaged = state.averaged

    def place(label: str, window: Window) -> str:
        if label == TEACHER and spec.source:
            return f"<source:{spec.source}>/{plan.published[window.id].file}"
        return str(state.rows_path(label, window.id))

    for series in whole:
        paths = {
            window: state.scores_path(series, window.id) for window in windows if series in state.series_in(window.id)
        }
        panel.add(series, [(window, kept_scores(path)) for window, path in paths.items() if path], place)
    return panel
