"""The means and intervals of the study's score files, recomputed from their per-window values."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from enginecompare.base.jsonio import Json, read_json, strict
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.compare.bootstrap import estimate
from enginecompare.inspection.inspection import MAX_DRAWS, Check, Folder, require_within
from enginecompare.inspection.tolerance import Comparer, is_number
from enginecompare.layouts.fidelity import Z_95_ONE_SIDED
from enginecompare.layouts.plans import block_of
from enginecompare.layouts.score_files import (
    Gap,
    PairScore,
    ReferencePair,
    ReferenceScore,
    Stat,
    TeacherPair,
    TeacherScore,
)
from enginecompare.protocol.panels import BootstrapSettings

_SCORE_FILE = re.compile(r"results/.+/(?:pa|pb|q2)[^/]*\.json")
_SHARES = ("top1", "confident_top1", "confident_fraction", "top3", "agree_text", "top1_agree")
_PAIR_METRICS = ("kl_ab", "kl_ba", "js", "top1_agree")
_ROLES = ("gen", "ctx", "all")


Windows = Mapping[str, Json]
"""By id: `rows` and the mean of each metric."""


@dataclass(frozen=True)
class _Resampling:
    settings: BootstrapSettings

    @classmethod
    def of(cls, document: Json) -> "_Resampling":
        return cls(BootstrapSettings(**{key: document["bootstrap"][key] for key in ("iters", "seed", "rng")}))

    def totals(self, windows: Windows, metric: str) -> tuple[Array, Array]:
        """Each cluster's sum and count. Windows that name a document are clustered by it."""
        require_within("The bootstrap", "draws", self.settings.iters * len(windows), MAX_DRAWS)
        counts = np.array([window["rows"] for window in windows.values()], float)
        if metric == "confident_top1":
            counts = np.round(counts * [window["confident_fraction"] for window in windows.values()])
        sums = np.where(counts > 0, np.array([window[metric] for window in windows.values()], float) * counts, 0)
        sums = np.round(sums) if metric.startswith(_SHARES) else sums
        clusters = [str(window.get("doc_id", id_)) for id_, window in windows.items()]
        places = {cluster: place for place, cluster in enumerate(sorted(set(clusters)))}
        cluster_of = [places[cluster] for cluster in clusters]
        return np.bincount(cluster_of, sums), np.bincount(cluster_of, counts)

    def stat(self, windows: Windows, metric: str) -> Stat | None:
        return Stat.of(estimate(*self.totals(windows, metric), self.settings))

    def diff(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> Gap | None:
        (a, counts), (b, _) = first, second
        gap = estimate(b - a, counts, self.settings)
        return Gap.of(float(a.sum()) / gap.n, float(b.sum()) / gap.n, gap) if gap else None

    def group(self, windows: Windows, second: Windows | None = None) -> Json:
        """With `second`, the paired group."""
        if not windows:
            return {"rows": 0, "clusters": 0}
        metrics = [name for name in next(iter(windows.values())) if name not in ("rows", "clusters", "doc_id")]
        size = {
            "rows": sum(window["rows"] for window in windows.values()),
            "clusters": len({window.get("doc_id", id_) for id_, window in windows.items()}),
        }
        if second is None:
            return size | {metric: self.stat(windows, metric) for metric in metrics}
        other = {id_: second[id_] for id_ in windows}
        diffs = {metric: self.diff(self.totals(windows, metric), self.totals(other, metric)) for metric in metrics}
        return size | {"direction": "B - A"} | diffs


def _means(windows: Windows) -> Windows:
    return {id_: {k: v for k, v in window.items() if v is None or is_number(v)} for id_, window in windows.items()}


def _by_role(
    resampling: _Resampling, first: Json, second: Json | None, buckets: Mapping[str, str]
) -> dict[str, dict[str, Json]]:
    labels: dict[str, Callable[[str], str]] = {"by_block": block_of}
    summary = {}
    for role in (role for role in _ROLES if role in first["summary"]):
        windows = _means(first["summary"][role]["by_window"])
        others = _means(second["summary"][role]["by_window"]) if second else None
        summary[role] = {"overall": resampling.group(windows, others)}
        known = labels | ({"by_bucket": buckets.__getitem__} if windows.keys() <= buckets.keys() else {})
        for part, label in known.items():
            summary[role][part] = {
                value: resampling.group({id_: window for id_, window in windows.items() if label(id_) == value}, others)
                for value in set(map(label, windows))
            }
        summary[role]["by_window"] = {
            id_: _window_difference(window, others[id_]) if others else window for id_, window in windows.items()
        }
    return summary


def _window_difference(first: Json, second: Json) -> Json:
    sizes = ("rows", "clusters")
    return {name: value if name in sizes or value is None else second[name] - value for name, value in first.items()}


def _one_sided(resampling: _Resampling, first: Json, second: Json) -> Json:
    a, b = (_means(arm["summary"]["gen"]["by_window"]) for arm in (first, second))
    gaps = {}
    for metric in ("kl", "top1"):
        (sums, counts), (other_sums, _) = resampling.totals(a, metric), resampling.totals(b, metric)
        gaps[metric] = estimate(other_sums - sums, counts, resampling.settings)
    kl, top1 = gaps["kl"], gaps["top1"]
    assert kl and top1
    return {
        "positions": kl.n,
        "windows": kl.clusters,
        "bootstrap": resampling.settings.iters,
        "seed": resampling.settings.seed,
        "kl_delta": kl.value,
        "kl_upper95": kl.quantile(0.95),
        "kl_se_clustered": kl.clustered_se,
        "top1_loss": -top1.value,
        "top1_se_bootstrap": top1.boot_se,
        "top1_upper95": Z_95_ONE_SIDED * (top1.boot_se or 0) - top1.value,
    }


def _pair_group(resampling: _Resampling, name: str, per_window: Windows) -> Json:
    wanted = dict(part.split("=") for part in name.split(",") if "=" in part)
    chosen = {
        id_: window
        for id_, window in per_window.items()
        if wanted.items() <= {"length": window["length_bucket"], "type": window["doc_type"]}.items()
    }

    def taking(suffix: str, present: str) -> Windows:
        return {
            id_: {"rows": window["rows"], "doc_id": window["doc_id"]}
            | {key: window[key + suffix] for key in _PAIR_METRICS}
            for id_, window in chosen.items()
            if window.get(f"kl_ab{present}") is not None
        }

    group: Json = {
        "nll_paired": resampling.diff(resampling.totals(chosen, "nll_A"), resampling.totals(chosen, "nll_B")),
        "between_engines": resampling.group(taking("", "")),
    }
    for side in "AB":
        if floor := taking(f"_{side}{side}2", f"_{side}{side}2"):
            same_rows = resampling.group(taking("", f"_{side}{side}2"))
            means = {metric: same_rows[metric].value for metric in _PAIR_METRICS}
            group[f"noise_floor_{side}"] = resampling.group(floor) | {"between_engines_same_rows": means}
    return group


def _arms_of_pair(name: str, pair: Json, documents: Mapping[str, Json]) -> tuple[Json, Json] | None:
    """A pair has no per-window values. It names its arms by label or by path, and its file by label."""
    place, schema = posixpath.dirname(name), pair["schema"].replace("paired", "score")
    arms = {
        score["arm"]: score
        for at, score in documents.items()
        if score["schema"] == schema and at.startswith(f"{place}/")
    }
    labels = posixpath.basename(name).removesuffix(".json").partition("-pair-")[2]
    splits = [(labels[: gap.start()], labels[gap.end() :]) for gap in re.finditer("-vs-|-", labels)]
    return next(((arms[a], arms[b]) for a, b in [(pair["A"], pair["B"]), *splits] if a in arms and b in arms), None)


def _recomputed(name: str, documents: Mapping[str, Json], buckets: Mapping[str, str]) -> Json | None:
    document = documents[name]
    kind, resampling = document["schema"].partition(".")[2].partition("/")[0], _Resampling.of(document)
    if kind == "pa-score":
        overall = resampling.group(_means(document["per_window"]))
        return {"overall": overall, "rows": overall["rows"], "windows": overall["clusters"]}
    if kind == "pb-score":
        return {"summary": _by_role(resampling, document, None, buckets)}
    if kind == "q2-score":
        return {"groups": {key: _pair_group(resampling, key, document["per_window"]) for key in document["groups"]}}
    if (arms := _arms_of_pair(name, document, documents)) is None:
        return None
    if kind == "pa-paired":
        return {"overall": resampling.group(*(_means(arm["per_window"]) for arm in arms))}
    return _by_role(resampling, *arms, buckets) | {"cuteafd_compare": _one_sided(resampling, *arms)}


def _buckets(folder: Folder) -> dict[str, str]:
    plans = (folder.json(name) for name in folder.sizes if name.endswith("/pb.meta.json"))
    return {window["window_id"]: window["bucket"] for plan in plans for window in plan["windows"]}


def check_scores(check: Check, folder: Folder, not_checked: list[str]) -> None:
    schemas = [kind.schema_label() for kind in (TeacherScore, TeacherPair, ReferenceScore, ReferencePair, PairScore)]
    documents, left_out, unknown = {}, [], set()
    for name in filter(_SCORE_FILE.fullmatch, folder.sizes):
        with check.on(name):
            content = strict(read_json(folder.path(name)))
            if isinstance(content, dict) and content.get("schema") in schemas:
                documents[name] = content
            elif not name.endswith("-tails.json"):
                left_out.append(name)
    buckets, recomputed = _buckets(folder), 0
    for name, document in documents.items():
        with check.on(name):
            if (computed := _recomputed(name, documents, buckets)) is None:
                left_out.append(name)
                continue
            comparer = Comparer(unknown=[])
            stored = {key: document[key] for key in computed if document.get(key) is not None}
            check.fail_each(name, comparer.differences(stored, strict(computed)))
            unknown |= {place.rpartition(".")[2] for place in comparer.unknown or ()}
            recomputed += 1
    check.detail = counted(recomputed, "score file")
    if recomputed:
        fields = listing(["discordance counts", "argmax agreement", "gates", "alignment", *sorted(unknown)], 20)
        not_checked.append(f"what the per-window values of the score files do not give: {fields}")
    if left_out:
        not_checked.append(f"score files without per-window values at hand: {listing(left_out)}")
