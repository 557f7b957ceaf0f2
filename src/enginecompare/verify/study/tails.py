"""The study's tails files, recomputed from its per-position files."""

import math
import re
from collections.abc import Iterator
from typing import Any

from enginecompare.base.jsonio import Json, read_json, strict
from enginecompare.base.text import counted, listing
from enginecompare.inspection.compare import Comparer
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check
from enginecompare.layouts.positions_csv import parse_cells
from enginecompare.layouts.tails import Tails, compute_tails
from enginecompare.study.labels import own_label
from enginecompare.study.window_means import is_score_file, read_window_means

_TAILS_FILE = re.compile(r"(results/.+/q)/tails/([^/]+)-tails\.json")
_ROWS_FILE = re.compile(r"(results/.+/q)/rows/(pa|pb|q2)-rows\.csv")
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


def _lacking(stored: Json, computed: Json, where: str = "") -> Iterator[str]:
    for key, value in computed.items():
        if key not in stored and value not in (None, {}):
            yield where + key
        elif isinstance(value, dict) and isinstance(stored.get(key), dict):
            yield from _lacking(stored[key], value, f"{where}{key}.")


def _differences(folder: Folder, stored: Json, rows_name: str, comparer: Comparer) -> Iterator[str]:
    if stored["input_sha256"] != folder.hashes[rows_name]:
        yield f"input_sha256 is not the hash of {rows_name}"
    figures = _comparable(stored)
    means = {arm: tails.get("published_kl_mean") for arm, tails in figures.get("arms", {}).items()}
    means = {arm: mean for arm, mean in means.items() if mean is not None}
    data = folder.bytes(rows_name)
    tails = compute_tails("", rows_name, data, parse_cells(data, folder.path(rows_name)), means)
    computed = _comparable(strict(tails))
    yield from _against_score_files(folder, rows_name, tails)
    for part in ("arms", "pairs", "by_position"):
        for key in sorted(figures.get(part, {}).keys() - computed.get(part, {}).keys()):
            yield f"{key} is not in {rows_name}"
    yield from comparer.differences(figures, computed)
    for place in _lacking(figures, computed):
        yield f"{place} is missing"
    for arm in sorted(means.keys() & computed.get("arms", {}).keys()):
        if not math.isclose(means[arm], computed["arms"][arm]["kl_mean"], rel_tol=_CSV_ROUNDING):
            yield f"arms.{arm}.published_kl_mean is further from the rows' mean than their rounding explains"


def _against_score_files(folder: Folder, rows_name: str, tails: Tails) -> Iterator[str]:
    """The only check of K4's means, whose score files have no values by window."""
    if not (match := _ROWS_FILE.fullmatch(rows_name)):
        return
    names = re.compile(rf"{re.escape(match[1])}/(?:[^/]+/)?{match[2]}[^/]*\.json")
    of_rows = {
        own_label(arm): {"kl": tail["kl_mean"], "nll": tail["nll_mean"], "top1": tail["top1"]}
        for arm, tail in tails.arms.items()
    }
    of_rows |= {own_label(arm): {"nll": nll} for arm, nll in tails.nll_mean.items()}
    of_pairs = {own_label(key).partition("(")[2]: tail["kl_mean"] for key, tail in tails.between_engines.items()}
    unscored = set(of_rows)
    for name in filter(names.fullmatch, folder.sizes):
        content = read_json(folder.path(name))
        if not (isinstance(content, dict) and is_score_file(content)):
            continue
        for panel in read_window_means([content]).values():
            unscored -= panel.arms.keys()
            means = [
                (f"{metric} of {arm}", of_rows[arm].get(metric), value)
                for arm in panel.arms
                if arm in of_rows
                for metric, value in panel.overall(arm).items()
            ]
            means += [(f"kl of {a} from {b}", of_pairs.get(f"{a} || {b})"), kl) for (a, b), kl in panel.between.items()]
            for what, found, stated in means:
                if found is not None and not math.isclose(found, stated, rel_tol=_CSV_ROUNDING):
                    yield f"the mean {what} is {found} in {rows_name}, and {stated} in {name}"
    if unscored:
        yield f"no score file gives the means of {listing(sorted(unscored))}, to hold {rows_name} against"


def check_tails(check: Check, folder: Folder, not_checked: list[str]) -> None:
    recomputed = 0
    for match in filter(None, map(_ROWS_FILE.fullmatch, folder.sizes)):
        if (name := f"{match[1]}/tails/{match[2]}-tails.json") not in folder.sizes:
            check.fail(f"{name}: missing, though its per-position file is published")
    for match in filter(None, map(_TAILS_FILE.fullmatch, folder.sizes)):
        name, rows_name = match[0], f"{match[1]}/rows/{match[2]}-rows.csv"
        if rows_name not in folder.sizes:
            not_checked.append(f"{name}: its per-position file is not published")
            continue
        with check.on(name):
            comparer = Comparer(unknown=[])
            check.fail_each(name, _differences(folder, folder.json(name), rows_name, comparer))
            not_checked += [f"{name}: {listing(comparer.unknown)}"] if comparer.unknown else []
            recomputed += 1
    check.detail = counted(recomputed, "file")
