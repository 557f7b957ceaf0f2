"""A step's work, taken an item at a time."""

from itertools import zip_longest

import pytest
from scripted_server import ScriptedServer
from support import read

from enginecompare import verify_run
from enginecompare.blocks.throughput.grid_step import GridStep
from enginecompare.cli import options
from enginecompare.client.targets import Target
from enginecompare.workflow.opening import open_run


@pytest.fixture
def run(grid, monkeypatch):
    for name in ("EC_CACHE_DIR", "EC_DATA_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, grid.env[name])
    with open_run(options.choose(grid.run, None)) as opened:
        yield opened


def test_two_steps_can_take_turns(run):
    with ScriptedServer() as first, ScriptedServer() as second:
        targets = [Target(label="A", base_url=first.url), Target(label="B", base_url=second.url)]
        turns = list(zip_longest(*(GridStep(run, target).work() for target in targets)))
    assert len(turns) == 10 and all(one == other for one, other in turns)
    receipts = [read(run.folder / f"t/{label}-block-t.json") for label in "AB"]
    sent = sorted((batch["groups"][0][0]["t_send"], one["label"]) for one in receipts for batch in one["batches"])
    assert "".join(label for _, label in sent) == "AB" * 10
    assert all(receipt["finished"] for receipt in receipts) and verify_run(run.folder).ok


def test_a_step_that_is_left_keeps_its_items_and_no_journal(run):
    with ScriptedServer() as server:
        target = Target(label="A", base_url=server.url)
        items = GridStep(run, target).work()
        taken = [next(items) for _ in range(4)]
        items.close()
        assert len(read(run.folder / "t/A-block-t.json")["batches"]) == 4 and not list(run.folder.rglob("*.journal"))
        assert GridStep(run, target).progress()[0].detail == "3 of 9 batches"
        warmup, *others = GridStep(run, target).work()
    assert warmup == taken[0] and len({*taken, *others}) == len(taken) + len(others) == 10
