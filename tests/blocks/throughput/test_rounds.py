"""Rounds: who is sent what in which order, when it stops, and what a crash or a forger can do to that."""

import json
import math
import shutil
import signal
import sys
import time
from statistics import fmean

import pytest
from scipy import stats
from scripted_server import ScriptedServer, steady
from simulate_rounds import MACHINES, simulate
from support import STANDINS, Ec, edit, read, read_appendable, wait_for
from verify_support import repair, repaired

from enginecompare.blocks.throughput.records import GridReceipt
from enginecompare.compare.intervals import level_at, looks

pytestmark = pytest.mark.thorough

GRID = """
format = 1
title = "Rounds"
tasks.p = { file = "stage0/small/throughput.toml", take = 8 }
margins = { speed = 0.6, errors = 0.9 }
comparisons = [{ baseline = "a", candidate = "b", measures = ["t.decode"] }]
[block_t]
arms = ["a", "b"]
lengths = [128]
levels = [1, 2]
max_tokens = 6
contents.p = { tasks = ["p"] }
warmup = { length = 128, content = "p" }
"""
QUICK = steady(0.02, 0.004)


def study(ec, a, b, rounds="cap = 8"):
    """Each arm is a running server, or the flags of one to launch."""
    (ec.folder / "study").mkdir()
    text, settings = f"{GRID}rounds = {{ {rounds} }}\n[arms]\n", f'paths.python = "{sys.executable}"\n'
    for name, arm in {"a": a, "b": b}.items():
        if isinstance(arm, ScriptedServer):
            text, settings = f'{text}{name} = {{ engine = "url" }}\n', f'{settings}urls.{name} = "{arm.url}"\n'
        else:
            command = ["{path:python}", "-m", "scripted_server", "--port", "{port}", "--first_s", "0.02", *arm]
            text += f'{name} = {{ engine = "command", command = {json.dumps(command)} }}\n'
    (ec.folder / "study/protocol.toml").write_text(text)
    (ec.folder / "study/ec.toml").write_text(settings)
    return ec.folder / "study/protocol.toml"


def batches(ec, arm, kind="measured"):
    return [batch for batch in read(ec.run / f"t/{arm}-block-t.json")["batches"] if batch["kind"] == kind]


def verdicts(ec):
    return {verdict["measure"]: verdict for verdict in read(ec.run / "findings.json")["verdicts"]}


def findings(ec):
    return {finding["id"]: finding["text"] for finding in read(ec.run / "findings.json")["findings"]}


def test_the_looks_spend_five_percent_with_the_multipliers_of_a_table():
    assert looks(32) == [4, 6, 8, 12, 16, 24, 32] and looks(4) == [4] and looks(50, first=8)[::3] == [8, 24, 50]
    multipliers = [stats.t.ppf((1 + level_at(size, looks(32))) / 2, size - 1) for size in looks(32)]
    assert multipliers == pytest.approx([8.58, 5.25, 4.36, 3.73, 3.48, 3.27, 2.27], abs=0.005)
    for cap in (4, 5, 32, 100):
        assert sum(1 - level_at(size, looks(cap)) for size in looks(cap)) == pytest.approx(0.05)


@pytest.mark.parametrize("side_by_side", [True, False])
def test_the_verdict_holds_on_a_machine_that_drifts_and_stalls(side_by_side):
    """Peeking with 95% intervals would miss in a quarter of these."""
    outcomes = simulate(MACHINES["All of these"], side_by_side, 0.9, trials=150)
    assert fmean(one.missed for one in outcomes) <= 0.07 and fmean(one.status == "pass" for one in outcomes) <= 0.04


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("rounds"))
    with ScriptedServer(QUICK) as a, ScriptedServer(steady(0.02, 0.04)) as b:
        ec.result = ec("run", "--protocol", study(ec, a, b))
    ec.calls = a.calls, b.calls
    return ec


@pytest.fixture
def copy(finished, ec):
    shutil.copytree(finished.run, ec.run)
    return ec


