"""The toy protocols through `ec run`, with the real adapters."""

import re
import time
from types import SimpleNamespace

import numpy as np
import pytest
from docker_support import needs_docker
from fake_cuteafd import cuteafd_logprobs
from fake_vllm import fake_logits
from gpu_study_support import NOISE, files_holding
from precision_support import close, joined, kl, logp, nll, reference_oracle
from support import read

pytestmark = needs_docker


@pytest.fixture(scope="module")
def study(world, toy_k325, daemon, tmp_path_factory):
    ec, since = world.ec(tmp_path_factory.mktemp("study")), time.time()
    result = ec("run", "--protocol", toy_k325, "--json")
    events = {kind: daemon.events(kind, since) for kind in ("start", "exec_start", "exec_die")}
    return SimpleNamespace(ec=ec, run=ec.run, result=result, left=daemon.present, **events)


def launch_order(result):
    starts = [line.split() for line in result.err.splitlines() if line.startswith("Starting arm")]
    return [words[2] + " capture" * ("capture" in words) for words in starts]


def column(run, panel, label, name="kl"):
    return np.load(run / "q" / panel / f"{panel}-{label}.rows.npz")[name]


def test_the_run_verifies_and_leaves_no_container(study):
    assert study.result.json["failures"] == [] and study.left == []
    assert {step["status"] for step in read(study.run / "RUN.json")["steps"].values()} == {"done"}
    study.ec("verify", study.run)


def test_engines_are_switched_in_the_studys_order(study):
    order = launch_order(study.result)
    assert order == ["C1 capture", "C0 capture", "V1 capture", "V2 capture", "V1", "C1", "V1", "C1", "V1", "C1"]
    assert len(study.start) == len(order)
    probe, replies = read(study.run / "t/V1-cache-probe.json"), read(study.run / "l/V1-block-l.json")
    assert probe["launch"] == replies["stages"][0]["requests"][0]["launch"]


def test_the_prompts_are_tried_before_the_teacher_and_built_before_the_checkpoints(study):
    marks = [
        "  vllm-source: checked",
        "Trying the prompts",
        "  teacher-files: checked",
        "Prompts: ",
        "  k325-v1: checked",
    ]
    assert sorted(marks, key=study.result.err.index) == marks


def test_every_launch_is_as_declared_and_its_log_is_kept(study):
    launches = {path.stem: read(path) for path in (study.run / "launches").iterdir()}
    for name, launch in launches.items():
        arm, number = name.split("-")
        assert launch["differences"] == []
        assert launch["pins"]["image"]["reference"].endswith(launch["observed"]["image_digest"])
        assert launch["observed"]["pool_tokens"] == {"C": 4726784, "V": 4707515}[arm[0]]
        assert "loading" in (study.ec.data / "engines" / arm / f"server-{number}.log").read_text()
    assert len(launches) == 10


def test_pa_scores_each_cuteafd_window_from_its_first_position(study, world):
    teacher = world.teacher
    expected = [
        kl(logp(teacher.values["teacher"][id_]), logp(cuteafd_logprobs(tokens, world.vocab, NOISE["k325-core-fp8"], 1)))
        for id_, tokens in teacher.tokens.items()
    ]
    close(column(study.run, "pa", "C1"), np.concatenate(expected))


def test_the_forks_passes_share_a_launch_and_v2_has_its_own(study, world):
    for label, launch in (("V1", "V1"), ("V1r", "V1"), ("V2", "V2")):
        seed = int(re.search(r"with seed (\d+)", (study.ec.data / f"engines/{launch}/server-1.log").read_text())[1])
        expected = [
            kl(
                logp(world.teacher.values["teacher"][id_]),
                logp(fake_logits(tokens, world.vocab, NOISE["k325-v1"], seed)),
            )
            for id_, tokens in world.teacher.tokens.items()
        ]
        close(column(study.run, "pa", label), np.concatenate(expected))


