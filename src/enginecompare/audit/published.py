"""Score files that give only each window's means, as the study published them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from enginecompare.audit.differences import Measure, panel_difference
from enginecompare.audit.finding import NotRun
from enginecompare.audit.findings import Audit, contrasts
from enginecompare.audit.verdicts import judge
from enginecompare.audit.window_checks import WINDOW_CHECKS, few_clusters
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, schema_label
from enginecompare.precision.scored_panel import TEACHER, ScoredPanel, Series, default_bootstrap
from enginecompare.protocol.model import PANEL_METRICS, Comparison, Margins
from enginecompare.protocol.panels import PanelKind

_ROW_CHECKS = ("repeat-noise", "determinism", "outlier", "entropy", "duplicated-text", "fragile-windows", "paired-bar")


@dataclass
class WindowMeans:
    """One panel's results by arm and window: `rows` and the mean of each metric, over the primary rows."""

    kl_kind: str
    arms: dict[str, dict[str, Json]] = field(default_factory=dict)
    labels: dict[str, Json] = field(default_factory=dict)
    """What is known of each window: `doc_id`, `tokens_sha256`, `teacher_sha256`, `teacher_nll`, `block`, `bucket`."""
    pairs: list[tuple[str, str]] = field(default_factory=list)

    def note(self, window_id: str, labels: Json) -> None:
        self.labels.setdefault(window_id, {}).update(labels)


def is_score_file(content: Json) -> bool:
    layouts = [schema_label(name) for name in ("pa-score", "pb-score", "pa-paired", "pb-paired", "panel-scores")]
    return content.get("schema") in layouts or "window_ids" in content or {"dataset", "windows"} <= content.keys()


def read_window_means(contents: Sequence[Json]) -> dict[str, WindowMeans]:
    """By panel, from result files (ours or the study's), excerpts of them, and the study's P-A provenance."""
    panels: dict[str, WindowMeans] = {}

    def panel_of(content: Json, name: str) -> WindowMeans:
        """`name` is for the study's own files, whose `panel` is a description."""
        name = content["panel"] if "provenance" in content or "window_ids" in content else name
        return panels.setdefault(name, WindowMeans(content.get("kl_kind", "full-vocabulary")))

    for content in sorted(contents, key=lambda content: not {"arm", "arms"} & content.keys()):
        schema = str(content.get("schema")).removeprefix("engine-compare.")
        if "window_ids" in content:
            _add_excerpt(panel_of(content, "pa"), content)
        elif schema in ("pa-score/1", "pb-score/1"):
            windows = content["per_window"] if schema == "pa-score/1" else content["summary"]["gen"]["by_window"]
            panel = panel_of(content, schema[:2])
            panel.arms[content["arm"]] = {id_: _means(means) for id_, means in windows.items()}
            for id_, means in windows.items():
                nll = means.get("teacher_nll", means.get("ref_nll"))
                panel.note(id_, {} if nll is None else {"teacher_nll": float(nll)})
        elif schema in ("pa-paired/1", "pb-paired/1"):
            panel_of(content, schema[:2]).pairs.append((content["A"], content["B"]))
        elif schema == "panel-scores/1" and content["panel"] in panels:
            teacher = content["sources"].get(TEACHER, {})
            for window in content["windows"]:
                sha256 = teacher.get(window["window_id"], {}).get("sha256")
                panels[content["panel"]].note(window["window_id"], window | {"teacher_sha256": sha256})
        elif "dataset" in content:
            names = {"doc_id": "document_id", "tokens_sha256": "tokens_u32_sha256", "teacher_sha256": "teacher_sha256"}
            for window in content["windows"]:
                panel_of({}, "pa").note(window["window_id"], {ours: window[theirs] for ours, theirs in names.items()})
    return {name: panel for name, panel in panels.items() if panel.arms}


def _means(means: Json) -> Json:
    kl = next(value for name, value in means.items() if name.startswith("kl"))
    return {
        "rows": int(means["rows"]),
        "kl": float(kl),
        **{name: float(means[name]) for name in ("nll", "top1") if name in means},
    }


def _add_excerpt(panel: WindowMeans, content: Json) -> None:
    ids = content["window_ids"]
    for arm, own in content["arms"].items():
        panel.arms[arm] = {
            id_: _means({name: values[i] for name, values in own["per_window"].items()}) for i, id_ in enumerate(ids)
        }
    for name in ("block", "bucket", "score_from"):
        for id_, value in zip(ids, content.get("labels", {}).get(name, []), strict=False):
            panel.note(id_, {name: value})
    panel.pairs += [(pair["A"], pair["B"]) for pair in content.get("pairs", [])]


def _as_panel(name: str, means: WindowMeans) -> ScoredPanel:
    """Every row takes its window's mean, which leaves each figure by window or document as it was."""
    first = next(iter(means.arms.values()))
    sizes = [own["rows"] for own in first.values()]
    if any(
        [(id_, own["rows"]) for id_, own in arm.items()] != list(zip(first, sizes, strict=True))
        for arm in means.arms.values()
    ):
        raise InputError(f"The arms of panel {name} were not scored on the same windows.")
    windows = [
        {"window_id": id_, "doc_id": id_, "block": "", "bucket": "", **means.labels.get(id_, {})} for id_ in first
    ]
    panel_kind: PanelKind = "reference" if "plus-tail" in means.kl_kind else "teacher"
    repeats = {arm: [f"{arm}r"] for arm in means.arms if f"{arm}r" in means.arms}
    panel = ScoredPanel(name, panel_kind, None, default_bootstrap(panel_kind), windows, {}, [], repeats)
    where = {
        "window": np.repeat(np.arange(len(sizes)), sizes),
        "row": np.repeat([w.get("score_from", 0) for w in windows], sizes),
    }
    for arm, own in means.arms.items():
        metrics = [metric for metric in PANEL_METRICS if all(metric in entry for entry in own.values())]
        panel.tables[Series(TEACHER, arm)] = where | {
            metric: np.repeat([entry[metric] for entry in own.values()], sizes) for metric in metrics
        }
    return panel


def _comparisons(panel: ScoredPanel, means: WindowMeans) -> Iterator[Comparison]:
    repeats = {label for labels in panel.repeats.values() for label in labels}
    arms = [arm for arm in panel.arms if arm not in repeats]
    pairs = [(a, b) for a, b in means.pairs if {a, b} <= set(arms)] or [(arms[0], arm) for arm in arms[1:]]
    for a, b in dict.fromkeys(pairs):
        yield Comparison(baseline=a, candidate=b, measures=(f"{panel.name}.kl", f"{panel.name}.top1"), unit="window")


def audit_window_means(panels: dict[str, WindowMeans]) -> Audit:
    """The study's reading rule, and the checks that need no per-row results."""
    verdicts, results, margins = [], [], Margins(top1=0.005)
    for name, means in panels.items():
        panel = _as_panel(name, means)
        results += [
            *few_clusters(panel),
            *(NotRun(f"{check}:{name}", "it needs per-row results") for check in _ROW_CHECKS),
        ]
        for contrast in contrasts(panel, _comparisons(panel, means), margins):
            for measure in (Measure(name, metric) for metric in contrast.metrics):
                difference = panel_difference(contrast.baseline, contrast.candidate, measure.metric, contrast.unit)
                verdicts.append(judge(*contrast.names, measure, difference, measure.margin(margins)))
            results += [result for check in WINDOW_CHECKS for result in check(contrast)]
            if not any("doc_id" in labels for labels in means.labels.values()):
                results.append(
                    NotRun(contrast.id("shared-sources"), "no file says which documents the windows come from")
                )
    return Audit.of(verdicts, results)
