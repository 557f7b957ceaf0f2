"""Every command of docs/published-study.md, in its order, with the toy protocols in place of the study's."""

import re

import pytest
from docker_support import needs_docker
from docs_support import indented_commands
from gpu_study_support import World
from support import ROOT, read

pytestmark = [pytest.mark.lengthy, needs_docker]

PAGE = ROOT / "docs/published-study.md"
STEP_5A = [["capture", "C1", "--panel", "pa"], ["score", "--panel", "pa"]]


def toy_protocols(world):
    toy_k325 = world.toy_protocol("glm53-k325-r2")
    k4 = world.protocol("guide-k4", world.toy_protocol("glm53-k4-r2"), block_l={"min_host_memory_gib": 0.01})
    f1 = world.follow_up("glm53-k325-f1-r2", world.follow_up("glm53-k325-f1", toy_k325))
    sizes = {"lengths": ["2k"], "skips": [], "drift": {"lengths": ["2k"]}}
    # The toy windows reach only the first range of contexts.
    asked = [{"baseline": "C1", "candidate": "F1c", "measures": ["pb.kl-in-0-2K", "t.ttft"]}]
    f1 = world.protocol("guide-f1", f1, block_t=sizes, panels={"pb": {"buckets": ["0-2K"]}}, comparisons=asked)
    return {
        "glm53-k325-r2": toy_k325,
        "glm53-k325-f1-r2": f1,
        "glm53-k4-r2": k4,
        "glm53-k4-f1c": world.protocol("guide-f1c", world.follow_up("glm53-k4-f1c", k4), block_t=sizes),
        "newer-cuteafd": world.newer_cuteafd(k4),
    }


def test_the_guide_from_its_first_step_to_its_last(images, daemon, started, tmp_path_factory):
    world, tmp_path = World(tmp_path_factory.mktemp("world"), images, daemon), tmp_path_factory.mktemp("guide")
    ec, commands = world.ec(tmp_path), indented_commands(PAGE)
    ec.env["EC_RUN"] = re.findall(r"`export EC_RUN=(.*?)`", PAGE.read_text())[0]
    words = toy_protocols(world) | {"$EC_RUN": ec.env["EC_RUN"], "CHECKOUT": "results/5a"}

    # Step 5a is a run of its own. It also stands in for the study's results.
    for command in (["fetch"], ["build-prompts"], *STEP_5A):
        ec(*command, "--protocol", words["glm53-k325-r2"], env={"EC_RUN": "results/5a"})

    said = {}
    # The toy checkpoints have no tensors to compare.
    for command in (one for one in commands if one[0] != "checkpoints"):
        # The doctor finds no GPUs here.
        result = ec(*(words.get(word, word) for word in command), status=1 if command[0] == "doctor" else 0)
        said[" ".join(command)] = result.out
    assert "This run reproduces" in said["summarize --against CHECKOUT"]
    for run in ("glm53-k325-r2", "f1", "glm53-k4-r2", "f1c", "newer"):
        assert ec("verify", f"results/{run}").out.splitlines()[-1].startswith("OK, digest")
    assert {step["status"] for step in read(tmp_path / ec.env["EC_RUN"] / "RUN.json")["steps"].values()} == {"done"}
    assert daemon.present == []
