"""`ec score` in a run."""

from functools import partial

from enginecompare.base.console import progress, warn
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.fidelity import validations_in
from enginecompare.blocks.precision.panel_state import PanelState, kept_scores
from enginecompare.blocks.precision.plan import score_tallies
from enginecompare.blocks.precision.records import CAPTURE, PANEL_PLAN, SCORES_INDEX
from enginecompare.blocks.precision.result_files import Scored, write_panel
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.tables import arms_table
from enginecompare.blocks.precision.window_scoring import ready_series, score_window
from enginecompare.display.table import Table
from enginecompare.engines.arms import awaits_sources
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.command import Command
from enginecompare.schedule.step import Progress, Step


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
        return [Progress(self.command, "done" if all(tally.is_whole for tally in score_tallies(state)) else "stale")]

    def finish(self) -> None:
        state, windows = self._state, self._state.load_windows()
        state.take_over_scores(state.run)
        if todo := [window for window in windows if ready_series(state, window.id)]:
            from enginecompare.blocks.precision.scoring import in_parallel

            with progress(f"Scoring {state.title}", len(todo)) as advance:
                for _ in in_parallel(partial(score_window, state), todo, self._threads):
                    advance(1)
        self.scored = _write_results(state, windows)

    def failures(self) -> list[str]:
        return self.scored.failures if self.scored else []

    def preview(self) -> list[Table]:
        return [arms_table(self.scored.derived, {})] if self.scored else []


def _write_results(state: PanelState, windows: list[Window]) -> Scored | None:
    run = state.run
    whole = [one for one in state.series if all(state.is_scored(one, w) for w in state.window_ids(one.second))]
    if left_out := [series.name for series in state.series if series not in whole]:
        warn(f"In {state.title}, not captured whole, or stale, and so left out: {', '.join(left_out)}.")
    panel = _assemble(state, windows, whole)
    if not panel.tables or (panel.kind == "pair" and not panel.pairs):
        return None
    captures = [CAPTURE.path(state.name, label) for label in panel.sources if label in state.arm_of]
    inputs = run.inputs(PANEL_PLAN.path(state.name), *captures)
    scored = write_panel(panel, run, str, inputs, list(validations_in(run, panel)))
    scored.derived.protocol = run.protocol
    for path in (run.folder / SCORES_INDEX.path(state.name)).parent.iterdir():  # results of arms or pairs that are gone
        if path.relative_to(run.folder).as_posix() not in scored.files:
            path.unlink()
    return scored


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
    records = [record.noting_opening(window) for record, window in zip(plan.windows, windows, strict=True)]
    panel = ScoredPanel(
        state.name, spec.kind, spec.engine_top_k, bootstrap, records, reference, pairs, repeats, plan.errors
    )
    panel.averaged = state.averaged
    panel.heed(spec, is_named=state.run.protocol.names_panels)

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
