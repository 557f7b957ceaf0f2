"""Scoring one window of a run: afterwards, beside a capture, or while its rows come."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import psutil

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.columns import WindowScores
from enginecompare.blocks.precision.panel_state import PanelState, keep_scores
from enginecompare.blocks.precision.row_files import PassingRows
from enginecompare.blocks.precision.row_writer import CheckedRows
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.protocol.panels import TEACHER

if TYPE_CHECKING:
    from enginecompare.blocks.precision.scoring import WindowScorer


def _scorer(state: PanelState) -> "WindowScorer":
    from enginecompare.blocks.precision.scoring import WindowScorer  # numba is slow to load

    return WindowScorer(state.spec.kind, state.plan.vocab, state.spec.engine_top_k)


def _is_here(state: PanelState, label: str, window_id: str) -> bool:
    return bool(state.rows_sha256(label, window_id)) and state.rows_path(label, window_id).is_file()


def ready_series(state: PanelState, window_id: str) -> list[Series]:
    """The series that lack this window's results, and whose rows are here."""
    return [
        series
        for series in state.series_in(window_id)
        if not state.is_scored(series, window_id) and all(_is_here(state, label, window_id) for label in series)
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
        is_full_size = state.stored_form(label)[0] != "reference"
        if is_full_size and state.rows_sha256(label, window.id) and not state.rows_are_needed(label, window.id):
            state.rows_path(label, window.id).unlink(missing_ok=True)


def only_use(state: PanelState, label: str, window_id: str) -> Series | None:
    """The one series that a label's full rows are for, if its other side is here. They then need not be stored."""
    uses = [series for series in state.series_in(window_id) if label in series]
    if label == TEACHER or state.stored_form(label)[0] != "full" or len(uses) != 1:
        return None
    return uses[0] if all(side == label or _is_here(state, side, window_id) for side in uses[0]) else None


def score_in_passing(state: PanelState, series: Series, label: str, rows: CheckedRows) -> WindowScores:
    first, second = (PassingRows(rows) if side == label else state.rows_path(side, rows.window.id) for side in series)
    return _scorer(state).score_passing(rows.window, series, (first, second))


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
