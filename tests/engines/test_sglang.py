"""The SGLang adapter, against recorded replies of the real program and against a stand-in that follows them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from fake_sglang import FakeSglang, fake_logits
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from support import TOY_BLOCK_T, as_program, needs_shared, read, recorded_exchange, toy_study

from enginecompare.base.errors import MachineError
from enginecompare.base.windows import Window, last_rows
from enginecompare.engines.adapter import ArmSetup, CaptureJob, Endpoint
from enginecompare.engines.sglang import server as scorer_module
from enginecompare.engines.sglang.server import SglangEngine, SglangScorer, read_prompt_rows
from enginecompare.protocol.model import Arm
from enginecompare.protocol.sources import ImageSource
from enginecompare.runs.settings import Settings

VOCAB, SMOL_VOCAB = 50, 49_152
WINDOW = Window("w", np.random.default_rng(0).integers(VOCAB, size=60), last_rows(60, 45))


def scorer_of(server, vocab=VOCAB):
    scorer = SglangScorer(Endpoint(url=server.url))
    scorer.begin(CaptureJob(panel="p", kind="pair", label="S", vocab=vocab, top_k=None, windows=[]))
    return scorer


def captured(server, window=WINDOW):
    return np.concatenate(list(scorer_of(server).rows(window)))


def expected(window=WINDOW, width=VOCAB):
    return log_softmax(fake_logits(window.tokens, width), axis=1)[window.rows, :VOCAB]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(scorer_module, "_MOST_FLAT", 16 * VOCAB)
    monkeypatch.setattr(scorer_module, "_MOST_NESTED", 10 * VOCAB)


def recorded_rows(name):
    request, reply = recorded_exchange(name)
    return read_prompt_rows(json.loads(reply)["meta_info"], np.array(request["input_ids"]), 0, 2, SMOL_VOCAB)


@needs_shared
def test_a_real_reply_in_lists():
    rows = recorded_rows("sglang-generate")  # "The capital of France is"
    assert rows.ids.tolist() == [[198, 260], [282, 2240], [260, 4649], [28, 314]]
    assert rows.logprobs[1] == pytest.approx([-1.0515366, -1.8292885])
    assert rows.next_token_logprob == pytest.approx([-10.723057, -1.0515366, -1.9758787, -1.2674441])


@needs_shared
def test_a_real_flat_reply():
    rows = recorded_rows("sglang-generate-flat")
    assert rows.ids.tolist() == [[198, 260], [42, 30], [3725, 198]]
    assert rows.logprobs[:, 0] == pytest.approx([-3.2086, -2.2820, -1.8110], abs=1e-4)
    assert rows.next_token_logprob == pytest.approx([-9.815136, -2.8743649, -10.201414])


@needs_shared
def test_a_real_reply_without_rows_is_refused():
    with pytest.raises(MachineError, match="no prompt log-probs"):
        recorded_rows("sglang-generate-id-rows")


@needs_shared
@pytest.mark.parametrize("name", ["sglang-generate", "sglang-generate-flat"])
def test_the_stand_in_answers_as_the_real_program(name):
    def layout(value):
        return list(map(layout, value)) if isinstance(value, list) else type(value)

    request, reply = recorded_exchange(name)
    with FakeSglang(SMOL_VOCAB) as server:
        ours, real = server.meta_info(request), json.loads(reply)["meta_info"]
    assert {key: layout(value) for key, value in ours.items()} == {key: layout(real[key]) for key in ours}
    assert [entry[1] for entry in ours["input_token_logprobs"]] == [entry[1] for entry in real["input_token_logprobs"]]


@pytest.mark.parametrize("early", [False, True])
def test_any_rows_of_any_window(early):
    @settings(max_examples=15)
    @given(st.lists(st.sampled_from([0, 3, 11, VOCAB - 1]), min_size=2, max_size=40), st.data())
    def check(tokens, data):
        rows = data.draw(st.sets(st.integers(0, len(tokens) - 2), min_size=1))
        window = Window("w", np.array(tokens), np.array(sorted(rows)))
        np.testing.assert_allclose(captured(server, window), expected(window), atol=1e-5)

    with FakeSglang(VOCAB, early=early) as server:
        check()


@pytest.mark.parametrize("early", [False, True])
def test_the_cache_is_emptied_only_where_a_key_does_not_avoid_it(early):
    with FakeSglang(VOCAB, early=early) as server:
        np.testing.assert_allclose(captured(server), expected(), atol=1e-5)
    starts = {body["logprob_start_len"] for path, body in server.received[1:] if path == "/generate"}
    assert sorted(starts) == list(range(14, 59, 10 if early else 16))
    assert any(path.startswith("/flush_cache") for path, _ in server.received) == early


def test_a_padded_vocabulary_loses_no_id_and_is_never_exceeded():
    with FakeSglang(VOCAB + 14) as server:
        np.testing.assert_allclose(captured(server), expected(width=VOCAB + 14), atol=1e-5)
    assert max(body["top_logprobs_num"] for _, body in server.received) == VOCAB + 14


def test_top_rows_are_sorted_with_ties_to_the_lower_id():
    with FakeSglang(VOCAB) as server:
        top = scorer_of(server).top_rows(WINDOW, VOCAB, VOCAB)
        few = scorer_of(server).top_rows(WINDOW, 3, VOCAB)
    rows = expected()
    assert np.array_equal(top.ids, np.argsort(-rows, axis=1, kind="stable"))
    np.testing.assert_allclose(few.logprobs, -np.sort(-rows)[:, :3], atol=1e-5)
    np.testing.assert_allclose(few.next_token_logprob, rows[np.arange(45), WINDOW.next_tokens], atol=1e-5)
    assert server.received[-1][1]["top_logprobs_num"] == 3


@pytest.mark.parametrize("early", [False, True])
def test_a_masked_token_stays_impossible(early):
    with FakeSglang(VOCAB, early=early, fault="masked") as server:
        rows = captured(server)
    assert np.isneginf(rows[:, 7]).all() and np.isfinite(np.delete(rows, 7, axis=1)).all()


@pytest.mark.parametrize(
    ("fault", "early", "message"),
    [
        ("shifted", False, "row 14 disagrees"),
        ("other-token", False, "other tokens"),
        ("truncated", False, "31 tokens were sent .* reports 20"),
        ("logits", False, "add up to more than 1"),
        ("nan", False, "row 19 holds NaN"),
        ("nan", True, "row 19 holds NaN"),
        ("cached", False, "16 tokens came from the server's cache"),
        ("busy", True, "cache cannot be emptied"),
    ],
)
def test_a_fault_gives_no_rows(fault, early, message):
    with FakeSglang(VOCAB, early=early, fault=fault) as server, pytest.raises(MachineError, match=message):
        captured(server)


def test_what_is_launched(tmp_path):
    arm = Arm(engine="sglang", settings={"tp_size": 2, "speculative-draft-model-path": "{drafter}"})
    paths = {"model": tmp_path / "m", "drafter": tmp_path / "d"}
    setup = ArmSetup(name="S", arm=arm, machine=Settings(port=9), work=tmp_path, paths=paths)
    flags = "--served-model-name S --enable-cache-report --tp-size 2 --speculative-draft-model-path"
    command = SglangEngine(setup).server(False).plan()["command"]
    assert " ".join(command) == f"sglang serve {flags} {tmp_path}/d --model-path {tmp_path}/m --host 127.0.0.1 --port 9"
    image = ImageSource(kind="image", reference="lmsysorg/sglang@sha256:" + "0" * 64)
    boxed = replace(setup, arm=arm.model_copy(update={"image": "i"}), sources={"image": image})
    plan = SglangEngine(boxed).server(False).plan()
    ending = "/drafter --model-path /model --host 0.0.0.0 --port 8000"
    assert " ".join(plan["arguments"]) == f"python3 -m sglang.launch_server {flags} {ending}"
    assert plan["publish"] == "127.0.0.1:9:8000"


@pytest.mark.thorough
def test_a_study_of_a_launched_sglang_and_one_at_a_url(ec):
    (ec.folder / "ec.toml").write_text(f'programs.sglang = "{as_program(ec.folder, "fake_sglang.py")}"')
    with FakeSglang(448) as server:
        arms = f"""
            arms.launched = {{ engine = "sglang", model = "tokenizer", settings = SETTINGS }}
            arms.running = {{ engine = "sglang", url = "{server.url}" }}
            [panels.p]
            kind = "teacher"
            teacher = "launched"
            arms = ["running"]
            documents = ["texts"]
            lengths = [48]
        """.replace("SETTINGS", "{ early = true, vocab = 448, enable-tf32-matmul = false }")
        block_t = TOY_BLOCK_T.replace('"fine", "rough"', '"launched"').replace("[1, 4]", "[1]")
        said = ec("run", "--protocol", toy_study(ec, arms, block_t, documents=2), status=1).err
    assert "the rows look shifted" in said  # the stand-in's rows are noise, and do not favour the next token
    launched, running = (read(ec.run / f"launches/{arm}-1.json") for arm in ("launched", "running"))
    assert (launched["identity"]["version"], running["identity"]["version"]) == ("SGLang 0.4.0", "1.0.1")
    assert launched["differences"] == [{"key": "enable-tf32-matmul", "declared": False, "found": True}]
    assert read(ec.run / "t/launched-block-t.json")["neutral_sampling"]["top_k"] == -1
    print(sorted(str(p.relative_to(ec.run)) for p in ec.run.rglob("*") if p.is_file()))
    assert not any(b"hunter2" in path.read_bytes() for path in ec.run.rglob("*") if path.is_file())
