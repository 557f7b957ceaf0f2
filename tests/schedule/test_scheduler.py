"""The scheduler: launches, arms that fail, arms that are made up, and interruptions."""

import random
import re
import signal
import sys
import tarfile
import time
from contextlib import suppress

import pytest
from support import (
    ROOT,
    TOY_BLOCK_L,
    TOY_BLOCK_T,
    TOY_PANEL,
    Ec,
    as_program,
    edit,
    read,
    records_in,
    toy_study,
    wait_for,
)

from enginecompare.blocks.generated.records import Scores
from enginecompare.blocks.precision.records import CaptureRecord
from enginecompare.blocks.throughput.grid import Subset
from enginecompare.blocks.throughput.steps import GridJob
from enginecompare.cli import options
from enginecompare.client.receipt import Receipt
from enginecompare.client.targets import Target
from enginecompare.engines.launches import launches
from enginecompare.protocol.model import Arm
from enginecompare.schedule.scheduler import Scheduler
from enginecompare.schedule.step import Pace
from enginecompare.workflow.opening import open_run


def starts(result):
    return [line.split()[2] for line in result.err.splitlines() if line.startswith("Starting arm")]


@pytest.mark.thorough
def test_steps_in_a_row_share_a_launch_but_the_drift_repeat_has_its_own(ec):
    parts = (TOY_BLOCK_T + 'drift = { at_once = ["fine"], levels = [1] }\n' + TOY_BLOCK_L).replace(', "rough"]', "]")
    assert starts(ec("run", "--protocol", toy_study(ec, parts))) == ["fine", "fine"]
    grids = (read(ec.run / f"t/{place}fine-block-t.json") for place in ("", "drift-at-once/", "drift/"))
    assert [grid["batches"][-1]["launch"][-6] for grid in grids] == ["1", "1", "2"]
    assert read(ec.run / "t/summary.json")["drift"]["fine"]["decode"]["n"] == 4
    assert list(ec.data.glob("servers/*")) == []


@pytest.mark.thorough
def test_an_arm_that_will_not_start_is_tried_once_and_recorded_and_the_others_go_on(ec):
    protocol = toy_study(ec, TOY_BLOCK_T, TOY_BLOCK_L)
    (ec.folder / "ec.toml").write_text(f'programs.python = "{sys.executable}"')
    dying = 'engine = "command", command = ["python", "-c", "raise SystemExit(chr(88) * 9)", "{port}"]'
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', dying)
    result = ec("run", "--protocol", protocol, status=3)
    assert starts(result) == ["fine", "rough"] and "X" * 9 in result.err
    assert read(ec.run / "unstarted.json")["arms"] == {
        "fine": "its server died before it was ready: its process has ended with status 1"
    }
    assert (ec.run / "l/rough-block-l.json").exists() and "fine would not start" in (ec.run / "SUMMARY.md").read_text()
    ec("verify", ec.run, "--strict", status=4)


@pytest.mark.thorough
@pytest.mark.parametrize("rows", ["", "engine_top_k = 20"])
def test_a_broken_arm_is_shown_with_its_cause_and_the_later_ones_are_judged(ec, rows):
    asked = "".join(
        f'[[comparisons]]\nbaseline = "exact"\ncandidate = "{arm}"\nmeasures = ["pa.kl"]\n' for arm in ("fine", "rough")
    )
    protocol = toy_study(ec, f"{TOY_PANEL}{rows}\n", asked)
    edit(protocol, "noise = 0.05", 'nan_in = "w0002"')
    for _ in range(2):
        result = ec("run", "--protocol", protocol, status=1)
        assert "Arm fine is broken: row 1 of window w0002 holds NaN" in result.said
    verdicts = {one["candidate"]: one for one in read(ec.run / "findings.json")["verdicts"]}
    assert verdicts["fine"]["verdict"] == "worse" and verdicts["fine"]["figures"] == {}
    assert verdicts["rough"]["figures"]["n"] == 5
    card = (ec.run / "CARD.md").read_text()
    assert "broken: row 1 of window w0002 holds NaN" in card and re.search(r"\| rough \|.*\| worse \|", card)
    ec("gate", "--candidate", "fine", "--skip-inconclusive", status=1)
    assert ec("verify", "--json").json["reservations"]


@pytest.mark.thorough
def test_of_two_broken_arms_neither_is_favoured(ec):
    protocol = toy_study(ec, TOY_PANEL, '[[comparisons]]\nbaseline = "fine"\ncandidate = "rough"\nmeasures = ["pa.kl"]')
    for noise in ("noise = 0.05", "noise = 0.4"):
        edit(protocol, noise, 'nan_in = "w0002"')
    assert "favour fine" not in ec("run", "--protocol", protocol, status=1).said
    assert [one["verdict"] for one in read(ec.run / "findings.json")["verdicts"]] == ["not checked"]