def test_a_clear_gap_ends_early_with_the_interval_of_its_look(finished):
    verdict, rates = verdicts(finished)["t.decode"], {arm: batches(finished, arm) for arm in "ab"}
    logs = [
        math.log(b["summary"]["decode_tok_s_per_stream_median"] / a["summary"]["decode_tok_s_per_stream_median"])
        for a, b in zip(*rates.values(), strict=True)
    ]
    by_round = [fmean(logs[start : start + 2]) for start in range(0, len(logs), 2)]
    assert verdict["figures"]["n"] == len(by_round) < 8
    expected = stats.t.interval(0.99, len(by_round) - 1, fmean(by_round), stats.sem(by_round))
    assert [verdict["figures"][end] for end in ("low", "high")] == pytest.approx(list(map(math.exp, expected)))
    assert "beyond the margin" in verdict["text"] and "these running servers at this hour" in verdict["text"]
    assert "Round 4 of up to 8" in finished.result.err and "b against a: decode 0." in finished.result.err
    finished("gate", status=1)


def test_the_headline_is_what_the_verdict_is_about(finished):
    headline = next(table for table in read(finished.run / "tables/tables.json")["tables"] if table["id"] == "headline")
    a, b = (row[1]["value"] for row in headline["rows"])
    assert b / a == pytest.approx(verdicts(finished)["t.decode"]["figures"]["estimate"])


def test_arms_get_the_same_requests_in_turns_and_each_round_other_prompts(finished):
    a, b = ([request for batch in batches(finished, arm) for request in batch["groups"][0]] for arm in "ab")
    assert [(one["nonce"], one["seed"], one["prompt_id"]) for one in a] == [
        (one["nonce"], one["seed"], one["prompt_id"]) for one in b
    ]
    assert len({one["prompt_id"] for one in a}) == 8 and len({one["nonce"] for one in a}) == len(a)
    assert {first["t_send"] < second["t_send"] for first, second in zip(a, b, strict=True)} == {True, False}
    assert all(x["t_end"] < y["t_send"] or y["t_end"] < x["t_send"] for x in a for y in b)


def changed(ec, arm, change):
    path = ec.run / f"t/{arm}-block-t.json"
    receipt = read(path)
    change(receipt)
    path.write_text(json.dumps(receipt))
    repair(ec.run)


def test_a_round_that_is_taken_out_is_missed(copy):
    for arm in "ab":
        changed(
            copy, arm, lambda receipt: receipt.update(batches=[one for one in receipt["batches"] if one["rep"] != 1])
        )
    copy("summarize")
    assert "lacks 1 of 4 rounds (round 2)" in verdicts(copy)["t.decode"]["text"]
    assert any("lacks 1 of 4 rounds" in text for text in repaired(copy.run).reservations)


def other_attempt(receipt):
    receipt["batches"][-1]["attempt"] += 1


def later_by_an_hour(receipt):
    for request in (one for batch in receipt["batches"] for one in batch["groups"][0]):
        request.update({name: request[name] + 4096 for name in request if name.startswith("t_")})


@pytest.mark.parametrize(
    ("forge", "named"),
    [
        (other_attempt, "not sent in one stretch"),
        (later_by_an_hour, "in the planned order"),
        (lambda receipt: receipt.update(round_cap=4), "another cap"),
    ],
)
def test_rounds_that_were_not_as_planned_fail_to_verify(copy, forge, named):
    changed(copy, "b", forge)
    copy("summarize")
    assert any(named in failure for failure in repaired(copy.run).failures)


@pytest.mark.slow
@pytest.mark.parametrize("side_by_side", ["true", "false"])
def test_every_round_has_launches_of_its_own(ec, side_by_side):
    protocol = study(ec, [], ["--gap_s", "0.002"], f"cap = 4, side_by_side = {side_by_side}, most_passes = 2")
    said = ec("run", "--protocol", protocol).err
    a, b = batches(ec, "a"), batches(ec, "b")
    assert len({batch["launch"] for batch in a + b}) == 8 and len(batches(ec, "a", "warmup")) == 4
    assert said.count("Starting arm") == 2 and not list(ec.data.glob("servers/*"))
    # These launches take far longer than the grid.
    assert [batch["passes"] for batch in a] == [1] * 2 + [2] * 12
    last = sorted((batch["groups"][0][0]["t_send"], arm) for arm, own in (("a", a), ("b", b)) for batch in own[-4:])
    assert (len({arm for _, arm in last[:4]}) == 2) == (side_by_side == "true")

    changed(ec, "a", lambda receipt: [batch.update(launch=a[0]["launch"]) for batch in receipt["batches"]])
    ec("summarize")
    assert any("shares its launch" in failure for failure in repaired(ec.run).failures)


