"""The study's tails files, recomputed from its per-position files."""

import math
import re
from collections.abc import Iterator
from typing import Any

from enginecompare.base.jsonio import Json, strict
from enginecompare.base.text import counted, listing
from enginecompare.inspection.compare import Comparer
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check
from enginecompare.study.positions_csv import parse_cells
from enginecompare.study.tails import compute_tails

_TAILS_FILE = re.compile(r"(results/.+/q)/tails/([^/]+)-tails\.json")
_FIGURES = ("scored", "arms", "by_position", "nll_mean", "between_engines", "within_engine")
# The per-position files hold seven digits.
_CSV_ROUNDING = 1e-6


def _as_in_csv(value: Any) -> Any:
    """An arm that JSON spells V-r1 is Vr1 in a column's name."""
    if isinstance(value, dict):
        return {key.replace("-", ""): _as_in_csv(item) for key, item in value.items()}
    return [_as_in_csv(item) for item in value] if isinstance(value, list) else value


def _comparable(tails: Json) -> Json:
    figures: Json = _as_in_csv(strict({key: tails[key] for key in _FIGURES if key in tails}))
    # Whether two launches are one engine is the study's knowledge, not the file's.
    figures["pairs"] = figures.pop("between_engines", {}) | figures.pop("within_engine", {})
    figures["by_position"] = {band["band"]: band for band in figures.get("by_position", [])}
    return figures


def _differences(folder: Folder, stored: Json, rows_name: str, comparer: Comparer) -> Iterator[str]:
    if stored["input_sha256"] != folder.hashes[rows_name]:
        yield f"input_sha256 is not the hash of {rows_name}"
    figures = _comparable(stored)
    means = {arm: tails.get("published_kl_mean") for arm, tails in figures.get("arms", {}).items()}
    means = {arm: mean for arm, mean in means.items() if mean is not None}
    data = folder.bytes(rows_name)
    computed = _comparable(strict(compute_tails("", rows_name, data, parse_cells(data, folder.path(rows_name)), means)))
    for part in ("arms", "pairs", "by_position"):
        for key in sorted(figures.get(part, {}).keys() - computed.get(part, {}).keys()):
            yield f"{key} is not in {rows_name}"
    yield from comparer.differences(figures, computed)
    for arm in sorted(means.keys() & computed.get("arms", {}).keys()):
        if not math.isclose(means[arm], computed["arms"][arm]["kl_mean"], rel_tol=_CSV_ROUNDING):
            yield f"arms.{arm}.published_kl_mean is further from the rows' mean than their rounding explains"


def check_tails(check: Check, folder: Folder, not_checked: list[str]) -> None:
    recomputed = 0
    for match in filter(None, map(_TAILS_FILE.fullmatch, folder.sizes)):
        name, rows_name = match[0], f"{match[1]}/rows/{match[2]}-rows.csv"
        if rows_name not in folder.sizes:
            not_checked.append(f"{name}: its per-position file is not published")
            continue
        with check.on(name):
            comparer = Comparer(complete=False, unknown=[])
            check.fail_each(name, _differences(folder, folder.json(name), rows_name, comparer))
            not_checked += [f"{name}: {listing(comparer.unknown)}"] if comparer.unknown else []
            recomputed += 1
    check.detail = counted(recomputed, "file")
