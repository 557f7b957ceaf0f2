"""All that ec knows of what earlier releases stored. It is turned into today's here, as it is read."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import read_object
from enginecompare.base.version import ANALYSIS_VERSION, __version__

_Document = dict[str, Any]

# Records


def _launch(record: _Document) -> _Document:
    """1.0.0 has only what the adapter observed."""
    observed = record["observed"]
    return {"identity": {name: str(observed[name]) for name in ("version", "build") if observed.get(name)}} | record


def _source(record: _Document) -> _Document:
    """1.0.0 described only a GGUF, which was the source's one file."""
    if not record["facts"].get("weights"):
        return record
    size = sum(file["bytes"] for file in record["files"].values())
    return record | {"facts": {"checkpoint_bytes": size} | record["facts"]}


def _receipt(record: _Document) -> _Document:
    """Of a server that was given by URL, 1.0.0 has only the address and the model."""
    items = record.get("batches") or [one for stage in record.get("stages", ()) for one in stage["requests"]]
    url, model = record.get("base_url"), record.get("model")
    if "provenance" not in record or not items or any(item.get("launch") for item in items):
        return record
    if not (url and model) or "<" in url + model or " " in model:  # they are masked, or would be now
        return record
    return {"identity": {"address": url.replace("://localhost:", "://127.0.0.1:"), "model": model}} | record


def _unstarted(record: _Document) -> _Document:
    """1.4.0 went on only past an arm that would not start."""
    failures = {arm: {"state": "would not start", "reason": why, "part": ""} for arm, why in record["arms"].items()}
    return {"failures": failures} | record


_UPGRADES: dict[object, Callable[[_Document], _Document]] = {
    "engine-compare.launch/1": _launch,
    "engine-compare.source/1": _source,
    "engine-compare.block-t/1": _receipt,
    "engine-compare.block-l/1": _receipt,
    "engine-compare.unstarted/1": _unstarted,
}


def upgraded(document: Mapping[str, Any]) -> _Document:
    """A record with all that today's ec would have written. The file stays as it is."""
    return _UPGRADES.get(str(document.get("schema")), dict)(dict(document))


def earlier_attempts(log: Path) -> Counter[str]:
    """1.0.0 kept totals, where there is now a log."""
    totals = log.with_suffix(".json")
    return Counter(read_object(totals) if totals.is_file() else {})


# Protocols


def with_defaults_of_format_1(values: _Document) -> None:
    """Spell out what a protocol of format 1 meant by leaving a key out."""

    def tables(holder: object, name: str) -> list[_Document]:
        entries = holder.get(name) if isinstance(holder, dict) else None
        return [one for one in entries.values() if isinstance(one, dict)] if isinstance(entries, dict) else []

    of_panels = {"resample": True, "sketch": False, "cut": None, "bootstrap": None}
    defaults: list[tuple[object, _Document]] = [
        (values.get("block_t"), {"rounds": False, "warmup": False}),
        (values.get("block_l"), {"greedy": False, "analysis": {}}),
        (values.get("generated"), {"stop_early": False}),
        *((stage, {"gates": ["errors", "log", "memory"]}) for stage in tables(values.get("block_l"), "stages")),
        *((panel, of_panels) for panel in tables(values, "panels") if "like" not in panel),
    ]
    for table, meant in defaults:
        if isinstance(table, dict):
            table |= meant | table


# Summaries

# The words of 1.0.0, which had no marks. Its "differs" is any real gap, and has no word of its own today.
_WORDS = {"no difference": "within margin", "no worse": "within margin", "inconclusive": "undecided"}


@dataclass(frozen=True)
class OtherSummary:
    """The answer that another release stored. Its pages cannot be rendered again, so nothing vouches for them."""

    release: str
    outcomes: dict[str, str]
    figures: dict[str, dict[str, Any]]
    """These and the outcomes are by the id of a decision."""
    favoured: list[str] | None


def other_summary(findings: _Document, answer: _Document | None) -> OtherSummary | None:
    """From a run's findings.json and answer.json, unless this release wrote them."""
    origin = findings["provenance"]
    if (origin["ec_version"], origin["analysis_version"]) == (__version__, ANALYSIS_VERSION):
        return None
    outcomes = {one["id"]: _WORDS.get(one["verdict"], one["verdict"]) for one in findings["verdicts"]}
    for one in answer["marks"] if answer else ():
        outcomes[f"{one['measure']}:{one['baseline']}-vs-{one['candidate']}"] = one["mark"]
    figures = {one["id"]: dict(one["figures"]) for one in findings["verdicts"]}
    return OtherSummary(origin["ec_version"], outcomes, figures, list(answer["favoured"]) if answer else None)


def require_known_analysis(name: str, release: str, analysis: int) -> None:
    if not 1 <= analysis <= ANALYSIS_VERSION:
        raise InputError(
            f"{name}: made with analysis version {analysis}, and this ec knows only those up to {ANALYSIS_VERSION}."
            f" Verify with ec {release}."
        )