@pytest.mark.thorough
@pytest.mark.parametrize("rounds", ["replicates = 2", "rounds.cap = 4"])
def test_a_server_that_dies_stops_no_other_arm(ec, rounds):
    protocol = toy_study(ec, TOY_BLOCK_T.replace("replicates = 2", rounds), TOY_BLOCK_L)
    (ec.folder / "ec.toml").write_text(f'programs.dying = "{as_program(ec.folder, "scripted_server.py")}"')
    dying = 'engine = "command", command = ["dying", "--port", "{port}", "--die_at_request"]'
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', dying)
    assert "The rest of the run has ended" in ec("run", "--protocol", protocol, status=3).err
    assert all(read(ec.run / name)["finished"] for name in ("t/rough-block-t.json", "l/rough-block-l.json"))
    assert read(ec.run / "unstarted.json")["failures"]["fine"]["state"] == "failed"
    assert list(ec.data.glob("servers/*")) == []


@pytest.fixture
def run(grid, monkeypatch):
    for name in ("EC_CACHE_DIR", "EC_DATA_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, grid.env[name])
    with open_run(options.choose(grid.run, None)) as opened:
        yield opened


@pytest.mark.thorough
def test_a_search_makes_up_each_arm_from_what_the_last_has_shown(run):
    """It halves the wait for the first token until a reply opens within 0.15 s."""
    one_batch, tried = Subset(lengths=(200,), levels=(1,), replicates=1, warmup=False, cached=False), []
    with Scheduler(run) as scheduler:
        for first_s in (0.4 / 2**n for n in range(5)):
            name = f"trial-{len(tried)}"
            trial = run.with_arm(name, Arm(engine="toy", settings={"first_s": first_s}))
            job = GridJob(trial, Target(label=name, probe=False), one_batch)
            scheduler.take(job.as_step())
            tried.append(first_s)
            # A later ec, which has only the protocol, could find this server and stop it.
            assert [launch.arm for launch in launches(run)] == [name]
            if min(request.ttft_s for request in job.record.requests) < 0.15:
                break
    assert tried[:3] == [0.4, 0.2, 0.1] and len(tried) < 5 and launches(run) == []


def test_the_order_of_two_arms_is_fair_and_does_not_depend_on_a_third():
    pace, items = Pace(100, in_rounds=True), {"only": 0}

    def order(number, arms):
        return [arm for arm, _ in pace.turns(number, arms, items) if arm != "c"]

    assert all(order(number, "ab") == order(number, "cba") for number in range(100))
    assert 35 < sum(order(number, "ab") == ["a", "b"] for number in range(100)) < 65


def evidence(run):
    """Every item of the four blocks, less its times and the attempt in which it was sent."""
    records = records_in(run)
    assert not records.gaps
    found = {path.name: path.read_bytes() for path in run.glob("q/pa/*.rows.npz")}
    for name, record in records.files.items():
        if isinstance(record, CaptureRecord):
            found[name] = {key: rows.sha256 for key, rows in record.windows.items()}
        elif isinstance(record, Scores):
            found[name] = sorted((one.arm, one.key, one.rows_sha256) for one in record.results)
        elif isinstance(record, Receipt):
            sent = [(one.prompt_sha256, one.seed, one.completion_tokens, one.failed) for one in record.requests]
            found[name] = sorted(record.origins), sorted(sent)
    return found, {one.id: one.figures for one in records.decisions if one.measure.part in ("pa", "gen")}


@pytest.mark.slow
def test_twenty_signals_at_random_moments_leave_the_evidence_of_a_run_that_was_left_alone(tmp_path):
    def unpacked(name):
        ec = Ec(tmp_path / name)
        with tarfile.open(ROOT / "tests/release/1.4.0/half-finished.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(ec.folder, [one for one in archive if one.name.startswith("study")])
        return ec

    def written(ec):
        with suppress(OSError):  # a file may go while it is listed
            return {(path, path.stat().st_size) for path in ec.run.glob("[qgtl]*/**/*.json*")}

    def is_cut_short(ec):
        how = generator.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
        with ec.start("run", "--protocol", "./study") as process:
            # A moment of its work, and not of its start: some time after a few of its records have changed.
            for _ in range(generator.randint(1, 3)):
                before = written(ec)
                wait_for(lambda before=before: written(ec) != before or process.poll() is not None)
            time.sleep(generator.uniform(0, 0.2))
            process.send_signal(how)
            _, err = process.communicate()
        assert process.returncode in (0, 130, -how), err
        return process.returncode != 0

    alone, generator, signals = unpacked("alone"), random.Random(0), 0
    alone("run", "--protocol", "./study")
    # How many signals one run takes before it ends depends on the machine.
    for number in range(20):
        harried = unpacked(f"harried-{number}")
        while signals < 20 and is_cut_short(harried):
            signals += 1
        harried("run", "--protocol", "./study")
        assert evidence(harried.run) == evidence(alone.run)
        harried("verify", "--deep", "--strict")
        assert list(harried.data.glob("servers/*")) == []
        if signals == 20:
            return
    pytest.fail("the runs ended before the signals came")


@pytest.mark.slow
def test_a_run_that_was_killed_is_called_unfinished_and_not_false(ec):
    ec("run", "--protocol", toy_study(ec, TOY_PANEL), env={"TOY_KILL_AT": "rough:3"}, status=-signal.SIGKILL)
    refused = ec("verify", status=2)
    assert "is unfinished" in refused.err and "failure" not in refused.out + refused.err
    ec("summarize")
    assert "lacks 3 of 5 windows" in ec("verify").out.splitlines()[-1]
