"""`ec fetch` of the kinds of source that only the two-GPU study has."""

import pytest
from docker_api import FakeDocker
from precision_support import sha256
from support import read


@pytest.fixture
def ec(world, tmp_path):
    return world.ec(tmp_path)


def test_the_teacher_is_laid_out_for_scoring(ec, toy_k325, world):
    ec("fetch", "--protocol", toy_k325, "--only", "teacher")
    [manifest] = ec.folder.glob("cache/teacher-set/*/dataset-manifest.json")
    download = world.snapshot("teacher-files", "dataset")
    entries = read(manifest)["logit_files"]
    assert [entry["window_id"] for entry in entries] == list(world.teacher.rows)
    for index, entry in enumerate(entries):
        assert (manifest.parent / entry["path"]).samefile(download / f"teacher/logits/window-{index:04d}.safetensors")
        assert entry["token_ids_sha256"] == sha256(
            download / f"calibration/windows/arrays/final-{index:04d}.tokens.npy"
        )
    assert (manifest.parent / "calibration/panel-v1/arrays/causal-mask-2048.npy").is_file()


def test_a_pull_that_fails_half_way_gives_the_daemons_reason(ec, toy_k325):
    routes = {
        "GET /images/.+/json": (404, {"message": "No such image"}),
        "POST /images/create": (200, {"errorDetail": {"message": "no space left on device"}}),
    }
    with FakeDocker(routes) as docker:
        result = ec("fetch", "--protocol", toy_k325, "--only", "vllm-image", env={"DOCKER_HOST": docker.host}, status=3)
    assert "Cannot pull" in result.err and "no space left on device" in result.err


@pytest.mark.parametrize(
    ("key", "pin", "status", "message"),
    [
        ("cuteafd", {"commit": "00000000"}, 2, "the protocol pins v3.0.1 (00000000)"),
        ("vllm-launcher", {"sha256": {"start.sh": "0" * 64}}, 2, "does not have the pinned sha256"),
    ],
    ids=["commit", "start.sh"],
)
def test_a_source_that_is_not_the_pinned_one_is_refused(ec, world, toy_k325, key, pin, status, message):
    protocol = world.protocol(f"wrong-{key}", toy_k325, sources={key: pin})
    assert message in ec("fetch", "--protocol", protocol, "--only", key, status=status).err
    assert not (ec.run / "sources" / f"{key}.json").exists()
