"""The real plugin, in steps that each test lays out for the stand-in's runners."""

import json
import sys

import fake_vllm
import numpy as np
import pytest
from fake_vllm import Request, Worker, decoding, fake_logits
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import read

from enginecompare.engines.vllm.capture import CaptureFolders
from enginecompare.engines.vllm.plugin import exchange, hooks

VOCAB = 24


class Bench:
    def __init__(self, folder):
        self.folders, self.tickets = CaptureFolders(folder), 0
        self.folders.prepare()

    def register(self, tokens, rows=None):
        self.tickets += 1
        entry = {"ticket": f"t{self.tickets}", "rows": list(range(len(tokens) - 1) if rows is None else rows)}
        exchange.entry_path(self.folders.registry, exchange.prompt_sha256(np.array(tokens))).write_text(
            json.dumps(entry)
        )
        return exchange.TicketFiles(self.folders.out, entry["ticket"])


def forget_vllm():
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]
    hooks.register.cache_clear()


@pytest.fixture
def unloaded(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [fake_vllm.vllm_modules, *sys.meta_path])
    for name, value in bench.folders.environment(in_container=False).items():
        monkeypatch.setenv(name, value)
    yield bench
    forget_vllm()


@pytest.fixture(params=["v1", "v2"])
def bench(request, unloaded):
    hooks.register()
    unloaded.runner, unloaded.worker = request.param, Worker(request.param, VOCAB)
    return unloaded


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=length).tolist()


def scoring(name, tokens, **state):
    return Request(name, tokens, fake_logits(tokens, VOCAB), **state)


def stored(files, dtype=np.float32):
    assert read(files.receipt)["complete"] and not files.errors.exists()
    return np.fromfile(files.rows, dtype).reshape(-1, VOCAB)


def errors(files):
    return " | ".join(line["error"] for line in exchange.read_lines(files.errors))


def test_a_final_chunk_behind_two_decodes(bench):
    """Batch rows 8..961 are window rows 2,045..2,998. The first chunk spans two of the runner's slices."""
    request = scoring("r", prompt(3000))
    files = bench.register(request.prompt_token_ids)
    bench.worker.step([(request, 2045)])
    assert not files.receipt.exists() and files.rows.stat().st_size == 2045 * VOCAB * 4
    bench.worker.step([(decoding("a"), 4), (decoding("b"), 4), (request, 955)])
    assert np.array_equal(stored(files), request.rows)
    offset = 8 if bench.runner == "v2" else 0
    assert read(files.receipt)["steps"][1] == {"chunk_start": 2045, "chunk_len": 955, "offset": offset, "batch_size": 3}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(data=st.data())
def test_any_batching_gives_the_scored_rows_only(bench, monkeypatch, data):
    monkeypatch.setattr(fake_vllm, "LOGITS_SLICE", data.draw(st.integers(1, 100)))
    lengths = data.draw(st.lists(st.integers(2, 150), min_size=3, max_size=3, unique=True))
    requests = [scoring(f"{bench.tickets}-{length}", prompt(length, bench.tickets)) for length in lengths]
    rows = [sorted(data.draw(st.sets(st.integers(0, length - 2), min_size=1))) for length in lengths[:2]]
    files = [bench.register(one.prompt_token_ids, own) for one, own in zip(requests, rows, strict=False)]
    order = np.random.default_rng(data.draw(st.integers(0, 99)))
    while left := [(one, count) for one in requests if (count := len(one.prompt_token_ids) - one.num_computed_tokens)]:
        batch = [(one, min(count, int(order.integers(1, 90)))) for one, count in left] + [(decoding("d"), 3)]
        bench.worker.step([batch[index] for index in order.permutation(len(batch))[: order.integers(1, 5)]])
    for request, own, ticket in zip(requests, rows, files, strict=False):
        assert np.array_equal(stored(ticket), request.rows[own])
    assert all(np.array_equal(list(one.scored.values()), one.rows) for one in requests)


def test_a_last_chunk_of_one_token_has_no_row_but_ends_the_window(bench):
    request = scoring("r", prompt(10))
    files = bench.register(request.prompt_token_ids)
    bench.worker.step([(request, 9)])
    bench.worker.step([(request, 1)])
    bench.worker.step([(request, 1)])  # its first decode
    assert np.array_equal(stored(files), request.rows)


def test_only_the_first_rank_writes(bench):
    request = scoring("r", prompt(30))
    files = bench.register(request.prompt_token_ids)
    worker = Worker(bench.runner, VOCAB, "float16", ranks=2)
    for count in (20, 10):
        worker.step([(request, count)])
    assert np.array_equal(stored(files, np.float16), request.rows.astype(np.float16))


