"""Block L through the real command."""

import gzip
import json
import random
import signal
import threading

import pytest
from constructed_replies import prose
from scipy.stats import binomtest
from scripted_server import ScriptedServer, steady
from support import TOY_BLOCK_L, edit, prepared, read, read_appendable, toy_study, wait_for

from enginecompare.base.gpus import Gpu
from enginecompare.blocks.long_output.records import StagesReceipt
from enginecompare.blocks.long_output.steps import stop_reasons
from enginecompare.client.telemetry import Sample

SUMS = "".join(
    f'[[record]]\ntext = "Sum {name}"\nanswer = "4"\n' for name in ("right", "wrong", "fresh", "loop", "broken")
)
FIVE = """
tasks.sums = { file = "sums.toml", check = "math" }
[block_l]
arms = ["fine"]
contents.math = { tasks = ["sums"] }
stages.L1 = { cap = 200, workers = 2, gates = [] }
"""


def block_l(ec, server, *flags, label="X", status=0):
    return ec("block-l", "--base-url", server.url, "--label", label, "--no-probe", *flags, status=status)


def five_ways(call):
    name = call.message.split()[-1]
    if name == "broken":
        return call.answer(500, {"error": "worker lost"})
    call.delta(reasoning_content=r"Surely \boxed{4}? ")
    texts = {
        "right": r"It is \boxed{4}.",
        "wrong": r"It is \boxed{5}.",
        "fresh": prose(random.Random(0), 15),
        "loop": "tick tock " * 100,
    }
    call.delta(content=texts[name])
    cut = name in ("fresh", "loop")
    return call.finish_reply("length" if cut else "stop", prompt_tokens=9, completion_tokens=200 if cut else 12)


@pytest.mark.thorough
def test_outcomes_stay_apart_and_can_be_worked_out_again_without_an_engine(ec):
    protocol = toy_study(ec, FIVE)
    protocol.with_name("sums.toml").write_text(SUMS)
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    with ScriptedServer(five_ways) as server:
        shown = block_l(ec, server, "--json", status=1).json
        block_l(ec, server, label="Y", status=1)
    expected = {"failed": 1, "looped": 1, "truncated": 1, "unchecked": 0, "correct": 1, "wrong": 1, "finished": 0}
    assert shown["outcomes"] == expected
    loops = shown["long_output"]["runs"]["X"]["rates"]["loops"]
    assert loops["ci95"] == pytest.approx(binomtest(1, 2).proportion_ci(method="wilson"))
    assert shown["long_output"]["shared"]["too_short_to_loop"] == {"X": 2}

    analysis = (ec.run / "l/X-analysis.json").read_bytes()
    (ec.run / "l/X-analysis.json").unlink()
    assert ec("summarize", ec.run / "l/X-block-l.json", "--json").json["outcomes"]["unchecked"] == 2
    assert ec("block-l", "X", "--analyse", "--json").json["outcomes"] == expected
    assert (ec.run / "l/X-analysis.json").read_bytes() == analysis

    ec("summarize")
    [paired] = read(ec.run / "l/summary.json")["comparisons"]
    assert [pair["A"] for pair in paired["pairs"]] == [pair["B"] for pair in paired["pairs"]] != []
    assert paired["rates"]["passed"]["ci95"][0] < 0 < paired["rates"]["passed"]["ci95"][1]
    assert not any(b"tick tock" in path.read_bytes() for path in ec.run.rglob("*") if path.is_file())


def test_a_reply_is_saved_with_its_chunk_times(ec):
    prepared(ec, TOY_BLOCK_L)
    with ScriptedServer() as server:
        block_l(ec, server, "--stages", "l1", "--out", ec.folder / "mine.json")
    [stage] = read(ec.folder / "mine.json")["stages"]
    saved = json.loads(gzip.decompress((ec.folder / "mine-texts" / stage["requests"][0]["text_file"]).read_bytes()))
    assert (saved["chunk_kind"], sum(saved["chunk_chars"])) == ("c" * 16, len(saved["content"]))
    assert saved["chunk_t"] == sorted(saved["chunk_t"]) and saved["chunk_t"][0] >= 0.01
    assert sorted(call.body["seed"] for call in server.calls) == [740_000_000, 740_001_000]
    assert read(ec.folder / "mine-analysis.json")["results"][0]["check"]["kind"] == "prose"


