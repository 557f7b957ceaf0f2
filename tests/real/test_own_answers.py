"""Graded answers, tool calls and recall on real engines. The questions in tests/data are model-written."""

import json

import platformdirs
import pytest
from real_support import GRANITE, SMOL
from support import ROOT, Ec, edit, needs_cpu_extra, needs_program, read

pytestmark = [needs_cpu_extra, needs_program("llama-server", "conda-forge's llama.cpp")]


@pytest.fixture
def ec(tmp_path):
    runner = Ec(tmp_path, cache=platformdirs.user_cache_path("enginecompare"))
    yield runner
    runner.stop_servers()


def rows_of(ec, name):
    found = next(one for one in read(ec.run / "tables/tables.json")["tables"] if one["id"] == name)
    return [[cell.get("value", cell["text"]) for cell in row] for row in found["rows"]]


@pytest.mark.lengthy
def test_two_commands_give_both_scores_and_the_flips_and_a_third_shows_them(ec):
    questions = ROOT / "tests/data/questions.csv"
    ec("init", "study", "--model", SMOL, "--arm", "Q8_0,Q4_0", "--prompts", questions, "--blocks", "l")
    ec("run", "--protocol", "study")
    q8, q4 = (30 * row[-1] for row in rows_of(ec, "headline"))
    [(_, _, graded, to_wrong, to_right, *_), repeat] = rows_of(ec, "l-changes")
    assert graded == repeat[2] == 30 and min(q8, q4) >= 10 and q4 - q8 == pytest.approx(to_right - to_wrong)
    assert ec("show", "--json").json["totals"]["flipped"] == to_wrong + to_right + repeat[3] + repeat[4] > 0


@pytest.mark.lengthy
def test_granite_is_graded_on_tool_calls(ec):
    def tool(name, about, **properties):
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}

    tools = [
        tool("get_weather", "The weather in a city", city={"type": "string"}),
        tool("set_timer", "Start a timer", minutes={"type": "integer"}),
    ]
    wanted = {
        f"What is the weather in {city}?": [("get_weather", {"city": city})] for city in ("Paris", "Lima", "Oslo")
    }
    wanted |= {f"Set a timer for {n} minutes.": [("set_timer", {"minutes": n})] for n in (5, 12, 40)}
    wanted |= {"Say hello in French.": [], "What is 2 plus 2?": []}
    records = [
        {"prompt": prompt, "tools": tools, "answer": [{"name": name, "arguments": given} for name, given in calls]}
        for prompt, calls in wanted.items()
    ]
    (ec.folder / "calls.json").write_text(json.dumps(records))
    ec("init", "study", "--model", GRANITE, "--arm", "llama-server:Q8_0", "--prompts", "calls.json", "--blocks", "l")
    ec("run", "--protocol", "study")
    [(_, _, right, *wrong)] = rows_of(ec, "l-calls")
    assert right >= 6 and right + sum(wrong) == 8
    requests = read(ec.run / "l/Q8_0-block-l.json")["stages"][0]["requests"]
    assert [one["finish_reason"] for one in requests[:6]] == ["tool_calls"] * 6
    assert all(one["prompt_tokens"] == one["expected_prompt_tokens"] for one in requests)


def test_recall_by_depth_is_plotted_for_two_caches(ec):
    small = "kv4=llama-server:Q8_0 --cache-type-k q4_0 --cache-type-v q4_0 --flash-attn on"
    ec(
        "init",
        "study",
        "--model",
        SMOL,
        "--arm",
        "kv16=llama-server:Q8_0",
        "--arm",
        small,
        "--recall",
        256,
        "--blocks",
        "l",
    )
    edit(ec.folder / "study/protocol.toml", "{length = 256}", "{length = 256, per_depth = 1, facts = 1}")
    edit(ec.folder / "study/protocol.toml", "answers = {cap = 512", "answers = {cap = 64")
    edit(ec.folder / "study/protocol.toml", "repeat = {cap = 512", "repeat = {cap = 64")
    ec("run", "--protocol", "study")
    full, quarter = rows_of(ec, "l-recall")
    assert (full[1], quarter[1]) == ("kv16", "kv4") and sum(full[2:]) >= 2
    assert "kv4" in (ec.run / "site/plots/l-recall-recall-256.svg").read_text()
    requests = read(ec.run / "l/kv4-block-l.json")["stages"][0]["requests"]
    assert {one["prompt_tokens"] for one in requests} == {256}
