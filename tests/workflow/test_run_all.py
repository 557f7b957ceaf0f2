"""A whole run on the toy engine: resuming, staleness, the lock, a full disk and verification."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support import TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, Ec, edit, prepared, read, read_appendable, toy_study, wait_for

from enginecompare.blocks.throughput.records import GridReceipt
from enginecompare.workflow.verify import verify_run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("finished"))
    ec.result = ec("run", "--protocol", toy_study(ec, TOY_PANEL, TOY_BLOCK_T, TOY_BLOCK_L))
    return ec


def states(ec):
    return {step["command"]: step["state"] for step in ec("status", "--json").json["steps"]}


def server_pid(ec, arm):
    return read(ec.data / "servers" / f"{arm}.json")["handle"]["process"]["pid"]


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_run_shows_precision_early_and_ends_with_the_comparison(finished):
    log = finished.result.err
    assert log.index("Precision: KL from the teacher") < log.index("block-t fine")
    assert "rough" in finished.result.out and "Decode" in finished.result.out
    assert set(states(finished).values()) == {"done"}
    assert not list((finished.data / "servers").iterdir())


def test_sha256sum_accepts_the_run(finished):
    checked = subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=finished.run, capture_output=True, text=True)
    assert checked.returncode == 0
    assert checked.stdout.count(": OK") == sum(path.is_file() for path in finished.run.rglob("*")) - 1


@pytest.mark.slow
def test_verify_names_the_file_after_any_one_byte_changes(finished, tmp_path):
    assert finished("verify").out.splitlines()[-1].startswith("OK")
    copy = shutil.copytree(finished.run, tmp_path / "copy")
    for number, path in enumerate(sorted(path for path in copy.rglob("*") if path.is_file())):
        data, name = path.read_bytes(), path.relative_to(copy).as_posix()
        places = (
            range(0, len(data), len(data) // 7)
            if name in ("MANIFEST.json", "SHA256SUMS")
            else [number * 37 % len(data)]
        )
        for place in places:
            path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
            assert any(name in failure for failure in verify_run(copy).checks[0].failures), (name, place)
        path.write_bytes(data)
    (copy / "extra.txt").write_text("unlisted")
    assert "FAIL extra.txt: not listed" in finished("verify", copy, status=1).out


def test_a_run_holds_no_path_of_this_machine(finished):
    for path in finished.run.rglob("*"):
        if path.is_file():
            assert str(finished.folder).encode() not in path.read_bytes(), path
    assert read(finished.run / "launches" / "fine-1.json")["plan"]["command"][0].startswith("<venv>")


@pytest.mark.thorough
def test_running_again_measures_nothing(finished, tmp_path):
    def measurements():
        return {
            path: path.read_bytes() for part in "qtl" for path in (finished.run / part).rglob("*") if path.is_file()
        }

    before = measurements()
    again = finished("run", env={"TOY_LOG": str(tmp_path / "log")})
    assert measurements() == before
    assert not (tmp_path / "log").exists() and "Starting arm" not in again.err


@pytest.mark.slow
def test_a_kill_during_capture_costs_only_the_unfinished_window(ec, finished):
    protocol, log = toy_study(ec, TOY_PANEL), ec.folder / "log"
    ec("run", "--protocol", protocol, env={"TOY_KILL_AT": "rough:3"}, status=-signal.SIGKILL)
    assert states(ec)["capture rough --panel pa"] == "incomplete"
    ec("run", env={"TOY_LOG": str(log)})
    assert [line.split()[1:3] for line in log.read_text().splitlines()] == [["rough", f"w000{n}"] for n in (2, 3, 4)]
    for name in ("pa-fine.rows.npz", "pa-rough.rows.npz"):
        assert (ec.run / "q/pa" / name).read_bytes() == (finished.run / "q/pa" / name).read_bytes()
    assert read(ec.run / "q/pa/pa-rough.json")["overall"] == read(finished.run / "q/pa/pa-rough.json")["overall"]
    assert not list(ec.folder.rglob("*.partial"))


def interrupted_in_block_t(ec, how):
    protocol = toy_study(ec, TOY_BLOCK_T)
    edit(protocol, "noise = 0.05", "gap_s = 0.04")
    receipt = ec.run / "t" / "fine-block-t.json"
    with ec.start("run", "--protocol", protocol) as process:
        wait_for(lambda: receipt.exists() and len(read_appendable(receipt, GridReceipt)["batches"]) >= 2)
        pid = server_pid(ec, "fine")
        process.send_signal(how)
        process.communicate()
    return process.returncode, pid, receipt


@pytest.mark.slow
def test_a_kill_during_block_t_leaves_a_server_that_the_next_run_adopts_and_stops(ec):
    _, pid, receipt = interrupted_in_block_t(ec, signal.SIGKILL)
    before = [batch for batch in read_appendable(receipt, GridReceipt)["batches"] if batch["kind"] == "measured"]
    assert is_alive(pid) and "finished" not in read(receipt)
    assert "Using the server of arm fine" in ec("run").err
    after = [batch for batch in read(receipt)["batches"] if batch["kind"] == "measured"]
    assert after[: len(before)] == before
    assert sorted((batch["rep"], batch["level"]) for batch in after) == [(0, 1), (0, 4), (1, 1), (1, 4)]
    assert not is_alive(pid)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_a_run_that_verifies(ec, how):
    status, pid, _ = interrupted_in_block_t(ec, how)
    assert status == 130 and not is_alive(pid)
    assert verify_run(ec.run).ok


@pytest.mark.slow
def test_a_second_ec_on_the_same_run_is_turned_away(ec):
    protocol = prepared(ec, TOY_BLOCK_T)
    edit(protocol, "noise = 0.05", "loading_s = 60")
    ec("freeze", protocol, "--amend", "a slow start")
    with ec.start("serve", "fine") as first:
        wait_for(lambda: (ec.data / "servers" / "fine.json").exists())
        assert "Another ec is working" in ec("fetch", status=3).err
        assert "block-t fine" in ec("status").out
        first.send_signal(signal.SIGINT)
        first.communicate()
    ec("verify")


@pytest.mark.thorough
def test_a_full_disk_is_named_and_damages_nothing(ec, finished):
    prepared(ec, TOY_PANEL)
    ec("capture", "exact")

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    assert "No space is left to write" in ec("capture", "fine", status=3, preexec_fn=little_room).err
    assert not list(ec.folder.rglob("*.partial"))
    ec("verify")
    ec("run")
    assert read(ec.run / "q/pa/pa-fine.json")["overall"] == read(finished.run / "q/pa/pa-fine.json")["overall"]


@pytest.mark.slow
def test_an_amendment_makes_stale_only_what_reads_it(ec):
    protocol = toy_study(ec, TOY_PANEL, TOY_BLOCK_T)
    ec("run", "--protocol", protocol)
    protocol.write_text(protocol.read_text() + "[sampling]\ntemperature = 0.5\n")
    assert "differs from its freeze" in ec("run", status=2).err
    ec("freeze", protocol, "--amend", "cooler sampling")
    found = states(ec)
    assert (found["capture fine --panel pa"], found["score --panel pa"], found["block-t fine"]) == (
        "done",
        "done",
        "stale",
    )
    assert "--redo stale" in ec("run", status=2).err
    assert read(ec.run / "t/fine-block-t.json")["temperature"] == 1.0
    assert "Capturing" not in ec("run", "--redo", "stale").err
    assert read(ec.run / "t/fine-block-t.json")["temperature"] == 0.5
    assert read(ec.run / "protocol/FROZEN.json")["amendments"][0]["reason"] == "cooler sampling"


@pytest.mark.thorough
def test_changed_text_makes_its_window_stale(ec):
    protocol = toy_study(ec, TOY_PANEL)
    ec("run", "--protocol", protocol)
    text = protocol.parent / "texts" / "doc1.txt"
    text.write_text("yew " + text.read_text())
    assert "window w0001" in ec("run", status=2).err
    ec("run", "--redo", "stale", env={"TOY_LOG": str(ec.folder / "log")})
    assert {line.split()[2] for line in (ec.folder / "log").read_text().splitlines()} == {"w0001"}


@pytest.mark.slow
def test_two_builds_cannot_share_a_pass(ec):
    prepared(ec, TOY_PANEL)
    ec("capture", "fine", env={"TOY_KILL_AT": "fine:2"}, status=-signal.SIGKILL)
    assert "another build" in ec("capture", "fine", env={"TOY_VERSION": "toy 2"}, status=2).err


def test_a_changed_measurement_is_not_hashed_anew(ec):
    prepared(ec, TOY_PANEL)
    ec("capture", "fine")
    edit(ec.run / "q/captures/pa/fine.json", '"complete": true', '"complete": false')
    assert "q/captures/pa/fine.json changed after being measured" in ec("summarize", status=2).err


def test_changed_rows_are_not_scored(ec):
    prepared(ec, TOY_PANEL)
    for arm in ("exact", "fine"):
        ec("capture", arm)
    with (ec.data / "rows/pa/fine/w0002.safetensors").open("r+b") as file:
        file.seek(4000)
        file.write(b"\x01")
    assert "w0002.safetensors has changed since it was recorded" in ec("score", status=2).err


@pytest.mark.thorough
def test_prune_asks_first_and_leaves_a_run_that_is_still_done(ec):
    ec("run", "--protocol", toy_study(ec, TOY_PANEL))
    assert "cannot score rows again" in ec("prune").out and (ec.data / "rows").exists()
    ec("prune", "--yes")
    assert not (ec.data / "rows").exists()
    shutil.rmtree(ec.data)
    assert "Capturing" not in ec("run", "--protocol", "study").err


def test_a_run_reproduces_from_its_own_copy_of_the_protocol(finished, ec):
    places = {name: finished.folder / "study" / name for name in ("tokenizer", "texts")}
    (ec.folder / "ec.toml").write_text("[paths]\n" + "".join(f'{name} = "{path}"\n' for name, path in places.items()))
    ec("fetch", "--protocol", finished.run / "protocol")
    ec("build-prompts")
    assert read(ec.run / "prompts/MANIFEST.json")["files"] == read(finished.run / "prompts/MANIFEST.json")["files"]


def test_a_folder_that_is_no_run_is_left_alone(ec):
    ec.run.mkdir()
    (ec.run / "thesis.txt").write_text("mine")
    assert "neither a run nor an empty folder" in ec("fetch", "--protocol", toy_study(ec, TOY_PANEL), status=2).err
    assert os.listdir(ec.run) == ["thesis.txt"]  # noqa: PTH208


def test_a_dry_run_writes_nothing(ec):
    protocol = toy_study(ec, TOY_PANEL, TOY_BLOCK_T, TOY_BLOCK_L)
    before = set(ec.folder.rglob("*"))
    for command in (["run"], ["fetch"], ["serve", "fine"], ["block-t", "fine"], ["block-l", "fine"]):
        assert ec(*command, "--protocol", protocol, "--dry-run", "--json").json
    assert set(ec.folder.rglob("*")) == before


def test_an_error_under_json_is_one_object(ec):
    assert ec("status", "--json", status=2).json["exit_status"] == 2


@pytest.mark.parametrize(
    ("arguments", "heavy"), [(["--help"], "numpy pydantic requests"), (["verify"], "torch numba ml_dtypes")]
)
@pytest.mark.thorough
def test_light_commands_load_nothing_heavy(finished, arguments, heavy):
    command = [sys.executable, "-X", "importtime", "-m", "enginecompare", *arguments]
    done = subprocess.run(command, env=finished.env, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in loaded
    assert not loaded & set(heavy.split())
