"""The one decision: what the figures give, and what an objection takes away."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QUICKSTART_RUN, records_in

from enginecompare.compare.decision import LOSSES, PASSES, decide, outcome_of
from enginecompare.compare.finding import Finding, Subject
from enginecompare.compare.intervals import Interval, t_quantile
from enginecompare.compare.measure import RATIO, Difference, Measure, Unit
from enginecompare.report.gate import GateCheck

SPEED = Measure(
    part="t", metric="decode", title="rate", scale=RATIO, higher_is_better=True, tolerance=0.1, compare=None
)
GAPS = {"worse": (-0.5, -0.4), "better": (0.4, 0.5), "within margin": (-0.01, 0.01), "undecided": (-0.5, 0.5)}


def gap(low, high, **more):
    return Difference((low + high) / 2, 8, Unit("round"), Interval((low + high) / 2, low, high), **more)


def outcomes(*objections):
    return [decide(("a", "b"), SPEED, gap(*ends), objections).outcome for ends in GAPS.values()]


def objection(subject, **more):
    return Finding("check", subject, "objection", "It is so.", **more)


def test_an_objection_keeps_its_arm_from_winning_and_no_more():
    assert outcomes() == list(GAPS)
    assert outcomes(objection(Subject.arm("t", "b"))) == ["worse", "not checked", "not checked", "undecided"]
    assert outcomes(objection(Subject.arm("t", "a"))) == ["not checked", "better", "within margin", "undecided"]
    assert outcomes(objection(Subject("t"))) == ["not checked"] * 3 + ["undecided"]


@pytest.mark.parametrize(
    "found", [objection(Subject.arm("t", "a"), voids=True), objection(Subject.pair("t", "b", "a"))]
)
def test_some_objections_leave_no_decision(found):
    assert set(outcomes(found)) == {"not checked"}


def test_a_void_figure_is_withheld_whichever_objection_comes_first():
    objections = objection(Subject.arm("t", "b")), objection(Subject.arm("t", "b"), voids=True)
    assert decide(("a", "b"), SPEED, gap(*GAPS["better"]), objections).difference is None


def test_an_objection_to_something_else_withholds_nothing():
    others = Subject.arm("t", "c"), Subject.arm("l", "b"), Subject.pair("t", "b", "c")
    assert outcomes(*map(objection, others), objection(Subject.arm("t", "b"), metrics=("ttft",))) == list(GAPS)


def test_without_a_floor_that_it_needs_a_speed_is_undecided_in_both_directions():
    assert {outcome_of(SPEED, gap(*ends, needs_floor=True)) for ends in GAPS.values()} == {"undecided"}


def test_a_gain_far_beyond_a_wide_floor_is_better_and_passes_the_gate():
    decision = decide(("a", "b"), SPEED, gap(math.log(4.7), math.log(6.2), needs_floor=True, floor=math.log(1.3)))
    assert (decision.outcome, GateCheck(decision).status) == ("better", "pass")


@given(st.floats(-1, 1), st.floats(0, 1), st.none() | st.floats(0, 1), st.booleans())
def test_a_pass_never_allows_a_loss_beyond_the_margin_and_a_loss_never_allows_less(low, width, floor, needs_floor):
    outcome = outcome_of(SPEED, gap(low, low + width, floor=floor, needs_floor=needs_floor))
    assert outcome not in PASSES or math.exp(low) >= 0.9 - 1e-12
    assert outcome not in LOSSES or math.exp(low + width) < 0.9 + 1e-12


def test_a_gain_has_to_hold_for_the_number_of_decisions():
    def decided(half_width_at_95):
        def compare(baseline, candidate, question):
            half = half_width_at_95 * t_quantile(question.level, 3) / t_quantile(0.95, 3)
            return gap(0.17 - half, 0.17 + half)

        records = records_in(QUICKSTART_RUN)
        return records.decision(replace(records.measures["t.decode"], compare=compare), ("ollama-Q8_0", "ollama-Q4_0"))

    assert decided(0.02).outcome == "better"
    assert decided(0.14).outcome == "within margin" and "does not hold at 99.17%" in decided(0.14).reason
