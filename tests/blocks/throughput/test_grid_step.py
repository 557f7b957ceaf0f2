"""`ec block-t`: what is sent, what is kept, and how it goes on after trouble."""

import json
import threading

import pytest
from scripted_server import ScriptedServer, steady
from serving_support import GRID_REQUESTS, measure, one_group
from support import TOY_BLOCK_T, edit, free_port, read, read_appendable, toy_study, wait_for

from enginecompare.blocks.throughput.records import GridReceipt

STUDY_GRID = """
tasks.four = { file = "stage0/small/throughput.toml", take = 4 }
[block_t]
arms = ["fine"]
lengths = [1024, 8192, 32768, 131072]
levels = [1, 4, 8, 16]
max_tokens = 1024
contents.prose = { tasks = ["four"] }
contents.code = { tasks = ["four"] }
contents.reasoning = { tasks = ["four"], lengths = [1024, 8192] }
contents.json = { tasks = ["four"], lengths = [1024, 8192] }
skips = [{ lengths = [131072], levels = [8, 16], reason = "cost" }]
warmup = { length = 1024, content = "prose", level = 4 }
cached = { length = 8192, content = "prose" }
"""


def first_lines(calls):
    return [call.message.partition("\n")[0] for call in calls]


def replying(**usage):
    def script(call):
        call.delta(content="a")
        call.at(0.02)
        call.delta(content="b")
        call.finish_reply("length", completion_tokens=2, **usage)

    return script


def test_the_studys_grid_has_its_requests_and_seeds(ec):
    protocol = toy_study(ec, STUDY_GRID)
    assert "1,016 requests in 134 batches" in ec("block-t", "--dry-run", "--protocol", protocol).out
    plan = ec("block-t", "--dry-run", "--json", "--protocol", protocol).json
    assert plan["plan_requests"] == {"warmup": 4, "measured": 1008, "cached": 4} and len(plan["skipped"]) == 4
    seeds = {(b["kind"], b["rep"], b["length"], b["content"], b["level"]): b["seeds"] for b in plan["plan"]}
    assert seeds["warmup", -1, 1024, "prose", 4] == [739_000_000 + stream for stream in range(4)]
    assert seeds["measured", 0, 1024, "prose", 1] == [730_000_000 + stream for stream in range(4)]
    assert seeds["measured", 2, 8192, "json", 16] == [751_330_000 + stream for stream in range(16)]
    assert seeds["cached", 0, 8192, "prose", 1] == [738_000_000 + send for send in range(4)]
    flags = "--lengths", 32768, "--contents", "code", "--levels", 8, "--replicates", 1, "--no-warmup", "--no-cached"
    (batch,) = ec("block-t", "--dry-run", "--json", "--protocol", protocol, *flags).json["plan"]
    assert batch["seeds"][0] == 732_120_000 and not ec.run.exists()


@pytest.mark.thorough
def test_arms_get_the_same_requests_and_a_drift_repeat_new_ones(grid):
    with ScriptedServer() as first, ScriptedServer() as second:
        measure(grid, first.url, "--no-probe")
        measure(grid, second.url, "--no-probe", label="B")
        sent = [sorted(json.dumps(call.body) for call in server.calls) for server in (first, second)]
        assert sent[0] == sent[1] and len(sent[0]) == GRID_REQUESTS
        assert first.calls[0].body | {"messages": 0, "seed": 0} == {
            "model": "scripted", "messages": 0, "max_tokens": 8, "temperature": 1.0, "top_p": 0.95, "seed": 0,
            "stream": True, "stream_options": {"include_usage": True},
            "chat_template_kwargs": {"enable_thinking": True},
        }  # fmt: skip
        assert len(set(first_lines(first.calls[-3:]))) == 1  # the cached cell
        measure(grid, first.url, "--no-probe", "--drift")
        assert len(first.calls) == GRID_REQUESTS + 8 == len(set(first_lines(first.calls))) + 2
    files = [*sorted((grid.run / "t").glob("*.json")), *(grid.run / "t/drift").glob("*.json")]
    found = grid("summarize", *files, "--json").json
    (comparison,) = found["throughput"]["comparisons"]
    assert comparison["pairing"]["requests"] == 24 and not any(comparison["pairing"]["differing"].values())
    assert comparison["overall"]["ttft"]["noise_band"] > 1 and found["disagreements"] == []
    assert read(grid.run / "RUN.json")["kind"] == "measurement"


