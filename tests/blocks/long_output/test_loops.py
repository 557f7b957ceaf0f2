import json

import numpy as np
import pytest
from constructed_replies import LOOPS, NOT_LOOPS, examples
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from enginecompare.base.repeats import longest_repeat, periodic_ending, run_names, times_seen_before
from enginecompare.blocks.long_output.analysis import analyse_reply, find_loop
from enginecompare.blocks.long_output.records import ReplyText
from enginecompare.layouts.loop_flag import study_detector
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.stages import AnalysisSizes

NONE = np.empty(0, np.int64)
sequences = st.lists(st.integers(0, 2), max_size=40)


def spec_case(length):
    return np.concatenate([np.arange(5000), 5000 + np.arange(length - 5000) % 7])


def test_the_specs_case_has_onset_2959_and_period_7():
    found = study_detector(NONE, spec_case(30_000), AnalysisSizes()).as_json()
    assert (found["onset"], found["lag_post_onset"]["exact_period_m08_divisor_refined"]) == (2959, 7)
    assert found["lrs_full"] == {"len": 24_993, "start_a": 5000, "start_b": 5007, "offset": 7}


def test_cut_short_it_has_a_period_only_in_its_last_window():
    found = study_detector(NONE, spec_case(10_000), AnalysisSizes()).as_json()
    assert (found["onset"], found["lag_post_onset"]["exact_period_m08"]) == (2959, None)
    assert found["lag_last_window"]["exact_period_m08_divisor_refined"] == 7


def test_our_detector_puts_the_onset_where_the_repetition_starts():
    loop = find_loop("", Encoding(spec_case(10_000), NONE), AnalysisSizes(), cut_off=True)
    assert (loop.kind, loop.onset, loop.period) == ("exact", 5000, 7)


def test_the_studys_detector_needs_4146_ids_and_flags_a_restated_answer():
    assert not study_detector(NONE, np.zeros(4145, np.int64), AnalysisSizes()).assessed
    answer = np.arange(3000)
    found = study_detector(
        np.concatenate([np.arange(3000, 9000), answer, np.arange(9000, 11_000)]), answer, AnalysisSizes()
    ).as_json()
    assert found["onset"] is not None and found["restated"]


@given(sequences, st.integers(1, 9))
def test_runs_seen_before_are_those_that_a_plain_search_finds(ids, length):
    runs = [ids[start : start + length] for start in range(len(ids) - length + 1)]
    counted = times_seen_before(run_names(np.array(ids, np.int64), length))
    assert counted.tolist() == [runs[:index].count(run) for index, run in enumerate(runs)]


@given(sequences)
def test_the_longest_repeat_is_that_of_a_plain_search(ids):
    length, first, second = longest_repeat(np.array(ids, np.int64))
    repeated = [
        n
        for n in range(len(ids))
        for b in range(len(ids) - n + 1)
        for a in range(b)
        if ids[a : a + n] == ids[b : b + n]
    ]
    assert length == max(repeated, default=0)
    assert ids[first : first + length] == ids[second : second + length] and (first < second or not length)


@given(sequences)
def test_the_periodic_ending_is_that_of_a_plain_search(ids):
    endings = [(n, -p) for n in range(4, len(ids) + 1) for p in range(1, n // 3 + 1) if ids[-n:-p] == ids[-n + p :]]
    assert periodic_ending(np.array(ids, np.int64), 4, 3) == ((max(endings)[0], -max(endings)[1]) if endings else None)


def loop_in(reasoning, content):
    return analyse_reply(ReplyText(content, reasoning, [], [], ""), None, None, Tokenizer(), AnalysisSizes()).loop


@pytest.mark.parametrize("kind", LOOPS)
def test_constructed_loops_are_found(kind):
    assert all(loop_in(*reply) for reply in examples(LOOPS[kind], 5))


@pytest.mark.parametrize("kind", NOT_LOOPS)
def test_repetition_that_is_no_loop_is_let_be(kind):
    assert not any(loop_in(*reply) for reply in examples(NOT_LOOPS[kind], 5))


@pytest.mark.parametrize("form", ["{}. Paris ", "{}) **Paris**\n", "Step {}: Go on.\n", "{}. Paris\n   - Yes\n"])
def test_a_counted_list_of_one_item_is_a_loop(form):
    opening = "Here are some cities:\n"
    loop = loop_in("", (opening + "".join(map(form.format, range(1, 61))))[:-3])
    assert loop and loop.onset < 12


def test_a_counted_list_whose_items_differ_is_no_loop():
    assert not loop_in("", "".join(f"{number}. {number} squared = {number**2}\n" for number in range(1, 61)))
    assert not loop_in("", "".join(f"{number}. city{chr(97 + number % 26) * number}\n" for number in range(1, 61)))


def test_an_array_of_zeros_that_is_closed_is_no_loop():
    text = ReplyText(json.dumps([0] * 500), "", [], [], "")
    assert analyse_reply(text, "stop", None, Tokenizer(), AnalysisSizes()).loop is None


def test_no_real_reply_that_ends_well_is_called_a_loop_and_most_that_loop_are():
    replies = [json.loads(line) for line in (ROOT / "tests/data/smollm2-replies.jsonl").read_text().splitlines()]
    sizes = AnalysisSizes(window=96, min_loop=48)
    found = [
        (
            reply["model_labelled_loop"],
            analyse_reply(
                ReplyText(reply["text"], "", [], [], ""), reply["finish_reason"], None, Tokenizer(), sizes
            ).loop,
        )
        for reply in replies
    ]
    assert not any(loop for looped, loop in found if not looped)
    assert sum(bool(loop) for looped, loop in found if looped) >= 7


def test_reasoning_that_comes_as_content_is_still_reasoning():
    [(reasoning, answer)] = examples(NOT_LOOPS["restated prose"], 1)
    assert loop_in("", f"<think>{reasoning}{answer}</think>{answer}") is None
    assert loop_in("", "<think>" + "again and " * 100).onset_in == "reasoning"


def test_decode_rate_by_position_follows_the_chunk_times():
    times = np.cumsum([0.5] + [0.01] * 99 + [0.04] * 150).tolist()
    text = ReplyText(" a" * 150, " b" * 100, times, [2] * 250, "r" * 100 + "c" * 150)
    rates = analyse_reply(text, None, 250, Tokenizer(), AnalysisSizes(rate_bucket=100)).position_rates
    assert rates.as_json()["buckets"] == [{"start": 0, "tok_s": 100.0}, {"start": 100, "tok_s": 25.0}]
