"""Format 2 has the defaults of `ec init`, and format 1 keeps its own."""

import jsonschema
import pytest
from support import edit, toy_study

from enginecompare.protocol.bundle import CORRECTED, load_bundle
from enginecompare.protocol.model import editor_schema
from enginecompare.protocol.toml_file import parse_toml

BY_HAND = """
[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ["fine"]
documents = ["texts"]
lengths = [48]

[block_t]
arms = ["fine", "rough"]
levels = [1]
max_tokens = 8
contents.prose = { tasks = ["short"] }

[block_l]
arms = ["fine", "rough"]
contents.quiz = { tasks = ["quiz"] }
stages.L1 = { cap = 64 }

[tasks.quiz]
file = "quiz.jsonl"
check = "exact"
"""
SPEED = '[[comparisons]]\nbaseline = "fine"\ncandidate = "rough"\nmeasures = ["t.decode", "t.ttft"]\n'


def typed(ec, version, *more):
    protocol = toy_study(ec, BY_HAND, *more)
    protocol.with_name("quiz.jsonl").write_text('{"prompt": "Two and two?", "answer": "4"}\n')
    edit(protocol, "format = 1", f"format = {version}")
    return protocol


def chosen(folder):
    protocol = load_bundle(folder).protocol
    grid, stages = protocol.block_t, protocol.block_l
    gates = stages.stages["L1"].gates
    return (
        bool(grid.rounds),
        bool(grid.warmup),
        not protocol.panels["pa"].resample,
        stages.greedy,
        "errors" not in gates,
    )


@pytest.mark.parametrize("version", [1, 2])
def test_only_format_2_has_rounds_a_warm_up_students_interval_and_greedy_answers(ec, version):
    assert chosen(typed(ec, version).parent) == (version == 2,) * 5


@pytest.mark.parametrize("key", ["rounds = false", "replicates = 2", "drift = {}"])
def test_rounds_give_way_to_what_is_asked(ec, key):
    protocol = typed(ec, 2)
    edit(protocol, "levels = [1]", f"levels = [1]\n{key}")
    assert load_bundle(protocol.parent).protocol.block_t.rounds is None
    jsonschema.validate(parse_toml(protocol.read_bytes(), "it"), editor_schema())


def extending(ec, version):
    (folder := ec.folder / "extension").mkdir()
    (folder / "protocol.toml").write_text(f'format = {version}\nextends = "../study"\n')
    return folder


def test_what_format_2_inherits_from_format_1_keeps_its_meaning(ec):
    typed(ec, 1)
    assert chosen(extending(ec, 2)) == (False,) * 5


def test_format_1_cannot_extend_format_2(ec):
    typed(ec, 2)
    assert "needs format = 2" in ec("run", "--protocol", extending(ec, 1), status=2).err


@pytest.mark.thorough
def test_without_rounds_or_a_drift_repeat_not_even_a_large_gap_in_speed_is_decided(ec):
    protocol = typed(ec, 1, SPEED)
    edit(protocol, "gap_s = 0.002", "gap_s = 0.02")
    decode, first_token = ec("run", "--protocol", protocol, "--json").json["verdicts"]
    assert decode["figures"]["estimate"] < 0.5 and "no rounds and no drift repeat" in decode["reason"]
    assert (decode["verdict"], first_token["verdict"]) == ("undecided", "undecided")


@pytest.mark.parametrize("name", CORRECTED)
def test_a_new_run_of_a_superseded_protocol_is_refused_with_its_successor(ec, name):
    assert f"Use --protocol {name}-r2" in ec("run", "--protocol", name, status=2).err and not ec.run.exists()


def test_with_no_protocol_it_is_the_quickstart(ec):
    assert ec("run", "--dry-run").out == ec("run", "--protocol", "quickstart-r2", "--dry-run").out
