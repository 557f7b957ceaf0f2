"""Exit 0 means that all was measured and is sound, and what ec advises works when it is run."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from standins.scripted_server import ScriptedServer, steady
from support import TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, Ec, prepared, read, toy_study, toy_text, wait_for
from verify_support import sha256

from enginecompare import MachineError
from enginecompare.runs.redo import Redo
from enginecompare.workflow.opening import RunChoice, planned_run
from enginecompare.workflow.run_all import check_before_running

BY_URL = 'arms.own = { engine = "url", url = "http://127.0.0.1:1" }\n'
GRID = TOY_BLOCK_T.replace('"fine", "rough"', '"own"')
STAGES = TOY_BLOCK_L.replace('"fine", "rough"', '"own"')


def advice(result, after="Next: "):
    """The last command that follows these words, without `ec`."""
    return shlex.split(re.findall(rf"{after}ec (.*)", result.out + result.err)[-1])


@pytest.mark.thorough
def test_a_reply_without_text_has_failed_wherever_failures_count(ec):
    is_mended = threading.Event()

    def script(call):
        steady()(call) if is_mended.is_set() else call.finish_reply("stop", prompt_tokens=9, completion_tokens=0)

    prepared(ec, BY_URL, STAGES.replace("workers = 2", "workers = 2, replicates = 4, gates = []"))
    with ScriptedServer(script) as server:
        (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}"')
        assert "8 requests failed" in ec("block-l", "own", "--stages", "L1", status=1).err
        [stage] = read(ec.run / "l/own-block-l.json")["stages"]
        assert stage["errors"] == ec("summarize", "--json").json["outcomes"]["failed"] == 8
        assert {request["error"] for request in stage["requests"]} == {"no text"}
        failed = ec("run", status=1)
        is_mended.set()
        assert ec(*advice(failed, "what failed: "), "--json").json["outcomes"]["failed"] == 0


@pytest.mark.parametrize(("failing", "where"), [("prompt", "the cache probe"), (738_000_000, "the priming")])
@pytest.mark.slow
def test_a_failure_beside_the_grid_fails_the_run(ec, failing, where):
    def script(call):
        call.answer(500, "no") if failing in call.body or call.body.get("seed") == failing else steady()(call)

    more = """cached = { length = 256, content = "prose" }
    cache_probe = { arms = ["own"], document = "texts", lengths = [32] }"""
    with ScriptedServer(script) as server:
        (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}"')
        assert f"failed in {where}" in ec("run", "--protocol", toy_study(ec, BY_URL, GRID, more), "--all", status=1).out


@pytest.mark.parametrize("line", ["ERROR the sampler stumbled", "CUDA out of memory"])
@pytest.mark.slow
def test_redo_failed_opens_a_gate_that_the_log_has_closed(ec, line):
    prepared(ec, TOY_BLOCK_L.replace('"fine", "rough"', '"rough"').replace("cap = 16", "cap = 400"))
    ec("serve", "rough")
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(ec, "block-l", "rough", status=1)
        wait_for((ec.run / "l/rough-block-l.json").exists)
        with (ec.data / "engines/rough/server-1.log").open("a") as log:
            print(line, file=log)
        assert "pass --redo failed" in closed.result().err
    ec("block-l", "rough", "--redo", "failed")
    assert [stage["gate"] for stage in read(ec.run / "l/rough-block-l.json")["stages"]] == ["open", "open"]


@pytest.mark.slow
def test_following_each_next_command_finishes_a_study_that_was_begun_with_flags(ec):
    protocol = toy_study(ec, TOY_PANEL, "passes = { fine = 2 }", TOY_BLOCK_T, "drift = {}", TOY_BLOCK_L)
    for name in ("EC_RUN", "EC_DATA_DIR", "EC_CACHE_DIR"):
        ec.env[name] = str(ec.folder / "not-this-one")
    flags = ["--protocol", protocol, "--run", "my run", "--data-dir", "my data", "--cache-dir", "my cache"]
    words = advice(ec("fetch", *flags))
    for status in (0, 4):  # the second time, it was amended after measuring
        while words[0] != "verify":
            words = advice(ec(*words))
        assert "not checked" not in ec(*words, "--deep", "--strict", status=status).out
        protocol.write_text(
            protocol.read_text() + "\n[sampling]\ntemperature = 0.5\n" * ("sampling" not in protocol.read_text())
        )
        ec("freeze", protocol, "--amend", "cooler")
        words = advice(ec("status", *flags))
    assert words[0] == "verify" and not (ec.folder / "not-this-one").exists()


def test_a_protocol_in_which_nothing_can_be_measured_is_refused_before_any_download(ec):
    source = f'sources.far = {{ kind = "url", url = "http://127.0.0.1:1/a", sha256 = {{ a = "{"0" * 64}" }} }}\n'
    arm = 'arms.own = { engine = "ollama", model = "far" }\n'
    protocol = toy_study(ec, source, arm, TOY_PANEL.replace('["fine", "rough"]', '["own"]'))
    assert "nothing that can be measured" in ec("run", "--protocol", protocol, status=2).err and not ec.run.exists()


def test_a_panel_that_no_arm_can_do_fails_a_run_that_measures_the_rest(ec):
    with ScriptedServer() as server:
        (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}"')
        protocol = toy_study(ec, BY_URL, TOY_PANEL.replace('["fine", "rough"]', '["own"]'), GRID)
        said = ec("run", "--protocol", protocol, status=1).err
    assert "Block Q is left with nothing to measure" in said and "Verified" not in said


@pytest.mark.thorough
def test_a_missing_extra_is_refused_before_any_download(ec):
    (ec.folder / "sitecustomize.py").write_text("import sys\nsys.modules['llama_cpp'] = None\n")
    ec.starts_afresh = True
    arm = 'arms.own = { engine = "llama-cpp-python", model = "texts" }\n'
    hidden = {"PYTHONPATH": f"{ec.folder}{os.pathsep}{ec.env['PYTHONPATH']}"}
    assert "cpu extra" in ec("run", "--protocol", toy_study(ec, arm, GRID), status=3, env=hidden).err
    assert not ec.run.exists()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    ec = Ec(tmp_path_factory.mktemp("finished"))
    comparison = '[[comparisons]]\nbaseline = "exact"\ncandidate = "fine"\nmeasures = ["pa.kl"]\nunit = "window"\n'
    ec("run", "--protocol", toy_study(ec, TOY_PANEL, "windows = 12\n", comparison, documents=1))
    return ec


@pytest.mark.parametrize(("candidate", "status"), [("fine", 0), ("rough", 1)])
@pytest.mark.thorough
def test_a_reader_that_leaves_early_changes_no_status(finished, candidate, status):
    with finished.start("gate", "--baseline", "exact", "--candidate", candidate, "--measures", "kl") as process:
        process.stdout.close()
        said = [line for line in process.stderr if not line.startswith("Next, to learn why")]
        assert (said, process.wait()) == ([], status)


def test_a_pair_that_was_not_declared_keeps_the_declared_unit(finished):
    [check] = finished(
        "gate", "--baseline", "fine", "--candidate", "rough", "--measures", "kl", "--json", status=1
    ).json["checks"]
    assert check["figures"]["low"] > 0


@pytest.mark.thorough
def test_debug_shows_the_traceback_and_keeps_the_status(ec):
    with ec.start("status", "--debug") as process:
        assert "Traceback" in process.communicate()[1] and process.returncode == 2


@pytest.mark.slow
def test_a_terminal_that_closes_is_an_interruption(ec):
    protocol = prepared(ec, TOY_BLOCK_T.replace("max_tokens = 8", "max_tokens = 4000"))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "enginecompare", "run", "--protocol", protocol]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def take_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Tests that run under nohup would pass on SIG_IGN.
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    with subprocess.Popen(
        command, env=ec.env, start_new_session=True, preexec_fn=take_the_terminal, **streams
    ) as process:
        os.close(theirs)
        wait_for((ec.run / "t/fine-block-t.json").exists)
        os.close(ours)
    assert process.returncode == 130 and not list(ec.data.glob("servers/*"))


@pytest.mark.parametrize("flags", [("--replicates", 1_000_000), ("--replicates", 101), ("--max-tokens", 10**9)])
def test_flags_obey_the_limits_of_a_protocol(grid, flags):
    assert re.search(
        "at most 100|or less",
        grid("block-t", "fine", "--dry-run", "--lengths", 200, "--levels", 1, *flags, status=2).err,
    )


def test_init_writes_nothing_that_it_refuses(ec):
    ec("init", "mine", "--arm", f"{'a' * 70}=http://127.0.0.1:1", "--arm", "b=http://127.0.0.1:2", status=2)
    ec("init", "mine", "--arm", "a=http://127.0.0.1:1", "--arm", "b=http://127.0.0.1:2")


@pytest.mark.thorough
def test_an_arm_whose_name_ends_in_r_is_no_repeat(ec):
    protocol = toy_study(ec, TOY_PANEL, "passes = { larger = 2 }")
    protocol.write_text(protocol.read_text().replace("fine", "large").replace("rough", "larger"))
    ec("run", "--protocol", protocol)
    alone = [shutil.copy(ec.run / f"q/pa/pa-{arm}.json", ec.folder) for arm in ("large", "larger")]
    for files in (alone, ec.run.glob("q/pa/pa-large*.json")):
        verdicts = ec("summarize", *files, "--json").json["verdicts"]
        assert {verdict[side] for verdict in verdicts for side in ("baseline", "candidate")} == {"large", "larger"}


def test_repeat_documents_names_whole_names(ec):
    panel = """
    documents.code = { source = "texts", files = ["doc0.txt", "doc1.txt"] }
    documents.code-long = { source = "texts", files = ["doc2.txt"] }
    [panels.q2]
    kind = "pair"
    arms = ["fine", "rough"]
    passes = { fine = 2 }
    documents = ["code", "code-long"]
    repeat_documents = ["code"]
    lengths = [32]
    """
    prepared(ec, panel)
    assert [one["windows"] for one in ec("capture", "fine", "--dry-run", "--json").json["passes"]] == [3, 2]


@pytest.mark.slow
def test_two_runs_can_fetch_one_url_at_once(tmp_path):
    def slowly():
        time.sleep(1)
        return book.read_text()

    (book := tmp_path / "book.txt").write_text(toy_text(1, 200_000))
    with ScriptedServer() as server, ThreadPoolExecutor() as pool:
        server.pages["/book.txt"] = lambda: fetches.append(1) or slowly()
        source = (
            f'sources.book = {{ kind = "url", url = "{server.url}/book.txt", sha256."book.txt" = "{sha256(book)}" }}'
        )
        runs, fetches = [Ec(tmp_path / name, cache=tmp_path / "cache") for name in "ab"], []
        protocols = [toy_study(ec, source, TOY_PANEL) for ec in runs]
        list(pool.map(lambda ec, protocol: ec("fetch", "--protocol", protocol, "--only", "book"), runs, protocols))
    assert len(fetches) == 1


@pytest.mark.thorough
def test_a_run_resumes_without_its_data_folder(ec):
    prepared(ec, TOY_PANEL)
    shutil.rmtree(ec.folder / "data")
    assert "Verified" in ec("run").err


def test_without_its_extra_cpu_demo_stops_at_once_and_names_quickstart(ec, monkeypatch):
    monkeypatch.setattr("enginecompare.engines.processes.find_spec", lambda name: None)
    settings = {"cache_dir": ec.folder / "cache", "data_dir": ec.folder / "data"}
    with pytest.raises(MachineError, match="ec run --protocol quickstart") as refusal:
        check_before_running(planned_run(RunChoice(ec.run, "cpu-demo", settings)), Redo.NONE)
    assert str(refusal.value).count("Install the cpu extra") == 1 and not ec.run.exists()
