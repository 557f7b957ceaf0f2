"""No figure is taken over two engines: upgrades, interrupted redos, other people's servers and dead ones."""

import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from standins.scripted_server import ScriptedServer, steady
from support import STANDINS, TOY_BLOCK_L, TOY_BLOCK_T, TOY_PANEL, Ec, edit, prepared, read, toy_study, wait_for

pytestmark = pytest.mark.thorough

UPGRADED = {"TOY_VERSION": "toy 2"}
ONE_ARM_GRID = """
[block_t]
arms = ["own"]
lengths = [256]
levels = [1]
replicates = 3
max_tokens = 4
contents.prose = { tasks = ["short"] }
"""
ONE_ARM_QUEUE = """
[block_l]
arms = ["own"]
contents.prose = { tasks = ["short"] }
stages.L1 = { cap = 4, replicates = 20, gates = [] }
"""
BY_URL = 'arms.own = { engine = "url", url = "http://127.0.0.1:1" }\n'


def kl(ec, arm="rough"):
    return read(ec.run / f"q/pa/pa-{arm}.json")["overall"]["kl"]["value"]


def serve_at(ec, server):
    (ec.folder / "ec.toml").write_text(f'urls.own = "{server.url}"')


def launched(*words):
    return f'arms.own = {{ engine = "command", command = {[sys.executable, *words, "--port", "{port}"]} }}\n'


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A panel that only the new engine has measured."""
    ec = Ec(tmp_path_factory.mktemp("upgraded"))
    ec("run", "--protocol", toy_study(ec, TOY_PANEL), env=UPGRADED)
    return ec


@pytest.mark.parametrize("resumption", [(), ("--redo", "all")])
def test_an_interrupted_redo_goes_on_with_the_new_build_alone(ec, upgraded, resumption):
    ec("run", "--protocol", toy_study(ec, TOY_PANEL))
    before, log = kl(ec), ec.folder / "log"
    ec("run", "--redo", "all", env=UPGRADED | {"TOY_KILL_AT": "rough:4"}, status=-signal.SIGKILL)
    ec("run", *resumption, env=UPGRADED | {"TOY_LOG": str(log)})
    assert kl(ec) == kl(upgraded) > 3 * before
    assert [line.split()[1:3] for line in log.read_text().splitlines()] == [["rough", "w0003"], ["rough", "w0004"]]
    assert read(next(ec.data.glob("replaced/*/q/pa/pa-rough.json")))["overall"]["kl"]["value"] == before


def test_a_redo_that_has_ended_or_meets_yet_another_build_starts_from_the_beginning(ec):
    prepared(ec, TOY_PANEL)
    logged = {"TOY_LOG": str(ec.folder / "log")}
    ec("capture", "fine", "--redo", "all", env={"TOY_KILL_AT": "fine:3"}, status=-signal.SIGKILL)
    for _ in range(2):
        ec("capture", "fine", "--redo", "all", env=UPGRADED | logged)
    assert len((ec.folder / "log").read_text().splitlines()) == 2 * 5


def test_a_pass_is_not_averaged_with_that_of_another_build(ec):
    ec("run", "--protocol", toy_study(ec, TOY_PANEL, "passes = { fine = 2 }"))
    ec("capture", "fine", "--pass", "1", "--redo", "all", env=UPGRADED)
    assert "finer" in ec("score").err.partition("left out")[2]
    assert "--pass 2 --redo stale" in ec("status").out
    assert "on another build" in ec("capture", "fine", "--redo", "stale", status=2).err


def observations(ec):
    """All of a run that does not depend on the clock or on how often a request was sent."""
    rows = {path.name: path.read_bytes() for path in ec.run.glob("q/pa/*.npz")}
    batches = [batch for path in sorted(ec.run.glob("t/**/*-block-t.json")) for batch in read(path)["batches"]]
    requests = [request for batch in batches for group in batch["groups"] for request in group]
    for path in sorted(ec.run.glob("l/*-block-l.json")):
        requests += [request for stage in read(path)["stages"] for request in stage["requests"]]
    arms = (ec.run / "tables/arms.csv").read_text()
    return rows, sorted((one["seed"], one["completion_tokens"], one["system_fingerprint"]) for one in requests), arms


@pytest.mark.slow
def test_a_redo_that_is_killed_at_random_moments_ends_as_a_run_of_the_new_engine(tmp_path):
    old, new = Ec(tmp_path / "old"), Ec(tmp_path / "new")
    for ec, env in ((old, {}), (new, UPGRADED)):
        protocol = toy_study(ec, TOY_PANEL, TOY_BLOCK_T, "drift = { replicates = 1 }", TOY_BLOCK_L)
        edit(protocol, "seed = 1", "seed = 1, window_pause = 0.1, gap_s = 0.01")
        started = time.monotonic()
        ec("run", "--protocol", protocol, env=env)
    seconds, generator, kills = time.monotonic() - started, random.Random(12), 0
    assert observations(old) != observations(new)
    for trial in range(4):
        ec = Ec(shutil.copytree(old.folder, tmp_path / f"trial-{trial}"))
        try:
            for attempt in range(generator.randint(1, 2)):
                with ec.start("run", "--redo", "all", env=UPGRADED) as process:
                    # Until it has touched the run, there is nothing to resume.
                    wait_for(lambda: attempt or {"discarding", "redoing"} & read(ec.run / "RUN.json").keys())  # noqa: B023
                    time.sleep(generator.uniform(0, seconds * 0.9))
                    process.kill()
                    process.communicate()
                kills += process.returncode == -signal.SIGKILL
            ec("run", *generator.choice([(), ("--redo", "all")]), env=UPGRADED)
        finally:
            ec.stop_servers()
        assert observations(ec) == observations(new), trial
        assert ec("verify").out.splitlines()[-1].startswith("OK, digest")
    assert kills >= 3


@pytest.mark.slow
def test_two_runs_on_the_default_port_each_measure_their_own_server(tmp_path):
    def decode_rate(name):
        ec = runs[name]
        ec("block-t", "own")
        return read(ec.run / "t/own-block-t.json")["batches"][0]["summary"]["decode_tok_s_per_stream_median"]

    engines = {"quick": ("2", "0.002"), "slow": ("5", "0.1")}
    runs = {name: Ec(tmp_path / name) for name in engines}
    for name, (loading_s, gap_s) in engines.items():
        del runs[name].env["EC_PORT"]
        runs[name].starts_afresh = True
        script = str(STANDINS / "scripted_server.py")
        prepared(runs[name], launched(script, "--loading_s", loading_s, "--gap_s", gap_s), ONE_ARM_GRID)
    with ThreadPoolExecutor() as pool:
        quick, slow = pool.map(decode_rate, engines)
    assert quick > 100 and slow == pytest.approx(10, rel=0.3)


@pytest.mark.slow
def test_a_stranger_that_takes_the_port_while_the_engine_loads_is_not_measured(ec):
    prepared(ec, launched(str(STANDINS / "scripted_server.py"), "--loading_s", "30"), ONE_ARM_GRID)
    with ec.start("block-t", "own") as process:
        wait_for(lambda: (ec.data / "servers/own.json").exists())
        with ScriptedServer(port=int(ec.env["EC_PORT"])) as stranger:
            _, said = process.communicate()
    assert process.returncode == 3 and f"answered by process {os.getpid()}" in said and not stranger.calls


@pytest.mark.slow
def test_a_program_that_was_replaced_does_not_finish_the_receipt_of_another(ec):
    program = shutil.copy(STANDINS / "scripted_server.py", ec.folder / "engine.py")
    (ec.folder / "ec.toml").write_text('paths.engine = "engine.py"')
    prepared(ec, launched("{path:engine}"), ONE_ARM_GRID)
    ec("block-t", "own", "--replicates", 1)
    edit(program, "default=0.001", "default=0.002")
    refusal = ec("block-t", "own", status=2).err
    hashes = [read(ec.run / f"launches/own-{number}.json")["identity"]["program"] for number in (1, 2)]
    assert f"the program was {hashes[0]} and is {hashes[1]}" in refusal
    ec("block-t", "own", "--redo", "all")
    assert {batch["launch"] for batch in read(ec.run / "t/own-block-t.json")["batches"]} == {"launches/own-3.json"}


@pytest.mark.parametrize("field", ["model", "system_fingerprint"])
@pytest.mark.parametrize(("block", "part"), [("t", ONE_ARM_GRID), ("l", ONE_ARM_QUEUE)], ids="tl")
def test_replies_that_start_naming_another_server_are_refused(ec, block, part, field):
    def script(call):
        call.server.in_every_event = {field: "oak-7b" if call.number < 3 else "elm-1b"}
        steady()(call)

    prepared(ec, BY_URL, part)
    with ScriptedServer(script) as server:
        serve_at(ec, server)
        for _ in range(2):  # also on resuming
            assert "was oak-7b and is elm-1b" in ec(f"block-{block}", "own", "--no-probe", status=2).err
    assert "elm-1b" not in (ec.run / f"{block}/own-block-{block}.json").read_text()


def test_fingerprints_that_name_one_of_many_machines_may_change(ec):
    def script(call):
        call.server.in_every_event = {"system_fingerprint": f"fp_{call.number:010x}"}
        steady()(call)

    prepared(ec, BY_URL, ONE_ARM_GRID)
    with ScriptedServer(script) as server:
        serve_at(ec, server)
        ec("block-t", "own")
    assert ec("status", "--json").json["steps"][2]["state"] == "done"


def test_another_url_or_self_description_is_refused_on_resuming(ec):
    prepared(ec, BY_URL, ONE_ARM_GRID)
    with ScriptedServer() as first, ScriptedServer() as second:
        first.pages |= {"/props": {"build_info": "b7880"}, "/version": {"version": "0.9"}}
        first.pages["/v1/models"]["data"][0]["meta"] = {"n_params": 135, "size": 144}
        serve_at(ec, first)
        ec("block-t", "own", "--replicates", 1)
        said = read(ec.run / "launches/own-1.json")["identity"]["says"]
        assert said == {"version": "0.9", "n_params": 135, "size": 144, "build_info": "b7880"}
        first.pages["/v1/models"]["data"][0]["meta"]["size"] = 91
        assert "its size was 144 and is 91" in ec("block-t", "own", status=2).err
        serve_at(ec, second)
        assert f"the address was {first.url} and is {second.url}" in ec("block-t", "own", status=2).err


@pytest.mark.slow
def test_blocks_of_one_arm_from_two_builds_are_no_success(ec):
    prepared(ec, TOY_BLOCK_T, TOY_BLOCK_L)
    ec("block-t", "fine")
    assert "Block T of fine and Block L of fine come from different builds" in ec("run", env=UPGRADED, status=1).err
    assert "run --redo all" in ec("status", "--json").json["next"]
    assert "different builds" in ec("verify").out.splitlines()[-1]


FAKE_LLAMA_SERVER = f"""#!{sys.executable}
import sys
sys.path.insert(0, "{STANDINS}")
from scripted_server import ScriptedServer
server = ScriptedServer(port=int(sys.argv[sys.argv.index("--port") + 1]))
server.pages |= {{"/health": "", "/props": {{"total_slots": int(sys.argv[sys.argv.index("--parallel") + 1])}}}}
server.serve_forever()
"""


@pytest.mark.slow
def test_an_amendment_that_changes_how_a_server_is_launched_makes_its_other_blocks_stale(ec):
    (program := ec.folder / "llama-server").write_text(FAKE_LLAMA_SERVER)
    program.chmod(0o755)
    (ec.folder / "ec.toml").write_text('programs.llama-server = "llama-server"')
    grid = ONE_ARM_GRID.replace('["own"]', '["own", "fine"]')
    protocol = prepared(ec, 'arms.own = { engine = "llama-server", model = "texts" }', grid, ONE_ARM_QUEUE)
    for arm in ("own", "fine"):
        ec("block-t", arm)
    edit(protocol, "cap = 4,", "cap = 4, workers = 8,")
    ec("freeze", protocol, "--amend", "more workers")
    states = {step["command"]: step["state"] for step in ec("status", "--json").json["steps"]}
    assert (states["block-t own"], states["block-t fine"]) == ("stale", "done")
    ec("block-t", "own", "--redo", "stale")
    assert read(ec.run / "t/own-block-t.json")["identity"]["says"]["total_slots"] == 8


@pytest.mark.parametrize("fault", ["dies", "hangs", "loses its engine"])
@pytest.mark.parametrize(("block", "part"), [("t", ONE_ARM_GRID), ("l", ONE_ARM_QUEUE)], ids="tl")
@pytest.mark.slow
def test_a_dead_server_does_not_use_up_the_queue(ec, block, part, fault):
    mended = threading.Event()

    def script(call):
        if call.number < 2 or mended.is_set():
            steady()(call)
        elif fault == "hangs":
            mended.wait()
        elif fault == "dies":
            call.close_connection = True
        else:
            call.answer(500, "the engine is dead")

    prepared(ec, BY_URL, part, "[sampling]\nidle_timeout_s = 0.5")
    with ScriptedServer(script) as server:
        serve_at(ec, server)
        try:
            assert "is down" in ec(f"block-{block}", "own", "--no-probe", status=3).err
        finally:
            mended.set()
        lost, sent = server.calls[2].body["seed"], len(server.calls)
        ec(f"block-{block}", "own", "--no-probe")
    assert sent <= 5 and server.calls[sent].body["seed"] == lost
    assert ec("status", "--json").json["steps"][2]["detail"] in ("3 of 3 batches", "40 of 40 replies")


def test_a_server_that_dies_of_its_first_request_has_its_log_named(ec):
    prepared(ec, launched(str(STANDINS / "scripted_server.py"), "--die_at_request"), ONE_ARM_GRID)
    log = re.search(r"Its log is (\S+)\.", ec("block-t", "own", status=3).err)[1]
    assert "loading the toy model" in Path(log).read_text()
