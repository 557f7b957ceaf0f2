"""What each release promised. Everything in the folder of a release was written by it, and never changes."""

import shutil
import tarfile
from pathlib import Path

import pytest
from release_support import commands, python_interface
from stored_formats import stored_formats
from support import QUICKSTART_RUN, README_RUN, ROOT, edit, read, read_appendable, records_in, runnable
from verify_support import names, repaired

from enginecompare import verify_run
from enginecompare.base.stored import Stored
from enginecompare.blocks.generated.records import GeneratedReceipt
from enginecompare.blocks.long_output.checkers.reply_check import ReplyCheck
from enginecompare.blocks.long_output.records import StagesReceipt
from enginecompare.blocks.precision.records import CaptureRecord
from enginecompare.blocks.throughput.records import GridReceipt
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.report.exports import with_results_section
from enginecompare.report.summary import Summary
from enginecompare.runs import layout

RELEASE = Path(__file__).with_name("1.0.0")
PROMISES = read(RELEASE / "promises.json")
PUBLISHED = ROOT / "results/2026-12-25-cpu-demo"
EVIDENCE = {
    "1.0.0": "5c09d2769dfa12b534f5c4ff2f5cfa60ff72c6c8790a79f30675a581b828b016",
    "1.4.0": "e73cd12a2576597da578a722f8eab94d5b6489d97a9454905240ddd5ac6fd163",
}
IN_THE_CHANGELOG = {"make-reference": {"--teacher", "--top-k"}}
RUN_OF_RELEASE = {"1.0.0": PUBLISHED, "1.4.0": QUICKSTART_RUN}


@pytest.fixture(params=RUN_OF_RELEASE)
def release(request):
    return request.param


@pytest.fixture
def promises(release):
    return read(RELEASE.with_name(release) / "promises.json")


def test_every_command_keeps_its_flags_and_needs_no_new_one(promises):
    now = commands()
    for name, flags in promises["commands"].items():
        changed = {flag for flag in flags if now[name].get(flag) != flags[flag]}
        assert changed == IN_THE_CHANGELOG.get(name, set()) and flags.keys() <= now[name].keys()
        assert all("required: False" in now[name][flag] for flag in now[name].keys() - flags)


def test_every_public_name_keeps_its_arguments_and_needs_no_new_one(promises):
    now = python_interface()
    for name, promised in promises["python"].items():
        if name.endswith("must override"):
            assert set(now[name]) <= set(promised)
        elif promised is None:
            assert name in now
        else:
            assert {argument: now[name].get(argument) for argument in promised} == promised, name
            assert not [argument for argument in now[name].keys() - promised if now[name][argument][0]], name


@pytest.mark.parametrize("name", PROMISES["protocols"])
@pytest.mark.thorough
def test_a_released_protocol_keeps_its_hash_and_its_plan(ec, name):
    promised = PROMISES["protocols"][name]
    protocol = shutil.copytree(RELEASE / name, ec.folder / name) if name == "extension" else name
    frozen = ec("freeze", protocol, "--json").json
    assert (frozen["action"], frozen["sha256"]) == ("unchanged", promised["sha256"])
    plan = ec("run", "--protocol", runnable(ec.folder, protocol), "--dry-run", "--json").json
    assert (plan["captures"], plan["serving"]) == (promised["captures"], promised["serving"])


def test_a_built_in_protocol_keeps_its_hash(promises):
    promised = {name: one["sha256"] for name, one in promises["protocols"].items() if name != "extension"}
    assert {name: load_bundle(find_protocol(name)).sha256 for name in promised} == promised


def test_the_published_run_verifies_with_its_digest(release, promises):
    result = verify_run(RUN_OF_RELEASE[release], expect=promises["published_digest"], deny=())
    assert result.failures == [] and result.digest == promises["published_digest"]
    assert result.reservations == [f"its pages are those of ec {release}: go by the answer above"]
    assert {"precision" if release == "1.0.0" else "receipts", "plan"} <= {check.name for check in result.checks}
    assert result.evidence_digest == EVIDENCE[release]
    if release == "1.4.0":
        assert "stored as worse, 0.60x [0.51x, 0.70x]; now not checked" in result.differences[0]
    else:
        assert any(
            "decode rate: stored as differs, 5.41x [4.73x, 6.18x]; now better" in text for text in result.differences
        )


def test_the_readme_shows_the_answer_of_the_committed_quickstart():
    summary, readme = Summary.of(records_in(README_RUN)), (ROOT / "README.md").read_text()
    assert with_results_section(readme, summary, f"results/{README_RUN.name}/SUMMARY.md", "README") == readme


@pytest.mark.thorough
def test_summarising_a_published_run_again_keeps_its_evidence(ec, release, promises):
    shutil.copytree(RUN_OF_RELEASE[release], ec.run)
    assert ec("status", "--json").json["complete"]
    ec("summarize")
    result = ec("verify", "--strict", "--expect", EVIDENCE[release], "--json").json
    assert result["digest"] != promises["published_digest"]
    assert ec("run", "--protocol", ec.run / "protocol", "--run", "again", "--dry-run", "--json").json["serving"]


