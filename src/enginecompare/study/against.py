"""`ec summarize --against`: a run beside an earlier one, ours or the study's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path

from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.figures import Spelling
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, expecting_layout, read_json, read_object
from enginecompare.base.text import capitalised, listing
from enginecompare.blocks.precision.measures import PanelSide, panel_difference, panel_measures
from enginecompare.blocks.precision.records import CAPTURE, CaptureRecord
from enginecompare.blocks.precision.scored_panel import why_not_comparable
from enginecompare.blocks.registry import blocks_of
from enginecompare.blocks.throughput.ratios import SPEEDS, compare_speeds
from enginecompare.blocks.throughput.records import GridReceipt
from enginecompare.blocks.throughput.tables import ratio_cell
from enginecompare.compare.decision import Outcome, decide
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import Difference, Unit
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, figure
from enginecompare.layouts.plans import own_label
from enginecompare.layouts.positions import Tail, Tails, is_tails_file, stated_tails, supported
from enginecompare.protocol.model import Margins
from enginecompare.protocol.panels import TEACHER, panel_title
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.study.files import FileSummary
from enginecompare.study.window_means import ALL_WINDOWS, SHOWN_MEANS, WindowMeans, is_score_file, read_window_means

# In the study, a second launch moved mean KL by about 1%; another build moves it by far more.
RELATIVE_TOLERANCE = 0.05
# A pair panel is judged by each arm's NLL. Between two of the study's launches its KL moved by 11%, while the
# change in NLL stayed within about 0.003.
NLL_TOLERANCE = 0.01
_IDENTICAL = 1e-12

Means = Mapping[str, float]


@dataclass
class Beside:
    """A run's results beside earlier ones."""

    earlier: Path
    content: dict[str, object] = field(default_factory=dict)
    """For `--json`."""
    tables: list[Table] = field(default_factory=list)
    held: list[str] = field(default_factory=list)
    """What the earlier results consist of."""
    passed_over: list[str] = field(default_factory=list)
    """The run's results that have no earlier ones."""
    reproduces: bool | None = None
    comparable: int = 0
    """How many of the run's results have their like among the earlier ones."""
    shared: set[tuple[str, str]] = field(default_factory=set)
    """What is left out, since `measured_once` names it."""


@dataclass(frozen=True)
class WindowChange:
    window: str
    earlier: Means
    now: Means


@dataclass(frozen=True)
class Reproduction:
    panel: str
    arm: str
    result: Outcome
    """It reproduces if that is "within margin"."""
    reason: str
    earlier: Means = field(default_factory=dict)
    now: Means = field(default_factory=dict)
    """The means over all windows."""
    kl_change: Interval | None = None
    windows: list[WindowChange] = field(default_factory=list)
    nll_change: Interval | None = None
    """In a pair panel, by document."""
    is_identical: bool = False


@dataclass(frozen=True)
class TailChange:
    panel: str
    series: str
    earlier: Tail
    now: Tail


def measured_once(run: Run, earlier: Path) -> Iterator[tuple[str, str]]:
    """Each panel or block and label whose measurement is the very same in both: in a copy, or through `--reuse`."""
    for name in filter(lambda name: (earlier / name).is_file(), CAPTURE.paths_in(run.folder)):
        ours, theirs = (CaptureRecord.read(folder / name) for folder in (run.folder, earlier))
        # Rows may well come out the same again, but not the time that they took.
        times = [{(id_, rows.seconds) for id_, rows in one.windows.items()} for one in (ours, theirs)]
        if ours.label != TEACHER and all(times) and (times[0] <= times[1] or times[1] <= times[0]):
            yield ours.panel, ours.label
    if (earlier / layout.RUN).is_file() and read_object(earlier / layout.RUN).get("uid") == run.uid:
        for block, arm in product(blocks_of(run.protocol), run.protocol.arms):
            paths = [folder / block.records[0].path(arm) for folder in (run.folder, earlier) if block.records]
            if paths and all(map(Path.is_file, paths)) and sha256_file(paths[0]) == sha256_file(paths[1]):
                yield block.name, arm


def not_measured_again(labels: Iterable[str], earlier: Path) -> InputError:
    return InputError(
        f"{listing(sorted(set(labels)))} was not measured again: the records are those of {earlier}, so they cannot"
        " differ. Measure into a new run, with --reuse-teacher in place of any --reuse."
    )


def _as_one_window(means: WindowMeans, arm: str) -> WindowMeans:
    rows = sum(entry["rows"] for entry in means.arms[arm].values())
    return WindowMeans(means.kl_kind, {arm: {ALL_WINDOWS: {"rows": rows, **means.overall(arm)}}})


