"""A panel beside an earlier result of it, ours or the study's: may they be compared, and does it reproduce?"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from enginecompare.base import figures
from enginecompare.base.jsonio import expecting_layout
from enginecompare.base.text import listing
from enginecompare.blocks.loose import Beside, json_files
from enginecompare.blocks.precision.scored_panel import ScoredPanel
from enginecompare.display.table import NOT_AVAILABLE, Table, figure
from enginecompare.protocol.model import Pair
from enginecompare.protocol.panels import TEACHER
from enginecompare.stats.intervals import Interval, t_interval
from enginecompare.study.window_means import WindowFacts, WindowMeans, is_score_file, read_window_means

# In the study, a second launch moved mean KL by about 1%; another build moves it by far more.
RELATIVE_TOLERANCE = 0.05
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
        return before[id_]["rows"] != after[id_]["rows"] or any(
            None not in both and both[0] != both[1] for both in known
        )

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


def _overall(windows: Mapping[str, Means]) -> Means:
    entries = list(windows.values())
    sizes = [entry["rows"] for entry in entries]
    return {
        metric: float(np.average([entry[metric] for entry in entries], weights=sizes))
        for metric in entries[0]
        if metric != "rows"
    }


def reproduction(name: str, earlier: WindowMeans, now: WindowMeans, arm: str) -> Reproduction:
    if reason := why_not_comparable(earlier, now, (arm, arm)):
        return Reproduction(name, arm, "not comparable", reason)
    before, after = earlier.arms[arm], now.arms[arm]
    means = _overall(before), _overall(after)
    windows = [WindowChange(id_, before[id_], after[id_]) for id_ in after]
    changes = [after[id_]["kl"] - before[id_]["kl"] for id_ in after]
    change, tolerance = t_interval(changes), RELATIVE_TOLERANCE * means[0]["kl"]
    if all(
        abs(after[id_][metric] - before[id_][metric]) <= _IDENTICAL
        for id_ in after
        for metric in before[id_].keys() & after[id_]
    ):
        result = "identical"
    elif change and max(-change.low, change.high) <= tolerance:
        result = "reproduces"
    else:
        result = (
            "does not reproduce" if change and (change.low > tolerance or change.high < -tolerance) else "inconclusive"
        )
    return Reproduction(name, arm, result, "", *means, change, windows)


def lay_panels_beside(run: Path, earlier: Path, beside: Beside) -> None:
    def read(path: Path) -> dict[str, WindowMeans]:
        with expecting_layout(path, "a folder of results"):
            return read_window_means(list(filter(is_score_file, json_files(path, "q/*/*.json").values())))

    panels, old_panels = read(run), read(earlier)
    by_panel = {
        name: [reproduction(name, old_panels[name], means, arm) for arm in means.arms if arm in old_panels[name].arms]
        for name, means in panels.items()
        if name in old_panels
    }
    compared = list(chain.from_iterable(by_panel.values()))
    beside.content["precision"] = compared
    beside.held += [f"{name}: {', '.join(means.arms)}" for name, means in old_panels.items()]
    beside.tables += [_overall_table(name, arms) for name, arms in by_panel.items() if arms]
    beside.tables += [_window_table(one) for one in compared if one.windows]
    if compared:
        beside.reproduces = all(one.result in ("identical", "reproduces") for one in compared)


def _overall_table(panel: str, compared: list[Reproduction]) -> Table:
    columns = ["Arm", "KL, earlier", "KL, now", "Change, by window", "Top-1, earlier", "Top-1, now", "Result"]
    note = (
        f"It reproduces when the 95% interval of the change lies within {RELATIVE_TOLERANCE:.0%} of the earlier"
        " mean KL."
    )
    table = Table(f"against-{panel}", f"Panel {panel} against the earlier results", columns, note)
    for one in compared:
        change = (
            figure(one.kl_change.estimate, figures.signed_nats, one.kl_change.bounds)
            if one.kl_change
            else NOT_AVAILABLE
        )
        kl, top1 = (
            [figure(side.get(name), spell) for side in (one.earlier, one.now)]
            for name, spell in (("kl", figures.nats), ("top1", figures.percent))
        )
        table.add(one.arm, *kl, change, *top1, f"{one.result}: {one.reason}" if one.reason else one.result)
    return table


def _window_table(one: Reproduction) -> Table:
    shown = {"KL": ("kl", figures.nats), "NLL": ("nll", figures.fixed(4)), "Top-1": ("top1", figures.percent)}
    columns = ["Window", *(f"{title}, {when}" for title in shown for when in ("earlier", "now"))]
    table = Table(
        f"against-{one.panel}-{one.arm}",
        f"Panel {one.panel}, {one.arm}, by window",
        columns,
        detail=one.result == "identical",
    )
    for window in one.windows:
        sides = window.earlier, window.now
        table.add(window.window, *(figure(side.get(name), spell) for name, spell in shown.values() for side in sides))
    return table
