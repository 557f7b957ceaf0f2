"""Score files that give only each window's means, as the study published them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from enginecompare.base.jsonio import Json
from enginecompare.protocol.panels import TEACHER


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


@dataclass
class WindowMeans:
    """One panel's results by arm and window: `rows` and the mean of each metric, over the primary rows."""

    kl_kind: str
    arms: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    facts: defaultdict[str, WindowFacts] = field(default_factory=lambda: defaultdict(WindowFacts))
    pairs: list[tuple[str, str]] = field(default_factory=list)
    repeats: dict[str, list[str]] | None = None
    """Of each arm, where an index of scores says which labels they are."""

    def note(self, window_id: str, stated: Json) -> None:
        known = {name: stated[name] for name in vars(WindowFacts()) if name in stated}
        self.facts[window_id] = replace(self.facts[window_id], **known)


def _format_of(content: Json) -> str:
    return str(content.get("schema")).removeprefix("engine-compare.")


def is_score_file(content: Json) -> bool:
    formats = "pa-score/1", "pb-score/1", "pa-paired/1", "pb-paired/1", "panel-scores/1"
    return _format_of(content) in formats or "window_ids" in content or {"dataset", "windows"} <= content.keys()


def read_window_means(contents: Sequence[Json]) -> dict[str, WindowMeans]:
    """By panel, from result files (ours or the study's), excerpts of them, and the study's P-A provenance."""
    panels: dict[str, WindowMeans] = {}

    def panel_of(content: Json, name: str) -> WindowMeans:
        """`name` is for the study's own files, whose `panel` is a description."""
        name = content["panel"] if "provenance" in content or "window_ids" in content else name
        return panels.setdefault(name, WindowMeans(content.get("kl_kind", "full-vocabulary")))

    for content in sorted(contents, key=lambda content: not {"arm", "arms"} & content.keys()):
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
            panel_of(content, schema[:2]).pairs.append((content["A"], content["B"]))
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