def test_other_requests_leave_no_trace(bench):
    tokens = prompt(20)
    bench.register(tokens)
    bench.worker.step([(Request("wants-no-logprobs", tokens), 20), (scoring("another-prompt", prompt(20, 1)), 20)])
    assert [path.name for path in bench.folders.out.iterdir()] == [exchange.EVENTS_FILE]


def test_a_request_resumed_after_its_prompt_is_skipped(unloaded):
    hooks.register()
    files = unloaded.register(prompt(20))
    Worker("v2", VOCAB).step([(scoring("r", prompt(20), prefill_len=25), 25)])
    assert not files.rows.exists() and not files.errors.exists()


def test_a_cache_hit_is_not_captured(bench):
    files = bench.register(prompt(30))
    bench.worker.step([(scoring("r", prompt(30), num_computed_tokens=16), 14)])
    assert "first chunk seen starts at token 16" in errors(files) and not files.receipt.exists()


@pytest.mark.parametrize(("resumes_at", "restarts"), [(12, 0), (0, 1)])
def test_a_gap_or_a_restart_spoils_the_window(bench, resumes_at, restarts):
    request = scoring("r", prompt(30))
    files = bench.register(request.prompt_token_ids)
    bench.worker.step([(request, 10)])
    request.num_computed_tokens = resumes_at
    bench.worker.step([(request, 30 - resumes_at)])
    assert f"starts at token {resumes_at}, but the last one ended at 10" in errors(files)
    assert (read(files.receipt)["complete"], read(files.receipt)["restarts"]) == (False, restarts)


def test_the_same_window_twice_in_a_batch(bench):
    files = bench.register(prompt(30))
    bench.worker.step([(scoring("a", prompt(30)), 30), (scoring("b", prompt(30)), 30)])
    assert "twice in one batch" in errors(files) and read(files.receipt)["rows_written"] == 29


def test_a_new_request_takes_over_from_an_aborted_one(bench):
    first = bench.register(prompt(30))
    bench.worker.step([(scoring("aborted", prompt(30)), 10)])
    second, request = bench.register(prompt(30)), scoring("again", prompt(30))
    bench.worker.step([(request, 30)])
    assert np.array_equal(stored(second), request.rows) and not first.rows.exists()


def test_a_finished_window_is_not_overwritten(bench):
    files, request = bench.register(prompt(30)), scoring("a", prompt(30))
    bench.worker.step([(request, 30)])
    bench.worker.step([(Request("b", prompt(30), request.rows + 1), 30)])
    assert "sent again" in errors(files) and files.rows.read_bytes() == request.rows.tobytes()


def test_calls_for_logits_that_do_not_total_the_batch(unloaded, monkeypatch):
    def twice(logits_fn, hidden_states):
        logits_fn(hidden_states[:3])
        return logits_fn(hidden_states)

    monkeypatch.setattr(fake_vllm, "slice_by_slice", twice)
    hooks.register()
    files = unloaded.register(prompt(30))
    Worker("v2", VOCAB).step([(scoring("r", prompt(30)), 30)])
    assert "33 rows of logits, not 30" in errors(files) and not read(files.receipt)["complete"]


@pytest.mark.parametrize("damage", ["entry", "file", "folder"])
def test_no_failure_reaches_vllm(bench, damage, capsys):
    request = scoring("r", prompt(30))
    files = bench.register(request.prompt_token_ids)
    if damage == "entry":
        next(bench.folders.registry.iterdir()).write_text("{")
    bench.worker.step([(request, 10)])
    if damage == "file":
        files.rows.unlink()
        files.rows.mkdir()
    elif damage == "folder":
        bench.folders.out.rename(bench.folders.work / "elsewhere")
    bench.worker.step([(request, 20)])
    assert np.array_equal(list(request.scored.values()), request.rows)
    assert not files.receipt.exists() or not read(files.receipt)["complete"]
    assert "ec_capture: error" in capsys.readouterr().err


def test_registration_imports_no_runner_and_wraps_each_once(unloaded):
    early = Worker("v1", VOCAB)
    hooks.register()
    hooks.register()
    assert fake_vllm.V2_MODULE not in sys.modules
    for worker, seed in ((early, 1), (Worker("v2", VOCAB), 2)):
        request = scoring("r", prompt(9, seed))
        files = unloaded.register(request.prompt_token_ids)
        worker.step([(request, 9)])
        assert np.array_equal(stored(files), request.rows)
    assert len(unloaded.folders.events("patched")) == 2


def test_without_its_variables_the_plugin_does_nothing(unloaded, monkeypatch):
    monkeypatch.delenv(exchange.OUT_VARIABLE)
    hooks.register()
    assert not hasattr(Worker("v2", VOCAB).hooked.compute_prompt_logprobs, "__wrapped__")
