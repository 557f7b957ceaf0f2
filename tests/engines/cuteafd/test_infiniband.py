"""The guard is applied only when it is needed, and only where it fits."""

import os
import shutil

import pytest
from support import STANDINS, edit

from enginecompare.base.errors import MachineError
from enginecompare.engines.cuteafd import launcher
from enginecompare.engines.cuteafd.launcher import guard_infiniband


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "DEVICE", tmp_path / "infiniband")
    shutil.copytree(STANDINS / "launchers" / "cuteafd", tmp_path, dirs_exist_ok=True)
    return tmp_path / "scripts/launch/run-family.sh"


def test_one_line_changes_once(script, tmp_path):
    before = script.read_text().splitlines()
    assert guard_infiniband(tmp_path) and guard_infiniband(tmp_path)
    [changed] = [new for old, new in zip(before, script.read_text().splitlines(), strict=True) if old != new]
    assert "nvidia.com/gpu" in changed and changed.count("[ -e /dev/infiniband ]") == 1 and os.access(script, os.X_OK)


def test_a_host_with_the_device_keeps_its_launcher(script, tmp_path):
    launcher.DEVICE.mkdir()
    before = script.read_text()
    assert not guard_infiniband(tmp_path) and script.read_text() == before


def test_a_launcher_that_was_guarded_by_hand_is_kept(script, tmp_path):
    edit(script, "gpu=all --device=/dev/infiniband", 'gpu=all "${devices[@]}"')
    before = script.read_text()
    assert not guard_infiniband(tmp_path) and script.read_text() == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\ndocker run", "\n  docker run"),
        ("gpu=all", "gpu=all --device=/dev/infiniband"),
        ("gpu=all --device=/dev/infiniband", 'gpu=all "--device=/dev/infiniband"'),
        ("gpu=all --device=/dev/infiniband", "gpu=all --device=/dev/infiniband/uverbs0"),
    ],
    ids=["nested", "twice", "quoted", "a longer path"],
)
def test_a_launcher_of_another_shape_is_refused_untouched(script, tmp_path, old, new):
    edit(script, old, new)
    before = script.read_text()
    with pytest.raises(MachineError, match="does not fit"):
        guard_infiniband(tmp_path)
    assert script.read_text() == before
