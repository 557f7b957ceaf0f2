"""`ec gate`, and runs that build on an earlier one."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scripted_server import ScriptedServer, steady
from support import ROOT, TOY_PANEL, Ec, edit, read, toy_study

COMPARISON = '[[comparisons]]\nbaseline = "exact"\ncandidate = "fine"\nmeasures = ["pa.kl"]\n[margins]\ntop1 = 0.1\n'


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("gate"))
    ec("run", "--protocol", toy_study(ec, TOY_PANEL, COMPARISON))
    return ec


def extension(base, name, text):
    (base.folder / name).mkdir()
    (base.folder / name / "protocol.toml").write_text(f'extends = "../study"\n{text}')
    return "--protocol", name, "--run", f"{name}-run"


def statuses(result):
    return {check["measure"]: check["status"] for check in result.json["checks"]}


def test_a_regression_exits_1_and_is_written_for_ci(base):
    base("gate", "--baseline", "fine", "--candidate", "ROUGH", "--junit", "g.xml", "--markdown", "g.md", status=1)
    suite = ElementTree.parse(base.folder / "g.xml").find("testsuite")
    assert suite.get("tests") == "2" and suite.find("testcase[@name='pa.kl']/failure") is not None
    assert (base.folder / "g.md").read_text().startswith("## Gate: regression")


def test_the_gate_goes_by_the_interval_and_not_the_estimate(base):
    check = base("gate", "--json").json["checks"][0]
    assert (check["measure"], check["status"]) == ("pa.kl", "pass")
    between = (check["figures"]["estimate"] + check["figures"]["high"]) / 2
    where = extension(base, "strict", f"margins.kl = {between}")
    base("run", *where, "--reuse", "run")
    result = base("gate", *where, "--measures", "kl", "--json", status=4)
    assert statuses(result) == {"pa.kl": "inconclusive"} and "would settle it" in result.json["checks"][0]["reason"]


def test_a_misspelt_arm_or_measure_gets_the_nearest_name(base):
    assert "Did you mean 'rough'?" in base("gate", "--baseline", "fine", "--candidate", "ruogh", status=2).err
    assert "Did you mean 'pa.top1'?" in base("gate", "--measures", "pa.top", status=2).err


def test_an_extension_captures_only_its_new_arm(base, tmp_path):
    where = extension(
        base, "third", 'arms.third = { like = "fine", settings.seed = 3 }\npanels.pa.arms = ["fine", "rough", "third"]'
    )
    base("run", *where, "--reuse", "run", env={"TOY_LOG": str(tmp_path / "log")})
    assert {line.split()[1] for line in (tmp_path / "log").read_text().splitlines()} == {"third"}
    assert (base.folder / "third-run/q/pa/pa-rough.rows.npz").read_bytes() == (
        base.run / "q/pa/pa-rough.rows.npz"
    ).read_bytes()
    assert (
        read(base.folder / "third-run/q/captures/pa/teacher.json")["windows"]["w0000"]["reused_from"]
        == read(base.run / "RUN.json")["uid"]
    )


def test_an_extension_finds_its_sources_through_the_settings_of_what_it_extends(ec):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, ', path = "texts"', "")
    protocol.with_name("ec.toml").write_text('paths.texts = "texts"')
    assert ec("fetch", *extension(ec, "more", ""), "--json").json["sources"]["texts"]["files"] == 5


def test_an_upgrade_is_gated_against_the_earlier_run(base, tmp_path):
    where = extension(base, "upgrade", "arms.fine.settings.noise = 0.4")
    base("run", *where, "--reuse-teacher", "run", env={"TOY_LOG": str(tmp_path / "log")})
    assert {line.split()[1] for line in (tmp_path / "log").read_text().splitlines()} == {"fine", "rough"}
    assert (
        statuses(base("gate", *where, "--against", "run", "--candidate", "fine", "--json", status=1))["pa.kl"]
        == "regression"
    )
    base("gate", *where, "--against", "run", "--candidate", "rough")


@pytest.mark.parametrize(("noise", "status"), [(1e-6, 0), (1e-2, 4)])
def test_a_teacher_may_differ_between_runs_by_rounding_only(base, noise, status):
    where = extension(base, f"teacher-{status}", f"arms.exact.settings.noise = {noise}")
    base("run", *where)
    shown = base("gate", *where, "--against", "run", "--candidate", "rough", status=status).out
    assert ("more than rounding" in shown) == bool(status)


def test_runs_on_other_tokens_are_not_compared(base):
    where = extension(base, "shorter", "panels.pa.lengths = [40]")
    assert "Not reusing pa, teacher" in base("run", *where, "--reuse", "run").err
    assert "has other tokens or rows" in base("gate", *where, "--against", "run", status=4).out


@pytest.mark.slow
def test_the_ci_example_works(base):
    lines = (ROOT / "docs/examples/gate.yml").read_text().splitlines()
    commands = [line.partition("- run: ")[2] for line in lines if "- run: ec " in line]
    env = base.env | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GITHUB_STEP_SUMMARY": "summary.md",
    }
    subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=base.folder, env=env, check=True, capture_output=True)
    assert (
        len(commands) == 2
        and "Gate: pass" in (base.folder / "summary.md").read_text()
        and (base.folder / "gate.xml").exists()
    )


@pytest.mark.slow
def test_two_urls_need_no_weights_and_a_server_30_percent_slower_fails_on_speed(ec):
    with ScriptedServer(steady(0.05, 0.010)) as quick, ScriptedServer(steady(0.05, 0.010 / 0.7)) as slow:
        ec("init", "mine", "--arm", f"quick={quick.url}", "--arm", f"slow={slow.url}/v1/")
        assert "slow against quick, decode rate: differs, worse" in ec("run", "--protocol", "mine").out
    assert statuses(ec("gate", "--json", status=1))["t.decode"] == "regression"
    reverse = ec("gate", "--baseline", "slow", "--candidate", "quick", "--measures", "decode,errors", "--json")
    assert statuses(reverse) == {"t.decode": "pass", "t.errors": "pass"}
    assert [path.name for path in (ec.folder / "cache").iterdir()] == ["origins"]
