"""The toy protocols through `ec run`, with the real adapters."""

from types import SimpleNamespace

import numpy as np
import pytest
from fake_cuteafd import cuteafd_logprobs
from fake_vllm import fake_logits
from gpu_study_support import NOISE, files_holding
from precision_support import close, joined, kl, logp, nll, reference_oracle
from support import ROOT, read

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study(world, toy_k325, tmp_path_factory):
    with world.docker(pulled=False) as docker:
        ec = world.ec(tmp_path_factory.mktemp("study"), docker)
        result = ec("run", "--protocol", toy_k325, "--json")
        yield SimpleNamespace(ec=ec, run=ec.run, docker=docker, result=result)


def column(run, panel, label, name="kl"):
    return np.load(run / "q" / panel / f"{panel}-{label}.rows.npz")[name]


def test_the_run_verifies_and_leaves_no_container(study):
    assert study.result.json["failures"] == [] and study.docker.present == []
    assert {step["status"] for step in read(study.run / "RUN.json")["steps"].values()} == {"done"}
    study.ec("verify", study.run)


def test_engines_are_switched_in_the_studys_order(study):
    starts = [line.split() for line in study.result.err.splitlines() if line.startswith("Starting arm")]
    order = [words[2] + " capture" * ("capture" in words) for words in starts]
    assert order == ["C1 capture", "C0 capture", "V1 capture", "V2 capture", "V1", "C1", "V1", "C1", "V1", "V1", "C1"]
    assert len(study.docker.started) == len(order)


def test_every_launch_is_as_declared_and_its_log_is_kept(study):
    launches = {path.stem: read(path) for path in (study.run / "launches").iterdir()}
    for name, launch in launches.items():
        arm, number = name.split("-")
        assert launch["differences"] == []
        assert launch["pins"]["image"]["reference"].endswith(launch["observed"]["image_digest"])
        assert launch["observed"]["pool_tokens"] == {"C": 4726784, "V": 4707515}[arm[0]]
        assert "loading" in (study.ec.data / "engines" / arm / f"server-{number}.log").read_text()
    assert len(launches) == 11


def test_pa_scores_each_cuteafd_window_from_its_first_position(study, world):
    teacher = world.teacher
    expected = [
        kl(logp(teacher.values["teacher"][id_]), logp(cuteafd_logprobs(tokens, world.vocab, NOISE["k325-core-fp8"], 1)))
        for id_, tokens in teacher.tokens.items()
    ]
    close(column(study.run, "pa", "C1"), np.concatenate(expected))


def test_the_forks_passes_share_a_launch_and_v2_has_its_own(study, world):
    for label, launch in (("V1", 3), ("V1r", 3), ("V2", 4)):
        seed = int(study.docker.started[launch - 1].output[0].split()[-1])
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
    assert [request["ExitCode"] for request in study.docker.execs] == [0, 0, 3]


def test_the_bench_keys_are_in_no_file_and_on_no_command_line(study):
    keys = {request["Env"][0].removeprefix("CUTEAFD_API_KEY=") for request in study.docker.execs}
    assert len(keys) == 2
    for key in keys:
        assert files_holding(key, study.ec.folder) == []
        assert key not in study.result.err + str([request["Cmd"] for request in study.docker.execs])
    assert files_holding("accepting the key <secret>", study.ec.data)


def test_no_dump_is_left(study):
    assert (
        list(study.ec.data.glob("engines/*/dumps/*")) + list(study.ec.data.glob("engines/*/capture/out/*.rows")) == []
    )


def test_only_python_files_are_copied_from_the_image(study):
    assert set(read(study.run / "sources/vllm-source.json")["files"]) == {f"vllm/core/m{n}.py" for n in range(40)}


def test_a_second_run_launches_nothing(study):
    containers = len(study.docker.started)
    study.ec("run")
    assert len(study.docker.started) == containers


def test_f1_takes_over_the_studys_results_and_launches_only_its_own_arms(study, world, toy_k325, tmp_path):
    follow_up = (ROOT / "protocol/glm53-k325-f1/protocol.toml").read_text()
    (folder := world.folder / "toy-f1").mkdir()
    (folder / "protocol.toml").write_text(
        follow_up.replace('extends = "glm53-k325"', f'extends = "../{toy_k325.name}"')
    )
    comparisons = [{"baseline": "C1", "candidate": "F1c", "measures": ["pb.kl"]}]
    protocol = world.protocol("f1-precision", folder, ["block_t"], comparisons=comparisons)
    with world.docker() as docker:
        places = {"EC_RUN": str(run := tmp_path / "run"), "DOCKER_HOST": docker.host}
        study.ec("run", "--protocol", protocol, "--reuse", study.run, env=places)
    assert len(docker.started) == 4
    assert np.array_equal(column(run, "pb", "V2"), column(study.run, "pb", "V2"))
    assert column(run, "pb", "F1c").mean() < column(run, "pb", "F1a").mean() == column(run, "pb", "C1").mean()


def test_k4_takes_the_top_20_without_plugin_dumps_or_fidelity_tool(world, tmp_path):
    protocol = world.protocol(
        "k4-precision",
        world.toy_protocol("glm53-k4"),
        ["block_t", "block_l"],
        comparisons=[{"baseline": "V", "candidate": "C", "measures": ["pa.kl", "pb.kl", "q2.nll"]}],
    )
    with world.docker() as docker:
        ec = world.ec(tmp_path, docker)
        assert ec("run", "--protocol", protocol, "--json").json["failures"] == []
    configs = str([container.config for container in docker.started])
    assert (
        len(docker.started) == 4 and docker.execs == [] and "kld-plugin" not in configs and "--dump-root" not in configs
    )

    teacher = world.teacher
    rows = {id_: cuteafd_logprobs(tokens, world.vocab, NOISE["k4"], 1) for id_, tokens in teacher.tokens.items()}
    close(
        column(ec.run, "pa", "C", "nll"),
        np.concatenate([nll(rows[id_], teacher.next_tokens(id_)) for id_ in rows]),
        1e-6,
    )
    full = np.concatenate([kl(logp(teacher.values["teacher"][id_]), logp(rows[id_])) for id_ in rows])
    coarse = column(ec.run, "pa", "C")
    assert (coarse <= full + 1e-6).all() and 0 < coarse.mean() < full.mean()
    assert column(ec.run, "pb", "C-f1c").mean() < column(ec.run, "pb", "C").mean()