@pytest.mark.parametrize(("label", "checkpoint"), [("C1", "k325-core-fp8"), ("C0", "k325-v1")])
def test_pb_has_the_fidelity_tools_geometry_and_agrees_with_its_records(study, world, label, checkpoint):
    reference = world.reference
    expected = joined(
        reference_oracle(
            reference.reference_tensors(id_),
            cuteafd_logprobs(reference.tokens[id_], world.vocab, NOISE[checkpoint], rows[0] + 1)[rows],
        )
        for id_, rows in reference.rows.items()
    )
    close(column(study.run, "pb", label), expected["kl"])
    validation = read(study.run / f"q/pb/pb-{label}.validation.json")
    assert validation["pass"] and validation["records"] == len(expected["kl"])


def test_a_failed_quality_gate_does_not_stop_the_capture(study):
    assert [event["exitCode"] for event in study.exec_die] == ["0", "0", "3"]


def test_the_bench_keys_are_in_no_file_and_on_no_command_line(study):
    logs = "".join(path.read_text() for path in study.ec.data.glob("engines/C?/server-*.log"))
    keys = {key[::-1] for key in re.findall(r"backwards, (\w+)", logs)}
    assert len(keys) == 2 and all("cuteafd" in event["command"] for event in study.exec_start) and study.exec_start
    for key in keys:
        assert files_holding(key, study.ec.folder) == []
        assert key not in study.result.err + str(study.exec_start)
    assert files_holding("accepting the key <secret>", study.ec.data)


def test_no_dump_is_left(study):
    assert (
        list(study.ec.data.glob("engines/*/dumps/*")) + list(study.ec.data.glob("engines/*/capture/out/*.rows")) == []
    )


def test_only_python_files_are_copied_from_the_image(study):
    assert set(read(study.run / "sources/vllm-source.json")["files"]) == {f"vllm/core/m{n}.py" for n in range(40)}


def test_a_second_run_launches_nothing(study, started):
    study.ec("run")
    assert started() == []


def test_f1_takes_over_the_studys_results_times_in_capture_mode_and_goes_on_past_an_arm_that_dies(
    study, world, toy_k325, tmp_path
):
    follow_up = world.follow_up("glm53-k325-f1-r2", world.follow_up("glm53-k325-f1", toy_k325))
    sizes = {"lengths": ["2k"], "skips": [], "drift": {"lengths": ["2k"]}, "arms": ["C1", "F1c", "F1a"]}
    comparisons = [{"baseline": "C1", "candidate": "F1c", "measures": ["pb.kl-in-0-2K", "pb.kl", "t.ttft"]}]
    panel = {"arms": ["C1", "V1", "V2", "F1c", "F1a"], "buckets": ["0-2K"]}
    protocol = world.protocol("f1", follow_up, block_t=sizes, panels={"pb": panel}, comparisons=comparisons)
    env = {"EC_RUN": str(run := tmp_path / "run")}
    with world.fault("too large"):
        first = study.ec("run", "--protocol", protocol, "--reuse", study.run, env=env, status=3)
    assert launch_order(first) == [f"{arm} capture" for arm in ("F1a", "F1c", "C1", "F1a", "C1")]
    assert "panicked" in first.err and "F1c would not start" in (run / "SUMMARY.md").read_text()
    assert list(read(run / "unstarted.json")["arms"]) == ["F1c"] and (run / "t/F1a-block-t.json").exists()
    assert "with reservations" in study.ec("verify", run).out.splitlines()[-1]

    assert set(launch_order(study.ec("run", env=env))) == {"F1c capture"} and not (run / "unstarted.json").exists()
    assert np.array_equal(column(run, "pb", "V2"), column(study.run, "pb", "V2"))
    assert column(run, "pb", "F1c").mean() < column(run, "pb", "F1a").mean() == column(run, "pb", "C1").mean()
    assert "timed in capture mode" in (run / "SUMMARY.md").read_text()
    assert study.ec("verify", run).out.splitlines()[-1].startswith("OK, digest")


@pytest.fixture(scope="module")
def k4(world, daemon, tmp_path_factory):
    ec, since, protocol = world.ec(tmp_path_factory.mktemp("k4")), time.time(), world.toy_protocol("glm53-k4-r2")
    small = world.protocol("small-k4", protocol, block_l={"min_host_memory_gib": 0.01})
    result = ec("run", "--protocol", small, "--json")
    return SimpleNamespace(ec=ec, run=ec.run, protocol=small, result=result, execs=daemon.events("exec_start", since))


