"""A number that was edited fails, wherever it stands, though every hash and link was repaired."""

import re
import shutil

import pytest
from support import edit, read
from verify_support import change_json, change_row, change_text, names, next_digit, repaired, save_json

from enginecompare import __version__
from enginecompare.inspection.tolerance import Comparer

pytestmark = pytest.mark.thorough

T, L = "t/fine-block-t.json", "l/fine-block-l.json"
REQUEST = "batches/1/groups/0/0"
# In each pair: the file that is edited, and the place in it.
FIGURES = [
    ("q/pa/pa-rough.json", "overall/kl/value"),
    ("q/pa/pa-rough.json", "overall/top1/ci95/1"),
    ("q/pa/pa-pair-fine-vs-rough.json", "overall/kl/B_minus_A"),
    ("q/pb/pb-pair-fine-rough.json", "cuteafd_compare/kl_upper95"),
    ("q/q2/q2-fine-vs-rough.json", "groups/overall/noise_floor_A/kl_ab/value"),
    ("q/tails/pa-tails.json", "arms/rough/kl_p99"),
    (T, f"{REQUEST}/ttft_s"),
    (T, f"{REQUEST}/t_last"),
    (T, f"{REQUEST}/usage/completion_tokens"),
    (T, "batches/1/summary/aggregate_tok_s"),
    (T, "errors_total"),
    (T, "max_tokens"),
    ("t/drift/fine-block-t.json", f"{REQUEST}/decode_tok_s"),
    ("t/fine-cache-probe.json", "lengths/0/sends/1/ttft_s"),
    ("t/summary.json", "comparisons/0/overall/decode/ratio"),
    (L, "stages/0/requests/0/completion_tokens"),
    (L, "stages/0/errors"),
    ("l/fine-analysis.json", "results/0/content_tokens"),
    ("l/summary.json", "outcomes/looped"),
    ("findings.json", "verdicts/0/figures/estimate"),
    ("tables/tables.json", "tables/0/rows/1/1/value"),
]
# The file, and the text after which a digit is changed.
TEXTS = [
    ("q/rows/pa-rows.csv", "\n"),
    ("tables/pa-arms.csv", "\n"),
    ("SUMMARY.md", "| rough |"),
    ("SUMMARY.md", "## Every verdict"),
    ("site/index.html", '<table id="headline"'),
    ("site/index.html", "✗ worse"),
    ("site/findings.html", "mean KL on panel pa:"),
]


def test_the_untouched_run_passes_every_check(run):
    result = repaired(run)
    assert result.failures == []
    assert {"precision", "receipts", "summary", "exports", "site"} <= {check.name for check in result.checks}
    assert result.closing_line == f"OK, digest {result.digest}"


@pytest.mark.parametrize(("name", "place"), FIGURES)
def test_an_edited_figure_fails(run, name, place):
    change_json(run / name, place)
    assert names(repaired(run), name)


@pytest.mark.parametrize(("name", "after"), TEXTS)
def test_an_edited_digit_fails(run, name, after):
    change_text(run / name, after)
    assert names(repaired(run), name)


def all_changed(value, changed):
    if isinstance(value, dict):
        return {key: item if key == "provenance" else all_changed(item, changed) for key, item in value.items()}
    if isinstance(value, list):
        return [all_changed(item, changed) for item in value]
    if isinstance(value, int | float):
        changed.append(value)
        return (not value) if isinstance(value, bool) else value + abs(value) * 1e-6 + 1e-9
    return value


def test_no_number_of_a_derived_file_goes_uncompared(run):
    patterns = ("q/p?/p?-*.json", "q/q2/q2-*.json", "q/tails/*", "?/summary.json", "findings.json", "tables/*.json")
    edits = {}
    for path in (path for pattern in patterns for path in run.glob(pattern)):
        save_json(path, all_changed(read(path), edits.setdefault(path.relative_to(run).as_posix(), [])))
    checks = [check for check in repaired(run).checks if check.name in ("precision", "summary")]
    assert len(edits) > 15
    for name, changed in edits.items():
        own = [failure for check in checks for failure in check.failures if failure.startswith(f"{name}: ")]
        more = re.search(r"and ([\d,]+) more$", own[-1])
        assert len(own) + (int(more[1].replace(",", "")) - 1 if more else 0) == len(changed), name


def test_an_edited_row_fails(run):
    change_row(run / "q/pa/pa-rough.rows.npz", "kl", lambda value: value / 2)
    assert names(repaired(run), "q/pa/pa-rough.json", "overall.kl.value")


