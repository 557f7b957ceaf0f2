"""The summary of a run, and of the study's published files."""

import csv
import shutil

import pytest
from support import (
    SHARED,
    TOY_BLOCK_L,
    TOY_BLOCK_T,
    TOY_PANEL,
    Ec,
    edit,
    needs_shared,
    prepared,
    read,
    records_in,
    toy_study,
)
from verify_support import save_json

from enginecompare.compare.decision import Audit
from enginecompare.display.table import NOT_DECLARED, Cell, Table
from enginecompare.engines.identity import Unexpected
from enginecompare.report.exports import table_csv

pytestmark = pytest.mark.thorough

COMPARISONS = """
[[comparisons]]
baseline = "fine"
candidate = "rough"
measures = ["pa.kl", "t.decode", "t.errors", "l.loops"]
"""
SHORT_OF_THE_CAP = {"prompt_tokens": 50, "completion_tokens": 3}
HOSTILE = "=1+1 | <b>bold</b> [link](x)"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("summary"))
    protocol = toy_study(
        ec,
        TOY_PANEL,
        TOY_BLOCK_T,
        'skips = [{ arms = ["rough"], levels = [4], reason = "cost" }]',
        TOY_BLOCK_L,
        "analysis.min_loop = 16",
        COMPARISONS,
    )
    edit(protocol, 'arms.fine = { engine = "toy"', f'arms.fine = {{ about = "{HOSTILE}", engine = "toy"')
    ec.result = ec("run", "--protocol", protocol, "--all")
    return ec


@pytest.fixture
def records(finished):
    return records_in(finished.run)


def findings_of(records):
    return Audit.of([], records.findings).findings


def findings_after(finished, folder, changes):
    """The findings of a copy of the run in which each of these files has been changed by its function."""
    run = shutil.copytree(finished.run, folder / "copy")
    for name, change in changes.items():
        change(content := read(run / name))
        save_json(run / name, content)
    return findings_of(records_in(run))


def changing_reply(change):
    return lambda receipt: receipt["stages"][0]["requests"][0].update(change)


def ids(results):
    return [result.id.partition(":")[0] for result in results]


@needs_shared
def test_the_studys_gap_by_document_includes_zero(ec):
    audit = ec(
        "summarize", *(SHARED / "published" / f"pa-{name}.json" for name in ("k325", "provenance")), "--json"
    ).json
    [finding] = [finding for finding in audit["findings"] if finding["id"].startswith("shared-sources")]
    assert "25 windows come from 4 documents" in finding["text"] and "which includes zero" in finding["text"]
    assert finding["figures"]["low"] == pytest.approx(-0.0002, abs=5e-5) and finding["figures"]["high"] > 0.0037
    verdict = audit["verdicts"][0]
    assert (
        verdict["verdict"] == "within margin"
        and "by document" in verdict["text"]
        and "includes zero" in verdict["text"]
    )
    assert [verdict["figures"][end] for end in ("low", "high")] == pytest.approx([0.0006, 0.0028], abs=5e-5)
    assert audit["not_run"]


@needs_shared
def test_the_studys_confounded_bucket_is_found(ec):
    assert (
        "block B lies wholly in bucket 8-16K and supplies 6,144 of its 7,522 rows"
        in ec("summarize", SHARED / "published/pb-k325.json").out
    )


def test_the_summary_opens_with_the_answer_and_every_output_shows_the_same_figures(finished):
    markdown, findings = (finished.run / "SUMMARY.md").read_text(), read(finished.run / "findings.json")
    assert markdown.splitlines()[2].startswith("Against fine, rough is worse in precision")
    assert [verdict["measure"] for verdict in findings["verdicts"]] == ["pa.kl", "t.decode", "t.errors", "l.loops"]
    assert findings["verdicts"][0]["verdict"] == "worse" and findings["verdicts"][0]["text"] in finished.result.said
    kl = read(finished.run / "q/pa/pa-rough.json")["overall"]["kl"]["value"]
    [row] = [
        row
        for row in csv.DictReader((finished.run / "tables/headline.csv").read_text().splitlines())
        if row["Arm"] == "rough"
    ]
    assert float(row["KL, nats"]) == pytest.approx(kl, rel=1e-12)
    assert f"| rough | {row['KL, nats: as shown']} |" in markdown and row["KL, nats: as shown"] in finished.result.out
    assert "skipped: cost" in markdown


def test_text_stays_text_in_markdown_and_spreadsheets(finished):
    assert r"=1+1 \| \<b\>bold\</b\> [link]\(x)" in (finished.run / "SUMMARY.md").read_text()
    assert f"'{HOSTILE}" in (finished.run / "tables/arms.csv").read_text()


def test_a_readme_section_is_refreshed_and_the_rest_left_alone(finished):
    readme = finished.folder / "README.md"
    readme.write_bytes(b"Mine\r\n<!-- results:start -->\r\nold\r\n<!-- results:end -->\r\nAlso mine\r\n")
    finished("summarize", "--readme", readme)
    text = readme.read_bytes()
    assert text.startswith(b"Mine\r\n<!-- results:start -->\r\nAgainst fine") and text.endswith(
        b"\r\n<!-- results:end -->\r\nAlso mine\r\n"
    )
    assert b"old" not in text and b"(run/SUMMARY.md)" in text
    readme.write_text("No markers")
    assert "needs one line" in finished("summarize", "--readme", readme, status=2).err