def test_an_arms_own_server_is_started_and_its_cpu_time_told_from_others(grid):
    grid("block-t", "fine", *one_group(4))
    (batch,) = read(grid.run / "t/fine-block-t.json")["batches"]
    assert batch["launch"] and batch["telemetry"]["foreign_cores"] is not None


def test_160_streams_are_all_open_at_once(grid):
    everyone = threading.Barrier(160, timeout=60)

    def script(call):
        everyone.wait()
        steady()(call)

    with ScriptedServer(script) as server:
        measured = measure(grid, server.url, *one_group(160))
    summary = measured.receipt["batches"][0]["summary"]
    assert (summary["errors"], summary["streams_open_max"]) == (0, 160) and "t-concurrency:A" not in measured.findings


def test_a_server_that_queues_is_flagged(grid):
    turn = threading.Lock()

    def script(call):
        with turn:
            call.delta(content="a")
            threading.Event().wait(0.05)
            call.delta(content="b")
            threading.Event().wait(0.2)
        call.finish_reply("length", prompt_tokens=200, completion_tokens=8)

    with ScriptedServer(script) as server:
        measured = measure(grid, server.url, *one_group(4))
    assert "at most 1 of 4 open streams" in measured.findings["t-queueing:A"]["text"]


@pytest.mark.thorough
def test_one_server_never_sees_a_measured_prompt_twice(grid):
    flags = "--no-probe", "--no-cached"
    with ScriptedServer(replying(prompt_tokens=200, prompt_tokens_details={"cached_tokens": 150})) as server:
        measure(grid, server.url, *flags)
        again = measure(grid, server.url, *flags, "--redo", "all")
        other = measure(grid, server.url.replace("127.0.0.1", "localhost"), *flags, label="B")
    assert len(set(first_lines(server.calls))) == len(server.calls) == 3 * (GRID_REQUESTS - 3)
    assert all(batch["retried"] for batch in again.receipt["batches"]) and "nonce" in again.receipt["nonce_rule"]
    assert not any(batch["retried"] for batch in other.receipt["batches"])
    assert "up to 150 prompt tokens from its cache" in again.result.err


def test_prompt_length_is_measured_not_assumed(grid):
    for label, tokens in (("A", 200), ("B", 231)):
        with ScriptedServer(replying(prompt_tokens=tokens)) as server:
            request = measure(grid, server.url, *one_group(4), label=label).requests[0]
        assert request["prefill_tok_s"] == pytest.approx(tokens / request["ttft_s"])
    result = grid("summarize", *sorted((grid.run / "t").glob("*.json")))
    assert "Speed ratios, B / A" in result.out and "200 tokens on A against 231 on B" in result.err


def test_without_usage_or_tokenizer_counts_are_unknown(ec):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, 'tokenizer = "tokenizer"\n', "")
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")

    def script(call):
        for index in range(5):
            call.at(0.01 * index)
            call.delta(content="oak ")
        call.finish_reply()

    with ScriptedServer(script) as server:
        measured = measure(ec, server.url, "--no-probe", "--max-tokens", 300)
    assert all(r["completion_tokens"] is None and "decode_tok_s" not in r and r["ttft_s"] for r in measured.requests)
    assert {batch["summary"]["aggregate_tok_s"] for batch in measured.receipt["batches"]} == {None}
    assert "rates are unknown" in measured.findings["t-token-counts:A"]["text"]


@pytest.mark.slow
def test_a_kill_costs_only_the_batch_in_flight(grid):
    def script(call):
        if call.number == 20:  # the first request of the eighth batch
            call.at(60)
        steady()(call)

    with ScriptedServer(script) as server:
        with grid.start("block-t", "--base-url", server.url, "--label", "A", "--no-probe") as process:
            wait_for(lambda: len(server.calls) > 20)
            process.kill()
        path = grid.run / "t/A-block-t.json"
        kept = read_appendable(path, GridReceipt)["batches"]
        assert len(kept) == 7 and "Run it again to resume" in grid("summarize", path).err

        edit(grid.folder / "study/protocol.toml", "max_tokens = 8", "max_tokens = 9")
        assert "freeze" in measure(grid, server.url, status=2).result.err
        edit(grid.folder / "study/protocol.toml", "max_tokens = 9", "max_tokens = 8")

        batches = measure(grid, server.url, "--no-probe").receipt["batches"]
        assert len(batches) == 10 and batches[1:7] == kept[1:]
        assert [batch["retried"] for batch in batches[7:]] == [True, False, False]
        sent = len(server.calls)
        assert len(set(first_lines(server.calls))) == sent - 2
        assert "already measured" in measure(grid, server.url).result.err and len(server.calls) == sent


