import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from checker_support import judging
from hypothesis import given
from hypothesis import strategies as st

from enginecompare.base.chats import split_reasoning
from enginecompare.blocks.long_output.checkers.code import as_reply, extract_files
from enginecompare.blocks.long_output.checkers.judge import check_math
from enginecompare.blocks.long_output.known_answers import builtin_material, checks
from enginecompare.prompts.answers.maths import MathsProcess, last_boxed

judge = judging(builtin_material, None)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=14).map("".join)


def array(reply, schema, n=1):
    return judge({"kind": "json", "n": n, "schema": schema}, reply)


@pytest.mark.thorough
def test_the_known_answers_hold():
    failures = {check.name: check.failure() for check in checks()}
    assert len(failures) >= 16 and failures == dict.fromkeys(failures)


@pytest.mark.parametrize(
    ("gold", "answer", "equal"),
    [
        ("0.0000001", "0.0000002", False),
        (r"\frac{1}{3}", "0.333333", False),
        ("25", "0.25", False),
        ("2", "2t", False),
        ("52_8", "52_9", False),
        ("52_8", "52_{8}", True),
        (r"9\pi", r"9\pi \text{ cm}^2", True),
        ("5", "4 or 5", False),
        ("5", r"4 \text{ or } 5", False),
        ("5", "not 5", False),
        ("5", "", False),
        ("12", "1 2", False),
        (r"\frac{11}{2}", "1 1/2", False),
        ("[1,2)", "(1,2)", False),
        (r"\text{east}", r"\text{seat}", False),
        (r"\pi", "3.14", False),
        ("2", r"\frac{1}{0}", False),
        ("10,\\!080", "10080", True),
        (r"2\sqrt{2}", r"\sqrt8", True),
        ("x^2+2x+1", "(x+1)^2", True),
        ("1,-2", "-2, 1", True),
        (r"\text{Evelyn}", "Evelyn", True),
        (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{pmatrix}0.5\\3\end{pmatrix}", True),
    ],
)
def test_answers(gold, answer, equal):
    assert check_math(f"So \\boxed{{{answer}}}.", gold)["correct"] is equal


@pytest.mark.thorough
def test_a_tower_of_powers_is_given_up_on_any_thread_and_the_next_answer_is_judged():
    process = MathsProcess(cpu_seconds=2)
    with ThreadPoolExecutor(1) as pool:
        tower, plain = pool.map(lambda reply: check_math(reply, "2", process), [r"\boxed{9^{9^{9^9}}}", r"\boxed{1+1}"])
    assert (tower["status"], tower["gave_up"], plain["status"]) == ("wrong", True, "correct")


def test_reasoning_is_reported_and_never_scored():
    result = judge({"kind": "math", "answer": "2"}, r"<think>It is \boxed{2}", r"\fbox{2}")
    assert (result["status"], result["passed"], result["reasoning_boxed"]) == ("no_answer", False, "2")


@pytest.mark.parametrize(
    ("text", "boxed"), [(r"$\boxed 12$", "12"), (r"\boxed {1}", "1"), (r"\boxed{1} \boxed{2", None), (r"\boxed", None)]
)
def test_boxes(text, boxed):
    assert last_boxed(text) == boxed


@given(
    st.text(), st.recursive(st.text("ab1 "), lambda inner: st.tuples(inner, inner).map(lambda p: f"{p[0]}{{{p[1]}}}"))
)
@pytest.mark.thorough
def test_the_last_box_comes_back_whole(before, answer):
    assert last_boxed(f"{before}\\boxed{{{answer}}} }}") == answer


@given(made_of("<think>", "</think>", "a", " "))
def test_the_final_text_is_an_ending_without_reasoning(content):
    _, text = split_reasoning(content)
    assert content.endswith(text) and "</think>" not in text and not text.lstrip().startswith("<think>")


def test_prose_has_no_pass_mark():
    result = judge({"kind": "prose", "required_words": None}, "x</think>one two")
    assert (result["passed"], result["words"], result["ratio"], result["content_had_think_close"]) == (
        None,
        2,
        None,
        True,
    )


@pytest.mark.parametrize(
    "reply", ["[NaN]", "[" * 100_000 + "]" * 100_000, "", "```\n[1]\n```\n```\n[1]\n```"], ids=range(4)
)
def test_what_is_not_json(reply):
    result = array(reply, {})
    assert (result["status"], result["n_found"], result["records_valid"]) == ("parse_error", None, 0)


def test_id_and_sku_rules_need_those_fields():
    assert array('["a", "a"]', {"type": "string"}, 2)["passed"] is True
    assert array('[{"id": true}]', {"properties": {"id": {}}})["ids_ok"] is False


def test_a_remote_reference_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert array("[1]", {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s"})["status"] == "unchecked"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_broken_schema_is_not_the_replys_fault():
    assert array("[1]", {"type": "whole"})["passed"] is None


@given(made_of("[", "]", ",", "1e999", "9" * 5000, '"\ud800"', '{"id":', "}", "```", "\n", "null").map("[{}]".format))
def test_any_array_gets_a_short_verdict(reply):
    result = array(reply, {"multipleOf": 0.1, "maxLength": 0, "properties": {"id": {}, "sku": {}}})
    assert result["passed"] in (True, False) and len(json.dumps(result, ensure_ascii=False).encode()) < 600


@given(
    st.dictionaries(st.sampled_from(["p/a.py", "p/b/c.py"]), made_of("x = 1\n", "\n", "# FILE: p/z.py\n", "'```'\n")),
    st.sampled_from(["### FILE: {}", "FILE: {}\n", "  **FILE: `{}`**", "###### **FILE: {}**"]),
)
def test_files_come_back_whole(files, header):
    assert extract_files(as_reply(files, header), "p").kept == files


@given(made_of("p", "p/", "/", "..", ".", "a", ".py", "\\", "\0", "tests/").map("p{}.py".format))
def test_a_kept_path_stays_in_the_package(path):
    files = extract_files(as_reply({path: ""}), "p")
    assert len(files.kept) + len(files.ignored) == 1
    assert all(name.startswith("p/") and not {"", ".", ".."} & set(name.split("/")) for name in files.kept)


def test_repeated_and_unfinished_files():
    files = extract_files(as_reply({"p/a.py": "1\n"}) + as_reply({"p/a.py": "2\n"}) + "FILE: p/b.py\n```\n3", "p")
    assert (files.kept, files.ignored) == ({"p/a.py": "2\n"}, [("p/b.py", "no complete fenced block")])


def test_a_bare_block_counts_only_for_a_project_of_one_file():
    reply = "Here:\n```python\n1\n```\nUse it so:\n```\n2\n```"
    assert (extract_files(reply, "p").kept, extract_files(reply, "p", "p/a.py").kept) == ({}, {"p/a.py": "1\n"})
