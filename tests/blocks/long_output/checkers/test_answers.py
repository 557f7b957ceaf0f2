"""Short answers and tool calls."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import needs_shared, recorded_exchange

from enginecompare.base.chats import ToolFunction
from enginecompare.blocks.long_output.checkers.judge import Judge
from enginecompare.client.reply import Reply, assembled
from enginecompare.prompts.answers.maths import as_number
from enginecompare.prompts.grading import Checker

TREES = {"A": "ash", "B": "birch", "C": "silver fir"}
YES_NO = {"yes": "yes", "no": "no"}


def status(reply, made=(), **checker):
    return Judge(lambda _: {}, None).judge(Checker(**checker), reply, "", made).status


@pytest.mark.parametrize(
    "kind, answer, reply, expected",
    [
        ("exact", "Paris", " **paris**.\n", "correct"),
        ("exact", "Paris", "It is Paris.", "wrong"),
        ("exact", ".5", "5", "wrong"),
        ("exact", ".5", "**.5**.", "correct"),
        ("contains", ".5", "It is 5.", "wrong"),
        ("contains", ".5", "It is .5.", "correct"),
        ("contains", "5", "It is .5.", "wrong"),
        ("number", "0.5", ".5", "correct"),
        ("number", "5", "About .5 of it.", "wrong"),
        ("contains", ".5", "It is 1.5.", "wrong"),
        ("contains", "Paris", "The capital is PARIS, of course.", "correct"),
        ("contains", "art", "Let us start.", "wrong"),
        ("contains", "2 m", "It is 1.2 m long.", "wrong"),
        ("contains", "12345", "It is 123456.", "wrong"),
        ("contains", "O\u2019Neill", "Eugene O'Neill", "correct"),
        ("contains", "北京", "首都是北京市", "correct"),
        ("contains", "C++", "Use C++.", "correct"),
        ("contains", "Paris", "  ", "no_answer"),
        ("pattern", r"^\d{4}-\d\d$", "2026-12\n", "correct"),
        ("pattern", r"^\d{4}-\d\d$", "In 2026-12", "wrong"),
        ("number", "28", "6 x 8 = 48, and 48-20 leaves 28.", "correct"),
        ("number", "28", "The answer is 28, since 6 trays hold 48.", "correct"),
        ("number", "28", "Answer: 48 - 20 = 28 rolls from 6 trays", "correct"),
        ("number", "8", "The answer to this question is: 8.\n\nEach has 2-3 segments.", "correct"),
        ("number", "8", "**8**\nThat is 4 on each side.", "correct"),
        ("number", "28", "It was 28, and now it is 280.", "wrong"),
        ("number", "1,500", "They hold $\\boxed{1{,}500}$ litres in 3 tanks.", "correct"),
        ("number", "24", "It costs $24.00.", "correct"),
        ("number", "-3", "It falls to \u22123 degrees.", "correct"),
        ("number", "3", "It falls to -3.", "wrong"),
        ("number", "0,5", "That is \\frac{1}{2}.", "correct"),
        ("number", "1.6E-19", "It is 1.6 \\times 10^{-19}", "correct"),
        ("number", "1.6e-19", "It is 3.2 x 10^-19", "wrong"),
        ("number", "2", "It is H2O.", "no_answer"),
        ("math", "1.6 \\times 10^{-19}", "\\boxed{3.2 \\times 10^{-19}}", "wrong"),
        ("math", "1.6 \\times 10^{-19}", "\\boxed{16 \\cdot 10^{-20}}", "correct"),
        ("math", "\\frac{\\pi}{10^{9}}", "\\boxed{\\frac{2\\pi}{10^{9}}}", "wrong"),
        ("math", "5 \\text{ cm}", "\\boxed{5 \\text{ km}}", "wrong"),
        ("math", "5 \\text{ cm}", "\\boxed{5 \\text{ centimeters}}", "correct"),
    ],
)
@pytest.mark.thorough
def test_a_short_answer(kind, answer, reply, expected):
    assert status(reply, kind=kind, answer=answer) == expected


@pytest.mark.parametrize(
    "choices, answer, reply, expected",
    [
        (TREES, "B", "B", "correct"),
        (TREES, "B", "**(B)** birch, not ash", "correct"),
        (TREES, "B", "A tree with white bark is a birch.", "correct"),
        (TREES, "A", "A tree with white bark is a birch.", "wrong"),
        (TREES, "C", "Not ash. The answer is C because firs have needles.", "correct"),
        (TREES, "C", "I pick option C. It has needles.", "correct"),
        (TREES, "C", "Either ash or birch.", "no_answer"),
        (YES_NO, "no", "No, though many say yes.", "correct"),
        (YES_NO, "no", "Nobody knows.", "no_answer"),
    ],
)
def test_a_choice(choices, answer, reply, expected):
    assert status(reply, kind="choice", answer=answer, choices=choices) == expected


METALS = {"A": "iron", "B": "zinc", "C": "tin", "D": "lead"}


@pytest.mark.parametrize(
    "reply, meant",
    [
        ("A) Iron rusts.\nB) Zinc is cheap.\nC) Tin is soft.\nD) Lead is heavy.\nThe correct option is C.", "C"),
        ("Answer: A metal that coats steel is zinc, so B.", "B"),
        ("A) iron: no. B) zinc: yes. C) tin: no. Therefore, **B**.", "B"),
        ("A. Wait, that rusts. Actually, it's B.", "B"),
        ("The answer is A. No: on reflection the answer is (D).", "D"),
        ("Option A is wrong, and C is correct.", "C"),
        ("A is incorrect. B is the best answer.", "B"),
        ("I would go with option c.", "C"),
        ("B. Zinc, since iron rusts.", "B"),
        ("B\n\nA is wrong, because it rusts.", "B"),
        ("The answer is not A but B.", None),
        ("The answer is B, not A.", "B"),
        ("Answer: zinc", "B"),
        ("Final answer: $\\boxed{\\text{D}}$", "D"),
        ("**Answer:**\n\nC) tin", "C"),
        ("So a coat of zinc protects it.", "B"),
        ("It is not zinc.", None),
        ("The answer is A or B.", None),
        ("Either B or C.", None),
        ("A) Iron rusts. B) Zinc doesn't rust.", None),
        ("A) iron\nB) zinc\nC) tin\nD) lead", None),
        ("If A is correct, steel would rust. Hence B.", "B"),
        ("The incorrect option is A. The right one is D.", "D"),
        ("A and B are both right.", None),
    ],
)
def test_an_awkward_reply_gets_the_right_grade_or_none(reply, meant):
    found = [label for label in METALS if status(reply, kind="choice", answer=label, choices=METALS) == "correct"]
    assert found == [meant] * bool(meant)


@pytest.mark.parametrize(
    "answer, reply, expected",
    [
        ("A", "It is a metal, so the answer is C.", "wrong"),
        ("B", "A) iron\nB) zinc\nC) tin\nThe answer is C.", "wrong"),
        ("(B)", "Not (B), but surely tin.", "wrong"),
        ("I", "I think that it is J.", "wrong"),
        ("s", "It's a t.", "wrong"),
        ("B", "A is wrong. The answer is B.", "correct"),
        ("A", "a", "correct"),
        ("K", "The symbol of potassium is K.", "correct"),
        ("e", 'The commonest letter is "e".', "correct"),
    ],
)
def test_an_answer_of_one_letter_is_not_found_in_passing(answer, reply, expected):
    assert status(reply, kind="contains", answer=answer) == expected


def test_any_of_several_answers_in_maths_will_do():
    assert status(r"\boxed{\tau}", kind="math", answer=r"2\pi", also=[r"\tau"]) == "correct"


def test_several_choices_may_be_right():
    assert [status(one, kind="choice", answer="B", also=["C"], choices=METALS) for one in "ABC"] == [
        "wrong",
        *["correct"] * 2,
    ]


@given(st.integers(-(10**12), 10**12), st.integers(0, 3))
def test_a_number_is_read_however_it_is_written(whole, places):
    value = Fraction(whole, 10**places)
    assert {as_number(f"{whole / 10**places:{comma}.{places}f}") for comma in ("", ",")} == {value}
    assert as_number(f"{whole}e-{places}") == value


@pytest.mark.parametrize(
    "opening, closing",
    [
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("analysis", "assistantfinal"),
    ],
)
def test_reasoning_is_not_graded_whatever_marks_it(opening, closing):
    assert status(f"{opening}Maybe Paris.{closing}Lyon", kind="contains", answer="Paris") == "wrong"
    assert status(f"{opening}Say [1].{closing}[{{}}]<|return|>", kind="json", n=1, json_schema={}) == "valid"
    if opening != "analysis":
        assert status(f"{opening}Maybe \\boxed{{4}}", kind="math", answer="4") == "no_answer"


def call(name="weather", **arguments):
    return ToolFunction(name=name, arguments=json.dumps(arguments))


PROPERTIES = {"city": {"type": "string"}, "days": {"type": "number", "default": 1}, "wind": {}}
SCHEMAS = {"weather": {"type": "object", "properties": PROPERTIES, "required": ["city"]}, "clock": {}}
LIMA, OSLO = call(city="Lima"), call(city="Oslo")


@pytest.mark.parametrize(
    "wanted, made, expected",
    [
        ([LIMA], [call(days=1.0, city="Lima")], "correct"),
        ([LIMA, OSLO], [OSLO, LIMA], "correct"),
        ([call("clock")], [ToolFunction(name="clock", arguments="")], "correct"),
        ([], [], "correct"),
        ([], [LIMA], "unwanted_call"),
        ([LIMA], [], "no_call"),
        ([LIMA], [call("clock")], "wrong_function"),
        ([LIMA], [LIMA, LIMA], "wrong_function"),
        ([LIMA], [ToolFunction(name="weather", arguments='{"city": "Lima"')], "broken_arguments"),
        ([LIMA], [call(city="Lima", days="1")], "invalid_arguments"),
        ([LIMA], [OSLO], "wrong_arguments"),
        ([call(city="Lima", wind=True)], [call(city="Lima", wind=1)], "wrong_arguments"),
    ],
)
def test_tool_calls(wanted, made, expected):
    assert status("", made, kind="tools", calls=wanted, schemas=SCHEMAS) == expected


@given(st.randoms(use_true_random=False), st.booleans())
def test_interleaved_pieces_are_put_together_by_index(generator, repeats_name):
    queues = [
        [{"index": index, "id": f"c{index}", "function": {"name": "weather"}}]
        + [
            {"index": index, "function": {"arguments": part, "name": "weather" * repeats_name}}
            for part in one.arguments
        ]
        for index, one in enumerate((LIMA, OSLO))
    ]
    pieces = [queues[0].pop(0)]
    while any(queues):
        pieces.append(generator.choice([queue for queue in queues if queue]).pop(0))
    assert assembled(pieces) == [LIMA, OSLO]


def test_whole_calls_that_share_an_index_stay_apart():
    pieces = [
        {"index": 0, "id": city, "function": {"name": "weather", "arguments": {"city": city}}}
        for city in ("Lima", "Oslo")
    ]
    assert assembled(pieces) == [LIMA, OSLO]


@needs_shared
@pytest.mark.parametrize("server", ["llama-server", "ollama"])
def test_the_streamed_calls_of_real_servers(server):
    reply = Reply()
    for line in recorded_exchange(f"{server}-tool-call-stream")[1].splitlines():
        if line.startswith("data: "):
            reply.take(line[6:].encode(), 0)
    assert [(one.name, json.loads(one.arguments)) for one in reply.tool_calls] == [("get_weather", {"city": "Paris"})]
