"""Checks of a panel that need its per-row results."""

import numpy as np

from enginecompare.base import figures
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.blocks.precision.measures import PanelSide, cluster_interval, cluster_means, is_broken
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import primary_rows
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.blocks.precision.window_checks import Contrast
from enginecompare.compare.bootstrap import Columns, Group, Metric, minus
from enginecompare.compare.finding import Finding, Findings, NotRun, objection_if

_OUTLIER_FACTOR = 5
_NOISY_SHARE = 0.25
_SHARED_ROWS_SHARE = 0.25


def broken_arms(panel: ScoredPanel) -> Findings:
    for arm in panel.arms:
        if panel.kind != "pair" and is_broken(table := panel.table(arm)):
            kl, top1 = (float(table[name][primary_rows(table)].mean()) for name in ("kl", "top1"))
            text = (
                f"{panel.heading}: {arm} looks broken, with mean KL {figures.nats(kl)} and top-1 agreement"
                f" {figures.percent(top1)}. Check its conversion, tokenizer and settings before comparing it."
            )
            yield Finding("broken", panel.subject(arm, key=arm), "objection", text, {"kl": kl, "top1": top1})


def faulty_rows(derived: PanelFigures) -> Findings:
    panel = derived.panel
    for key, field, messages in (("errors", "grave", derived.errors), ("notes", "notes", derived.notes)):
        if messages:
            text = f"{panel.heading}: {messages[0]}"
            if len(messages) > 1:
                text += f" And {len(messages) - 1} more, under `{key}` in its result files."
            arms = [arm for series, faults in derived.faults.items() if getattr(faults, field) for arm in series]
            severity = objection_if(key == "errors")
            yield Finding(f"row-{key}", panel.subject(*dict.fromkeys(arms)), severity, text, {"count": len(messages)})


def _repeated(panel: ScoredPanel) -> list[tuple[str, str, Columns, Columns]]:
    """Each arm and repeat with the columns of both, over the rows that the repeat covers."""
    repeats = []
    for arm, label in ((arm, label) for arm, labels in panel.repeats.items() for label in labels):
        if panel.kind == "pair":
            both = panel.tables[Series(arm, label)]
            first, second = (both | {name: both[side + name] for name in ("nll", "entropy")} for side in ("a_", "b_"))
        else:
            first, second = panel.table(arm), panel.table(label)
        repeats.append((arm, label, first, second))
    return repeats


def determinism(panel: ScoredPanel) -> Findings:
    """Where repeats part says more about the cause of the noise than its size does."""
    if not _repeated(panel):
        yield NotRun("determinism", panel.subject(), "no arm was repeated")
    for arm, label, first, second in _repeated(panel):
        equal = (first["nll"] == second["nll"]) & (first["entropy"] == second["entropy"])
        numbers, subject = {"equal_share": float(equal.mean())}, f"{panel.heading}: {label} equals {arm} to the bit"
        if equal.all():
            text = f"{subject} on every row. A noise floor of 0 holds for this build and these settings only."
        elif not panel.has_rows:
            text = f"{subject} in {figures.percent(float(equal.mean()))} of the windows."
        else:
            start = int(first["row"][~equal].min())
            before = int((first["row"] < start).sum())
            earlier = f"on all {counted(before, 'row')} before row {start:,} and " if before else ""
            later = figures.percent(float(equal[first["row"] >= start].mean()))
            text = f"{subject} {earlier}on {later} of the rows from {start:,} on."
            if before:
                text += " Look for the cause in what changes there, such as a prefill chunk."
            numbers["first_differing_row"] = start
        yield Finding("determinism", panel.subject(label, key=label), "note", text, numbers)


def repeat_noise(contrast: Contrast) -> Findings:
    """Passes can agree in the mean and still differ row by row nearly as much as the arms do."""
    sides = [side for side in (contrast.baseline, contrast.candidate) if len(side.passes) > 1]
    if not sides:
        text = (
            f"{contrast.subject}: neither was captured twice, so the noise floor is unknown. Add `passes` to the panel."
        )
        yield Finding("no-floor", contrast.about, "note", text)
        return
    panel, rows = contrast.panel, contrast.rows
    if not panel.has_rows:
        yield NotRun("repeat-noise", contrast.about, "the text may be private, so the run has no values by token")
        return
    firsts = [PanelSide(panel, side.labels[:1]).values("nll") for side in (contrast.baseline, contrast.candidate)]
    between = float(np.abs(minus(*firsts))[rows].mean())
    within, side = max(
        (
            (float(np.abs(minus(panel.table(label)["nll"], panel.table(side.labels[0])["nll"]))[rows].mean()), side)
            for side in sides
            for label in side.passes[1:]
        ),
        key=lambda entry: entry[0],
    )
    if between > 0 and within > _NOISY_SHARE * between:
        text = (
            f"{contrast.subject}: repeats move the mean KL of {side.labels[0]} by only"
            f" {figures.nats(side.floor('kl') or 0)}, but its NLL by {figures.nats(within)} a row,"
            f" {figures.whole_percent(within / between)} of the difference between the arms. Compare means, never"
            " single rows."
        )
        yield Finding("repeat-noise", contrast.about, "note", text, {"within": within, "between": between})


