"""Sustained load, against a queue whose waits can be worked out."""

import json
from itertools import pairwise
from statistics import fmean

import pytest
from drifting_server import queue
from scipy import stats
from scripted_server import ScriptedServer, steady
from serving_support import made_receipt, made_request
from support import read
from verify_support import repair, repaired

from enginecompare.blocks.throughput.grid import poisson_times
from enginecompare.blocks.throughput.records import GridRequest
from enginecompare.blocks.throughput.sustained import is_within, rate_summaries, share_within, sustained_findings
from enginecompare.compare.spread import Percentiles
from enginecompare.protocol.grid import SustainedLoad

PROTOCOL = """
format = 1
title = "Load"
tasks.p = {{ file = "stage0/small/throughput.toml", take = 8 }}
arms = {{ a = {{ engine = "url" }}, b = {{ engine = "url" }} }}
comparisons = [{{ baseline = "a", candidate = "b", measures = ["t.goodput"] }}]
[block_t]
arms = {arms}
lengths = [128]
levels = [1]
max_tokens = 4
contents.p = {{ tasks = ["p"] }}
rounds = {{ cap = 4 }}
sustained = {{ length = 128, content = "p", {load} }}
"""


def run(ec, load, status=0, **servers):
    text = PROTOCOL.format(arms=json.dumps(list(servers)), load=load)
    (ec.folder / "study").mkdir()
    (ec.folder / "study/protocol.toml").write_text(text if len(servers) > 1 else text.replace("comparisons =", "# "))
    (ec.folder / "study/ec.toml").write_text("".join(f'urls.{arm} = "{one.url}"\n' for arm, one in servers.items()))
    ec("run", "--protocol", "study", status=status)
    return read(ec.run / "t/summary.json")["sustained"]


def loads(ec, arm):
    return [batch for batch in read(ec.run / f"t/{arm}-block-t.json")["batches"] if batch["kind"] == "sustained"]


def share_in_a_queue(batches, service_s, limit_s):
    """Lindley's recursion, on the times at which requests were due."""
    within = []
    for batch in batches:
        free_at = 0.0
        for due in (request["t_due"] for request in batch["groups"][0]):
            within.append(max(free_at, due) - due <= limit_s)
            free_at = max(free_at, due) + service_s
    return fmean(within)


@pytest.mark.thorough
def test_arrivals_are_a_poisson_process():
    times = poisson_times(7, 50, 200)
    assert stats.kstest([later - earlier for earlier, later in pairwise(times)], "expon", (0, 1 / 50)).pvalue > 0.01
    counts = [len(poisson_times(seed, 4, 5)) for seed in range(2000)]
    assert fmean(counts) == pytest.approx(20, abs=0.3) and stats.tvar(counts) == pytest.approx(20, abs=2)
    assert 0 <= poisson_times(1, 0.001, 1)[0] <= 1


@pytest.mark.parametrize(("requests", "shown"), [(19, 0), (20, 1), (99, 1), (100, 2), (999, 2), (1000, 3)])
def test_a_percentile_needs_ten_requests_beyond_it(requests, shown):
    times = Percentiles.of(range(1, requests + 1))
    assert [value is not None for value in (times.p50, times.p90, times.p99)] == [n < shown for n in range(3)]


def request(**changes):
    made = GridRequest.model_validate(made_request(**changes))
    made.derive()
    return made


def test_limits_count_from_when_a_request_was_due():
    load = SustainedLoad(rates=(1,), length=1, content="p", ttft_limit_s=1, token_limit_s=0.2)
    assert is_within(request(t_due=0.0, sent=0.0, first=0.9, last=1.8), load)
    assert is_within(request(t_due=0.0, sent=0.5, first=1.1, last=2.0), load) is False
    assert is_within(request(t_due=0.0, first=0.1, last=2.8), load) is False
    at_once = request(t_due=0.0, first=0.9, last=0.9, tokens=2, chunks=1)
    assert is_within(at_once, load) is None and share_within([at_once, request(t_due=0.0)], load) is None


