import pytest
from checker_support import judging
from support import ROOT, needs_program

from enginecompare.blocks.long_output.checkers.code import as_reply
from enginecompare.blocks.long_output.known_answers import builtin_material, code_task

pytestmark = needs_program("bwrap", "bubblewrap")
judge = judging(builtin_material, None)

PROJECTS = sorted(str(path.parent.relative_to(ROOT)) for path in ROOT.glob("stage0/**/SPEC.md"))
MISTAKES = [
    ("versionpick", "_VERSION.fullmatch(text)", "_VERSION.match(text)"),
    ("versionpick", "(isinstance(part, str), part)", "str(part)"),
    ("versionpick", '"major" if version.major else', '"major" if True else'),
    ("versionpick", " and bound.numbers == version.numbers", ""),
    ("cronplan", "day.isoweekday() % 7", "day.weekday()"),
    ("cronplan", "any(selected)", "all(selected)"),
    ("cronplan", "9 * 366", "4 * 366"),
    ("cronplan", "times[-1:]", "times[:1]"),
    ("orderbook", "other.price, quantity", "order.price or other.price, quantity"),
    ("orderbook", "for other in met if other.owner != owner", "for other in met"),
    ("orderbook", " and quantity <= order.quantity", ""),
    ("orderbook", "type(value) is not int", "not isinstance(value, int)"),
    ("splitbill", "% whole), name)", "% whole),)"),
    ("splitbill", "total * weight // whole", "int(total * weight / whole)"),
    (
        "splitbill",
        "(sum(subtotals.values()) * tip_percent + 50) // 100",
        "round(sum(subtotals.values()) * tip_percent / 100)",
    ),
    ("splitbill", "return dict(self._balances)", "return self._balances"),
]


@pytest.mark.parametrize("project", PROJECTS)
def test_the_reference_passes(project):
    checker, files = code_task(project)
    result = judge(checker, as_reply(files))
    assert result["passed"] is True and result["sandbox"].startswith("bubblewrap ")
    assert result["tests_passed"] == result["tests"] >= (3 if "small" in project else 20)


@pytest.mark.parametrize(("package", "right", "wrong"), MISTAKES)
def test_a_plausible_mistake_fails_some_tests(package, right, wrong):
    checker, files = code_task(f"stage0/code/{package}")
    assert right in as_reply(files)
    result = judge(checker, as_reply(files).replace(right, wrong))
    assert result["status"] == "fail" and 0 < result["tests_passed"] < result["tests"]