@pytest.mark.thorough
def test_an_earlier_summary_may_hold_no_script(ec):
    shutil.copytree(QUICKSTART_RUN, ec.run)
    edit(ec.run / "site/index.html", "<main>", "<main><script>alert(1)</script>")
    assert names(repaired(ec.run), "site/index.html", "a script")


@pytest.mark.thorough
def test_the_published_run_can_be_gated(ec):
    shutil.copytree(PUBLISHED, ec.run)
    assert (
        ec("gate", "--baseline", "Q8_0", "--candidate", "Q4_0", "--measures", "pa.kl", status=1).out.count("worse") == 1
    )


def test_every_field_of_the_published_runs_evidence_is_known(release):
    run = RUN_OF_RELEASE[release]
    paths = [
        path
        for path in run.rglob("*.json")
        if "schema" in read(path) and not layout.is_summary(path.relative_to(run).as_posix())
    ]
    for path in paths:
        record = stored_formats()[read(path)["schema"]].read(path)
        assert list(undeclared_fields(record)) == [], path
    assert len(paths) > 30


def undeclared_fields(value):
    if isinstance(value, Stored) and not isinstance(value, ReplyCheck):  # each checker adds fields of its own
        yield from (f"{type(value).__name__}.{name}" for name in value.model_extra)
        value = dict(value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from undeclared_fields(inner)


@pytest.mark.thorough
def test_a_half_finished_run_of_1_0_0_resumes_summarises_and_verifies(ec):
    """Arm `slow` was killed in its capture, in Block T and in Block L."""
    assert unpacked(ec, "1.0.0") == {
        "capture slow --panel pa": "2 of 4 windows",
        "block-t slow": "2 of 4 batches",
        "block-l slow": "3 of 6 replies",
    }
    names = "q/captures/pa/slow.json", "t/slow-block-t.json", "l/slow-block-l.json"
    windows, batches, replies = items(ec, names)
    finished = {name: (ec.run / name).read_bytes() for name in ("t/fine-block-t.json", "l/fine-block-l.json")}

    ec("run", "--protocol", "./study")
    assert not list(ec.run.rglob("*.npz"))  # its text is not known to be public
    all_windows, all_batches, all_replies = items(ec, names)
    assert (all_windows[:2], all_batches[:2], all_replies[:3]) == (windows, batches, replies)
    assert {name: (ec.run / name).read_bytes() for name in finished} == finished
    # What was in flight is sent with new nonces.
    assert [batch["attempt"] for batch in all_batches] == [1, 1, 2, 1]
    assert [reply["attempt"] for reply in all_replies] == [1, 1, 1, 2, 1, 1]
    for arm, promised in PROMISES["finished_kl"].items():
        kl = read(ec.run / f"q/pa/pa-{arm}.json")["overall"]["kl"]
        assert [kl["value"], *kl["ci95"]] == pytest.approx([promised["value"], *promised["ci95"]], rel=1e-9)
    assert ec("status", "--json").json["complete"]
    assert "88 rows scored again" in ec("verify", "--deep").out


@pytest.mark.thorough
def test_a_half_finished_run_of_1_4_0_resumes_in_all_four_blocks(ec):
    """Arm `slow` was killed in each of them, and the last kill left a journal."""
    promised = read(RELEASE.with_name("1.4.0") / "half-finished.json")
    assert unpacked(ec, "1.4.0") == promised["incomplete"]

    def stored():
        return {
            (kind.format_name, arm): list(held(read_appendable(ec.run / name.format(arm), kind)))
            for arm in ("fine", "slow")
            for name, kind, held in (
                ("q/captures/pa/{}.json", CaptureRecord, lambda record: record["windows"].values()),
                ("gen/{}-replies.json", GeneratedReceipt, lambda record: record["replies"]),
                ("t/{}-block-t.json", GridReceipt, lambda record: record["batches"]),
                ("l/{}-block-l.json", StagesReceipt, lambda r: (one for s in r["stages"] for one in s["requests"])),
            )
        }

    before = stored()
    ec("run", "--protocol", "./study")
    for key, now in stored().items():
        assert before[key] and all(item in now for item in before[key]), key
        assert key[1] == "fine" or len(now) > len(before[key]), key
    verdicts = {one["measure"]: one for one in read(ec.run / "findings.json")["verdicts"]}
    for measure, figures in promised["finished"].items():
        assert verdicts[measure]["figures"] == pytest.approx(figures, rel=1e-6), measure
    assert verdicts["t.decode"]["figures"]["n"] == 4 and ec("status", "--json").json["complete"]
    ec("verify", "--deep", "--strict")


def unpacked(ec, release):
    """Gives how far each unfinished step of its half-finished run is."""
    with tarfile.open(RELEASE.with_name(release) / "half-finished.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(ec.folder)
    steps = ec("status", "--protocol", "./study", "--json").json["steps"]
    return {step["command"]: step["detail"] for step in steps if step["state"] == "incomplete"}


def items(ec, names):
    capture, grid, long_output = (read(ec.run / name) for name in names)
    return (
        list(capture["windows"].values()),
        [batch for batch in grid["batches"] if batch["kind"] == "measured"],
        [request for stage in long_output["stages"] for request in stage["requests"]],
    )
