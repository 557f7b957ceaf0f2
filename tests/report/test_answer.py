"""The answer: its marks, whom it favours, its caveats, and that it fits one screen."""

import re
from dataclasses import replace

import pytest
from support import QUICKSTART_RUN, README_RUN, TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, Ec, read, records_in, toy_study

from enginecompare.base.console import warn
from enginecompare.compare.decision import Audit, Decision, outcome_of
from enginecompare.compare.finding import Finding, Subject
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import NATS, RATIO, Difference, Measure, Unit
from enginecompare.compare.pick import pick, what_was_found
from enginecompare.display.table import NOT_AVAILABLE, Table, count
from enginecompare.report.answer import answer_of
from enginecompare.report.summary import Summary

KL = Measure(part="p", metric="kl", title="mean KL", scale=NATS, higher_is_better=False, tolerance=0.005, compare=None)
DECODE = Measure(
    part="t", metric="decode", title="decode rate", scale=RATIO, higher_is_better=True, tolerance=0.1, compare=None
)
NOISES = {"a-rather-long-name-Q6_K": 0.06, "a-rather-long-name-Q5_K_M": 0.1, "Q4_K_M": 0.2, "Q2_K": 3}
ARMS = ["fine", "rough", *NOISES]


def gap(low, high):
    return Difference((low + high) / 2, 8, Unit("document"), Interval((low + high) / 2, low, high))


@pytest.mark.parametrize(
    ("low", "high", "mark"),
    [
        (0.2, 0.3, "worse"),
        (1.7e-5, 1.9e-5, "within margin"),
        (-1.9e-5, -1.7e-5, "within margin"),
        (-0.3, -0.2, "better"),
        (-0.3, 0.001, "within margin"),
        (0.001, 0.009, "undecided"),
    ],
)
def test_a_loss_a_gain_and_a_trifle_each_have_their_own_mark(low, high, mark):
    assert outcome_of(KL, gap(low, high)) == mark


def decisions(text):
    """From entries such as `b kl worse`, against the arm `a` unless another is named last."""
    found = []
    for entry in text.split(", "):
        arm, metric, mark, baseline = [*entry.split(), "a"][:4]
        measure = replace(KL, topic="precision") if metric == "kl" else replace(DECODE, topic="speed")
        outcome = {"within": "within margin", "unchecked": "not checked"}.get(mark, mark)
        found.append(Decision(baseline, arm, measure, None, outcome, ""))
    return found


@pytest.mark.parametrize(
    ("found", "arms", "sentence"),
    [
        ("b kl worse, b decode better", ["a"], "favour a."),
        ("b kl within, b decode better, c kl within, c decode within", ["b"], "favour b."),
        ("b kl within, c kl within, d kl worse", ["c"], "favour c, the smallest"),
        ("b kl undecided, b decode better", [], "lean to b, but leave mean KL open"),
        ("b kl within, b decode unchecked", [], "no arm yet"),
        ("b kl within, b decode worse, c kl within", ["a"], "favour a. That leaves out c, whose speed was not"),
        ("b kl within, c kl within, c decode worse b", ["b"], "favour b, the smallest"),
        ("b kl within, c kl undecided", ["b"], "favour b, the smallest"),
        ("same kl within", [], "allow same in place of a"),
        ("b kl undecided", [], "no arm yet"),
        ("b kl differs", [], "nothing says which"),
        ("d kl worse, b kl within, b decode worse d", ["b"], "favour b"),
        ("b decode better, b kl worse b", ["a"], "favour a."),
    ],
)
def test_which_arm_the_margins_favour(found, arms, sentence):
    favoured = pick(decisions(found), {"a": 4, "same": 4, "b": 3, "c": 2, "d": 1})
    assert favoured.arms == arms and sentence in favoured.sentence


def test_arms_with_one_story_share_a_clause():
    assert what_was_found(decisions("b kl worse, b decode better, c kl within, d kl within, e kl undecided")) == (
        "Against a, b is worse in precision but better in speed; c and d are within the margin in precision; e is"
        " undecided."
    )


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    ec, listed = Ec(tmp_path_factory.mktemp("six")), str(ARMS)
    arms = "".join(
        f'arms.{name} = {{ engine = "toy", settings = {{ noise = {noise}, first_s = {noise / 1000} }} }}\n'
        for name, noise in NOISES.items()
    )
    blocks = (TOY_PANEL + TOY_BLOCK_T + TOY_BLOCK_L).replace('["fine", "rough"]', listed)
    measures = ["pa.kl", "pa.top1", "t.decode", "t.ttft", "l.loops"]
    asked = "".join(
        f'[[comparisons]]\nbaseline = "fine"\ncandidate = "{arm}"\nmeasures = {measures}\n' for arm in ARMS[1:]
    )
    ec.result = ec("run", "--protocol", toy_study(ec, arms, blocks.replace("[1, 4]", "[1]"), asked))
    return ec


def test_with_six_arms_it_fits_a_screen_and_opens_every_output(six):
    lines, answer = six.result.out.replace(str(six.run), "results/six").splitlines(), read(six.run / "answer.json")
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert all(arm[:12] in six.result.out for arm in ARMS) and 0 < len(answer["caveats"]) <= 5
    assert answer["caveats"][0].startswith("Precision: Q2_K looks broken")
    assert (six.run / "SUMMARY.md").read_text().splitlines()[2].replace("\\", "") == answer["found"]
    assert answer["found"] in six.result.said and answer["found"] in (six.run / "site/index.html").read_text()


