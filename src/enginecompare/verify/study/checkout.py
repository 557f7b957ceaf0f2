"""Verifying a checkout in the published study's layout. None of its programs is run."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from enginecompare.base.jsonio import Json, read_json, strict
from enginecompare.base.text import counted, listing
from enginecompare.inspection.inspection import Check, Folder, Verification
from enginecompare.inspection.tolerance import Comparer
from enginecompare.layouts.plans import own_label
from enginecompare.layouts.positions import Tails, compute_tails, parse_cells
from enginecompare.report.exports import SECTION_END, SECTION_START
from enginecompare.runs import layout
from enginecompare.runs.manifest import MANIFEST_FILE
from enginecompare.runs.redaction import STUDY_PATTERNS
from enginecompare.study.window_means import is_score_file, read_window_means
from enginecompare.verify.scan import check_content, forbidden_in, has_scheme, link_target
from enginecompare.verify.study.scores import check_scores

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


SKIPPED_NAMES = (".git", "__pycache__")
COPIES_FILE = "protocol/HASHES.json"

_README = "README.md"
_KINDS = ("measurement", "exploratory", "check", "withdrawn")
_BANNER_CHARACTERS = 600
# The study's later commits, whose rules differ, have this program.
_LATE_MARK = "tools/build.py"
_PAGE = re.compile(r"docs/[^/]+\.html")
_OWN_FILE = re.compile(r"https://github\.com/UrbanAstroLA/cuteafd-eval/(?:blob|tree)/main/([^#?]+)", re.IGNORECASE)
_FORWARDING_SCRIPT = re.compile(r"<script>(.*?)</script>", re.DOTALL | re.IGNORECASE)
_TEXT = re.compile(r"\"[^\"\n]*\"|'[^'\n]*'")
_FORWARDING_WORDS = {"var", "let", "const", "location", "window", "replace", "hash", "search", "slice", "substring"}
_RUN_NAMED = re.compile(r"results/([^/)`\s]+)")


def verify_checkout(folder: Folder, deny: Sequence[str]) -> Verification:
    result = Verification("study", folder.hashes.get(MANIFEST_FILE))
    late = _LATE_MARK in folder.sizes
    runs = sorted({name.split("/")[1] for name in folder.folders if name.startswith("results/")})
    kinds: dict[str, str] = {}
    with result.check("hashes") as check:
        _check_manifests(check, folder, runs)
    with result.check("content") as check:
        check_content(check, folder, deny, patterns=STUDY_PATTERNS)
    with result.check("site") as check:
        _check_site(check, folder, late)
    with result.check("published copies") as check:
        _check_copies(check, folder, result.not_checked)
    with result.check("runs") as check:
        check.detail = counted(len(runs), "run")
        for run in runs:
            with check.on(f"results/{run}/{layout.RUN}"):
                record = folder.json(f"results/{run}/{layout.RUN}")
                kinds[run] = record.get("kind", "")
                check.fail_each(f"results/{run}", _run_problems(folder, f"results/{run}/", kinds[run], record["slots"]))
    with result.check("results section") as check:
        check.fail_each(_README, _section_problems(folder.text(_README), kinds, late))
    with result.check("tails") as check:
        check_tails(check, folder, result.not_checked)
    with result.check("intervals") as check:
        check_scores(check, folder, result.not_checked)
    result.not_checked.append("the figures in READMEs, pages, receipts and any other file: only hashed and scanned")
    if late:
        result.not_checked.append(
            "the values in the findings files, and that docs/ and README.md equal a fresh build: both need the"
            " study's own scripts, which are not run"
        )
    return result


def _check_manifests(check: Check, folder: Folder, runs: Sequence[str]) -> None:
    check.detail = f"{counted(len(folder.sizes), 'file')}, {counted(len(runs) + 1, 'manifest')}"
    for name in folder.irregular:
        check.fail(f"{name}: a link or special file, which is not followed")
    for prefix in ("", *(f"results/{run}/" for run in runs)):
        with check.on(manifest := prefix + MANIFEST_FILE):
            listed = folder.json(manifest)["files"]
            kept = {name: value for name, value in listed.items() if not set(name.split("/")) & set(SKIPPED_NAMES)}
            folder.check_listed(check, kept, prefix, (MANIFEST_FILE,), manifest)


def _without_forwarding(page: str) -> str:
    start = page.lower().find("<script")
    script = _FORWARDING_SCRIPT.match(page, start) if start >= 0 and 'http-equiv="refresh"' in page else None
    return page[:start] + page[script.end() :] if script and _only_forwards(script[1]) else page


def _only_forwards(script: str) -> bool:
    """Whether it does no more than look up a page of the same site, and go there."""
    texts = [match[0][1:-1] for match in _TEXT.finditer(script)]
    *declarations, last = _TEXT.sub("''", script).strip("; \n").split(";")
    code = "".join([*declarations, last])
    declared = set(re.findall(r"(?:\b(?:var|let|const)\s|,)\s*(\w+)\s*=(?!=)", code))
    return (
        all(re.match(r"\s*(?:var|let|const)\s", statement) for statement in declarations)
        and re.fullmatch(r"\s*(?:window\.)?location\.replace\(.*\)", last, re.DOTALL) is not None
        and set(re.findall(r"[^\W\d]\w*", code)) <= _FORWARDING_WORDS | declared
        and re.fullmatch(r"[\w\s'(){}\[\].,:?|&+=!]*", code) is not None
        and not re.search(r"[\])'}]\s*\(|[\])]\s*=(?!=)|\.\w+\s*=(?!=)", code)
        and not any(re.search(rf"\b{name}\s*\(", code) for name in declared)
        and all(re.fullmatch(r"(?!/)[\w#./-]*", text) for text in texts)
    )


def _check_site(check: Check, folder: Folder, late: bool) -> None:
    pages = {name: folder.text(name) for name in folder.sizes if _PAGE.fullmatch(name)}
    ids = {name: set(re.findall(r'\bid="([^"]*)"', text)) for name, text in pages.items()}
    check.detail = counted(len(pages), "page")
    if "docs/index.html" not in pages:
        check.fail("docs/index.html: missing")
    for name, text in pages.items():
        kept = _without_forwarding(text) if late else text
        check.fail_each(name, forbidden_in(kept))
        for link in dict.fromkeys(re.findall(r'\bhref="([^"]*)"', kept)):
            if has_scheme(link):
                match = _OWN_FILE.match(link) if late else None
                sound = not match or folder.holds(unquote(match[1]))
            else:
                target, fragment = link_target(name, link)
                is_file = target.startswith("docs/") and target in folder.sizes and not target.endswith(".html")
                sound = (target in pages and (not fragment or fragment in ids[target])) or (late and is_file)
            if not sound:
                check.fail(f"{name}: the link {link} leads nowhere")


def _check_copies(check: Check, folder: Folder, not_checked: list[str]) -> None:
    """Not against FROZEN.json: placeholders were put in after the freeze, and the two lists need not agree."""
    record = folder.json(COPIES_FILE)
    entries = [*record["frozen"], *record.get("stage0_manifest", [])]
    identical = [entry for entry in entries if entry["published"] and entry["published_identical"]]
    check.detail = counted(len(identical), "identical copy", "identical copies")
    for entry in identical:
        if folder.hashes.get(entry["published"]) != entry["frozen_sha256"]:
            state = "differs from its frozen hash" if entry["published"] in folder.hashes else "is missing"
            check.fail(f"{entry['published']}: {state}, though {COPIES_FILE} calls it identical")
    if others := len(entries) - len(identical):
        not_checked.append(f"{counted(others, 'frozen file')}: unpublished, or published with placeholders")


def _run_problems(folder: Folder, prefix: str, kind: str, slots: dict[str, dict[str, str]]) -> Iterator[str]:
    readme = folder.text(prefix + _README) if prefix + _README in folder.sizes else ""
    if not readme.strip():
        yield f"{_README} is missing or empty"
    if kind not in _KINDS:
        yield f"its kind is {kind!r}, not one of {', '.join(_KINDS)}"
    elif kind != "measurement" and kind not in readme[:_BANNER_CHARACTERS].lower():
        yield f"the first {_BANNER_CHARACTERS} characters of {_README} do not say {kind}"
    for name, slot in slots.items():
        if slot.get("status") not in ("done", "pending"):
            yield f"slot {name} has the status {slot.get('status')!r}, not done or pending"
        for file in slot.get("files", ()) if slot.get("status") == "done" else ():
            if not folder.holds(link_target(prefix, file)[0]):
                yield f"slot {name} is done, but {file} is missing"


def _section_problems(readme: str, kinds: dict[str, str], late: bool) -> Iterator[str]:
    start, end = readme.find(SECTION_START), readme.find(SECTION_END)
    if not 0 <= start < end:
        yield f"needs {SECTION_START}, and after it {SECTION_END}"
    elif not late:
        for run in dict.fromkeys(_RUN_NAMED.findall(readme[start:end])):
            if kinds.get(run) != "measurement":
                yield f"its results section names results/{run}, which is not a measurement"
    else:
        rows = [line.split("|")[1:] for line in readme[start:end].split("\n") if line.lstrip().startswith("|")]
        for first, second, *_ in (row for row in rows if len(row) > 1):
            named, label = _RUN_NAMED.search(first.partition("](")[2]), second.strip(" *`")
            if named and label != kinds.get(named[1]):
                yield f"its results section calls {named[0]} {label!r}, but its kind is {kinds.get(named[1])!r}"
