"""`ec run` launches an engine once for steps in a row, and goes on past one that will not start."""

import sys

import pytest
from support import TOY_BLOCK_L, TOY_BLOCK_T, edit, read, toy_study


def starts(result):
    return [line.split()[2] for line in result.err.splitlines() if line.startswith("Starting arm")]


@pytest.mark.thorough
def test_steps_in_a_row_share_a_launch_but_the_drift_repeat_has_its_own(ec):
    parts = (TOY_BLOCK_T + 'drift = { at_once = ["fine"], levels = [1] }\n' + TOY_BLOCK_L).replace(', "rough"]', "]")
    assert starts(ec("run", "--protocol", toy_study(ec, parts))) == ["fine", "fine"]
    grids = (read(ec.run / f"t/{place}fine-block-t.json") for place in ("", "drift-at-once/", "drift/"))
    assert [grid["batches"][-1]["launch"][-6] for grid in grids] == ["1", "1", "2"]
    assert read(ec.run / "t/summary.json")["drift"]["fine"]["decode"]["n"] == 4
    assert list(ec.data.glob("servers/*")) == []


@pytest.mark.thorough
def test_an_arm_that_will_not_start_is_tried_once_and_recorded_and_the_others_go_on(ec):
    protocol = toy_study(ec, TOY_BLOCK_T, TOY_BLOCK_L)
    (ec.folder / "ec.toml").write_text(f'programs.python = "{sys.executable}"')
    dying = 'engine = "command", command = ["python", "-c", "raise SystemExit(chr(88) * 9)", "{port}"]'
    edit(protocol, 'engine = "toy", settings = { noise = 0.05, seed = 1 }', dying)
    result = ec("run", "--protocol", protocol, status=3)
    assert starts(result) == ["fine", "rough"] and "X" * 9 in result.err
    assert read(ec.run / "unstarted.json")["arms"] == {
        "fine": "its server died before it was ready: its process has ended with status 1"
    }
    assert (ec.run / "l/rough-block-l.json").exists() and "fine would not start" in (ec.run / "SUMMARY.md").read_text()
    ec("verify", ec.run, "--strict", status=4)