@pytest.mark.slow
def test_a_round_that_a_crash_cut_short_is_measured_again_whole(ec):
    def killing(call):
        if len(read_appendable(receipt, GridReceipt)["batches"] if receipt.exists() else []) == 5 and not killed:
            killed.append(process.send_signal(signal.SIGKILL))
        QUICK(call)

    receipt, killed = ec.run / "t/b-block-t.json", []
    with ScriptedServer(QUICK) as a, ScriptedServer(killing) as b:
        with ec.start("run", "--protocol", study(ec, a, b, "cap = 4")) as process:
            wait_for(lambda: process.poll() is not None)
        assert "2 of 4 rounds" in ec("status").out
        ec("run")
    for arm in "ab":
        assert [batch["attempt"] for batch in batches(ec, arm)] == [1, 1, 1, 1, 2, 2, 1, 1]
    assert "t-pairing:a-vs-b" not in findings(ec)
    assert len({call.message for call in a.calls[6:]}) == len(a.calls[6:]) - 3  # the second probe repeats its own


@pytest.mark.slow
def test_a_failure_has_its_round_measured_again_on_both_arms(ec):
    def failing_once(call):
        call.answer(500, "lost") if call.number == 9 else QUICK(call)

    with ScriptedServer(QUICK) as a, ScriptedServer(failing_once) as b:
        ec("run", "--protocol", study(ec, a, b, "cap = 4"), status=1)
        ec("block-t", "b", "--redo", "failed")
    attempts = [[batch["attempt"] for batch in sorted(batches(ec, arm), key=lambda one: one["rep"])] for arm in "ab"]
    assert attempts[0] == attempts[1] and attempts[0].count(2) == 2
    assert len(read(ec.run / "t/b-block-t.json")["abandoned"]) == 1


@pytest.mark.slow
def test_a_cap_cannot_be_raised_after_seeing_the_result(ec):
    with ScriptedServer(QUICK) as a, ScriptedServer(QUICK) as b:
        protocol = study(ec, a, b, "cap = 4")
        ec("run", "--protocol", protocol)
        edit(protocol, "cap = 4", "cap = 5")
        ec("freeze", protocol, "--amend", "more rounds")
        assert "--redo stale" in ec("run", status=2).err
        ec("run", "--redo", "stale")
    assert {batch["attempt"] for batch in batches(ec, "a") if batch["rep"] < 4} == {2}


@pytest.mark.slow
def test_an_arm_that_would_not_start_holds_up_nobody_and_joins_from_the_first_round(ec):
    script = ec.folder / "late.py"
    script.write_text("raise SystemExit('no model')")
    with ScriptedServer(QUICK) as a:
        protocol = study(ec, a, [], "cap = 4, most_passes = 1")
        edit(protocol, '"-m", "scripted_server"', '"{path:late}"')
        edit(protocol.with_name("ec.toml"), "paths.python", f'paths.late = "{script}"\npaths.python')
        assert "no model" in ec("run", "--protocol", protocol, status=3).err
        assert len(batches(ec, "a")) == 8 and "b would not start" in verdicts(ec)["t.decode"]["text"]
        shutil.copy(STANDINS / "scripted_server.py", script)
        assert "so they begin again" in ec("run").err
    assert verdicts(ec)["t.decode"]["figures"]["n"] == 4 and list(ec.data.glob("replaced/*/t/a-block-t.json"))


