"""Real llama-servers that a test starts itself, and that ec knows only by their URLs."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics

import platformdirs
import requests
from support import Ec, free_port, read, wait_for

from enginecompare.sources.gguf_conversion import convert_to_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


def smol_snapshot():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))


def write_smol_ggufs(folder):
    """F16.gguf, and under quants/ its Q8_0 and Q4_0."""
    (folder / "quants").mkdir()
    convert_to_gguf(smol_snapshot(), folder / "F16.gguf", "F16")
    for name in ("Q8_0", "Q4_0"):
        command = ["llama-quantize", "F16.gguf", f"quants/{name}.gguf", name]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)


@contextmanager
def ggufs_and_text(folder, text_name):
    """The folder, with those GGUFs and Python's help topics in it. It is large, and is deleted afterwards."""
    (folder / text_name).write_text("\n".join(topics.values()))
    write_smol_ggufs(folder)
    yield folder
    shutil.rmtree(folder)


@contextmanager
def ec_among(files, folder):
    """`ec` in a folder that has links to those files, with the user's own cache of engines."""
    for path in files.iterdir():
        (folder / path.name).symlink_to(path)
    runner = Ec(folder, cache=platformdirs.user_cache_path("enginecompare"))
    yield runner
    runner.stop_servers()
    shutil.rmtree(folder / "data", ignore_errors=True)


@contextmanager
def llama_server(gguf, *flags):
    """Gives its URL. Whatever it serves, it calls Q8_0."""
    port = free_port()
    fixed = "--alias", "Q8_0", "--host", "127.0.0.1", "--port", port, "--ctx-size", 8192, "--no-webui"
    command = list(map(str, ["llama-server", "--model", gguf, *fixed, *flags]))

    def is_ready():
        assert process.poll() is None, f"{command} has ended"
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=10).ok

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def mean_kl(ec, arm, panel="pa"):
    overall = read(ec.run / f"q/{panel}/{panel}-{arm}.json")["overall"]
    return next(overall[name]["value"] for name in overall if name.startswith("kl"))


def engine_of(ec, arm):
    return read(ec.run / f"q/captures/pa/{arm}.json")["engine"]


def study(ec, arms, *flags, model="F16.gguf", windows=8, status=0):
    """Drafts and runs one, on a few short windows. `arms` are forms by name."""
    amount = "--text", "text.txt", "--windows", windows, "--window-tokens", 64
    ec("init", "study", "--model", model, *(f"--arm={name}={form}" for name, form in arms.items()), *amount, *flags)
    return ec("run", "--protocol", "study", status=status)
