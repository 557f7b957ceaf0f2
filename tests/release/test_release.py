"""What each release promised. Everything in the folder of a release was written by it, and never changes."""

import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
from release_support import commands, python_interface
from stored_formats import stored_formats
from support import QUICKSTART_RUN, ROOT, read, records_in

from enginecompare import verify_run
from enginecompare.base.jsonio import json_bytes
from enginecompare.base.stored import Stored
from enginecompare.blocks.long_output.checkers.reply_check import ReplyCheck
from enginecompare.blocks.records import Records
from enginecompare.protocol.bundle import find_protocol, load_bundle

RELEASE = Path(__file__).with_name("1.0.0")
PROMISES = read(RELEASE / "promises.json")
PUBLISHED = ROOT / "results/2026-12-25-cpu-demo"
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
        assert {flag: now[name].get(flag) for flag in flags} == flags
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
    plan = ec("run", "--protocol", protocol, "--dry-run", "--json").json
    assert (plan["captures"], plan["serving"]) == (promised["captures"], promised["serving"])


def test_a_built_in_protocol_keeps_its_hash(promises):
    promised = {name: one["sha256"] for name, one in promises["protocols"].items() if name != "extension"}
    assert {name: load_bundle(find_protocol(name)).sha256 for name in promised} == promised


def test_the_published_run_verifies_with_its_digest(release, promises):
    result = verify_run(RUN_OF_RELEASE[release], expect=promises["published_digest"], deny=())
    assert result.failures == [] and result.digest == promises["published_digest"]
    assert all(text.endswith("another matplotlib") for text in result.reservations)


@pytest.mark.thorough
def test_the_published_run_is_complete_and_can_be_gated_and_summarised_again(ec):
    shutil.copytree(PUBLISHED, ec.run)
    steps = ec("status", "--json").json["steps"]
    assert len(steps) > 20 and {step["state"] for step in steps} == {"done"}
    assert ec("gate", "--baseline", "Q8_0", "--candidate", "Q4_0", "--measures", "pa.kl", status=1)
    ec("summarize")
    ec("verify")


def test_the_published_runs_records_round_trip_to_the_same_bytes():
    paths = [path for path in PUBLISHED.rglob("*.json") if "schema" in read(path)]
    for path in paths:
        record = stored_formats()[read(path)["schema"]].read(path)
        assert json_bytes(record) == path.read_bytes(), path
        assert list(undeclared_fields(record)) == [], path
    assert len(paths) > 50


def undeclared_fields(value):
    if isinstance(value, Stored) and not isinstance(value, ReplyCheck):  # each checker adds fields of its own
        yield from (f"{type(value).__name__}.{name}" for name in value.model_extra)
        value = dict(value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from undeclared_fields(inner)


@pytest.mark.thorough
def test_the_published_run_is_verified_by_its_own_analysis(monkeypatch):
    def stricter_from_version_2(records, measure, pair, question):
        return difference(records, measure, pair, replace(question, level=0.99) if records.analysis > 1 else question)

    difference = Records.difference
    monkeypatch.setattr(Records, "difference", stricter_from_version_2)
    assert records_in(PUBLISHED).verdicts != records_in(PUBLISHED, 1).verdicts
    assert verify_run(PUBLISHED, deny=()).failures == []


@pytest.mark.thorough
def test_a_half_finished_run_resumes_summarises_and_verifies(ec):
    """Arm `slow` was killed in its capture, in Block T and in Block L."""
    with tarfile.open(RELEASE / "half-finished.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(ec.folder)
    states = {step["command"]: step for step in ec("status", "--protocol", "./study", "--json").json["steps"]}
    details = {command: step["detail"] for command, step in states.items() if step["state"] == "incomplete"}
    assert details == {
        "capture slow --panel pa": "2 of 4 windows",
        "block-t slow": "2 of 4 batches",
        "block-l slow": "3 of 6 replies",
    }
    names = "q/captures/pa/slow.json", "t/slow-block-t.json", "l/slow-block-l.json"
    windows, batches, replies = items(ec, names)
    finished = {name: (ec.run / name).read_bytes() for name in ("t/fine-block-t.json", "l/fine-block-l.json")}

    ec("run", "--protocol", "./study")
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


def items(ec, names):
    capture, grid, long_output = (read(ec.run / name) for name in names)
    return (
        list(capture["windows"].values()),
        [batch for batch in grid["batches"] if batch["kind"] == "measured"],
        [request for stage in long_output["stages"] for request in stage["requests"]],
    )
