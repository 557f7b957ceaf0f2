"""`--discard-rows`, and the sizes that are announced before a capture."""

import numpy as np
import psutil
import pytest
from support import TOY_PANEL, Ec, prepared, read

from enginecompare.base import files
from enginecompare.base.errors import MachineError
from enginecompare.blocks.precision.capture_plan import Pass, announce
from enginecompare.blocks.precision.panel_state import panel_states
from enginecompare.blocks.precision.records import WindowRecord, read_columns
from enginecompare.blocks.precision.score import SpareScoring
from enginecompare.cli import options
from enginecompare.runs.redo import Redo
from enginecompare.workflow.opening import open_run

pytestmark = pytest.mark.thorough

PANELS = """
arms.half = { engine = "toy", settings = { noise = 0.2, dtype = "float16" } }

[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ["fine", "rough"]
passes = { fine = 2 }
documents = ["texts"]
lengths = [48]

[panels.pb]
like = "pa"
kind = "reference"
reference_top_k = 32

[panels.pa20]
like = "pa"
engine_top_k = 20

[panels.q2]
kind = "pair"
arms = ["half", "rough"]
passes = { half = 2 }
documents = ["texts"]
lengths = [48]
scored_rows = 16
"""


def rows_on_disk(ec, panel):
    return sorted({path.parent.name for path in (ec.data / "rows" / panel).glob("*/*.safetensors")})


def test_discarding_gives_the_same_results_and_keeps_rows_only_until_they_are_used(ec, tmp_path):
    (tmp_path / "kept").mkdir()
    kept, log = Ec(tmp_path / "kept"), tmp_path / "log"
    kept("run", "--protocol", prepared(ec, PANELS))

    def capture(arm):
        return ec("capture", arm, "--discard-rows", env={"TOY_LOG": str(log)}).err

    assert "pa, teacher: kept until fine, finer, rough are captured" in capture("exact")
    assert "q2, half: kept until" in capture("half")
    assert rows_on_disk(ec, "q2") == ["half"]
    assert b'"F16"' in next((ec.data / "rows/q2/half").glob("*.safetensors")).read_bytes()[:400]
    assert "pa, fine: scored window by window, and not kept" in capture("fine")
    assert rows_on_disk(ec, "pa") == ["teacher"]
    capture("rough")
    assert [rows_on_disk(ec, panel) for panel in ("pa", "pa20", "q2", "pb")] == [[], [], [], ["teacher"]]
    asked = [line.split() for line in log.read_text().splitlines()]
    assert [held for panel, label, _, held in asked if panel == "pa" and label != "teacher"] == ["0"] * 15

    ec("score")
    ec("verify")
    assert rows_on_disk(kept, "pa") == ["fine", "finer", "rough", "teacher"]
    compared = [path for path in (kept.run / "q").rglob("*") if path.suffix in (".npz", ".csv") or "-vs-" in path.name]
    assert len(compared) > 20
    for path in compared:
        ours = ec.run / path.relative_to(kept.run)
        if path.suffix == ".json":
            assert read(ours) | {"provenance": None} == read(path) | {"provenance": None}
        else:
            assert ours.read_bytes() == path.read_bytes()
    assert np.all(read_columns(ec.run / "q/pa/pa-rough.rows.npz")["kl"] > 0)


def test_rows_that_would_be_thrown_away_are_never_written(ec):
    prepared(ec, TOY_PANEL)
    ec("run", "--discard-rows")
    assert [path.name for path in (ec.data / "rows/pa").iterdir()] == ["teacher"]


def test_a_teacher_that_has_changed_is_found_while_an_arm_passes(ec):
    prepared(ec, TOY_PANEL)
    ec("capture", "exact")
    path = next((ec.data / "rows/pa/teacher").rglob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    path.write_bytes(data)
    assert "has changed since it was recorded" in ec("capture", "fine", "--discard-rows", status=2).err


@pytest.mark.parametrize(("busy_percent", "scored"), [(0, 1), (100, 0)])
def test_a_window_is_scored_beside_the_engine_only_on_an_idle_core(ec, monkeypatch, busy_percent, scored):
    prepared(ec, TOY_PANEL)
    ec("capture", "exact")
    ec("capture", "fine")
    monkeypatch.setattr(psutil, "cpu_percent", lambda: busy_percent)
    with open_run(options.choose(ec.run, None, cache_dir=ec.folder / "cache", data_dir=ec.folder / "data")) as run:
        [state] = panel_states(run)
        with SpareScoring(1) as spare:
            spare.offer(state, state.load_windows()[0])
    assert len(list((ec.data / "scores").glob("*.npz"))) == scored


def test_sizes_are_announced_and_checked_against_free_space(ec, monkeypatch, capsys):
    prepared(ec, TOY_PANEL)
    for name in ("EC_CACHE_DIR", "EC_DATA_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, ec.env[name])
    with open_run(options.choose(ec.run, None)) as run:
        [state] = panel_states(run)
        state.plan.vocab = 100_000
        state.plan.windows = [WindowRecord(window_id=f"w{index}", n_rows=1000) for index in range(40)]
        state.windows = {window.window_id: window for window in state.plan.windows}
        passes = [Pass.of(state, label, Redo.NONE) for label in state.arm_of]
        monkeypatch.setattr(files, "free_bytes", lambda _: 20 * 10**9)
        assert announce(run, passes[:1], False).bytes == 16 * 10**9
        assert "16 GB of rows or sketches to store" in capsys.readouterr().err
        with pytest.raises(MachineError, match=r"48.4 GB is needed .* 20 GB free.*--discard-rows"):
            announce(run, passes, False)
        assert announce(run, passes, True).peak_bytes == (40 + 2) * 400 * 10**6
