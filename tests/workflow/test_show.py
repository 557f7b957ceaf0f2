"""`ec show`."""

import json
import shutil

import numpy as np
import pytest
from browser_support import measured_in_chromium
from generated_support import generated_study
from support import Ec, needs_program, read, toy_text
from toy_model import ToyChat, logits_after, toy_tokenizer

pytestmark = pytest.mark.thorough

HOSTILE = "<script>alert(1)</script><img src=x> [bold red]{{ 7*7 }}\x1b[2J"
QUESTIONS = {"flip": "ash", "flop": "elm", "loop": "fir", "fail": "oak", f"nobody {HOSTILE}": "yew", "fine": "pine"}
MORE = """
[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ["noisy"]
documents = ["text"]
lengths = [200]

[arms.noisy]
engine = "toy"

[sources.text]
kind = "local"
path = "text.txt"

[documents.text]
source = "text"

[tasks.qa]
file = "qa.json"
check = "auto"

[block_l]
arms = ["good", "bad"]
contents.qa = { tasks = ["qa"] }
stages.answers = { cap = 200, gates = [] }
"""


def arm(chat, replies):
    def script(call):
        if call.message not in QUESTIONS:
            chat(call)
        elif (text := replies.get(call.message, QUESTIONS[call.message])) is None:
            call.answer(400, {"error": "this prompt displeases me"})
        else:
            call.delta(content=text)
            call.finish_reply("length" if len(text) > 300 else "stop")

    return script


@pytest.fixture(scope="module")
def ec(tmp_path_factory):
    ec, nobody = Ec(tmp_path_factory.mktemp("show")), f"nobody {HOSTILE}"
    good = arm(ToyChat(), {"flop": "no idea", nobody: HOSTILE})
    bad = arm(ToyChat(0.8), {"flip": HOSTILE, "loop": "round and " * 50, "fail": None, nobody: "no"})
    with generated_study(ec, f"prompts = 8\nmax_tokens = 24\n{MORE}", good=good, bad=bad):
        records = [{"question": question, "answer": answer} for question, answer in QUESTIONS.items()]
        (ec.folder / "study/qa.json").write_text(json.dumps(records))
        (ec.folder / "study/text.txt").write_text(f"{HOSTILE} {toy_text(1)}")
        ec("run", "--protocol", "study", status=1)
    return ec


def test_it_sets_replies_side_by_side_and_leaves_the_run_alone(ec):
    before = {path: path.read_bytes() for path in ec.run.rglob("*") if path.is_file()}
    shown = ec("show", "--json").json
    assert {path: path.read_bytes() for path in ec.run.rglob("*") if path.is_file()} == before
    assert shown["totals"] == {"flipped": 4, "looped": 1, "failed": 1, "wrong": 1}
    cases = {(case["kind"], case["prompt"]): case for case in shown["cases"]}
    assert cases["flipped", "flop"]["title"] == "L-qa-p1: wrong to right, from good to bad"
    flip = cases["flipped", "flip"]
    assert (flip["wanted"], [(one["arm"], one["outcome"], one["text"]) for one in flip["replies"]]) == (
        "ash",
        [("good", "correct", "ash"), ("bad", "wrong", HOSTILE)],
    )
    assert cases["looped", "loop"]["replies"][1]["outcome"].startswith("looped: from token")
    assert "this prompt displeases me" in cases["failed", "fail"]["replies"][1]["text"]


def test_the_worst_tokens_are_the_worst_and_name_what_was_expected(ec):
    passages = ec("show", "--only", "tokens", "--limit", 1, "--json").json["passages"]
    [by_kl, by_regret] = passages
    assert [(one["arm"], one["measure"]) for one in passages] == [("noisy", "KL"), ("bad", "regret")]
    worst = max(by_kl["tokens"], key=lambda token: token["value"] or 0)
    assert worst["value"] == max(np.load(path)["kl"].max() for path in (ec.data / "scores").glob("*.npz"))

    prompt, *reply = by_regret["tokens"]
    place = max(range(len(reply)), key=lambda index: reply[index]["value"])
    tokens = toy_tokenizer().encode(f"<s>Be kind.<u>{prompt['text'].strip()}<a>").ids
    tokens += [toy_tokenizer().encode(token["text"]).ids[0] for token in reply]
    row = logits_after(tokens[: len(tokens) - len(reply) + place])
    assert reply[place]["teachers"] == toy_tokenizer().decode([int(row.argmax())]) != reply[place]["arms"]
    assert reply[place]["value"] == pytest.approx(row.max() - row[tokens[place - len(reply)]], abs=1e-4)
    scores = [one["known"] for one in read(ec.run / "gen/scores.json")["results"]]
    assert all(one["blunder_regret"] <= reply[place]["value"] * one["blunders"] + 1e-9 for one in scores)


def test_model_text_stays_text_in_the_terminal_and_the_page(ec):
    out = ec("show").out
    assert "[bold red]{{ 7*7 }}\ufffd[2J" in out and "\x1b" not in out
    assert "Answers that flipped: 4" in out and "The teacher expected" in out
    page = (ec.data / "show.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "<img" not in page


def test_flags_choose_and_the_page_stays_out_of_the_run(ec):
    assert ec("show", "--arm", "GOOD", "--only", "looped,failed,tokens").out.startswith("There is nothing")
    assert "Answers that flipped: 1 of 4" in ec("show", "--only", "flipped", "--limit", 1, "--out", "page.html").out
    assert (ec.folder / "page.html").read_text().count("<article>") == 4
    assert "inside the run" in ec("show", "--out", ec.run / "site/more.html", status=2).err
    assert "stay on the machine that measured it" in ec("show", "--data-dir", "elsewhere", status=2).err


def test_what_was_pruned_is_said_and_the_rest_is_shown(ec):
    shutil.copytree(ec.folder / "data", ec.folder / "pruned", ignore=shutil.ignore_patterns("replies"))
    result = ec("show", "--data-dir", "pruned")
    assert "Block L's replies cannot be shown" in result.err and "The worst tokens by regret" in result.out


@needs_program("chromium", "chromium")
def test_in_a_browser_the_page_fits_a_phone_is_shaded_and_runs_nothing(ec, tmp_path):
    ec("show")
    [found] = measured_in_chromium({"show": ec.data / "show.html"}, tmp_path, 375).values()
    assert (found["heading"], found["overflow"]) == ("What changed", 0)
    assert "<script>alert(1)</script><img src=x>" in found["text"] and not {"script", "img"} & set(found["elements"])
    assert len(set(found["shades"])) >= 4