def under_load(**changes):
    """The summary and the findings of two requests, of which the second has the changes."""
    load = SustainedLoad(rates=(1,), length=200, content="prose", ttft_limit_s=1)
    batch = {"kind": "sustained", "rate": 1, "arrivals": {"t_start": 0, "seconds": 1}}
    receipt = made_receipt(streams=({"t_due": 0.0}, {"t_due": 0.0} | changes), batch=batch)
    del receipt.batches[1:]
    [rate] = rate_summaries(receipt, load)
    return rate, {one.check: one.severity for one in sustained_findings("A", receipt, [rate], load)}


def test_garbage_is_neither_served_nor_goodput():
    rate, findings = under_load(is_garbage=True)
    assert (rate.within_limits, rate.goodput_per_s, rate.served_per_s, rate.failed) == (0.5, 1, 1, 1)
    assert list(findings) == ["t-sustained-lost"]


@pytest.mark.parametrize("changes", [{"tokens": 2, "chunks": 2}, {"finish_reason": None}])
def test_a_server_that_cuts_replies_only_under_load_cannot_win_in_goodput(changes):
    assert under_load()[1] == {}
    assert under_load(**changes)[1] == {"t-sustained-cut": "objection"}


@pytest.mark.thorough
def test_a_queue_that_grows_is_named_and_both_arms_get_the_same_arrivals(ec):
    with ScriptedServer(queue(0.005)) as a, ScriptedServer(queue(0.05)) as b:
        rates = run(ec, "rates = [40], seconds = 0.5, ttft_limit_s = 0.2", a=a, b=b)
    offsets = [
        [one["t_due"] - batch["arrivals"]["t_start"] for batch in loads(ec, arm) for one in batch["groups"][0]]
        for arm in "ab"
    ]
    assert offsets[0] == pytest.approx(offsets[1], abs=1e-6)
    assert rates["b"][0]["served_per_s"] == pytest.approx(20, rel=0.25) and rates["b"][0]["within_limits"] < 0.7
    audit = read(ec.run / "findings.json")
    assert [one["id"] for one in audit["findings"] if "falls-behind" in one["id"]] == ["t-falls-behind:b"]
    assert audit["verdicts"][0]["figures"]["estimate"] < -0.25
    assert "t-sustained-ttft" in (ec.run / "site/throughput.html").read_text()

    # Moving the time at which a request was due would shorten its wait.
    receipt = read(ec.run / "t/b-block-t.json")
    last = next(batch for batch in receipt["batches"] if batch["kind"] == "sustained")["groups"][0][-1]
    last["t_due"] = last["t_send"] + 0.1
    (ec.run / "t/b-block-t.json").write_text(json.dumps(receipt))
    repair(ec.run)
    ec("summarize")
    assert any("due at other times" in failure for failure in repaired(ec.run).failures)


@pytest.mark.thorough
def test_requests_that_a_rate_limit_turns_away_miss_the_limits_and_are_no_failures(ec):
    def turning_away(call):
        if call.body["seed"] // 10**8 == 6 and call.body["seed"] % 2:
            call.send_response(429)
            call.send_header("Retry-After", "0")
            call.send_header("Content-Length", "0")
            call.end_headers()
        else:
            steady()(call)

    with ScriptedServer(turning_away) as a:
        (rate,) = run(ec, "rates = [40], seconds = 0.25, ttft_limit_s = 5", a=a)["a"]
    assert rate["failed"] == 0 < rate["turned_away"]
    assert rate["within_limits"] == pytest.approx(1 - rate["turned_away"] / rate["requests"])


@pytest.mark.slow
@pytest.mark.thorough
def test_the_share_within_the_limit_is_that_of_the_queue_below_and_above_its_capacity(ec):
    with ScriptedServer(queue(0.1)) as a:
        rates = run(ec, "rates = [8, 14], seconds = 3, ttft_limit_s = 0.35", a=a)["a"]
    truths = [share_in_a_queue([one for one in loads(ec, "a") if one["rate"] == rate], 0.1, 0.35) for rate in (8, 14)]
    assert [rate["within_limits"] for rate in rates] == pytest.approx(truths, abs=0.03)
    assert truths[1] < 0.6 < truths[0] < 1
