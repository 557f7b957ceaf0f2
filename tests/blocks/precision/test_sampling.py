"""A random sample of the whole text, which grows at planned looks."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.stats import chisquare
from simulate_intervals import real_windows, sample_ends
from support import TOY_PANEL, Ec, edit, read, toy_study, toy_text, write_toy_tokenizer

from enginecompare.blocks.precision.windows import cut_windows
from enginecompare.prompts.documents import Document
from enginecompare.prompts.records import Text
from enginecompare.prompts.tokenizer import ModelTokenizer
from enginecompare.protocol.panels import Panel


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_toy_tokenizer(folder := tmp_path_factory.mktemp("sampling") / "tokenizer")
    return ModelTokenizer("toy", folder)


def cut(tokenizer, texts, **keys):
    documents = [Document(name, name, Text.of(text), {}, tokenizer) for name, text in texts.items()]
    keys = {"lengths": (40,), "cut": "random"} | keys
    return cut_windows(
        "The panel", Panel(kind="teacher", teacher="t", arms=("a",), documents=("d",), **keys), documents
    )


@given(strategies.lists(strategies.text("ab \n")), strategies.integers(1, 9))
def test_passages_are_the_whole_text(pieces, size):
    passages = list(Text(sum(map(len, pieces)), lambda: pieces).passages(size))
    assert "".join(passages) == "".join(pieces) and max(map(len, passages)) <= size


def test_every_window_is_as_likely_as_any_other_however_many_tokens_a_character_is(tokenizer):
    texts = {"words": toy_text(1, 500), "dense": "".join(map(chr, range(0x4E00, 0x4F40))), "short": toy_text(2, 60)}
    whole, draw = cut(tokenizer, texts, windows="all")
    taken = Counter(one.sha256 for seed in range(300) for one in cut(tokenizer, texts, windows=4, seed=seed)[0])
    assert draw.is_whole and chisquare([taken[window.sha256] for window in whole]).pvalue > 0.01
    for name, text in texts.items():
        own = sorted((one for one in whole if one.labels["doc_id"] == name), key=lambda one: one.labels["token_offset"])
        tokens, ids = np.concatenate([window.tokens for window in own]), tokenizer.ids(text)
        assert np.array_equal(tokens, ids[: len(tokens)]) and len(ids) - len(tokens) < 32


def test_a_long_text_is_not_tokenised_whole_and_a_larger_sample_begins_with_the_smaller(tokenizer, monkeypatch):
    texts, read_, ids = {"long": toy_text(1, 600_000)}, [], tokenizer.ids
    monkeypatch.setattr(tokenizer, "ids", lambda text: read_.append(len(text)) or ids(text))
    smaller, draw = cut(tokenizer, texts, windows=32)
    assert not draw.is_whole and sum(read_) < draw.characters / 10
    assert [one.sha256 for one in cut(tokenizer, texts, windows=64)[0][:32]] == [one.sha256 for one in smaller]
    assert max(one.labels["passage_offset"] for one in smaller) > 0.8 * draw.characters


def test_like_llama_perplexity_control_tokens_are_spelt_out(tokenizer):
    texts, control = {"chat": "<u>" + toy_text(1, 100)}, tokenizer.ids("<u>")[0]
    assert control in cut(tokenizer, texts, cut="consecutive")[0][0].tokens
    assert control not in cut(tokenizer, texts, cut="llama-perplexity")[0][0].tokens


@pytest.mark.thorough
@pytest.mark.parametrize("is_asked", [False, True])
def test_on_real_windows_the_interval_covers_and_a_gate_at_the_margin_seldom_passes(is_asked):
    covers, passes, _ = sample_ends(*real_windows("Q8_0"), 0.1, 400, is_asked=is_asked)
    assert covers >= 0.93 and passes <= 0.04


SAMPLED = TOY_PANEL.replace("[48]", "[24]")


def sampled_study(ec, *parts, skew=0.0):
    protocol = toy_study(ec, SAMPLED, *parts, documents=6)
    edit(protocol, "format = 1", "format = 2")
    edit(protocol, "noise = 0.4,", f"noise = 0.2, skew = {skew},")
    return protocol


def sizes(ec):
    return {len(read(path)["windows"]) for path in [*ec.run.glob("q/captures/pa/*"), ec.run / "q/pa/pa.scores.json"]}


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("even"))
    ec("run", "--protocol", sampled_study(ec, "goal = 0.2"))
    return ec


def test_a_protocol_typed_by_hand_stops_at_the_first_look_that_reaches_its_goal(even):
    assert sizes(even) == {32} and even("status", "--json").json["complete"]
    kl = read(even.run / "tables/tables.json")["tables"]
    [row, _] = next(one for one in kl if one["id"] == "pa-arms")["rows"]
    assert row[1]["high"] - row[1]["low"] <= 2 * 0.2 * row[1]["value"]
    even("verify", "--deep", "--strict")


@pytest.mark.thorough
def test_a_time_limit_ends_it_at_a_whole_look_and_the_same_command_goes_on(ec):
    protocol = sampled_study(ec, skew=0.4)
    assert "No further look fits" in ec("run", "--protocol", protocol, "--time-limit", "0s").err
    assert sizes(ec) == {32} and not ec("status", "--json").json["complete"]
    assert "sample-goal" in (ec.run / "findings.json").read_text()
    ec("verify", "--strict")
    assert "Going on to 256" in ec("run").err and sizes(ec) == {256}


@pytest.mark.thorough
def test_it_goes_on_until_a_declared_decision_is_made(even, ec):
    kl = read(even.run / "q/pa/pa-rough.json")["overall"]["kl"]["value"]
    asked = (
        f'[[comparisons]]\nbaseline = "exact"\ncandidate = "rough"\nmeasures = ["pa.kl"]\n[margins]\nkl = {1.04 * kl}'
    )
    [verdict] = ec("run", "--protocol", sampled_study(ec, "goal = 0.2\n", asked), "--json").json["verdicts"]
    assert verdict["verdict"] == "within margin" and min(sizes(ec)) > 32
    [check] = ec("gate", "--against", even.run, "--candidate", "rough", "--json").json["checks"]
    assert (check["figures"]["n"], check["figures"]["estimate"]) == (32, 0)


@pytest.mark.thorough
def test_one_command_enlarges_it_and_measures_only_what_is_new(ec, tmp_path):
    ec("run", "--protocol", sampled_study(ec, "goal = 0.2"))
    ec("enlarge", env={"TOY_LOG": str(tmp_path / "log")})
    assert sizes(ec) == {64} and len((tmp_path / "log").read_text().splitlines()) == 3 * 32
    ec("verify", "--strict")
    assert "has 64 windows already" in ec("enlarge", "--windows", 10, status=2).err
    assert "that are the whole text" in ec("enlarge", "--windows", "all").said and min(sizes(ec)) > 256
    assert "all of its text" in ec("enlarge", status=2).err
    ec("verify", "--deep")


@pytest.mark.thorough
def test_a_sample_that_is_killed_resumes_and_an_arm_that_breaks_stops_no_other(ec):
    protocol = sampled_study(ec, "goal = 0.02")
    edit(protocol, "noise = 0.05,", 'nan_in = "w0040", noise = 0.05,')
    ec("run", "--protocol", protocol, env={"TOY_KILL_AT": "rough:7"}, status=-9)
    assert "broken" in ec("run", status=1).out
    index = read(ec.run / "q/pa/pa.scores.json")
    assert index["series"] == [["teacher", "rough"]] and len(index["windows"]) > 32
    ec("verify")


@pytest.mark.thorough
def test_the_first_documents_of_a_folder_get_no_pass(ec):
    asked = '[[comparisons]]\nbaseline = "exact"\ncandidate = "fine"\nmeasures = ["pa.kl"]\n'
    protocol = toy_study(ec, TOY_PANEL, "windows = 8\n", asked, documents=12)
    [verdict] = ec("run", "--protocol", protocol, "--json").json["verdicts"]
    assert verdict["verdict"] == "not checked" and "8 of 12 documents" in verdict["reason"]