@pytest.mark.thorough
def test_its_reader_meets_no_name_of_the_published_study(six):
    pages = [path.read_text() for pattern in ("*.md", "site/*.html", "site/plots/*") for path in six.run.glob(pattern)]
    commands = six("summarize", "--all"), six("status"), six("run", "--dry-run"), six("verify"), six.result
    for text in [*pages, *(result.out + result.err for result in commands)]:
        assert not re.search(r".{0,40}(panel pa|kl100n|the study|study(.|&#39;)s).{0,40}", text, re.IGNORECASE)


@pytest.mark.thorough
def test_with_all_no_table_is_printed_twice_and_no_caveat(six):
    lines, said = (shown := six("summarize", "--all")).out.splitlines(), shown.said
    titles = [table["title"] for table in read(six.run / "tables/tables.json")["tables"] if table["id"] != "answer"]
    assert [lines.count(title) for title in titles] == [1] * len(titles)
    caveats = [one["text"] for one in read(six.run / "findings.json")["findings"] if one["severity"] == "caveat"]
    assert caveats and [said.count(text) for text in caveats] == [1] * len(caveats)


def answer_with(six, findings):
    return answer_of(records_in(six.run), Audit.of([], findings), Table("", "", []), None, "")


def test_a_caveat_is_kept_only_if_it_bears_on_a_decision_and_is_said_only_of_its_own_arm(six, monkeypatch):
    monkeypatch.setattr("enginecompare.report.answer._LINES", 60)
    findings = [
        Finding("t-probe", Subject.arm("t", "rough"), "notice", "rough lacks seeds."),
        Finding("t-probe", Subject.arm("t", "Q2_K"), "notice", "Q2_K lacks thinking."),
        Finding("t-prefill-share", Subject.arm("t", "rough"), "notice", "Of another measure.", metrics=("aggregate",)),
        Finding("t-client", Subject.arm("t", "exact"), "notice", "Of another arm."),
        Finding("t-cache", Subject.arm("t", "Q2_K"), "objection", "The gravest."),
    ]
    answer = answer_with(six, findings).answer
    assert answer.caveats[0] == "The gravest."
    assert "rough lacks seeds. This check also has a finding on Q2_K." in answer.caveats
    assert not any("Of another" in text for text in answer.caveats)


def test_very_many_caveats_leave_it_on_one_screen_and_none_is_cut_off(six):
    text = "A long sentence" + " goes on" * 30 + "."
    usual = answer_with(six, []).answer
    findings = [Finding(f"odd-{number}", Subject.arm("t", "Q2_K"), "objection", text) for number in range(9)]
    screen = answer_with(six, findings)
    shown = screen.answer.caveats
    assert len(screen.plain_lines()) <= 37 and set(shown) == {text}
    assert len(shown) + screen.answer.more_caveats == 9 + len(usual.caveats) + usual.more_caveats


@pytest.fixture
def quickstart():
    return records_in(QUICKSTART_RUN)


def speed_marks(records):
    return {one.candidate: one.outcome for one in records.decisions if one.measure.name == "t.decode"}


def test_a_fetched_build_without_vector_instructions_gives_no_conclusion_on_speed(quickstart):
    assert speed_marks(quickstart) == {"llama-Q8_0": "not checked", "ollama-Q4_0": "undecided"}


def test_a_loss_that_was_not_declared_still_counts_if_the_gate_would_fail_on_it(quickstart):
    quickstart.measures["t.ttft"] = replace(quickstart.measures["t.ttft"], compare=lambda *_: gap(1, 2))
    summary = Summary.of(quickstart)
    marks = [(one.candidate, one.measure, one.mark) for one in summary.screen.answer.marks]
    assert ("ollama-Q4_0", "t.ttft", "worse") in marks
    assert marks == [(one.candidate, one.measure.name, one.outcome) for one in summary.audit.decisions]


def test_so_does_a_distance_from_a_teacher_that_may_be_wrong(quickstart):
    regret = quickstart.measures["gen.regret"]
    quickstart.measures[regret.name] = replace(regret.as_distance(), compare=lambda *_: gap(1, 2))
    assert "differs" in [one.outcome for one in quickstart.decisions if one.measure.name == regret.name]


def test_a_void_figure_stands_neither_in_the_answer_nor_in_the_headline(quickstart):
    quickstart.objections.append(Finding("odd", Subject.arm("gen", "ollama-Q8_0"), "objection", "Odd.", voids=True))
    summary = Summary.of(quickstart)
    assert [cell.text for cell in summary.screen.table.rows[0][1:3]] == ["baseline", "baseline\n35.4 tokens/s a stream"]
    assert [[cell.text for cell in row[:4]] for row in summary.headline.rows[:2]] == [
        ["ollama-Q8_0", "not checked", "35.4", "0.509"],
        ["llama-Q8_0", "0.00317", "not checked", "not checked"],
    ]


def test_a_long_fact_ends_at_a_whole_clause():
    changes = Summary.of(records_in(README_RUN)).screen.answer.measured["Changes"]
    assert changes.endswith("In llama-Q8_0, the engine: llama-server for ollama. Not all is shown here.")


def test_a_table_of_placeholders_says_nothing():
    rows = {
        "empty": [],
        "placeholders": [["a", NOT_AVAILABLE]],
        "figure": [[count(1), NOT_AVAILABLE]],
        "words": [["a"]],
    }
    tables = {name: Table(name, "", ["A", "B"]) for name in rows}
    for name, table in tables.items():
        for row in rows[name]:
            table.add(*row)
    assert [name for name, table in tables.items() if table.says_nothing] == ["empty", "placeholders"]


def test_a_warning_is_given_once_for_its_cause(capsys):
    for arm in "ab":
        warn(f"Arm {arm} has no sandbox.", cause="the lack that this test made up")
    assert capsys.readouterr().err == "Warning: Arm a has no sandbox.\n"
