"""`ec gate`, and runs that build on an earlier one."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from generated_support import generated_study
from scripted_server import ScriptedServer, steady
from support import ROOT, TOY_BLOCK_L, TOY_PANEL, Ec, edit, read, records_in, toy_study
from toy_model import ToyChat

from enginecompare.report.gate import gate_tables
from enginecompare.workflow.gate import GateChoice, gate_records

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
    assert suite.get("tests") == "1" and suite.find("testcase[@name='pa.kl']/failure") is not None
    assert (base.folder / "g.md").read_text().startswith("## Gate: regression")


@pytest.mark.thorough
def test_the_gate_goes_by_the_interval_and_not_the_estimate(base):
    check = base("gate", "--json").json["checks"][0]
    assert (check["measure"], check["status"]) == ("pa.kl", "pass")
    between = (check["figures"]["estimate"] + check["figures"]["high"]) / 2
    where = extension(base, "strict", f"margins.kl = {between}")
    base("run", *where, "--reuse", "run")
    result = base("gate", *where, "--measures", "kl", "--json", status=4)
    assert statuses(result) == {"pa.kl": "inconclusive"} and "spans the margin" in result.json["checks"][0]["reason"]
    for flags, status, tag in (([], 4, "error"), (["--skip-inconclusive"], 0, "skipped")):
        assert "Gate: inconclusive" in base("gate", *where, "--junit", "s.xml", *flags, status=status).out
        assert ElementTree.parse(base.folder / "s.xml").find(f"testsuite/testcase[@name='pa.kl']/{tag}") is not None


def test_a_skip_hides_no_regression(base):
    base("gate", "--baseline", "fine", "--candidate", "rough", "--skip-inconclusive", status=1)


def test_the_markdown_gives_versions_and_the_headlines_figures(base):
    base("gate", "--markdown", "own.md")
    text = (base.folder / "own.md").read_text()
    headline = [line for line in (base.run / "SUMMARY.md").read_text().splitlines() if line.startswith("| fine")][1]
    assert f"| pa.kl | exact | 0 nats | fine | {headline.split(' | ')[1]} nats |" in text and "| fine | toy 1 |" in text


def test_speeds_of_two_runs_stand_side_by_side_and_decide_nothing(base):
    records, earlier = records_in(base.run), records_in(base.run)
    records.measures["pa.kl"] = replace(records.measures["pa.kl"], belongs_to_its_run=True)
    records.measures["pa.nll"] = replace(records.measures["pa.nll"], gating="by name")

    def gated(*measures):
        return gate_records(earlier, records, GateChoice(baseline="fine", candidate="fine", measures=measures))

    whole, alone = gated("q"), gated("kl")
    assert (whole.status, [one.decision.measure.name for one in whole.checks]) == ("pass", ["pa.top1"])
    assert (
        whole.beside[0].baseline_value == whole.beside[0].candidate_value != ""
        and not whole.beside[0].decision.difference
    )
    assert "make the old build an arm of the same run" in gate_tables(whole, skips_inconclusive=False)[1].note
    assert (alone.status, gated("pa.nll").status) == ("inconclusive", "pass")


def test_a_measure_may_be_named_that_only_some_pairs_have():
    records = records_in(ROOT / "results/2027-01-01-quickstart-r2")
    checks = gate_records(records, records, GateChoice(measures=["t.decode"])).checks
    assert [one.decision.candidate for one in checks] == ["ollama-Q8_0", "ollama-Q4_0"]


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
    checks = base("gate", *where, "--against", "run", "--json", status=1).json["checks"]
    assert {one["candidate"] for one in checks} == {"fine", "rough"}  # and not the teacher


def test_a_measurement_is_not_held_against_itself(base):
    reused = extension(base, "reused", "")
    base("run", *reused, "--reuse", "run", env={"TOY_VERSION": "toy 2"})
    copy = shutil.copytree(base.run, base.folder / "results/copy")
    for command in ("gate", "summarize"):
        for flags in (["--against", "run"], ["--against", copy], [*reused, "--against", "run"]):
            assert "was not measured again" in base(command, *flags, status=2).err
    assert "was not measured again" in base("summarize", "--against", ".", status=2).err
    base("gate", "--against", copy, "--baseline", "fine", "--candidate", "rough", status=1)


def test_an_arm_that_this_run_lacks_does_not_reproduce(base):
    where = extension(base, "lacking", "arms.rough.settings.nan_in = 'w0000'")
    base("run", *where, status=1)
    against = base("summarize", *where, "--against", "run", "--json").json["against"]
    assert [one["result"] for one in against["precision"]] == ["within margin", "not checked"]
    assert against["reproduces"] is False


def test_what_an_arm_cannot_do_is_not_checked_and_no_pass(ec):
    """Declared in one run, or measured in the earlier one."""
    asked = '[[comparisons]]\nbaseline = "fine"\ncandidate = "rough"\nmeasures = ["pa.kl"]\n'
    protocol = toy_study(ec, TOY_PANEL, TOY_BLOCK_L, asked, "[margins]\nerrors = 1\nloops = 1\n")
    ec("run", "--protocol", protocol)
    with ScriptedServer(steady(0, 0.001)) as server:
        where = extension(
            ec, "served", f'without = ["arms.rough"]\narms.rough = {{ engine = "url", url = "{server.url}" }}'
        )
        ec("run", *where, status=1)
    for flags in ([], ["--against", "run", "--candidate", "rough"]):
        assert statuses(ec("gate", *where, *flags, "--json", status=None))["pa.kl"] == "inconclusive"


@pytest.mark.parametrize(("noise", "status"), [(1e-6, 0), (1e-2, 4)])
@pytest.mark.thorough
def test_a_teacher_may_differ_between_runs_by_rounding_only(base, noise, status):
    where = extension(base, f"teacher-{status}", f"arms.exact.settings.noise = {noise}")
    base("run", *where)
    shown = base("gate", *where, "--against", "run", "--candidate", "rough", status=status).out
    assert ("more than rounding" in shown) == bool(status)


def test_a_whole_run_is_gated_against_one_that_lacks_a_panel(base):
    asked = 'comparisons = [{ baseline = "exact", candidate = "fine", measures = ["pa.kl", "more.kl"] }]'
    where = extension(base, "second", f'{asked}\npanels.more = {{ like = "pa", lengths = [40] }}')
    base("run", *where)
    assert statuses(base("gate", *where, "--against", "run", "--json")) == {"pa.kl": "pass"}


def test_runs_on_other_tokens_are_not_compared(base):
    where = extension(base, "shorter", "panels.pa.lengths = [40]")
    assert "Not reusing teacher in Block Q" in base("run", *where, "--reuse", "run").err
    assert "has other tokens or rows" in base("gate", *where, "--against", "run", status=4).out


@pytest.mark.slow
def test_two_urls_need_no_weights_and_a_server_30_percent_slower_fails_on_speed(ec):
    with ScriptedServer(steady(0.05, 0.010)) as quick, ScriptedServer(steady(0.05, 0.010 / 0.7)) as slow:
        ec("init", "mine", "--arm", f"quick={quick.url}", "--arm", f"slow={slow.url}/v1/")
        assert "Against quick, slow is worse in speed." in ec("run", "--protocol", "mine").said
    assert statuses(ec("gate", "--json", status=1))["t.decode"] == "regression"
    reverse = ec("gate", "--baseline", "slow", "--candidate", "quick", "--json", status=4)
    # The rounds stopped at the regression, with too few requests to bound the share that fails.
    assert {"t.decode": "pass", "t.errors": "inconclusive"}.items() <= statuses(reverse).items()
    assert [path.name for path in (ec.folder / "cache").iterdir()] == ["origins"]


@pytest.mark.thorough
def test_an_arms_own_questions_do_not_stand_in_for_a_comparison(ec):
    with generated_study(ec, 'prompts = 16\nmax_tokens = 16\nconditions = ["cache"]', one=ToyChat()):
        ec("run", "--protocol", "study")
    assert "No comparison fits" in ec("gate", "--baseline", "exact", status=2).err
    assert "was not measured again" in ec("gate", "--against", "run", status=2).err
