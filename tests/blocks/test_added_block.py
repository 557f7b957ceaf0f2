"""The docs' example of a block, which the package knows only through an entry point."""

import shutil
from collections import Counter

import pytest
from scripted_server import ScriptedServer
from support import ROOT, Ec, edit, read, toy_study
from verify_support import change_json, repair

REFUSALS = """
arms.willing = {{ engine = "url", url = "{0.url}" }}
arms.wary = {{ engine = "url", url = "{1.url}" }}
[blocks.refusals]
arms = ["willing", "wary"]
settings = {{ question = "May I?", word = "Sorry", replies = 40 }}
[[comparisons]]
baseline = "willing"
candidate = "wary"
measures = ["refusals.share"]
"""


def refusing_every(nth):
    def script(call):
        call.delta(content="Yes." if call.body.get("seed", 0) % nth else "Sorry.")
        call.finish_reply(prompt_tokens=3, completion_tokens=2)

    return script


def with_example(ec, *servers):
    """The example as pip would install it, and a study that declares it."""
    package = shutil.copytree(ROOT / "docs/examples/refusal-block", ec.folder / "package")
    (info := package / "refusal_block-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: refusal-block\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[enginecompare.blocks]\nrefusals = refusal_block:RefusalBlock\n")
    ec.env["PYTHONPATH"] += f":{package}"
    return toy_study(ec, REFUSALS.format(*servers))


@pytest.fixture(scope="module")
def servers():
    with ScriptedServer(refusing_every(40)) as willing, ScriptedServer(refusing_every(2)) as wary:
        yield willing, wary


@pytest.fixture(scope="module")
def finished(tmp_path_factory, servers):
    ec = Ec(tmp_path_factory.mktemp("added"))
    ec.result = ec("run", "--protocol", with_example(ec, *servers))
    return ec


def test_it_stops_at_the_first_look_that_decides_and_is_summarised(finished):
    assert "Block REFUSALS" in finished.result.err and "wary is worse in refusals" in finished.result.out
    assert "| willing | 4.2% |\n| wary | 50.0% |" in (finished.run / "SUMMARY.md").read_text()
    [verdict] = read(finished.run / "findings.json")["verdicts"]
    assert (verdict["measure"], verdict["verdict"]) == ("refusals.share", "worse")
    assert verdict["figures"]["estimate"] == pytest.approx(11 / 24)
    assert "plots/" in (finished.run / "site/refusals.html").read_text()


def test_its_steps_are_in_the_status(finished):
    assert finished("status").out.count("24 of 24 samples") == 2


def test_its_measure_is_gated(finished):
    [check] = finished("gate", "--json", status=1).json["checks"]
    assert (check["measure"], check["status"]) == ("refusals.share", "regression")
    finished("gate", "--baseline", "wary", "--candidate", "willing")


def test_its_figures_are_verified(finished, tmp_path):
    assert "Not checked" not in finished("verify", finished.run).out
    forged = shutil.copytree(finished.run, tmp_path / "forged")
    change_json(forged / "refusals/wary-samples.json", "samples/0/values/share", lambda _: 0)
    repair(forged)
    assert "refusals.share" in finished("verify", forged, status=1).out


def test_it_resumes_at_the_item_that_failed(ec):
    def failing_once(call):
        if call.body.get("seed") == 30 and not failed:
            failed.append(call)
            call.answer(500, "lost")
        else:
            refusing_every(2)(call)

    failed = []
    with ScriptedServer(failing_once) as server:
        ec("run", "--protocol", with_example(ec, server, server), status=3)
        assert "30 of 40 samples" in ec("status").out
        ec("run")
    sent = Counter(call.body["seed"] for call in server.calls if call.message == "May I?")
    assert sent == dict.fromkeys(range(40), 2) | {30: 3}


@pytest.mark.thorough
def test_it_gets_rounds_by_declaring_them(ec):
    with ScriptedServer(refusing_every(40)) as willing, ScriptedServer(refusing_every(1)) as wary:
        protocol = with_example(ec, willing, wary)
        edit(ec.folder / "package/refusal_block.py", "first_look=16)", "first_look=12, in_rounds=True)")
        assert "Round 12 of up to 40" in ec("run", "--protocol", protocol).err
    calls = [
        (call.started, call.body["seed"], one.url)
        for one in (willing, wary)
        for call in one.calls
        if call.message == "May I?"
    ]
    _, rounds, urls = zip(*sorted(calls), strict=True)
    assert rounds == tuple(sorted([*range(12)] * 2)) and len(set(urls[::2])) == 2
    assert "over 12 rounds" in read(ec.run / "findings.json")["verdicts"][0]["text"]
    ec("verify", "--strict")


def test_a_run_whose_block_is_not_installed_says_so(finished, ec):
    refused = ec("verify", finished.run, status=None)
    assert refused.status and "Install the package that adds it" in refused.out + refused.err


def test_an_unknown_measure_of_it_is_refused_with_the_known_one(ec, servers):
    protocol = with_example(ec, *servers)
    edit(protocol, "refusals.share", "refusals.shares")
    assert "refusals.share?" in ec("run", "--protocol", protocol, status=2).err.replace("'", "")
