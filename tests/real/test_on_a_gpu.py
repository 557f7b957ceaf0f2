"""What a GPU changes. On CUDA these are the gpu tier, and all that can also runs on Mesa's software Vulkan device."""

import glob
import re
import shutil

import pytest
from build_llama_cpp import RELEASES
from real_support import engine_of, mean_kl, study
from support import edit, needs, needs_cpu_extra, read, serving_folder
from tiny_model import LAYERS

from enginecompare.base.gpus import read_gpus

SOFTWARE = glob.glob("/usr/share/vulkan/icd.d/lvp_icd*")  # noqa: PTH207
on_cuda = [pytest.mark.gpu, needs(read_gpus() and RELEASES.is_dir(), "needs an NVIDIA GPU: see tools/test-gpu")]
on_vulkan = needs(SOFTWARE, "needs mesa-vulkan-drivers")


@pytest.fixture(params=[pytest.param("cuda", marks=on_cuda), pytest.param("vulkan", marks=on_vulkan)])
def server(request, tiny):
    """The form of an arm, up to its flags."""
    if request.param == "vulkan":
        tiny.env |= {"VK_ICD_FILENAMES": SOFTWARE[0], "GGML_VK_VISIBLE_DEVICES": "0"}
        yield "llama-server@9222:F16.gguf"
    else:
        with serving_folder(RELEASES) as tiny.env["EC_GITHUB_MIRROR"]:
            yield "llama-server@1:F16.gguf"


def served_placement(ec, arm):
    ec("serve", arm)
    ec("serve", "--stop")
    return read(ec.run / f"launches/{arm}-1.json")["observed"]["placement"]


def test_rows_have_the_placement_of_the_server(tiny, server):
    flags = {"cpu": "--device none", "whole": "", "part": "-ngl 2", "ot": "-ot ffn_.*weight=CPU"}
    said = study(tiny, {name: f"{server} {words}" for name, words in flags.items()}, "--teacher", "cpu", windows=2).said
    placed = {name: engine_of(tiny, name)["placement"] for name in ("whole", "part", "ot")}
    assert placed == {name: served_placement(tiny, name) for name in placed}
    assert engine_of(tiny, "teacher")["placement"]["devices"] == []
    layers = [(one["gpu_layers"], one["spilled_bytes"] > 0) for one in placed.values()]
    assert layers == [(LAYERS + 1, False), (2, True), (LAYERS + 1, True)]
    assert f"2 of {LAYERS + 1} layers" in said and all(0 < mean_kl(tiny, name) < 1e-3 for name in placed)


def test_a_teacher_that_does_not_fit_is_placed_as_the_server_fits_it(tiny, server):
    """Each layer's cache takes 128 MiB, and all but about three times that is to be left free."""
    study(tiny, {"arm": server}, windows=1)
    log = next(tiny.data.glob("engines/*/check/server-1.log")).read_text()
    free_mib = int(re.findall(r"using device .* - (\d+) MiB free", log)[-1])
    tiny.env["EC_RUN"], tiny.run = str(tiny.folder / "tight"), tiny.folder / "tight"
    shutil.rmtree(tiny.folder / "study")
    tight = f"{server} -c {2**18} -np 32 --fit-target {free_mib - 400}"
    study(tiny, {"tight": tight, "cpu": f"{server} --device none"}, "--teacher", "tight", windows=1)
    placement = engine_of(tiny, "teacher")["placement"]
    assert 0 < placement["gpu_layers"] <= LAYERS and placement == served_placement(tiny, "tight")
    assert mean_kl(tiny, "cpu") < 1e-3


@pytest.mark.parametrize("device", [pytest.param("auto", marks=on_cuda), pytest.param("cpu", marks=needs_cpu_extra)])
def test_transformers_gives_the_rows_of_the_cpu(tiny, device):
    arms = {
        "cpu": "transformers:float32 --device cpu --chunk_tokens 16",
        "arm": f"transformers:float32 --device {device}",
    }
    study(tiny, arms, "--teacher", "cpu", "--blocks", "q", model="model")
    assert mean_kl(tiny, "arm") < 1e-6
    assert engine_of(tiny, "arm")["placement"]["devices"] == ([read_gpus()[0].name] if device == "auto" else [])


@pytest.mark.parametrize("server", [pytest.param("cuda", marks=on_cuda)], indirect=True)
def test_nvml_sees_a_timed_server(tiny, server):
    tiny("init", "study", "--model", "F16.gguf", "--arm", f"arm={server}", "--blocks", "t")
    edit(tiny.folder / "study/protocol.toml", "rounds = {side_by_side = false", "rounds = {cap = 4")
    tiny("run", "--protocol", "study", status=None)
    samples = read(tiny.run / "t/arm-block-t.json")["telemetry"]
    assert max(gpu["used_mib"] for sample in samples for gpu in sample["gpus"]) > 100
    assert read_gpus()[0].name in read(tiny.run / "answer.json")["measured"]["Ran on"]
