"""A panel beside an earlier result of it, ours or the study's: may they be compared, and does it reproduce?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import fmean

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.base.jsonio import expecting_layout
from enginecompare.base.text import capitalised, listing
from enginecompare.blocks.loose import Beside, json_files
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.display.table import NOT_AVAILABLE, Cell, Table, figure
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import TEACHER, panel_title
from enginecompare.stats.intervals import Interval, t_interval
from enginecompare.study.tails import Tail, Tails, is_tails_file, stated_tails, supported
from enginecompare.study.window_means import ALL_WINDOWS, WindowFacts, WindowMeans, is_score_file, read_window_means

# In the study, a second launch moved mean KL by about 1%; another build moves it by far more.
RELATIVE_TOLERANCE = 0.05
# A pair panel is judged by each arm's NLL. Between two of the study's launches its KL moved by 11%, while the
# change in NLL stayed within about 0.003.
NLL_TOLERANCE = 0.01
SHOWN_MEANS = {"KL": ("kl", figures.nats), "NLL": ("nll", figures.fixed(4)), "Top-1": ("top1", figures.percent)}
_IDENTICAL = 1e-12
# In a window's mean NLL, a float32 teacher moves by under 1e-6 between two CPUs, and by over 5e-5 in float16.
_SAME_TEACHER_NLL = 1e-5
Means = Mapping[str, float]


@dataclass(frozen=True)
class WindowChange:
    window: str
    earlier: Means
    now: Means


@dataclass(frozen=True)
class Reproduction:
    panel: str
    arm: str
    result: str
    """`identical`, `reproduces`, `does not reproduce`, `inconclusive` or `not comparable`."""
    reason: str = ""
    earlier: Means = field(default_factory=dict)
    now: Means = field(default_factory=dict)
    """The means over all windows."""
    kl_change: Interval | None = None
    windows: list[WindowChange] = field(default_factory=list)
    nll_change: Interval | None = None
    """In a pair panel, by document."""


@dataclass(frozen=True)
class TailChange:
    panel: str
    series: str
    earlier: Tail
    now: Tail


def _has_other_teacher(first: WindowFacts, second: WindowFacts) -> bool:
    """As far as is known. Another machine's rounding is allowed."""
    if first.teacher_sha256 and first.teacher_sha256 == second.teacher_sha256:
        return False
    if first.teacher_nll is None or second.teacher_nll is None:
        return bool(first.teacher_sha256 and second.teacher_sha256)
    return not math.isclose(first.teacher_nll, second.teacher_nll, abs_tol=_SAME_TEACHER_NLL)


def why_not_comparable(earlier: WindowMeans, now: WindowMeans, arms: Pair, teacher_advice: str = "") -> str | None:
    """`arms` names one on each side."""
    before, after = earlier.arms[arms[0]], now.arms[arms[1]]
    if earlier.kl_kind != now.kl_kind:
        return f"the kind of KL was {earlier.kl_kind} and is {now.kl_kind}"

    def is_unlike(id_: str) -> bool:
        first, second = earlier.facts[id_], now.facts[id_]
        known = (first.tokens_sha256, second.tokens_sha256), (first.first_row, second.first_row)
        sizes = before[id_].get("rows"), after[id_].get("rows")
        return any(None not in both and both[0] != both[1] for both in (*known, sizes))

    if odd := [id_ for id_ in before | after if id_ not in before or id_ not in after or is_unlike(id_)]:
        return f"window {listing(odd, 3)} has other tokens or rows, or is missing on one side"
    if odd := [id_ for id_ in after if _has_other_teacher(earlier.facts[id_], now.facts[id_])]:
        return f"the teacher's rows of window {listing(odd, 3)} differ by more than rounding{teacher_advice}"
    return None


def window_facts(panel: ScoredPanel, arm: str) -> WindowMeans:
    """What `why_not_comparable` needs of a scored panel."""
    means, table = WindowMeans(panel.kl_kind, {arm: {}}), panel.fullest_table
    for window, span in panel.window_spans(table):
        means.arms[arm][window.window_id] = {"rows": window.n_rows}
        means.facts[window.window_id] = WindowFacts(
            tokens_sha256=window.tokens_sha256,
            first_row=window.first_row,
            teacher_sha256=panel.sources[TEACHER][window.window_id].sha256,
            teacher_nll=float(table["ref_nll"][span].mean()),
        )
    return means