def test_k4_follows_the_studys_order(k4):
    assert k4.result.json["failures"] == [] and launch_order(k4.result) == ["V", "C capture", "V2", "V", "C", "V", "C"]
    captured = re.findall(r"^Capturing (\w+) in panel (\w+): done", k4.result.err, re.MULTILINE)
    passes = [f"{panel}, {label}" for label, panel in captured]
    assert passes[:10] == ["pa, V", "pb, V", "q2, V", "pb, Vr", "pa, C", "pb, C", "q2, C", "pa, Cr", "pb, Cr", "q2, Cr"]
    grid, at_once, again = (read(k4.run / f"t/{place}V-block-t.json") for place in ("", "drift-at-once/", "drift/"))
    assert grid["batches"][-1]["launch"] == at_once["batches"][-1]["launch"] != again["batches"][-1]["launch"]
    assert grid["extra_body"] == {"top_k": -1} and at_once["batches"][1]["groups"][0][0]["seed"] == 760_000_000
    [comparison] = read(k4.run / "t/summary.json")["comparisons"]
    assert min(ratio["noise_band"] for ratio in comparison["overall"].values()) >= 1.08


def test_k4_takes_the_top_20_without_plugin_dumps_or_fidelity_tool(k4, world):
    launches = "".join(path.read_text() for path in (k4.run / "launches").iterdir())
    assert k4.execs == [] and "kld-plugin" not in launches and "--dump-root" not in launches
    teacher = world.teacher
    rows = {id_: cuteafd_logprobs(tokens, world.vocab, NOISE["k4"], 1) for id_, tokens in teacher.tokens.items()}
    expected = np.concatenate([nll(rows[id_], teacher.next_tokens(id_)) for id_ in rows])
    close(column(k4.run, "pa", "C", "nll"), expected, 1e-6)
    full = np.concatenate([kl(logp(teacher.values["teacher"][id_]), logp(rows[id_])) for id_ in rows])
    coarse = column(k4.run, "pa", "C")
    assert (coarse <= full + 1e-6).all() and 0 < coarse.mean() < full.mean()


def test_k4_scores_q2_from_its_first_scored_row(k4, world):
    path = sorted((k4.ec.data / "prompts").rglob("q2-prose-pg28988-0064.json"))[0]
    tokens = np.array(read(path)["tokens"])
    rows = cuteafd_logprobs(tokens, world.vocab, NOISE["k4"], 64 - 24)[39:63]
    close(column(k4.run, "q2", "V-vs-C", "b_nll")[:24], nll(rows, tokens[-24:]), 1e-6)


def test_k4s_follow_up_launches_only_cuteafd(k4, world, tmp_path):
    sizes = {"skips": [{"lengths": ["3k"], "reason": "not a drift cell"}]}
    protocol = world.protocol("f1c", world.follow_up("glm53-k4-f1c", k4.protocol), block_t=sizes)
    result = k4.ec("run", "--protocol", protocol, "--reuse", k4.run, env={"EC_RUN": str(run := tmp_path / "run")})
    assert launch_order(result) == ["C-f1c capture", "C", "C-f1c", "C"]
    assert column(run, "pb", "C-f1c").mean() < column(run, "pb", "C").mean()


def test_the_example_of_a_newer_cuteafd_reuses_the_rows_of_vllm(k4, world, images, tmp_path):
    folder = world.newer_cuteafd(k4.protocol)
    result = k4.ec("run", "--protocol", folder, "--reuse", k4.run, env={"EC_RUN": str(run := tmp_path / "run")})
    assert launch_order(result) == ["C capture", "V", "C", "V", "C"]
    assert np.array_equal(column(run, "pa", "V2"), column(k4.run, "pa", "V2"))
    assert images["newer-image"].endswith(read(run / "launches/C-1.json")["observed"]["image_digest"])
    assert "This run reproduces" in k4.ec("summarize", "--run", run, "--against", k4.run).out
