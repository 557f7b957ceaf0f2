"""A copy of a run cannot harm the original, and a run that is moved keeps its bulk data."""

import shutil

import pytest
from support import TOY_BLOCK_L, TOY_PANEL, toy_study

pytestmark = pytest.mark.thorough


@pytest.fixture
def original(ec):
    ec("run", "--protocol", toy_study(ec, TOY_PANEL, TOY_BLOCK_L.replace('"fine", "rough"', '"fine"')))
    return ec


def bulk_data(ec):
    return {
        path: path.read_bytes() for name in ("rows", "replies", "engines") for path in (ec.data / name).rglob("*.*")
    }


def test_measuring_again_and_pruning_in_a_copy_leave_the_original_whole(original):
    before, copy = bulk_data(original), shutil.copytree(original.run, original.folder / "copy")
    refusal = original("prune", "--yes", "--run", copy, status=None)
    assert bulk_data(original) == before and "is a copy of the run" in refusal.err
    original("run", "--redo", "all", "--run", copy, env={"TOY_VERSION": "toy 2"})
    assert "not checked" not in original("verify", copy, "--deep").out
    original("prune", "--yes", "--run", copy)
    assert bulk_data(original) == before and "not checked" not in original("verify", "--deep").out


def test_a_run_that_was_moved_still_owns_its_data(original):
    data, moved = original.data, original.run.rename(original.folder / "moved")
    original("prune", "--yes", "--run", moved)
    assert not (data / "rows").exists()
