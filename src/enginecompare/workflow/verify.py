"""`ec verify`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.text import listing, printable
from enginecompare.inspection.inspection import Folder, Verification
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.runs import layout
from enginecompare.runs.manifest import MANIFEST_FILE, SUMS_FILE
from enginecompare.runs.redaction import denied_words, hide_private
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE, load_settings
from enginecompare.verify.run_folder import verify_folder
from enginecompare.verify.study.checkout import COPIES_FILE, SKIPPED_NAMES, verify_checkout
from enginecompare.workflow.opening import RunChoice, planned_run, stored_run


def verify_run(
    path: str | Path,
    *,
    expect: str | None = None,
    deep: bool = False,
    data_dir: str | Path | None = None,
    deny: Sequence[str] | None = None,
) -> Verification:
    """Check a run, or a checkout in the published study's layout, and recompute its numbers.

    `expect` is a digest that it must have: that of the whole folder, or that of its evidence.
    `deep` also scores rows and judges replies again, from the bulk
    data in `data_dir`. `deny` lists words that must not occur. Those two default to the machine's settings.
    What fails is listed in the result; only a folder that cannot be verified at all raises `InputError`.
    """
    root = Path(path).expanduser().absolute()
    wanted = None if expect is None else _digest(expect)
    is_run = _is_run(root)
    folder = Folder.survey(root, () if is_run else SKIPPED_NAMES)
    if Path.cwd().is_relative_to(root.resolve()) and os.path.lexists(SETTINGS_FILE):
        raise InputError(f"The {SETTINGS_FILE} here belongs to the folder under test. Run ec verify from outside it.")
    words = load_settings().deny if deny is None else deny
    if is_run:
        choice = RunChoice(root, settings={"data_dir": data_dir or None})
        result = verify_folder(folder, words, partial(_on_this_machine, choice) if deep else None)
    else:
        result = verify_checkout(folder, words)
        if deep:
            result.not_checked.append("rows and replies: the published study does not include them")
    if wanted:
        with result.check("digest") as check:
            if wanted not in (result.digest, result.evidence_digest):
                check.fail(
                    f"The digest is {result.digest}, not the expected {wanted}"
                    + (f"; nor is that of its evidence, {result.evidence_digest}" if is_run else "")
                )

    return _fit_to_show(result, root, words)


def verify_written(run: Run, pages: Mapping[str, bytes]) -> Verification:
    """Of a run whose pages this process has just rendered, and so need not render again."""
    root, words = run.folder.absolute(), run.settings.deny
    return _fit_to_show(verify_folder(Folder.survey(root), words, None, lambda _: pages), root, words)


def _fit_to_show(result: Verification, root: Path, words: Sequence[str]) -> Verification:
    # Messages quote the folder, so they could carry what is private or what a terminal would obey.
    denied = denied_words(words)

    def shown(text: str) -> str:
        return " ".join(printable(hide_private(text.replace(f"{root}/", ""), denied)).split())

    for check in result.checks:
        check.failures = list(map(shown, check.failures))
    result.reservations = list(map(shown, result.reservations))
    result.differences = list(map(shown, result.differences))
    result.answer = [printable(hide_private(line, denied)).replace("\n", " ") for line in result.answer]
    result.not_checked = [" ".join(printable(text).split()) for text in result.not_checked]
    return result


def _on_this_machine(choice: RunChoice) -> Run:
    """Where the run was made here, its original protocol knows the local sources."""
    run = stored_run(choice)
    with suppress(EcError):
        original = planned_run(choice)
        run = original if original.bundle.sha256 == run.bundle.sha256 else run
    return run


def _digest(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InputError(f"A digest has 64 hexadecimal digits, as ec verify prints it; {text!r} is not one.")
    return digest


def _is_run(root: Path) -> bool:
    """True for a run and False for a checkout of the published study. Of anything else, says what to give instead."""

    def has(*names: str) -> bool:
        return all(os.path.lexists(root / name) for name in names)

    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give a run's folder, or start a run with `ec run`.")
    if has(SUMS_FILE, MANIFEST_FILE) or has(layout.RUN, layout.PROTOCOL + "/" + PROTOCOL_FILE):
        return True
    if has(COPIES_FILE) or has(MANIFEST_FILE, "results"):
        return False
    if has(layout.RUN) and root.resolve().parent.name == "results":
        raise InputError(f"{root} is one run of a study. Give the checkout that holds it: {root.resolve().parents[1]}")
    if runs := sorted(record.parent for place in ("*", "results/*") for record in root.glob(f"{place}/{layout.RUN}")):
        raise InputError(f"{root} is not a run, but holds some. Choose one: {printable(listing(runs, 20))}")
    raise InputError(
        f"{root} is neither a run nor a checkout of the published study: it has no {SUMS_FILE} or {COPIES_FILE}."
    )
