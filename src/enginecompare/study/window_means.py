"""Score files that give only each window's means, as the study published them, read into a scored panel."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import cast

import numpy as np

from enginecompare.base import figures
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json
from enginecompare.blocks.precision.records import WindowRecord
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.layouts.plans import arm_in_path, labels_in_id, own_label
from enginecompare.layouts.row_sources import ReferenceFacts, RowSource
from enginecompare.protocol.panels import TEACHER, PanelKind, pass_label

ALL_WINDOWS = "all"
"""In place of a window, where a file gives only the mean over all."""
SHOWN_MEANS = {"KL": ("kl", figures.nats), "NLL": ("nll", figures.fixed(4)), "Top-1": ("top1", figures.percent)}
_PANEL_OF = {
    **dict.fromkeys(("pa-score/1", "pa-paired/1", "k4.pa20/1"), "pa"),
    **dict.fromkeys(("pb-score/1", "pb-paired/1", "k4.pb20/1"), "pb"),
    **dict.fromkeys(("q2-score/1", "k4.q2-top20/1"), "q2"),
}
# For the files that do not state theirs.
_KL_KINDS = {
    "q2-score/1": "full-vocabulary-between-arms",
    "k4.pa20/1": "engine-top20-plus-rest",
    "k4.pb20/1": "engine-top20-of-qualified-top1024-plus-tail",
    "k4.q2-top20/1": "shared-top20-plus-rest-between-arms",
}


@dataclass
class WindowFacts:
    """What a file may say of a window."""

    doc_id: str | None = None
    tokens_sha256: str | None = None
    teacher_sha256: str | None = None
    teacher_nll: float | None = None
    first_row: int | None = None
    block: str = ""
    bucket: str = ""
    score_from: int = 0

    def record(self, window_id: str, rows: float | None) -> WindowRecord:
        """What no file says is left unset."""
        stated = {"tokens_sha256": self.tokens_sha256, "first_row": self.first_row, "n_rows": rows}
        labels = {
            "window_id": window_id,
            "doc_id": self.doc_id or window_id,
            "block": self.block,
            "bucket": self.bucket,
            "score_from": self.score_from,
        }
        return WindowRecord.model_validate(labels | {name: one for name, one in stated.items() if one is not None})


@dataclass
class WindowMeans:
    """One panel's results by arm and window: `rows` and the mean of each metric, over the primary rows.

    The arms of a pair panel have only `nll`. K4's file of that panel gives no `rows`: its windows are of one size.
    """

    kl_kind: str
    arms: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    facts: defaultdict[str, WindowFacts] = field(default_factory=lambda: defaultdict(WindowFacts))
    pairs: list[tuple[str, str]] = field(default_factory=list)
    repeats: dict[str, list[str]] | None = None
    """Of each arm, where an index of scores says which labels they are."""
    between: dict[tuple[str, str], float] = field(default_factory=dict)
    """In a pair panel, the mean KL of one arm from another."""

    @property
    def is_of_pairs(self) -> bool:
        return self.kl_kind.endswith("between-arms")

    def overall(self, arm: str) -> dict[str, float]:
        entries = list(self.arms[arm].values())
        sizes = [entry.get("rows", 1) for entry in entries]
        metrics = (metric for metric in entries[0] if metric != "rows")
        return {metric: float(np.average([entry[metric] for entry in entries], weights=sizes)) for metric in metrics}

    def as_panel(self, name: str) -> ScoredPanel:
        """Every row takes its window's mean, which leaves each figure by window or document as it was."""
        sizes = {id_: entry.get("rows") for arm in self.arms.values() for id_, entry in arm.items()}
        ids = sorted(sizes)
        windows = [self.facts[id_].record(id_, sizes[id_]) for id_ in ids]
        kind: PanelKind = "reference" if "plus-tail" in self.kl_kind else "teacher"
        panel = ScoredPanel(name, kind, None, default_bootstrap(kind), windows, ReferenceFacts(), [], self._repeats())
        panel.stated_kl_kind = self.kl_kind
        hashes = {id_: sha256 for id_ in ids if (sha256 := self.facts[id_].teacher_sha256)}
        panel.sources[TEACHER] = {id_: RowSource(sha256=sha256, layout="") for id_, sha256 in hashes.items()}
        for arm, by_window in self.arms.items():
            own = [(place, by_window[id_], self.facts[id_]) for place, id_ in enumerate(ids) if id_ in by_window]
            metrics = set.intersection(*map(set, by_window.values())) - {"rows"}
            columns = {metric: [means[metric] for _, means, _ in own] for metric in metrics}
            columns |= {"window": [place for place, _, _ in own]}
            if None not in (teacher_nll := [facts.teacher_nll for _, _, facts in own]):
                columns["ref_nll"] = cast(list[float], teacher_nll)
            rows = [int(means.get("rows", 1)) for _, means, _ in own]
            panel.tables[Series(TEACHER, arm)] = {name: np.repeat(values, rows) for name, values in columns.items()}
        return panel

    def _repeats(self) -> dict[str, list[str]]:
        """Without an index, only a label such as the study's `V1r` is taken for a repeat: `larger` may be an arm."""
        guessed = {arm: [pass_label(arm, 2)] for arm in self.arms if not arm[-1].islower()}
        known = guessed if self.repeats is None else self.repeats
        return {arm: later for arm in self.arms if (later := [one for one in known.get(arm, []) if one in self.arms])}

    def note(self, window_id: str, stated: Json) -> None:
        known = {name: stated[name] for name in vars(WindowFacts()) if name in stated}
        self.facts[window_id] = replace(self.facts[window_id], **known)