def _as_one_window(means: WindowMeans, arm: str) -> WindowMeans:
    rows = sum(entry["rows"] for entry in means.arms[arm].values())
    return WindowMeans(means.kl_kind, {arm: {ALL_WINDOWS: {"rows": rows, **means.overall(arm)}}})


def reproduction(name: str, earlier: WindowMeans, now: WindowMeans, arm: str) -> Reproduction:
    has_windows = ALL_WINDOWS not in earlier.arms[arm]
    now = now if has_windows or now.is_of_pairs else _as_one_window(now, arm)
    if reason := why_not_comparable(earlier, now, (arm, arm)):
        return Reproduction(name, arm, "not comparable", reason)
    before, after, means = earlier.arms[arm], now.arms[arm], (earlier.overall(arm), now.overall(arm))
    metric, tolerance = ("nll", NLL_TOLERANCE) if now.is_of_pairs else ("kl", RELATIVE_TOLERANCE * means[0]["kl"])
    changes: dict[str | None, list[float]] = {}
    for id_ in after:  # the windows of a pair panel are prefixes of one another
        cluster = now.facts[id_].doc_id if now.is_of_pairs else id_
        changes.setdefault(cluster, []).append(after[id_][metric] - before[id_][metric])
    gaps = list(map(fmean, changes.values()))
    change = t_interval(gaps) if has_windows else Interval(gaps[0], gaps[0], gaps[0])
    shared = ((before[id_][key], after[id_][key]) for id_ in after for key in before[id_].keys() & after[id_])
    if all(abs(second - first) <= _IDENTICAL for first, second in shared):
        result = "identical"
    elif change and max(-change.low, change.high) <= tolerance:
        result = "reproduces"
    elif change and (change.low > tolerance or change.high < -tolerance):
        result = "does not reproduce"
    else:
        result = "inconclusive"
    if not has_windows:
        return Reproduction(name, arm, result, "by the mean alone, which is all that the earlier file gives", *means)
    windows = [WindowChange(id_, before[id_], after[id_]) for id_ in after]
    found = Reproduction(name, arm, result, "", *means, windows=windows)
    return replace(found, nll_change=change) if now.is_of_pairs else replace(found, kl_change=change)


def _read(path: Path) -> tuple[dict[str, WindowMeans], dict[str, Tails]]:
    files = json_files(path, "q/*.json", "q/*/*.json", "tails/*.json", "p[ab]*/*.json", "q2/*.json")
    with expecting_layout(path, "a folder of results"):
        tails = [stated_tails(content, file) for file, content in files.items() if is_tails_file(content)]
        return read_window_means(list(filter(is_score_file, files.values()))), {one.panel: one for one in tails}


def lay_panels_beside(run: Path, earlier: Path, beside: Beside) -> None:
    (panels, tails), (old_panels, old_tails) = _read(run), _read(earlier)
    by_panel = {
        name: [reproduction(name, old_panels[name], means, arm) for arm in means.arms if arm in old_panels[name].arms]
        for name, means in panels.items()
        if name in old_panels
    }
    compared = list(chain.from_iterable(by_panel.values()))
    unlike = {one.panel for one in compared if one.result == "not comparable"}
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
    beside.comparable += sum(one.result != "not comparable" for one in compared)
    if compared:
        beside.reproduces = all(one.result in ("identical", "reproduces") for one in compared)
        beside.passed_over += [
            f"{arm} in panel {name}"
            for name, means in panels.items()
            for arm in means.arms
            if name not in old_panels or arm not in old_panels[name].arms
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
        f"It reproduces when the 95% interval of the change lies within {margin}.",
    )
    for one in compared:
        change, sides = one.kl_change or one.nll_change, (one.earlier, one.now)
        table.add(
            one.arm,
            *_side_by_side(sides, [SHOWN_MEANS[judged]]),
            figure(change.estimate, figures.signed_nats, change.bounds) if change else NOT_AVAILABLE,
            *_side_by_side(sides, map(SHOWN_MEANS.__getitem__, others)),
            f"{one.result}: {one.reason}" if one.reason else one.result,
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
    table = Table(
        f"against-{one.panel}-{one.arm}", title, ["Window", *_titles(shown)], detail=one.result == "identical"
    )
    for window in one.windows:
        table.add(window.window, *_side_by_side((window.earlier, window.now), shown.values()))
    return table