def test_what_is_missing_stays_visible(ec):
    prepared(ec, TOY_PANEL, TOY_BLOCK_T, TOY_BLOCK_L, COMPARISONS)
    for step in (["capture", "exact"], ["capture", "fine"], ["score"], ["block-t", "fine", "--max-tokens", "4"]):
        ec(*step)
    shown = ec("summarize", "--json").json
    assert {verdict["verdict"] for verdict in shown["verdicts"]} == {"not checked"}
    assert "rough has not been measured" in shown["verdicts"][0]["text"]
    assert [cell["text"] for cell in shown["tables"][0]["rows"][2]] == ["rough", *["missing"] * 6]
    assert shown["exploratory"] and "exploratory" in [finding["id"] for finding in shown["findings"]]
    assert "**Exploratory" in (ec.run / "SUMMARY.md").read_text()[:600]


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("noise = 0.4", "noise = 0.4", "within margin"),
        ("noise = 0.4", "noise = 0.401", "within margin"),
        ("noise = 0.4", "noise = 0.6", "differs"),
        ("lengths = [48]", "lengths = [40]", "not checked"),
        ('"toy" }', '"toy", settings.noise = 1e-6 }', "within margin"),  # the teacher, as another machine rounds it
        ('"toy" }', '"toy", settings.noise = 1e-2 }', "not checked"),
    ],
)
def test_against_says_whether_a_run_reproduces_an_earlier_one(finished, ec, old, new, result):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, old, new)
    ec("run", "--protocol", protocol)
    against = ec("summarize", "--against", finished.run, "--json").json["against"]
    [rough] = [entry for entry in against["precision"] if entry["arm"] == "rough"]
    assert (rough["result"], against["reproduces"]) == (result, result == "within margin")
    assert rough["is_identical"] == (old == new)
    assert len(rough["windows"]) == (0 if result == "not checked" else 5)


def test_against_reads_score_files_in_the_studys_layout(finished, tmp_path):
    (tmp_path / "q/pa").mkdir(parents=True)
    shutil.copy(finished.run / "q/pa/pa-fine.json", tmp_path / "q/pa")
    edit(tmp_path / "q/pa/pa-fine.json", '"provenance"', '"unknown"')
    assert "This run reproduces" in finished("summarize", "--against", tmp_path).out


def test_a_clean_run_triggers_no_check_of_launches_or_long_replies(records):
    # The toy server is of no known kind, and counts a prompt's words as its tokens. On a busy machine its tokens, 1 ms
    # apart, can arrive together.
    of_the_toy_server = ("l-samplers", "l-prompt-tokens", "l-bundled")
    assert not [
        name
        for name in ids(findings_of(records))
        if name.startswith(("l-", "launch", "exploratory", "text-origin")) and not name.startswith(of_the_toy_server)
    ]


def test_a_setting_that_differs_in_every_launch_is_one_caveat(records):
    launch = next(launch for launch in records.launches.values() if launch.arm == "fine")
    unlike = launch.model_copy(update={"differences": [Unexpected(key="threads", declared=2, found=4)]})
    records.launches = {f"fine-{number}": unlike for number in range(32)}
    [caveat] = [one for one in findings_of(records) if one.id.startswith("launch-settings")]
    assert "32 of 32 launches" in caveat.text and "threads = 4 for 2" in caveat.text


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("l-output-limit", {"usage": SHORT_OF_THE_CAP}),
        ("l-think-tags", {"content_has_think_close": True}),
        ("l-failed", {"error": "lost"}),
        ("l-unchecked", {"usage": SHORT_OF_THE_CAP, "finish_reason": "stop", "text_file_sha256": "other"}),
    ],
)
def test_each_check_of_long_replies_can_trigger(finished, tmp_path, check, change):
    assert check in ids(findings_after(finished, tmp_path, {"l/fine-block-l.json": changing_reply(change)}))


def test_restated_answers_are_reported(finished, tmp_path):
    changes = {"l/fine-analysis.json": lambda content: content["results"][0]["study_detector"].update(restated=True)}
    assert "l-restated" in ids(findings_after(finished, tmp_path, changes))


def test_a_pair_of_replies_with_two_nonces_is_reported(records):
    records.results_of("l").replies["fine"][0].request.nonce = "of a second attempt"
    assert "l-pairing" in ids(findings_of(records))


def test_a_launch_that_differs_from_its_declaration_is_an_objection(finished, tmp_path):
    differences = [{"key": "memory", "declared": 0.97, "found": 0.95}]
    changes = {"launches/fine-1.json": lambda launch: launch.update(differences=differences)}
    [finding] = [one for one in findings_after(finished, tmp_path, changes) if one.id.startswith("launch")]
    assert finding.severity == "objection" and "memory = 0.95 for 0.97" in finding.text


def test_every_setting_that_differs_within_a_pair_is_named_and_so_is_what_a_pass_covers(records):
    assert records.changes_in_words() == "In rough, noise: 0.4 for 0.05; gap-s: 0.002 for the default; seed: 2 for 1."
    assert records.proof(("fine", "rough")).reach().startswith("prefill; not decoding")
    protocol = records.protocol
    protocol.panels["pa"] = protocol.panels["pa"].model_copy(update={"text_origin": "greedy"})
    assert "text-origin" in ids(findings_of(records))


def test_only_the_text_of_users_needs_an_apostrophe_in_a_csv_file():
    table = Table("any", "Any", ["Arm", "Gap"])
    table.add("-1+1", Cell("+0.5 [-0.1, +0.9]", {"value": 0.5}))
    table.add("b", Cell("= within margin\n-0.25", {"value": -0.25}))
    table.add("c", Cell("-0.25", {"value": -0.25}))
    table.add("d", NOT_DECLARED)
    assert list(csv.reader(table_csv(table).decode().splitlines(keepends=True)))[1:] == [
        ["'-1+1", "0.5", "0.5 [-0.1, +0.9]"],
        ["b", "-0.25", "within margin\n-0.25"],
        ["c", "-0.25", "\N{MINUS SIGN}0.25"],
        ["d", "", ""],
    ]
