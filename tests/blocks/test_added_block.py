"""The docs' example of a block, which the package knows only through an entry point."""

import shutil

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


def test_it_is_measured_and_summarised(finished):
    assert "Block REFUSALS" in finished.result.err and "wary is worse in refusals" in finished.result.out
    assert "| willing | 1 of 40 |\n| wary | 20 of 40 |" in (finished.run / "SUMMARY.md").read_text()
    [verdict] = read(finished.run / "findings.json")["verdicts"]
    assert (verdict["measure"], verdict["verdict"]) == ("refusals.share", "differs")
    assert verdict["figures"]["estimate"] == pytest.approx(19 / 40)
    assert "plots/" in (finished.run / "site/refusals.html").read_text()


def test_its_steps_are_in_the_status(finished):
    assert finished("status").out.count("40 of 40 replies") == 2


def test_its_measure_is_gated(finished):
    [check] = finished("gate", "--json", status=1).json["checks"]
    assert (check["measure"], check["status"]) == ("refusals.share", "regression")
    finished("gate", "--baseline", "wary", "--candidate", "willing")


def test_its_figures_are_verified(finished, tmp_path):
    assert "Not checked" not in finished("verify", finished.run).out
    forged = shutil.copytree(finished.run, tmp_path / "forged")
    change_json(forged / "refusals/wary-answers.json", "answers/0/refused", lambda _: False)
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
        assert "30 of 40 replies" in ec("status").out
        ec("run")
    assert [call.body["seed"] for call in server.calls if call.message == "May I?"] == [
        *range(31),
        *range(30, 40),
        *range(40),
    ]


def test_a_run_whose_block_is_not_installed_says_so(finished, ec):
    refused = ec("verify", finished.run, status=None)
    assert refused.status and "Install the package that adds it" in refused.out + refused.err


def test_an_unknown_measure_of_it_is_refused_with_the_known_one(ec, servers):
    protocol = with_example(ec, *servers)
    edit(protocol, "refusals.share", "refusals.shares")
    assert "refusals.share?" in ec("run", "--protocol", protocol, status=2).err.replace("'", "")