def matched_floor(panel: ScoredPanel) -> Findings:
    if panel.kind != "pair":
        return
    for series in (Series(*pair) for pair in panel.pairs):
        table = panel.tables[series]
        floors = [Series(arm, label) for arm in series for label in panel.repeats.get(arm, [])]
        if not floors:
            yield NotRun(
                "matched-floor",
                panel.subject(*series, key=series.name),
                "neither arm was repeated, so the noise floor is unknown",
            )
        for floor in floors:
            repeat = panel.tables[floor]
            within, between = (
                float(repeat["kl"].mean()),
                float(table["kl"][np.isin(table["window"], repeat["window"])].mean()),
            )
            if within > 0:
                windows = f"{len(np.unique(repeat['window']))} of {counted(len(panel.windows), 'window')}"
                text = (
                    f"{panel.heading}: on the {windows} that {floor.second} repeats, {series.first} and"
                    f" {series.second} lie {figures.nats(between)} apart and the repeat {figures.nats(within)}:"
                    f" {figures.ratio(between / within)} times the floor. Quote this ratio, not one over different"
                    " rows."
                )
                numbers = {"within": within, "between": between}
                yield Finding(
                    "matched-floor",
                    panel.subject(*series, key=f"{series.name}:{floor.second}"),
                    "note",
                    text,
                    numbers,
                )


def _far_above(means: Array) -> Array:
    return np.asarray((means > _OUTLIER_FACTOR * np.median(means)) & (len(means) >= 3))


def outliers(panel: ScoredPanel) -> Findings:
    for series, table in panel.tables.items():
        rows, windows = primary_rows(table), panel.label_of_rows(table, "window_id")
        group = Group(windows, panel.bootstrap, rows)
        if series.second in panel.repeat_labels or (spread := panel.spreads[series]) is None:
            continue
        large = group.totals(Metric(np.array(spread.large)[table["window"]]))[0].round()
        odd = _far_above(np.array(cluster_means(group, table["kl"]))) & (large > 0)
        if odd.any():
            whole, rest = (
                float(table["kl"][rows].mean()),
                float(table["kl"][rows & ~np.isin(windows, group.ids[odd])].mean()),
            )
            text = (
                f"{panel.heading}, {series.name}: window {listing(group.ids[odd])} lies far above the others, with"
                f" {counted(int(large[odd].sum()), 'row')} above 1 nat. Without it, mean KL falls from"
                f" {figures.nats(whole)} to {figures.nats(rest)}. The interval allows for that."
            )
            yield Finding(
                "outlier", panel.subject(*series, key=series.name), "note", text, {"with": whole, "without": rest}
            )


def entropy(contrast: Contrast, greedy_text: bool) -> Findings:
    gaps, windows = contrast.gaps("entropy"), contrast.group("window_id")
    interval = cluster_interval(windows if contrast.panel.draw else contrast.group("doc_id"), gaps)
    if interval and interval.excludes_zero:
        higher = sum(mean > 0 for mean in cluster_means(windows, gaps))
        text = (
            f"{contrast.subject}: its predictions are {'flatter' if interval.estimate > 0 else 'sharper'}, by"
            f" {figures.with_interval(interval.estimate, interval.bounds, figures.signed_nats)} nats of entropy (higher"
            f" in {higher} of {len(windows.ids)} windows)."
        )
        if greedy_text:
            text += " The text was generated greedily, so NLL rewards sharpness: go by KL."
        yield Finding(
            "entropy",
            contrast.about,
            objection_if(greedy_text),
            text,
            {"estimate": interval.estimate, "higher": higher},
            metrics=("nll",),
        )


def duplicated_text(panel: ScoredPanel) -> Findings:
    copies = [w for w in panel.windows if w.shared_rows > _SHARED_ROWS_SHARE * w.n_rows]
    if copies and not panel.draw:  # a text that repeats itself is sampled as fairly as any other
        primary = any(window.gen_rows != 0 for window in copies)
        rows = sum(window.shared_rows for window in copies)
        text = (
            f"{panel.heading}: {counted(rows, 'row')} in {counted(len(copies), 'window')}"
            f" ({listing((w.window_id for w in copies), 3)}) score text that another window scores too. "
        )
        text += (
            "Those windows are not independent." if primary else "They are context rows, which no headline figure uses."
        )
        yield Finding(
            "duplicated-text",
            panel.subject(),
            objection_if(primary and 4 * len(copies) > len(panel.windows)),
            text,
            {"rows": rows, "windows": len(copies)},
            cuts_both_ways=True,
        )


def fragile_windows(panel: ScoredPanel) -> Findings:
    for arm, label, first, second in _repeated(panel) if panel.has_rows else ():
        group = panel.grouped(first, "window_id")
        noise = np.array(cluster_means(group, np.abs(minus(first["nll"], second["nll"]))))
        if (odd := _far_above(noise) & (noise > 0.01)).any():
            text = (
                f"{panel.heading}: in window {listing(group.ids[odd], 3)}, {label} differs from {arm} by up to"
                f" {figures.nats(float(noise.max()))} nats a row, against {figures.nats(float(np.median(noise)))} in"
                " the median window. Read no difference between arms there."
            )
            yield Finding(
                "fragile-windows",
                panel.subject(label, key=label),
                "note",
                text,
                {"worst": float(noise.max()), "windows": int(odd.sum())},
            )