@pytest.mark.parametrize(
    ("name", "place"), [("findings.json", "verdicts/0/text"), ("tables/tables.json", "tables/0/rows/1/1/text")]
)
def test_a_digit_fails_even_if_it_is_changed_wherever_its_text_is_shown(run, name, place):
    texts = []
    change_json(run / name, place, lambda text: texts.append(text) or next_digit(text))
    for path in (run / "SUMMARY.md", *run.glob("tables/*.csv"), *run.glob("site/*.html")):
        path.write_text(path.read_text().replace(texts[0], next_digit(texts[0])))
    assert names(repaired(run), name, "but follows as")


@pytest.mark.parametrize(
    ("name", "place", "change"),
    [
        ("findings.json", "verdicts/0/verdict", lambda _: "within margin"),
        ("findings.json", "findings", lambda findings: findings[1:]),
        ("findings.json", "findings", lambda findings: [*findings, findings[0] | {"id": "invented"}]),
        ("tables/tables.json", "tables/0/rows/1/0/text", lambda _: "rough"),
        ("q/pa/pa-rough.json", "overall/better_kl", lambda _: 0.001),
    ],
)
def test_a_changed_verdict_label_or_list_fails(run, name, place, change):
    change_json(run / name, place, change)
    assert names(repaired(run), f"{name}: ")


def test_a_result_does_not_escape_by_losing_its_records(run):
    for name in ("site", "tables", "t", "l"):
        shutil.rmtree(run / name)
    for name in ("answer.json", "findings.json"):
        (run / name).unlink()
    assert names(repaired(run), "findings.json", "other parts of a summary")
    for name in ("SUMMARY.md", "CARD.md", "CARD.svg"):
        (run / name).unlink()
    assert repaired(run).ok
    shutil.copy(run / "q/pa/pa-fine.json", run / "q/pa/pa-best.json")
    assert names(repaired(run), "q/pa/pa-best.json: follows from no record")


@pytest.mark.parametrize(("gap", "ok"), [(5e-4, True), (2e-3, False)])
def test_the_engines_own_logprobs_are_held_against_the_scores(run, gap, ok):
    row = (run / "q/rows/pa-rows.csv").read_text().splitlines()[:2]
    nll = float(dict(zip(*(line.split(",") for line in row), strict=True))["nll_rough"])
    change_json(run / "q/captures/pa/rough.json", "windows/w0000/own_logprobs", lambda _: [[0, gap - nll]])
    result = repaired(run)
    assert result.ok == ok and names(result, "q/captures/pa/rough.json", "row 0") != ok


def test_the_last_bits_may_differ_on_another_machine(run):
    change_json(run / "q/pa/pa-rough.json", "overall/kl/value", lambda value: value * (1 + 1e-13))
    assert repaired(run).ok


@pytest.mark.parametrize(("value", "differences"), [(0.9575, 0), (0.9574, 1)])
def test_a_last_digit_may_differ_only_where_the_figure_is_half_way(value, differences):
    cells = {"text": "95.8%", "value": value}, {"text": "95.7%", "value": value}
    assert len(list(Comparer().differences(*cells))) == differences


def test_other_wording_passes_only_as_another_releases_and_with_a_reservation(run):
    for name in ("findings.json", "SUMMARY.md", "site/findings.html"):
        edit(run / name, "mean KL on panel pa:", "the divergence in panel pa:")
    assert names(repaired(run), "findings.json", "the divergence")
    change_json(run / "findings.json", "provenance/ec_version", lambda _: "1.0.0")
    result = repaired(run)
    assert result.ok and "its pages are those of ec 1.0.0" in result.closing_line


def test_a_verdict_that_was_turned_round_fails(run):
    for name in ("findings.json", "SUMMARY.md", "site/findings.html"):
        edit(run / name, ": worse; ", ": better; ")
    assert names(repaired(run), "findings.json", ": better; ")


@pytest.mark.parametrize("version", [__version__, "1.0.0"])
def test_an_answer_that_favours_another_arm_gets_no_plain_ok(run, version):
    for name in ("answer.json", "SUMMARY.md", "site/index.html"):
        edit(run / name, "The margins favour fine", "The margins favour rough")
    for name in ("answer.json", "findings.json"):
        change_json(run / name, "provenance/ec_version", lambda _: version)
    result = repaired(run)
    assert not result.closing_line.startswith("OK, digest") and "The margins favour fine" in " ".join(result.answer)


def test_a_result_file_that_lacks_a_field_fails_whatever_release_it_claims(run):
    name = "q/pa/pa-rough.json"
    change_json(run / name, "overall", lambda group: {key: group[key] for key in group if key != "entropy"})
    assert names(repaired(run), name, "overall.entropy is missing")
    change_json(run / name, "provenance/ec_version", lambda _: "0.9.0")
    assert names(repaired(run), name, "overall.entropy is missing")


def test_an_unknown_analysis_version_is_said_plainly(run):
    change_json(run / "findings.json", "provenance/analysis_version", lambda _: 99)
    assert names(repaired(run), "findings.json: made with analysis version 99")