@pytest.mark.slow
def test_the_commands_for_one_arm_after_another_still_work(ec):
    with ScriptedServer(QUICK) as b:
        protocol = study(ec, [], b, "cap = 4, most_passes = 1")
        assert "can stop after 4" in ec("block-t", "--protocol", protocol, "--dry-run").out
        ec("build-prompts", "--protocol", protocol)
        ec("serve", "a")
        assert "Restoring the normal server of arm a" in ec("block-t", "a").err
        ec("serve", "a", "--stop")
        assert "already measured" in ec("block-t", "b").err
        assert "no drift repeat" in ec("block-t", "a", "--drift").out
        ec("block-t", "--base-url", b.url, "--label", "other", "--levels", 2, "--replicates", 1)
    ec("summarize")
    assert verdicts(ec)["t.decode"]["figures"]["n"] == 4


@pytest.mark.slow
def test_two_arms_on_one_server_never_send_the_same_prompt(ec):
    with ScriptedServer(QUICK) as server:
        ec("run", "--protocol", study(ec, server, server, "cap = 4"))
    timed = [call.message for call in server.calls if call.body["max_tokens"] == 6]
    assert len(set(timed)) == len(timed) == 2 * (1 + 4 * 3)


def test_garbage_under_load_is_a_loss_and_no_speed(ec):
    def garbles(call):
        if not call.body["seed"] // 10**4 % 10:
            QUICK(call)
            return
        for _ in range(call.body["max_tokens"]):
            call.delta(content="!!!!")
            time.sleep(0.001)
        call.finish_reply("length", prompt_tokens=128, completion_tokens=call.body["max_tokens"])

    with ScriptedServer(QUICK) as a, ScriptedServer(garbles) as b:
        assert "from b are garbage" in ec("run", "--protocol", study(ec, a, b, "cap = 16")).said
    assert verdicts(ec)["t.decode"]["verdict"] not in ("within margin", "better")
    assert ec("gate", "--json", "--measures", "t.errors", status=None).json["checks"][0]["figures"]["estimate"] == 0.5


def test_one_url_with_two_providers_gives_no_figure(ec):
    def routed(call):
        call.event({"model": "m", "provider": "Near" if call.number < 12 else "Far", "choices": []})
        QUICK(call)

    with ScriptedServer(QUICK) as a, ScriptedServer(routed) as b:
        said = ec("run", "--protocol", study(ec, a, b), status=None)
    assert said.status and "via Far" in said.err and "one provider" in " ".join(said.err.split())


def test_a_cliff_in_one_cell_is_a_loss_and_can_be_gated_singly(ec):
    def slow_when_busy(call):
        (steady(0.02, 0.02) if call.body["seed"] // 10**4 % 10 else steady(0.02, 0.001))(call)

    with ScriptedServer(QUICK) as a, ScriptedServer(slow_when_busy) as b:
        protocol = study(ec, a, b, "cap = 4")
        edit(protocol, '["t.decode"]', '["t.decode", "t.decode-in-p-128x2"]')
        ec("run", "--protocol", protocol)
    overall, single = verdicts(ec).values()
    assert "that is in p at 128 tokens x 2, allowing for 2 cells" in overall["text"] and overall["verdict"] == "worse"
    assert single["figures"]["estimate"] < 0.35


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_between_measurements(ec):
    admitted = []

    def eight_in_four_seconds(call):
        with call.server.lock:
            recent = [when for when in admitted if when > call.started - 4]
            admitted.extend([call.started] if len(recent) < 8 else [])
        if len(recent) < 8:
            QUICK(call)
        else:
            call.answer(429, "slow down", {"Retry-After": str(math.ceil(recent[0] + 4 - call.started))})

    with ScriptedServer(QUICK) as a, ScriptedServer(eight_in_four_seconds) as b:
        ec("run", "--protocol", study(ec, a, b, "cap = 4"))
    assert "A rate limit held up" in findings(ec)["t-rate-limit:b"] and "t-failures:b" not in findings(ec)
    assert max(batch["summary"]["ttft_median_s"] for batch in batches(ec, "b")) < 1


@pytest.mark.parametrize(
    ("key", "message"), [("replicates = 3", "take the place of replicates"), ("drift = {}", "need no drift repeat")]
)
def test_keys_of_the_other_order_are_refused(ec, key, message):
    protocol = study(ec, [], [])
    edit(protocol, "max_tokens = 6", f"max_tokens = 6\n{key}")
    assert message in ec("run", "--protocol", protocol, status=2).err