def _format_of(content: Json) -> str:
    return str(content.get("schema")).removeprefix("engine-compare.")


def _has_arms(content: Json) -> bool:
    return bool({"arm", "arms", "per_window"} & content.keys())


def is_score_file(content: Json) -> bool:
    formats = *_PANEL_OF, "panel-scores/1"
    return _format_of(content) in formats or "window_ids" in content or {"dataset", "windows"} <= content.keys()


def read_window_means(contents: Sequence[Json]) -> dict[str, WindowMeans]:
    """By panel, from result files (ours or the study's), excerpts of them, and the study's P-A provenance."""
    panels: dict[str, WindowMeans] = {}

    def panel_of(content: Json, name: str) -> WindowMeans:
        """`name` is for the study's own files, whose `panel` is a description."""
        name = content["panel"] if "provenance" in content or "window_ids" in content else name
        kind = content.get("kl_kind") or _KL_KINDS.get(_format_of(content), "full-vocabulary")
        kind = kind.partition(" (")[0]  # the study adds a remark
        if (panel := panels.setdefault(name, WindowMeans(kind))).kl_kind != kind and _has_arms(content):
            raise InputError(f"Panel {name} is there with two kinds of KL, {panel.kl_kind} and {kind}.")
        return panel

    for content in sorted(contents, key=lambda content: not _has_arms(content)):
        schema = _format_of(content)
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
            panel_of(content, schema[:2]).pairs.append((arm_in_path(content["A"]), arm_in_path(content["B"])))
        elif schema == "q2-score/1":
            _add_pair(panel_of(content, "q2"), content)
        elif schema == "k4.q2-top20/1":
            _add_k4_pairs(panel_of(content, "q2"), content)
        elif schema in ("k4.pa20/1", "k4.pb20/1"):
            _add_k4_means(panel_of(content, _PANEL_OF[schema]), content)
        elif schema == "panel-scores/1" and content["panel"] in panels:
            panels[content["panel"]].repeats = content["repeats"]
            teacher = content["sources"].get(TEACHER, {})
            for window in content["windows"]:
                sha256 = teacher.get(window["window_id"], {}).get("sha256")
                panels[content["panel"]].note(window["window_id"], window | {"teacher_sha256": sha256})
        elif "dataset" in content:
            names = {"doc_id": "document_id", "tokens_sha256": "tokens_u32_sha256", "teacher_sha256": "teacher_sha256"}
            for window in content["windows"]:
                panel_of({}, "pa").note(window["window_id"], {ours: window[theirs] for ours, theirs in names.items()})
    return {name: panel for name, panel in panels.items() if panel.arms}


def _means(means: Json) -> dict[str, float]:
    kl = next(value for name, value in means.items() if name.startswith("kl"))
    return {
        "rows": int(means["rows"]),
        "kl": float(kl),
        **{name: float(means[name]) for name in ("nll", "top1") if name in means},
    }


def _add_excerpt(panel: WindowMeans, content: Json) -> None:
    ids = content["window_ids"]
    for arm, results in content["arms"].items():
        panel.arms[arm] = {
            id_: _means({name: values[i] for name, values in results["per_window"].items()})
            for i, id_ in enumerate(ids)
        }
    for name in ("block", "bucket", "score_from"):
        for id_, value in zip(ids, content.get("labels", {}).get(name, []), strict=False):
            panel.note(id_, {name: value})
    panel.pairs += [(pair["A"], pair["B"]) for pair in content.get("pairs", [])]


def _add_pair(panel: WindowMeans, content: Json) -> None:
    windows = content["per_window"]
    for side in "AB":
        means = {id_: {"rows": int(one["rows"]), "nll": float(one[f"nll_{side}"])} for id_, one in windows.items()}
        panel.arms[content[side]] = means
    kl = [next(value for name, value in one.items() if re.fullmatch(r"kl\d*_ab", name)) for one in windows.values()]
    panel.between[content["A"], content["B"]] = float(np.average(kl, weights=[one["rows"] for one in windows.values()]))
    for id_, one in windows.items():
        panel.note(id_, {"doc_id": one["doc_id"]})


def _add_k4_pairs(panel: WindowMeans, content: Json) -> None:
    for arm, results in content["per_arm"].items():
        if "nll_per_window" in results:
            panel.arms[own_label(arm)] = {id_: {"nll": float(nll)} for id_, nll in results["nll_per_window"].items()}
    for pair, results in content["pairs"].items():
        first, second = own_label(pair).split("|")
        panel.between[first, second] = fmean(one["kl20_xy"] for one in results["per_window"].values())
    for id_ in content["windows"]:
        panel.note(id_, labels_in_id(id_))


def _add_k4_means(panel: WindowMeans, content: Json) -> None:
    for arm, results in content["per_arm"].items():
        group = results.get("gen", results)
        stats = {name: stat["value"] for name, stat in group.items() if isinstance(stat, dict) and "value" in stat}
        kl = stats["kl_pb20"] if "gen" in results else stats["kl_e20"]
        panel.arms[own_label(arm)] = {ALL_WINDOWS: _means({"kl": kl, "rows": group["rows"], **stats})}
