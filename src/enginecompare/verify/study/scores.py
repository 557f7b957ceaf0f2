"""The means and intervals of the study's score files, recomputed from their per-window values."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from enginecompare.base.jsonio import Json, read_json, strict
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Array
from enginecompare.compare.bootstrap import Columns, Group, Metric, Metrics
from enginecompare.inspection.inspection import MAX_DRAWS, Check, Folder, require_within
from enginecompare.inspection.tolerance import Comparer, is_number
from enginecompare.layouts.fidelity import one_sided_comparison
from enginecompare.layouts.plans import block_of
from enginecompare.layouts.score_files import (
    Figures,
    PairScore,
    ReferencePair,
    ReferenceScore,
    TeacherPair,
    TeacherScore,
    gap_of,
    gaps_of,
    means_by_cluster,
    stats_of,
)
from enginecompare.protocol.panels import BootstrapSettings

_SCORE_FILE = re.compile(r"results/.+/(?:pa|pb|q2)[^/]*\.json")
_SHARES = ("top1", "confident_top1", "confident_fraction", "top3", "agree_text", "top1_agree")
_PAIR_METRICS = ("kl_ab", "kl_ba", "js", "top1_agree")
_ROLES = ("gen", "ctx", "all")
_MAX_ROWS = 2_000_000
# The rest of the one-sided comparison depends on which rows agree.
_FROM_SUMS = {"positions", "windows", "bootstrap", "seed", "kl_delta", "kl_upper95", "kl_se_clustered"}
_FROM_SUMS |= {"top1_loss", "top1_se_bootstrap", "top1_upper95"}


class _Rows:
    """A file's per-window means as rows. A window's first row holds its sum, so figures by window are unchanged."""

    def __init__(self, windows: Mapping[str, Json], bootstrap: BootstrapSettings) -> None:
        self.windows, self.bootstrap = dict(sorted(windows.items())), bootstrap
        self._sizes = self._of_windows("rows").astype(np.int64)
        require_within("The score file", "rows", int(self._sizes.sum()), _MAX_ROWS)
        require_within("The bootstrap", "draws", bootstrap.iters * len(windows), MAX_DRAWS)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self.clusters = self._repeated([str(window.get("doc_id", id_)) for id_, window in self.windows.items()])

    def _of_windows(self, name: str) -> Array:
        return np.array([window.get(name) for window in self.windows.values()], float)

    def _repeated(self, of_windows: list[str] | list[bool] | Array) -> Array:
        return np.repeat(of_windows, self._sizes)

    def metric(self, name: str) -> Metric:
        counts, values, chosen = self._sizes, np.zeros(len(self.clusters)), None
        if name == "confident_top1":
            counts = np.round(counts * self._of_windows("confident_fraction"))
            chosen = np.arange(len(values)) < self._repeated(self._starts + counts)
        sums = self._of_windows(name) * counts
        values[self._starts[counts > 0]] = (np.round(sums) if name.startswith(_SHARES) else sums)[counts > 0]
        return Metric(values, chosen)

    def metrics(self) -> Metrics:
        first: Json = next(iter(self.windows.values()), {})
        names = [name for name, value in first.items() if value is None or is_number(value)]
        return {name: self.metric(name) for name in names if name not in ("rows", "clusters")}

    def group(self, ids: Iterable[str] | None = None) -> Group:
        chosen = set(self.windows if ids is None else ids)
        return Group(self.clusters, self.bootstrap, self._repeated([id_ in chosen for id_ in self.windows]))

    def figures(self, second: "_Rows | None" = None, ids: Iterable[str] | None = None) -> Figures:
        """With `second`, the paired differences."""
        group = self.group(ids)
        return gaps_of(group, self.metrics(), second.metrics()) if second else stats_of(group, self.metrics())

    def columns(self) -> Columns:
        every = np.ones(len(self.clusters), bool)
        return dict.fromkeys(("generated", "confident", "top3"), every) | {
            name: one.values for name, one in self.metrics().items()
        }


def _by_role(arms: Iterable[Json], bootstrap: BootstrapSettings, buckets: Mapping[str, str]) -> Json:
    """Of one arm, or of the difference between two."""
    summaries, result = [arm["summary"] for arm in arms], Json()
    for role in (role for role in _ROLES if role in summaries[0]):
        first, *others = (_Rows(summary[role]["by_window"], bootstrap) for summary in summaries)
        second = others[0] if others else None
        labels: dict[str, Callable[[str], str]] = {"by_block": block_of}
        labels |= {"by_bucket": buckets.__getitem__} if first.windows.keys() <= buckets.keys() else {}
        result[role] = {"overall": first.figures(second)}
        for part, label in labels.items():
            result[role][part] = {
                value: first.figures(second, (id_ for id_ in first.windows if label(id_) == value))
                for value in set(map(label, first.windows))
            }
        metrics = first.metrics()
        if second:
            later = second.metrics()
            metrics = {name: Metric(later[name].values - one.values, one.counted) for name, one in metrics.items()}
        result[role]["by_window"] = means_by_cluster(first.group(), metrics)
        if second and role == "gen":
            comparison = one_sided_comparison(first.columns(), second.columns(), first.clusters, bootstrap)
            result["cuteafd_compare"] = comparison.model_dump(include=_FROM_SUMS)
    return result


def _pair_group(rows: _Rows, name: str) -> Json:
    wanted = dict(part.split("=") for part in name.split(",") if "=" in part)
    chosen = [
        id_
        for id_, window in rows.windows.items()
        if wanted.items() <= {"length": window["length_bucket"], "type": window["doc_type"]}.items()
    ]

    def metrics(suffix: str = "") -> Metrics:
        return {key: rows.metric(key + suffix) for key in _PAIR_METRICS}

    result: Json = {
        "nll_paired": gap_of(rows.group(chosen), rows.metric("nll_A"), rows.metric("nll_B")),
        "between_engines": stats_of(rows.group(chosen), metrics()),
    }
    for side in "AB":
        suffix = f"_{side}{side}2"
        if repeated := [id_ for id_ in chosen if rows.windows[id_].get(f"kl_ab{suffix}") is not None]:
            group = rows.group(repeated)
            means = {key: group.mean(metric) for key, metric in metrics().items()}
            result[f"noise_floor_{side}"] = {**stats_of(group, metrics(suffix)), "between_engines_same_rows": means}
    return result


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
    kind = document["schema"].partition(".")[2].partition("/")[0]
    bootstrap = BootstrapSettings(**{key: document["bootstrap"][key] for key in ("iters", "seed", "rng")})
    if kind == "pa-score":
        overall = _Rows(document["per_window"], bootstrap).figures()
        return {"overall": overall, "rows": overall["rows"], "windows": overall["clusters"]}
    if kind == "pb-score":
        return {"summary": _by_role([document], bootstrap, buckets)}
    if kind == "q2-score":
        rows = _Rows(document["per_window"], bootstrap)
        return {"groups": {key: _pair_group(rows, key) for key in document["groups"]}}
    if (arms := _arms_of_pair(name, document, documents)) is None:
        return None
    if kind == "pa-paired":
        first, second = (_Rows(arm["per_window"], bootstrap) for arm in arms)
        return {"overall": first.figures(second)}
    return _by_role(arms, bootstrap, buckets)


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
