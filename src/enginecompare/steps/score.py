"""`ec score` in a run."""

from pathlib import Path

from enginecompare.base.console import progress, warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, read_json
from enginecompare.base.windows import Window
from enginecompare.precision.cli_records import validate_against_cli
from enginecompare.precision.scored_panel import MEAN_OF, TEACHER, ScoredPanel, Series, default_bootstrap, index_file
from enginecompare.prompts.prompt_set import load_windows
from enginecompare.runs import layout
from enginecompare.steps.panel_output import Scored, write_panel
from enginecompare.steps.panel_state import PanelState, keep_scores, kept_scores


def own_records_path(state: PanelState, label: str, window_id: str) -> Path:
    return state.rows_folder(label) / f"{window_id}.records.json"


def _ready(state: PanelState, window_id: str) -> list[Series]:
    """The series that lack this window's results, and whose rows are here."""
    return [
        series
        for series in state.series_in(window_id)
        if not state.is_scored(series, window_id)
        and all(state.entry(label, window_id) and state.rows_path(label, window_id).is_file() for label in series)
    ]


def score_window(state: PanelState, window: Window) -> None:
    from enginecompare.precision.scoring import WindowScorer

    if not (wanted := _ready(state, window.id)):
        return
    files = {label: state.rows_path(label, window.id) for series in wanted for label in series}
    scorer = WindowScorer(state.spec.kind, state.meta["vocab"], state.spec.engine_top_k)
    for series, scores in scorer.score(window, wanted, files).items():
        for label, source in zip(series, scores.sources, strict=True):
            if source["sha256"] != (state.entry(label, window.id) or {})["sha256"]:
                raise InputError(
                    f"{files[label]} has changed since it was recorded. Delete it, and run `ec run` again."
                )
        path = state.scores_path(series, window.id)
        assert path
        keep_scores(path, scores)


def discard_used_rows(state: PanelState, window_id: str) -> None:
    for label in state.arm_of:
        if (
            state.stored_form(label)[0] != "reference"
            and state.entry(label, window_id)
            and not state.rows_are_needed(label, window_id)
        ):
            state.rows_path(label, window_id).unlink(missing_ok=True)


def score_panel(state: PanelState, jobs: int) -> Scored | None:
    """Score what has been captured whole, and write the panel's results. None if there is nothing yet."""
    run, windows = state.run, load_windows(state.run, state.name)
    state.take_over_scores(run)
    if todo := [window for window in windows if _ready(state, window.id)]:
        from enginecompare.precision.scoring import in_parallel

        with progress(f"Scoring {state.name}", len(todo)) as advance:
            for _ in in_parallel(lambda window: score_window(state, window), todo, jobs):
                advance(1)

    whole = [
        series for series in state.series if all(state.is_scored(series, w) for w in state.window_ids(series.second))
    ]
    if left_out := [series.name for series in state.series if series not in whole]:
        warn(f"Panel {state.name}: not captured whole, or stale, and so left out: {', '.join(left_out)}.")
    panel = _assemble(state, windows, whole)
    if not panel.tables or (panel.kind == "pair" and not panel.pairs):
        return None
    records = [layout.capture(state.name, label) for label in panel.sources if label in state.arm_of]
    inputs = run.inputs(layout.panel_plan(state.name), *records)
    scored = write_panel(
        panel, run, lambda file: layout.panel_file(state.name, file), inputs, _validations(state, panel)
    )
    for path in (run.folder / layout.panel_file(state.name, "")).iterdir():  # results of arms or pairs that are gone
        if path.relative_to(run.folder).as_posix() not in scored.files:
            path.unlink()
    return scored


def _assemble(state: PanelState, windows: list[Window], whole: list[Series]) -> ScoredPanel:
    spec, labels = state.spec, {label for series in whole for label in series}
    if spec.kind == "pair":
        pairs = [pair for pair in state.pairs if Series(*pair) in whole]
        repeats = {arm: [label for label in own if (arm, label) in whole] for arm, own in state.repeats.items()}
    else:
        pairs = [pair for pair in state.pairs if set(MEAN_OF.join(pair).split(MEAN_OF)) <= labels]
        repeats = {
            arm: [label for label in own if label in labels] for arm, own in state.repeats.items() if arm in labels
        }
    reference = state.meta["reference"] | {"teacher": spec.teacher, "source": spec.source, "vocab": state.meta["vocab"]}
    bootstrap = spec.bootstrap or default_bootstrap(spec.kind)
    panel = ScoredPanel(
        state.name,
        spec.kind,
        spec.engine_top_k,
        bootstrap,
        state.meta["windows"],
        reference,
        pairs,
        repeats,
        state.meta["errors"],
    )

    def place(label: str, window: Window) -> str:
        if label == TEACHER and spec.source:
            return f"<source:{spec.source}>/{state.meta['published'][window.id]['file']}"
        return str(state.rows_path(label, window.id))

    for series in whole:
        paths = {
            window: state.scores_path(series, window.id) for window in windows if series in state.series_in(window.id)
        }
        panel.add(series, [(window, kept_scores(path)) for window, path in paths.items() if path], place)
    return panel


def _validations(state: PanelState, panel: ScoredPanel) -> list[Json]:
    """Where an engine scored its own rows too, its records against ours."""
    found = []
    for label in panel.arms if panel.kind == "reference" else ():
        paths = [own_records_path(state, label, window_id) for window_id in state.window_ids(label)]
        if all(path.is_file() for path in paths):
            records = [record for path in paths for record in read_json(path)]
            found.append(validate_against_cli(panel, label, {"records": records}, same_dump=True))
    return found


def scores_state(state: PanelState) -> str:
    """`done`, `stale` or `to do`: whether the published scores are those of every planned capture."""
    index = state.run.read(layout.panel_file(state.name, index_file(state.name)), "panel-scores")
    if index is None:
        return "to do" if state.series else "done"
    current = [list(series) for series in state.series] == index["series"] and list(map(list, state.pairs)) == index[
        "pairs"
    ]
    for label in {label for series in state.series for label in series} if current else ():
        scored = {window_id: source["sha256"] for window_id, source in index["sources"][label].items()}
        current &= scored == {w: (state.entry(label, w) or {}).get("sha256") for w in state.window_ids(label)}
    return "done" if current else "stale"
