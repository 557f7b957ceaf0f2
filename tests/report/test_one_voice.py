"""The answer, the gate, the card, the plots and the JSON say the same, also of an amendment."""

import hashlib
import re
import time

import pytest
from scripted_server import ScriptedServer
from support import TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, edit, prepared, read, toy_study
from tokenizers import Tokenizer
from verify_support import change_json, repaired

from enginecompare.workflow.verify import verify_run

pytestmark = pytest.mark.thorough

ASKED = "".join(
    f'[[comparisons]]\nbaseline = "exact"\ncandidate = "{arm}"\nmeasures = ["pa.kl"]\n' for arm in ("fine", "rough")
)
MARGINS = "[margins]\nkl = 0.005\ntop1 = 0.5\n"


@pytest.fixture
def protocol(ec):
    protocol = toy_study(ec, TOY_PANEL, ASKED, MARGINS, documents=8)
    ec("run", "--protocol", protocol)
    return protocol


def test_every_view_of_a_decision_has_its_word(ec, protocol):
    due = {"fine": "within margin", "rough": "worse"}
    plot = (ec.run / "site/plots/difference-pa-kl.svg").read_text()
    views = {
        "answer": {one["candidate"]: one["mark"] for one in read(ec.run / "answer.json")["marks"]},
        "findings": {one["candidate"]: one["verdict"] for one in read(ec.run / "findings.json")["verdicts"]},
        "gate": {
            one["candidate"]: one["verdict"]
            for one in ec("gate", "--json", "--measures", "kl", status=1).json["checks"]
        },
        "card": dict(
            re.findall(r"^\| (fine|rough) \|.*\| ([a-z ]+) \|$", (ec.run / "CARD.md").read_text(), re.MULTILINE)
        ),
        "plot": dict(re.findall(r">(fine|rough) against exact: \S+, ([a-z ]+)<", plot)),
    }
    assert views == dict.fromkeys(views, due)
    assert read(ec.run / "answer.json")["found"].replace("no arm", "no file") in (ec.run / "CARD.md").read_text()


def test_a_margin_that_is_loosened_after_the_results_is_part_of_every_answer(ec, protocol):
    edit(protocol, "kl = 0.005", "kl = 0.6")
    ec("freeze", protocol, "--amend", "A wider margin")
    result = ec("run")
    assert "fine and rough are within the margin" in result.said
    verified = ec("verify", "--strict", status=4)
    pages = [(ec.run / name).read_text() for name in ("CARD.md", "SUMMARY.md", "site/index.html", "site/card.html")]
    for text in (result.said, verified.said, ec("gate").said, *pages):
        assert "margins.kl went from 0.005 to 0.6" in text
        assert "As first declared, the answer would be: Against exact, fine is within the margin" in text
        assert "rough is worse in precision" in text

    (ec.run / "amended.json").unlink()
    ec("summarize")
    assert "does not record what was changed" in ec("verify", "--strict", status=4).said
    ec("run", "--redo", "all")
    assert "amended" not in ec("verify", "--strict").said.partition("The answer")[2]


def test_a_comparison_that_is_dropped_after_the_results_is_still_answered(ec, protocol):
    edit(protocol, 'candidate = "rough"', 'candidate = "fine"')
    ec("freeze", protocol, "--amend", "Fewer questions")
    assert re.search("the comparisons changed. As first declared.*rough is worse", ec("run").said)


@pytest.mark.parametrize("is_undone", [False, True])
def test_an_amendment_before_anything_is_measured_is_not(ec, is_undone):
    protocol = prepared(ec, TOY_PANEL, ASKED, MARGINS)
    edit(protocol, "kl = 0.005", "kl = 0.6")
    ec("freeze", protocol, "--amend", "A wider margin")
    if is_undone:
        edit(protocol, "kl = 0.6", "kl = 0.005")
        ec("freeze", protocol, "--amend", "As it was")
    assert "amended" not in ec("run").out
    ec("verify", "--strict")


def test_an_added_arm_is_told_and_enters_the_title_and_is_no_reservation(ec):
    protocol = toy_study(ec, TOY_BLOCK_L)
    edit(protocol, 'title = "A toy study"', 'title = "Toys: fine, rough"')
    ec("run", "--protocol", protocol)
    with ScriptedServer() as server:
        result = ec("add-arm", f"late={server.url}")
    assert "Toys: fine, rough, late" in result.out and "Since then, it gained late." in result.said
    ec("verify", "--strict")


def test_summarising_again_keeps_the_digest_of_the_evidence_and_a_changed_record_does_not(ec, protocol):
    first = verify_run(ec.run)
    (ec.run / "SUMMARY.md").unlink()
    ec("summarize")
    assert verify_run(ec.run, expect=first.evidence_digest).ok
    lines = (ec.run / "SHA256SUMS").read_text().splitlines(keepends=True)
    record = read(ec.run / "RUN.json")
    kept = [line for line in lines if re.match(r"\w+  (protocol/|prompts/|sources/|q/|unable.json)", line)]
    by_hand = "".join([*kept, f"{record['uid']}\n{record['hardware']}\n"])
    assert first.evidence_digest == hashlib.sha256(by_hand.encode()).hexdigest()
    change_json(ec.run / "RUN.json", "hardware", lambda _: "8 x H100")
    assert repaired(ec.run).evidence_digest != first.evidence_digest


def test_a_server_that_cuts_the_prompt_is_not_better_for_it(ec):
    def reading(share, first_s):
        def script(call):
            tokens = len(tokenizer.encode(f"<u>{call.message}<a>").ids)
            call.at(first_s)
            for _ in range(4):
                call.delta(content=" ash")
                time.sleep(0.002)
            call.finish_reply("length", prompt_tokens=int(share * tokens), completion_tokens=4)

        return script

    with ScriptedServer(reading(1, 0.1)) as whole, ScriptedServer(reading(0.25, 0.005)) as cutting:
        urls = {"whole": whole.url, "cut": cutting.url}
        arms = "".join(f'arms.{name} = {{ engine = "url", url = "{url}" }}\n' for name, url in urls.items())
        grid = TOY_BLOCK_T.replace('"fine", "rough"', '"whole", "cut"').replace("replicates = 2", "rounds.cap = 6")
        asked = '[[comparisons]]\nbaseline = "whole"\ncandidate = "cut"\nmeasures = ["t.ttft"]'
        protocol = toy_study(ec, arms, grid.replace("max_tokens = 8", "max_tokens = 4"), asked)
        tokenizer = Tokenizer.from_file(str(protocol.with_name("tokenizer") / "tokenizer.json"))
        result = ec("run", "--protocol", protocol, "--json").json
    [verdict] = result["verdicts"]
    assert verdict["verdict"] == "not checked" and verdict["figures"]["high"] < 1
    assert result["answer"]["favoured"] == [] and "seems to cut long prompts" in " ".join(result["answer"]["caveats"])
    ec("gate", "--measures", "t.ttft", status=4)
