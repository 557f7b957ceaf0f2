"""What a panel's captures and scores should hold, and what they do."""

from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.records import SCORES_INDEX, ScoresIndex
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.command import Command
from enginecompare.schedule.tally import Tally


def capture_tally(state: PanelState, label: str) -> Tally:
    arm, record, planned = state.arm_of[label], state.record(label), state.window_ids(label)
    command, labels = Command("capture", arm, panel=state.name), state.spec.labels(arm)
    if len(labels) > 1:
        command = command.with_flags("--pass", str(1 if label == TEACHER else labels.index(label) + 1))
    subject = f"the capture of {label} in {state.title}"
    tally = Tally(part=state.name, arm=arm, subject=subject, command=command, items="windows", planned=planned)
    tally.count(list(record.windows), {window_id: bool(state.rows_sha256(label, window_id)) for window_id in planned})
    if record.windows:
        tally.hold_to_one_engine(state.engine(label), record.origins)
        # What a scorer says of itself is too little to hold against another block's engine.
        tally.identity = tally.identity if record.identity else None
    return tally


def _lays_out(index: ScoresIndex, state: PanelState) -> bool:
    return (index.pairs, {arm: later for arm, later in index.repeats.items() if later}) == (
        state.pairs,
        {arm: later for arm, later in state.repeats.items() if arm in index.sources},
    )


def score_tallies(state: PanelState) -> list[Tally]:
    """For each arm: whether the published scores are those of all its planned captures, and of no others."""
    index = state.run.find(SCORES_INDEX, state.name)
    held = [Series(*series) for series in index.series] if index else []
    is_laid_out_as_planned = not index or held != state.series or _lays_out(index, state)

    def is_fresh(series: Series) -> bool:
        return is_laid_out_as_planned and all(
            {window_id: source.sha256 for window_id, source in (index.sources.get(label, {}) if index else {}).items()}
            == {window_id: state.rows_sha256(label, window_id) for window_id in state.window_ids(label)}
            for label in series
        )

    def arm_of(series: Series) -> str:
        return state.arm_of.get(series.second, series.second)

    tallies = []
    for arm in dict.fromkeys(map(arm_of, [*state.series, *held])):
        planned = [series for series in state.series if arm_of(series) == arm]
        tally = Tally(
            part=state.name,
            arm=arm,
            subject=f"the scoring of {arm} in {state.title}",
            command=Command("score", panel=state.name),
            observes=False,
            items="passes",
            planned=[series.name for series in planned],
        )
        tally.count(
            [series.name for series in held if arm_of(series) == arm],
            {series.name: series not in held or is_fresh(series) for series in planned},
        )
        tallies.append(tally)
    return tallies
