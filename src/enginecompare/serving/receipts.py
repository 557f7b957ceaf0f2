"""Reading a receipt: every derived field is worked out again, and any disagreement is reported."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.serving.grid import batch_key
from enginecompare.serving.request_metrics import batch_summary, request_metrics

_TOLERANCE = 1e-9
_REQUEST_FIELDS = (
    "prompt_tokens", "completion_tokens", "cached_tokens", "token_source", "ttft_s", "latency_s",
    "time_to_answer_s", "prefill_tok_s", "decode_tok_s", "time_per_token_s", "hit_cap",
)  # fmt: skip
# The study's receipts lack the others, and its Block L ones cached_tokens and prefill_tok_s too.
_ALWAYS_STORED = ("prompt_tokens", "completion_tokens", "ttft_s", "decode_tok_s")


@dataclass(frozen=True)
class Receipt:
    content: Json
    """With the recomputed values in place of the stored ones."""
    disagreements: list[str]

    @property
    def label(self) -> str:
        return str(self.content["label"])

    def batches(self, kind: str = "measured") -> list[Json]:
        return [batch for batch in self.content.get("batches", []) if batch["kind"] == kind]


def requests_of(batch: Json) -> list[Json]:
    return [request for group in batch["groups"] for request in group]


def _same(stored: Any, computed: Any) -> bool:
    if isinstance(stored, float | int) and isinstance(computed, float):
        return math.isclose(stored, computed, rel_tol=_TOLERANCE)
    return bool(stored == computed)


def _disagreements(where: str, stored: Json, computed: Json, names: Iterator[str]) -> list[str]:
    return [
        f"{where}: {name} is stored as {stored.get(name)}, but follows as {computed.get(name)}"
        for name in names
        if not _same(stored.get(name), computed.get(name))
    ]


def hit_cap(request: Json) -> bool:
    return bool((request["completion_tokens"] or 0) >= request["cap"])


def recompute(stored: Json, where: object) -> Receipt:
    problems: list[str] = []
    ours = "provenance" in stored

    def request(old: Json, place: str) -> Json:
        new = {name: value for name, value in old.items() if name not in _REQUEST_FIELDS} | request_metrics(old)
        if "cap" in old:
            new["hit_cap"] = hit_cap(new)
        names = (name for name in _REQUEST_FIELDS if ours or name in old or name in _ALWAYS_STORED)
        problems.extend(_disagreements(f"{place}, seed {old.get('seed')}", old, new, names))
        return new

    def batch(old: Json) -> Json:
        key = batch_key(old)
        groups = [[request(one, key) for one in group] for group in old["groups"]]
        summary = batch_summary(groups)
        names = (name for name in old["summary"] | (summary if ours else {}) if name != "aggregate_note")
        problems.extend(_disagreements(key, old["summary"], summary, names))
        primer = {"primer": [request(one, key) for one in old["primer"]]} if "primer" in old else {}
        return old | primer | {"groups": groups, "summary": summary}

    def stage(old: Json) -> Json:
        requests = [request(one, old["stage"]) for one in old["requests"]]
        errors = {"errors": sum(bool(one["error"]) for one in requests)}
        problems.extend(_disagreements(old["stage"], old, errors, (name for name in errors if name in old)))
        return old | errors | {"requests": requests}

    with expecting_layout(where, "a Block T or Block L receipt"):
        content = stored | {"label": str(stored["label"])}
        if stored["block"] == "L":
            return Receipt(content | {"stages": [stage(old) for old in stored["stages"]]}, problems)
        batches = [batch(old) for old in stored["batches"]]
        keys = [batch_key(old) for old in stored["batches"]]
        problems.extend(f"{key}: this batch is there twice" for key in sorted(set(keys)) if keys.count(key) > 1)
        total = {"errors_total": sum(new["summary"]["errors"] for new in batches)}
        problems.extend(_disagreements("the receipt", stored, total, (name for name in total if name in stored)))
        return Receipt(content | {"batches": batches}, problems)
