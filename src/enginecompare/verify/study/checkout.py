"""Verifying a checkout in the published study's layout. None of its programs is run."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from enginecompare.base.text import counted
from enginecompare.inspection.folder import Folder
from enginecompare.inspection.outcome import Check, Verification
from enginecompare.report.exports import SECTION_END, SECTION_START
from enginecompare.runs import layout
from enginecompare.runs.manifest import MANIFEST_FILE
from enginecompare.runs.private import STUDY_PATTERNS
from enginecompare.verify.pages import forbidden_in, has_scheme, link_target
from enginecompare.verify.scan import check_content
from enginecompare.verify.study.scores import check_scores
from enginecompare.verify.study.tails import check_tails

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