def test_a_failed_request_closes_the_gate_until_it_is_sent_again(ec):
    protocol = toy_study(ec, TOY_BLOCK_L)
    edit(protocol, "cap = 16, workers = 2", "cap = 16")
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    with ScriptedServer(lambda call: call.answer(500, "worker lost") if call.number == 0 else steady()(call)) as server:
        for flags in ([], ["--stages", "L2"]):
            assert "the gate of stage L1 is closed: 1 request failed" in block_l(ec, server, *flags, status=1).err
        [stage] = read(ec.run / "l/X-block-l.json")["stages"]
        assert (len(server.calls), stage["gate"], len(stage["not_started"])) == (1, "closed", 1)
        assert "not run: the gate of L1 is closed" in ec("summarize", "--all").out
        block_l(ec, server, "--redo", "failed")
    receipt = read(ec.run / "l/X-block-l.json")
    assert [(stage["gate"], len(stage["requests"])) for stage in receipt["stages"]] == [("open", 2), ("open", 2)]
    assert receipt["abandoned"][0]["error"] == "HTTP 500"
    assert len({call.message for call in server.calls}) == len(server.calls) == 5


def test_a_stage_that_an_amendment_takes_out_is_not_erased_unasked(ec):
    protocol = toy_study(ec, TOY_BLOCK_L)
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    with ScriptedServer() as server:
        block_l(ec, server)
        edit(protocol, "stages.L2 = { cap = 32 }", "")
        ec("freeze", protocol, "--amend", "one stage")
        assert "--redo stale" in block_l(ec, server, status=2).err
        assert len(read(ec.run / "l/X-block-l.json")["stages"]) == 2
        block_l(ec, server, "--redo", "stale")
    assert len(read(ec.run / "l/X-block-l.json")["stages"]) == 1


@pytest.mark.slow
def test_only_what_the_engine_logs_during_a_stage_closes_its_gate(ec):
    prepared(ec, TOY_BLOCK_L.replace("cap = 32", "cap = 4000") + "stages.L3 = { cap = 8 }")
    ec("serve", "fine")
    with (ec.data / "engines/fine/server-1.log").open("a", buffering=1) as log:
        print("12:00 ERROR a stumble while loading", file=log)
        ec("block-l", "fine", "--stages", "L1")
        with ec.start("block-l", "fine") as process:
            wait_for(lambda: len(read(ec.run / "l/fine-block-l.json")["stages"]) == 2)
            print("\x1b[31mCUDA out of memory\x1b[0m", file=log)
            _, err = process.communicate()
    assert process.returncode == 1 and "1 out-of-memory line, in " in err
    assert [path.read_text() for path in (ec.data / "errors").iterdir()] == ["CUDA out of memory\n"]
    assert [stage["gate"] for stage in read(ec.run / "l/fine-block-l.json")["stages"]] == ["open", "closed"]
    ec("block-l", "fine", "--ignore-gates")
    assert read(ec.run / "RUN.json")["kind"] == "exploratory"


@pytest.mark.parametrize(
    ("log", "used_mib", "closed"),
    [
        ("INFO no error in 12 requests, error_rate=0", 95_000, False),
        ("2026 \x1b[31mERROR\x1b[0m worker died", 0, True),
        ("thread 'main' panicked at lib.rs", 0, True),
        ("", 97_800, True),
    ],
)
def test_the_gate_reads_logs_and_gpu_memory(log, used_mib, closed):
    samples = [
        Sample(t=0, gpus=[Gpu(index=1, used_mib=used_mib, total_mib=97_887, throttled=[], foreign=[], own=True)])
    ]
    assert bool(stop_reasons(("errors", "log", "memory"), [], log, samples)) == closed
    assert stop_reasons(("errors",), [], log, samples) == []


@pytest.mark.slow
def test_a_crash_costs_only_the_replies_in_flight(ec):
    prepared(
        ec,
        '[block_l]\narms = ["fine"]\ncontents.prose = { tasks = ["short"] }\nstages.L1 = { cap = 8, replicates = 5 }',
    )
    release = threading.Event()

    def hangs_on_the_eighth(call):
        if call.number == 7:
            call.delta(content="half")
            release.wait(60)
        steady()(call)

    with ScriptedServer(hangs_on_the_eighth) as server:
        with ec.start("block-l", "--base-url", server.url, "--label", "fine", "--no-probe") as process:
            wait_for(lambda: len(server.calls) == 8)
            process.send_signal(signal.SIGKILL)
        release.set()
        before = read_appendable(ec.run / "l/fine-block-l.json", StagesReceipt)["stages"][0]["requests"]
        assert len(before) == 7 and "7 of 10 replies" in ec("status").out
        block_l(ec, server, label="fine")
    after = read(ec.run / "l/fine-block-l.json")["stages"][0]["requests"]
    assert after[:7] == before and len({request["seed"] for request in after}) == len(after) == 10
    assert len({call.message for call in server.calls}) == len(server.calls) == 11
    ec("verify")
