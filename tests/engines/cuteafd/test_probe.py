"""Each check of CuteAFD's probe: status 200 is not success."""

import json

import numpy as np
import pytest
from fake_cuteafd import FakeCuteAfd, cuteafd_logprobs, serve_options

from enginecompare.base.errors import EcError, MachineError
from enginecompare.base.windows import Window
from enginecompare.engines.adapter import CaptureJob, Endpoint
from enginecompare.engines.cuteafd.probe import ProbeScorer

VOCAB = 50
WINDOW = Window("w", np.arange(20), np.arange(10, 19))


@pytest.fixture
def server(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": VOCAB, "noise": 0.1}))
    (tmp_path / "key").write_text("probe-test-key\n")
    (tmp_path / "dumps").mkdir()
    paths = ["--snapshot", tmp_path, "--api-key-file", tmp_path / "key", "--dump-root", tmp_path / "dumps"]
    flags = [*paths, "--listen", "127.0.0.1:0", "--enable-bench", "--full-prefill-logits"]
    with FakeCuteAfd(serve_options(flags)) as running:
        yield running


def scorer_of(server, kind="pair", shape="prefill", key=None):
    scorer = ProbeScorer(Endpoint(url=server.url, key=key or server.key), server.options.dump_root, "", shape)
    scorer.begin(CaptureJob(panel="p", kind=kind, label="C", vocab=VOCAB, top_k=None, windows=[WINDOW]))
    return scorer


def rows_of(scorer):
    return np.concatenate([block.copy() for block in scorer.rows(WINDOW)])


@pytest.mark.parametrize(
    ("kind", "shape", "score_from"), [("pair", "prefill", 1), ("reference", "prefill", 11), ("pair", "decode", 11)]
)
def test_rows_are_the_engines_byte_for_byte(server, kind, shape, score_from):
    expected = cuteafd_logprobs(WINDOW.tokens, VOCAB, 0.1, score_from)[WINDOW.rows]
    assert np.array_equal(rows_of(scorer_of(server, kind, shape)), expected)
    assert list(server.options.dump_root.iterdir()) == []


def test_top_rows_hold_the_actual_token_even_outside_the_top(server):
    server.model["noise"] = 5
    expected, top = (
        cuteafd_logprobs(WINDOW.tokens, VOCAB, 5, 1)[WINDOW.rows],
        scorer_of(server).top_rows(WINDOW, 1, VOCAB),
    )
    assert np.array_equal(top.ids[:, 0], expected.argmax(axis=1)) and (top.ids[:, 0] != WINDOW.next_tokens).any()
    assert np.array_equal(top.next_token_logprob, expected[np.arange(9), WINDOW.next_tokens])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"error": "no space left on device"}, "no space left"),
        ({"engine": None}, "no engine ran it"),
        ({"prompt_ids": [1, 2]}, "did not echo"),
        ({"cached_tokens": 16}, "16 tokens came from the cache"),
        ({"cold": False}, "not run cold"),
        ({"no_speculation": False}, "without drafts"),
        ({"score_path": "decode"}, "took the decode path"),
        ({"scored": 19}, "scored 19 rows of 9"),
    ],
)
def test_a_reply_that_fails_a_check_is_refused(server, change, message):
    server.spoil = lambda reply, _: reply["probe"].update(change)
    with pytest.raises(MachineError, match=message):
        rows_of(scorer_of(server))


def test_a_server_that_changes_between_windows_is_refused(server):
    rows_of(scorer := scorer_of(server))
    server.identity["build"] = "another"
    with pytest.raises(MachineError, match="replaced during the capture"):
        rows_of(scorer)


def edit_manifest(change):
    def spoil(_, folder):
        path = folder / "manifest.jsonl"
        entries = change([json.loads(line) for line in path.read_text().splitlines()])
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    return spoil


def test_rows_are_found_through_the_manifest(server):
    expected = rows_of(scorer_of(server))
    server.spoil = edit_manifest(reversed)
    assert np.array_equal(rows_of(scorer_of(server)), expected)


def swap_first_files(entries):
    entries[0]["file"], entries[1]["file"] = entries[1]["file"], entries[0]["file"]
    return entries


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: entries[:-1], "holds 8 rows"),
        (lambda entries: [entry | {"position": entry["position"] - 1} for entry in entries], "not exactly the 9"),
        (lambda entries: [entry | {"byte_order": "big"} for entry in entries], "little-endian"),
        (lambda entries: [entry | {"vocab_size": 49} for entry in entries], r"F32 \[49\]"),
        (swap_first_files, "not the row that the probe described"),
    ],
    ids=["short", "shifted", "byte order", "vocabulary", "swapped"],
)
def test_a_dump_that_is_not_the_planned_one_is_refused(server, change, message):
    server.spoil = edit_manifest(change)
    with pytest.raises(EcError, match=message):
        rows_of(scorer_of(server))


def test_a_row_that_was_not_finite_is_refused_on_both_routes(server):
    """The server stores a NaN as minus infinity, so only this flag tells."""
    server.spoil = lambda reply, _: reply["probe"]["rows"][4].update(finite=False)
    for capture in (rows_of, lambda scorer: scorer.top_rows(WINDOW, 5, VOCAB)):
        with pytest.raises(MachineError, match="not finite"):
            capture(scorer_of(server))


def test_too_few_top_entries_are_refused(server):
    server.spoil = lambda reply, _: reply["probe"]["rows"][4]["top"].pop()
    with pytest.raises(MachineError, match="did not give 5 entries"):
        scorer_of(server).top_rows(WINDOW, 5, VOCAB)


def test_each_refusal_comes_with_advice(server):
    with pytest.raises(MachineError, match="key is missing or wrong"):
        scorer_of(server, key="wrong").facts()
    with server.slot:
        for ask in (ProbeScorer.facts, rows_of):
            with pytest.raises(MachineError, match="one slot"):
                ask(scorer_of(server))
    server.options.enable_bench = False
    with pytest.raises(MachineError, match="--capture"):
        rows_of(scorer_of(server))


def test_either_signal_admits_prefill_scoring(server):
    server.options.full_prefill_logits = False
    with pytest.raises(MachineError, match="FULL_PREFILL_LOGITS"):
        scorer_of(server).facts()
    server.pages["/v1/bench/status"] = {"active": None, "prefill_scoring": "streamed", "checkpoint": "later"}
    assert scorer_of(server).facts()["checkpoint"] == "later"
