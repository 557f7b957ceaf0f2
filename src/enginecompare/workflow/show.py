"""`ec show`: examples from the bulk data. It takes no lock, and writes nothing in the run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.text import resolve_name
from enginecompare.blocks.registry import records_of
from enginecompare.display.exhibits import HEADINGS, Choice, Exhibits
from enginecompare.report.show import show_page
from enginecompare.runs.run import Run

_PAGE = "show.html"
# A page has more room than a terminal.
_CASES_ON_THE_PAGE, _PASSAGES_ON_THE_PAGE = 100, 10


def show(run: Run, kinds: Sequence[str], arms: Sequence[str], limit: int, out: Path | None) -> tuple[Exhibits, Path]:
    """The first `limit` of each kind, and the page, which has more."""
    page = out or run.data / _PAGE
    if page.resolve().is_relative_to(run.folder.resolve()):
        raise InputError(f"{page} is inside the run, which is published and must hold no prompts or replies.")
    if not run.data.is_dir():
        raise InputError(
            f"The prompts and replies of {run.folder} are not in {run.data}. They stay on the machine that measured"
            " it: run this there, or name their place with --data-dir."
        )
    records = records_of(run)
    names = {resolve_name("kind", name, HEADINGS) for name in kinds}
    labels = [resolve_name("arm", arm, records.labels) for arm in arms] or records.labels
    exhibits = Exhibits()
    for kind, most in (("cases", _CASES_ON_THE_PAGE), ("tokens", _PASSAGES_ON_THE_PAGE)):
        chosen = [one for one in HEADINGS if (one in names or not names) and (one == "tokens") == (kind == "tokens")]
        for results in (results for results in records.results if results.parts and chosen):
            exhibits.add(results.exhibits(run, Choice(chosen, labels, max(limit, most))))
    exhibits.totals = {kind: exhibits.totals[kind] for kind in HEADINGS if kind in exhibits.totals}
    write_atomic(page, show_page(run.protocol.title, exhibits))
    cases = [[case for case in exhibits.cases if case.kind == kind] for kind in exhibits.totals]
    groups = dict.fromkeys((one.measure, one.arm) for one in exhibits.passages)
    passages = [[one for one in exhibits.passages if (one.measure, one.arm) == group] for group in groups]
    return replace(
        exhibits,
        cases=[case for own in cases for case in own[:limit]],
        passages=[passage for own in passages for passage in own[:limit]],
    ), page
