"""`ec summarize --against`: a run beside an earlier one, or beside the study's published files."""

import re
from dataclasses import asdict
from pathlib import Path

from enginecompare.audit.against import RELATIVE_TOLERANCE, Reproduction, receipts_differ, reproduction
from enginecompare.audit.published import WindowMeans, is_score_file, read_window_means
from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout, read_json
from enginecompare.report.table import NOT_AVAILABLE, Table, figure
from enginecompare.serving.receipts import Receipt, recompute
from enginecompare.serving.throughput import METRICS, compare


def read_results(path: Path) -> tuple[dict[str, WindowMeans], dict[str, Receipt]]:
    """The precision results and the Block T receipts in a run, in a folder of the study's layout, or in one file."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    patterns = ("*.json", "q/*/*.json", "t/*-block-t.json")
    paths = [path] if path.is_file() else sorted({found for pattern in patterns for found in path.glob(pattern)})
    contents = [content for content in map(read_json, paths) if isinstance(content, dict)]
    with expecting_layout(path, "a folder of results"):
        stored = [
            one
            for content in contents
            for one in ([content] if "batches" in content else content.get("runs", {}).values())
        ]
        # The study numbered the runs of an arm: V1-r1.
        receipts = {re.sub(r"-r1$", "", one["label"]): recompute(one, path) for one in stored if "batches" in one}
        return read_window_means(list(filter(is_score_file, contents))), receipts


def lay_beside(run: Path, earlier: Path) -> tuple[Json, list[Table]]:
    (panels, receipts), (old_panels, old_receipts) = read_results(run), read_results(earlier)
    found = [
        reproduction(name, old_panels[name], means, arm)
        for name, means in panels.items()
        for arm in means.arms
        if name in old_panels and arm in old_panels[name].arms
    ]
    speeds = [
        {
            "arm": label,
            "differs": receipts_differ(old_receipts[label], receipt),
            **compare(old_receipts[label], receipt, [])["overall"],
        }
        for label, receipt in receipts.items()
        if label in old_receipts
    ]
    if not found and not speeds:
        held = [f"{name}: {', '.join(means.arms)}" for name, means in old_panels.items()] + [
            f"Block T: {label}" for label in old_receipts
        ]
        raise InputError(
            f"{earlier} has no arm of this run in a panel of the same name, or in Block T. It holds"
            f" {'; '.join(held) or 'no results'}."
        )
    tables = [
        table for name in panels if (table := _overall_table(name, [one for one in found if one.panel == name])).rows
    ]
    tables += [_window_table(one) for one in found if one.windows] + [_speed_table(speeds)] * bool(speeds)
    reproduces = all(one.result in ("identical", "reproduces") for one in found) if found else None
    return {"reproduces": reproduces, "precision": [asdict(one) for one in found], "speed": speeds}, tables


def _overall_table(panel: str, found: list[Reproduction]) -> Table:
    columns = ["Arm", "KL, earlier", "KL, now", "Change, by window", "Top-1, earlier", "Top-1, now", "Result"]
    note = (
        f"It reproduces when the 95% interval of the change lies within {RELATIVE_TOLERANCE:.0%} of the earlier"
        " mean KL."
    )
    table = Table(f"against-{panel}", f"Panel {panel} against the earlier results", columns, note)
    for one in found:
        change = (
            figure(one.kl_change.estimate, figures.signed_nats, one.kl_change.bounds)
            if one.kl_change
            else NOT_AVAILABLE
        )
        kl, top1 = (
            [figure(side.get(name), spell) for side in (one.earlier, one.now)]
            for name, spell in (("kl", figures.nats), ("top1", figures.percent))
        )
        table.add(one.arm, *kl, change, *top1, one.result + f": {one.reason}" * bool(one.reason))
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
        table.add(
            window["window"],
            *(figure(window[when].get(name), spell) for name, spell in shown.values() for when in ("earlier", "now")),
        )
    return table


def _speed_table(speeds: list[Json]) -> Table:
    columns = ["Arm", "Decode", "Aggregate", "First token", "Prefill", "Not like for like"]
    table = Table(
        "against-speed",
        "Speed, now over earlier",
        columns,
        "Over the cells that both measured. Speed belongs to the machine too.",
    )
    for speed in speeds:
        ratios = (
            figure(speed[metric]["ratio"], figures.ratio, speed[metric]["ci95"]) if speed[metric] else NOT_AVAILABLE
            for metric in METRICS
        )
        table.add(speed["arm"], *ratios, speed["differs"] or "")
    return table