def reproduction(name: str, earlier: WindowMeans, now: WindowMeans, arm: str) -> Reproduction:
    if arm not in now.arms:
        return Reproduction(name, arm, "not checked", "this run has no scores of it")
    has_windows = ALL_WINDOWS not in earlier.arms[arm]
    now = now if has_windows or now.is_of_pairs else _as_one_window(now, arm)
    panels = earlier.as_panel(name), now.as_panel(name)
    if reason := why_not_comparable(*panels, arm):
        return Reproduction(name, arm, "not checked", reason)
    before, after, means = earlier.arms[arm], now.arms[arm], (earlier.overall(arm), now.overall(arm))
    # The windows of a pair panel are prefixes of one another, so only its documents are independent.
    metric, unit = ("nll", "document") if now.is_of_pairs else ("kl", "window")
    tolerance = NLL_TOLERANCE if now.is_of_pairs else RELATIVE_TOLERANCE * means[0]["kl"]
    measure = replace(
        panel_measures(name, "teacher", Margins())[metric], tolerance=tolerance, says_which_is_right=False
    )
    shared = ((before[id_][key], after[id_][key]) for id_ in after for key in before[id_].keys() & after[id_])
    is_identical = all(abs(second - first) <= _IDENTICAL for first, second in shared)
    difference: Difference | None
    if is_identical or not has_windows:
        gap = 0.0 if is_identical else means[1][metric] - means[0][metric]
        remark = "they are identical" if is_identical else "by the mean alone, which is all that the earlier file gives"
        difference = Difference(
            gap, len(after), Unit(unit, has_floor=False), Interval(gap, gap, gap), remarks=(remark,)
        )
    else:
        first, second = (PanelSide(replace(panel, resamples=False), [arm]) for panel in panels)
        difference = panel_difference(first, second, metric, unit)
    decision = decide((f"earlier {arm}", arm), measure, difference)
    found = Reproduction(name, arm, decision.outcome, decision.reason, *means, is_identical=is_identical)
    if not has_windows:
        return found
    found = replace(found, windows=[WindowChange(id_, before[id_], after[id_]) for id_ in after])
    change = difference.declared if difference else None
    return replace(found, nll_change=change) if now.is_of_pairs else replace(found, kl_change=change)


def _read(path: Path) -> tuple[dict[str, WindowMeans], dict[str, Tails]]:
    files = json_files(path, "q/*.json", "q/*/*.json", "tails/*.json", "p[ab]*/*.json", "q2/*.json")
    with expecting_layout(path, "a folder of results"):
        tails = [stated_tails(content, file) for file, content in files.items() if is_tails_file(content)]
        return read_window_means(list(filter(is_score_file, files.values()))), {one.panel: one for one in tails}


def _lay_panels_beside(run: Run, beside: Beside) -> None:
    (panels, tails), (old_panels, old_tails) = _read(run.folder), _read(beside.earlier)
    unscored = (name for name in run.protocol.panels if name in old_panels and name not in panels)
    panels |= {name: WindowMeans(old_panels[name].kl_kind) for name in unscored}
    by_panel = {
        name: [
            reproduction(name, old_panels[name], means, arm)
            for arm in dict.fromkeys([*means.arms, *run.protocol.panels[name].arms])
            if arm in old_panels[name].arms and (name, arm) not in beside.shared
        ]
        for name, means in panels.items()
        if name in old_panels and name in run.protocol.panels
    }
    compared = list(chain.from_iterable(by_panel.values()))
    unlike = {name for name, arms in by_panel.items() if all(one.result == "not checked" for one in arms)}
    tail_changes = [
        TailChange(name, series, old_tails[name].by_series[series], tail)
        for name in tails
        for series, tail in tails[name].by_series.items()
        if name not in unlike and name in old_tails and series in old_tails[name].by_series
    ]
    beside.content |= {"precision": compared, "tails": tail_changes}
    beside.held += [f"{name}: {', '.join(means.arms)}" for name, means in old_panels.items()]
    headings = {name: capitalised(panel_title(name, is_named=len(panels) > 1)) for name in panels}
    beside.tables += [
        _overall_table(headings[name], arms, panels[name].is_of_pairs) for name, arms in by_panel.items() if arms
    ]
    beside.tables += [_tails_table(tail_changes)] if tail_changes else []
    beside.tables += [_window_table(headings[one.panel], one) for one in compared if one.windows]
    beside.comparable += sum(one.result != "not checked" for one in compared)
    if compared:
        beside.reproduces = all(one.result == "within margin" for one in compared)
        beside.passed_over += [
            f"{arm} in panel {name}"
            for name, means in panels.items()
            for arm in means.arms
            if arm not in (one.arm for one in by_panel.get(name, ()))
        ]


def _side_by_side(sides: Sequence[Mapping[str, float | None]], shown: Iterable[tuple[str, Spelling]]) -> list[Cell]:
    return [figure(side.get(name), spell) for name, spell in shown for side in sides]


def _titles(names: Iterable[str]) -> list[str]:
    return [f"{name}, {when}" for name in names for when in ("earlier", "now")]