def test_failed_batches_are_sent_again_only_when_asked_and_are_not_forgotten(grid):
    with ScriptedServer(lambda call: call.answer(500, "busy") if call.number == 0 else steady()(call)) as server:
        for _ in range(2):
            assert measure(grid, server.url, *one_group(4), status=1).receipt["errors_total"] == 1
        measured = measure(grid, server.url, *one_group(4), "--redo", "failed")
    # One more asked whether the server was still there.
    assert len(server.calls) == 8 + 1 and measured.findings["t-retries:A"]["figures"]["failed"] == 1


def test_a_server_that_is_gone_ends_the_step(grid):
    url = f"http://127.0.0.1:{free_port()}"
    result = grid("block-t", "--base-url", url, "--label", "A", "--no-probe", "--model", "m", status=3)
    assert "does not answer" in result.err and not (grid.run / "t").exists()


@pytest.mark.thorough
def test_a_subset_is_a_deviation_until_the_grid_is_whole(grid):
    with ScriptedServer() as server:
        part = measure(grid, server.url, "--no-probe", "--levels", 4).receipt
        assert part["provenance"]["deviations"] == [{"key": "block_t.levels", "frozen": [1, 4], "used": [4]}]
        assert read(grid.run / "RUN.json")["kind"] == "exploratory"
        assert measure(grid, server.url, "--no-probe").receipt["provenance"]["deviations"] == []
        assert "--redo stale" in measure(grid, server.url, "--max-tokens", 4, status=2).result.err
        shorter = measure(grid, server.url, "--no-probe", "--max-tokens", 4, "--redo", "stale")
    assert {request["completion_tokens"] for request in shorter.requests} == {4}
    assert shorter.receipt["provenance"]["deviations"] == [{"key": "block_t.max_tokens", "frozen": 8, "used": 4}]


def test_a_changed_prompt_is_refused_before_anything_is_sent(grid):
    edit(grid.data / "prompts/T/prose/0256/p1.json", "bread", "beard")
    with ScriptedServer() as server:
        result = grid("block-t", "--base-url", server.url, "--label", "A", status=2)
    assert "p1.json differs from its index" in result.err and not server.calls


@pytest.mark.parametrize("from_file", [True, False])
def test_the_key_reaches_the_server_and_nothing_else(grid, from_file):
    key_file = grid.folder / "key"
    key_file.write_text("plum-4417\n")
    given = {"EC_API_KEY_FILE": str(key_file)} if from_file else {"EC_API_KEY": "plum-4417"}

    def script(call):
        echo = {"error": {"message": f"bad {call.headers['Authorization']}"}}
        call.answer(500, echo) if call.number % 2 else call.event(echo)

    with ScriptedServer(script) as server:
        result = measure(grid, server.url, *one_group(4)[:-1], status=1, env=given).result
    assert {call.headers["Authorization"] for call in server.calls} == {"Bearer plum-4417"}
    written = [path.read_text() for path in grid.folder.rglob("*") if path.is_file() and path != key_file]
    assert "plum-4417" not in result.out + result.err + "".join(written) and "bad Bearer <secret>" in "".join(written)


@pytest.mark.parametrize(("prefix", "ending"), [("", "/"), ("", "/v1"), ("", "/v1/"), ("/east", "/v1")])
def test_base_urls_are_forgiving(grid, prefix, ending):
    with ScriptedServer(prefix=prefix) as server:
        measure(grid, server.url + prefix + ending, *one_group(2))
    assert {call.path for call in server.calls} == {f"{prefix}/v1/chat/completions"}


def test_a_404_names_the_url_and_the_reason(grid):
    with ScriptedServer(prefix="/east") as server:
        for flags, route in (([], "/v1/models"), (["--model", "m"], "/v1/chat/completions")):
            error = grid("block-t", "--base-url", server.url, "--label", "A", *flags, status=2).err
            assert server.url + route in error and "no such route" in error
