"""Which replies a rate counts, and what `ec init` says that its gates can decide."""

import pytest
import tomlkit
from support import ROOT

from enginecompare.blocks.long_output.checkers.reply_check import ReplyCheck
from enginecompare.blocks.long_output.drafting import StagesDrafter
from enginecompare.blocks.long_output.records import Loop, ReplyAnalysis
from enginecompare.blocks.long_output.replies import LOOPED, LongReply, passed_difference
from enginecompare.blocks.long_output.summary import Share, SharedStages
from enginecompare.blocks.precision.drafting import PanelDrafter
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import PRESETS, Study, Wishes


class Request:
    failed = was_cut = content_has_think_close = False
    content, completion_tokens, decode_tok_s = "prose", None, None

    def __init__(self, prompt, stage):
        self.prompt_index, self.stage = prompt, stage


def reply(prompt, *, tokens=100, loops=False, stage="L1"):
    loop = Loop(kind="exact", onset=0, period=2) if loops else None
    analysis = ReplyAnalysis.model_construct(
        retokenized_tokens=tokens, reasoning_tokens=0, loop=loop, study_detector=None
    )
    return LongReply(Request(prompt, stage), analysis, min_loop=64)


def test_replicates_of_a_prompt_do_not_narrow_an_interval():
    once = [reply(prompt, loops=prompt == 0) for prompt in range(4)]
    assert Share.of(LOOPED, once).ci95 == Share.of(LOOPED, once * 8).ci95
    pairs = [(reply(one.request.prompt_index), one) for one in once]
    assert LOOPED.difference(pairs) == LOOPED.difference(pairs * 8)


def test_a_reply_too_short_to_loop_is_no_evidence_but_hides_no_loop_of_the_other_arm():
    pairs = [(reply(0), reply(0)), (reply(1), reply(1, tokens=63)), (reply(2, tokens=5), reply(2, loops=True))]
    difference = LOOPED.difference(pairs)
    assert (difference.count, difference.estimate) == (2, 0.5) and "without 1 pair" in difference.remarks[0]
    assert LOOPED.difference(pairs[1:2]) is None


def test_arms_stand_side_by_side_over_the_stages_that_all_ran():
    shared = SharedStages.of({"a": [reply(0), reply(0, loops=True, stage="L2")], "b": [reply(0), reply(1, tokens=9)]})
    shares = [(run.rates["loops"].count, run.rates["loops"].n) for run in shared.runs.values()]
    assert (shared.stages, shares, shared.too_short_to_loop) == (["L1"], [(0, 1), (0, 1)], {"a": 0, "b": 1})


def study(size="small", **wishes):
    return Study(Wishes(arms=[], **wishes), None, PRESETS[size], [])


@pytest.mark.parametrize("size", PRESETS)
def test_every_preset_has_prompts_enough_to_pass(size):
    prompts = tomlkit.loads((ROOT / "stage0/varied/prompts.toml").read_text())["record"]
    assert len({prompt["text"] for prompt in prompts}) >= PRESETS[size].prompts
    assert ["can pass" in sentence for sentence in StagesDrafter().reach(study(size))] == [True, True]


def test_init_says_what_few_prompts_and_documents_cannot_decide(tmp_path):
    (tmp_path / "few.csv").write_text("prompt\nName a tree.\nName a river.\n")
    few = study(prompts=tmp_path / "few.csv", text=tmp_path / "few.csv")
    few.write_prompts(Draft(tmp_path))
    assert "l.loops cannot pass with 2 prompts: its margin of 15 points takes 17" in StagesDrafter().reach(few)[1]
    assert "only if the text fills 4 windows" in PanelDrafter().reach(few)[0]
    assert "until each KL is known to 10%: from 32" in PanelDrafter().reach(study())[0]


def test_a_cap_does_not_decide_a_quiz():
    def graded(prompt, outcome):
        one = reply(prompt)
        one.analysis.check = ReplyCheck(kind="choice", status="wrong", passed=outcome == "correct")
        one.request.was_cut = outcome == "truncated"
        return one

    def gap(failure):
        return passed_difference(
            [(graded(n, failure if n % 2 else "correct"), graded(n, "correct")) for n in range(40)]
        )

    assert gap("wrong").declared.low > 0 > gap("truncated").declared.low
    assert "20 replies cut short" in gap("truncated").remarks[0]