def _overall_table(heading: str, compared: list[Reproduction], is_of_pairs: bool) -> Table:
    judged, *others = ["NLL"] if is_of_pairs else ["KL", "Top-1"]
    cluster = "document" if is_of_pairs else "window"
    margin = f"{NLL_TOLERANCE} nats" if is_of_pairs else f"{RELATIVE_TOLERANCE:.0%} of the earlier mean KL"
    table = Table(
        f"against-{compared[0].panel}",
        f"{heading} against the earlier results",
        ["Arm", *_titles([judged]), f"Change, by {cluster}", *_titles(others), "Result"],
        f"The margin is {margin}, either way.",
    )
    for one in compared:
        change, sides = one.kl_change or one.nll_change, (one.earlier, one.now)
        table.add(
            one.arm,
            *_side_by_side(sides, [SHOWN_MEANS[judged]]),
            figure(change.estimate, figures.signed_nats, change.bounds) if change else NOT_AVAILABLE,
            *_side_by_side(sides, map(SHOWN_MEANS.__getitem__, others)),
            f"{one.result}: {one.reason}",
        )
    return table


def _tails_table(changes: list[TailChange]) -> Table:
    shown = {"Mean": "kl_mean", "p99": "kl_p99", "p99.9": "kl_p99.9"}
    note = "A tail rests on few rows and has no interval, so it has no part in the answer."
    table = Table("against-tails", "Tails of KL against the earlier ones, nats", ["Panel", "Of", *_titles(shown)], note)
    for one in changes:
        cells = _side_by_side(
            (supported(one.earlier), supported(one.now)), ((name, figures.nats) for name in shown.values())
        )
        table.add(one.panel, one.series, *cells)
    return table


def _window_table(heading: str, one: Reproduction) -> Table:
    shown = {title: column for title, column in SHOWN_MEANS.items() if column[0] in one.now}
    title = f"{heading}, {one.arm}, by window"
    table = Table(f"against-{one.panel}-{one.arm}", title, ["Window", *_titles(shown)], detail=one.is_identical)
    for window in one.windows:
        table.add(window.window, *_side_by_side((window.earlier, window.now), shown.values()))
    return table


def json_files(path: Path, *patterns: str) -> dict[Path, Json]:
    """One file; or in a folder those at its top, and those that the patterns find."""
    paths = (
        [path]
        if path.is_file()
        else sorted({*path.glob("*.json"), *(file for pattern in patterns for file in path.glob(pattern))})
    )
    return {file: content for file in paths if isinstance(content := read_json(file), dict)}


def _receipts(path: Path) -> dict[str, GridReceipt]:
    receipts = FileSummary().receipts(json_files(path, "t/*.json"), "T", GridReceipt)
    return {receipt.label if receipt.is_ours else own_label(receipt.label): receipt for receipt in receipts}


def _lay_speeds_beside(run: Run, beside: Beside) -> None:
    now, before = _receipts(run.folder), _receipts(beside.earlier)
    table = Table(
        "against-speed",
        "Speed, now over earlier",
        ["Arm", *(speed.column for speed in SPEEDS), "Not like for like"],
        "Over the cells that both measured. Speed belongs to the machine and the hour too, so there is no interval.",
    )
    entries = []
    for label in (label for label in now if label in before and ("t", label) not in beside.shared):
        overall, reason = compare_speeds(before[label], now[label], []).overall, before[label].unlike(now[label])
        for ratio in filter(None, overall.values()):
            ratio.ci95 = None
        table.add(label, *map(ratio_cell, overall.values()), reason or "")
        entries.append({"arm": label, "differs": reason, **overall})
    beside.content["speed"] = entries
    beside.held += [f"Block T: {label}" for label in before]
    if entries:
        beside.tables.append(table)


def lay_beside(run: Run, earlier: Path) -> Beside:
    """`earlier` is a run, a folder in the study's layout, one file, or the study's checkout."""
    if not earlier.exists():
        raise InputError(f"{earlier} does not exist.")
    candidates = [path.parent for path in sorted(earlier.glob(f"results/*/{layout.RUN}"))] if earlier.is_dir() else []
    besides = [Beside(folder, shared=set(measured_once(run, folder))) for folder in candidates or [earlier]]
    for beside in besides:
        _lay_panels_beside(run, beside)
        _lay_speeds_beside(run, beside)
    beside = max(besides, key=lambda one: (one.comparable, len(one.tables)))
    if not beside.tables and beside.shared:
        raise not_measured_again((label for _, label in beside.shared), beside.earlier)
    if not beside.tables:
        held = "; ".join(dict.fromkeys(held for one in besides for held in one.held))
        raise InputError(
            f"{earlier} has no arm of this run in a panel of the same name, or in Block T. It holds"
            f" {held or 'no results'}."
        )
    return beside
