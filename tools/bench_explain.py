"""How often `ec explain` names a planted fault first, and how often it accuses a sound arm.

    python tools/bench_explain.py FOLDER [--seed N] [--only smol,urls,granite]

It needs llama-server and llama-quantize on PATH, and for Granite the cpu extra. The models are made in FOLDER, and are
kept there. A seed chooses each fault's place and size, and the text that is scored.
"""

import argparse
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import gguf
import numpy as np
import requests
from huggingface_hub import snapshot_download

from enginecompare.engines.options import usable_cores
from enginecompare.runs.settings import load_settings
from enginecompare.search.splicing import write_gguf
from enginecompare.sources.gguf_checkpoints import run_converter
from enginecompare.sources.gguf_conversion import CONVERTER, convert_to_gguf
from enginecompare.sources.gguf_header import packed_value, packed_values, read_gguf
from enginecompare.sources.web import download_package

MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-4.0-350m"}
HARMLESS = ["-ub 128", "-b 1024", "--poll 0", "-ctk f32", "--swa-full", "-tb 2", "--no-warmup"]
NOTHING, NOT_FOUND = "no cause", "not found"


class Case(NamedTuple):
    name: str
    baseline: str
    form: str
    wanted: object
    """The names of the true cause, or else what is wanted of an arm with none."""


def model_files(folder, family):
    folder = folder / family
    if not (folder / "Q4_K_M.gguf").is_file():
        folder.mkdir(parents=True, exist_ok=True)
        model = Path(snapshot_download(MODELS[family], allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt"]))
        if family == "smol":
            convert_to_gguf(model, folder / "F16.gguf", "F16")
        else:
            download_package(CONVERTER, folder / "converter", load_settings().cache_dir)
            run_converter(folder / "converter", model, folder / "F16.gguf", "F16")
        for name in ("Q8_0", "Q4_K_M"):
            subprocess.run(
                ["llama-quantize", "F16.gguf", f"{name}.gguf", name], cwd=folder, capture_output=True, check=True
            )
    return {name: folder / f"{name}.gguf" for name in ("F16", "Q8_0", "Q4_K_M")}


def copied(source, target, values=None, tensors=()):
    """With other numbers in its header, and with a share of the rows of some tensors exchanged among each other."""
    header = read_gguf(source)
    packed = {key: packed_value(value, "f") for key, value in (values or {}).items()}
    write_gguf(target, packed_values(header) | packed, header.tensors)
    for name, share in tensors:
        tensor = next(one for one in read_gguf(target).tensors if one.name == name)
        rows = np.memmap(target, np.uint8, "r+", tensor.start, tensor.size_bytes).reshape(tensor.shape[1], -1)
        rows[:: round(1 / share)] = np.roll(rows[:: round(1 / share)], 1, axis=0)
        rows.flush()
    return target


def requantised(source, target, name):
    """One tensor has lost all but its signs and scales, and yet has the type that it should."""
    copied(source, target)
    tensor = next(one for one in read_gguf(target).tensors if one.name == name)
    rows = np.memmap(target, np.uint8, "r+", tensor.start, tensor.size_bytes).reshape(tensor.shape[1], -1)
    values = gguf.dequantize(np.array(rows), kind := gguf.GGMLQuantizationType(tensor.type_id))
    rows[:] = gguf.quantize(np.sign(values) * abs(values).mean(axis=1, keepdims=True), kind)
    rows.flush()
    return target


def file_cases(files, work, chance, is_short):
    header = read_gguf(files["F16"])
    own = header.values["general.architecture"]
    base, epsilon, layers = (
        f"{own}.rope.freq_base",
        f"{own}.attention.layer_norm_rms_epsilon",
        header.of_the_model("block_count"),
    )

    def tensor(*kinds):
        return f"blk.{chance.randrange(layers)}.{chance.choice(kinds)}.weight"

    def harmless(count):
        return " ".join(chance.sample(HARMLESS, count))

    def in_file(name, baseline, file, key):
        return Case(name, baseline, f"llama-server:{file} {harmless(2)}", {key})

    def in_header(name, on, baseline, key, value):
        return in_file(name, baseline, copied(files[on], work / f"{name}.gguf", {key: value}), key)

    def in_tensor(name, on, baseline, key):
        return in_file(name, baseline, copied(files[on], work / f"{name}.gguf", tensors=[(key, 1)]), key)

    def flagged(name, on, flags, wanted):
        return Case(name, on, f"llama-server:{files[on]} {flags}", wanted)

    low, high = chance.choice([0.01, 0.03, 0.1]), chance.choice([10, 30, 100])
    scale = chance.choice([2, 4])
    yield in_header("rope-low", "Q8_0", "Q8_0", base, header.values[base] * low * (0.01 if is_short else 1))
    yield in_tensor("tensor-on-q4", "Q4_K_M", "Q4_K_M", tensor("ffn_down", "ffn_up", "attn_output"))
    yield in_header("scale-on-q4", "Q4_K_M", "Q4_K_M", f"{own}.rope.scaling.factor", chance.choice([2, 4, 8]))
    yield flagged("cache", "Q8_0", f"{chance.choice(HARMLESS[:3])} -ctk q4_0 --keep 8", {"-ctk"})
    yield in_tensor("tensor", "Q8_0", "Q8_0", tensor("attn_q", "attn_v", "ffn_gate"))
    together = f"llama-server:{files['Q8_0']} --rope-scaling linear {harmless(1)} --rope-scale {scale}"
    yield Case("together", "unscaled", together, {"rope-scaling", "rope-scale"})
    if not is_short:
        yield in_header("rope-high", "Q4_K_M", "Q4_K_M", base, header.values[base] * high)
        yield in_header("epsilon", "Q8_0", "Q8_0", epsilon, chance.choice([0.03, 0.1, 0.3]))
        # Here every tensor differs from the baseline's.
        yield in_tensor(
            "among-types", "Q4_K_M", "Q8_0", f"blk.{chance.choice([0, 1, 2, layers - 2, layers - 1])}.ffn_down.weight"
        )
        key = tensor("ffn_down", "ffn_up")
        yield in_file("signs", "Q8_0", requantised(files["Q8_0"], work / "signs.gguf", key), key)
        yield flagged(
            "base-flag", "Q4_K_M", f"{harmless(4)} --rope-freq-base {header.values[base] * low:g}", {"rope-freq-base"}
        )
        yield flagged("scale-flag", "Q8_0", f"--rope-freq-scale {1 / scale} {harmless(3)}", {"rope-freq-scale"})
    for number in range(2 if is_short else 16):
        yield flagged(f"sound-{number}", ("Q4_K_M", "Q8_0")[number % 2], harmless(1 + number % 3), NOTHING)


@contextmanager
def served(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fixed = "--alias", "m", "--host", "127.0.0.1", "--port", port, "-c", 4096, "-t", usable_cores(), "--no-webui"
    command = ["llama-server", "-m", *arguments, *fixed]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(requests.ConnectionError):
                    if requests.get(f"http://127.0.0.1:{port}/health", timeout=10).ok:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def url_cases(files, work, chance, stack):
    def case(name, on, flags, wanted, file=None):
        return Case(name, on, stack.enter_context(served(file or files[on], *flags)), wanted)

    (template := work / "doubled.jinja").write_text("{{ '<|im_start|>' }}" + read_gguf(files["F16"]).chat_template)
    altered = [(f"blk.{layer}.ffn_up.weight", 0.1) for layer in chance.sample(range(30), 12)]
    yield case("rope-low", "Q8_0", ["--rope-freq-base", chance.choice([2000, 5000, 10_000])], {"rope.freq_base"})
    yield case("rope-high", "Q4_K_M", ["--rope-freq-base", chance.choice([1e6, 2e6, 5e6])], {"rope.freq_base"})
    yield case("scale", "Q4_K_M", ["--rope-scale", chance.choice([2, 3, 4])], {"rope.scaling.factor"})
    yield case("cache", "Q8_0", ["-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on"], {"cache-type"})
    yield case("other-file", "Q8_0", [], {"Q4_K_M"}, files["Q4_K_M"])
    twice = ["--chat-template-file", template, "--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
    yield case("bos", "Q8_0", twice, {"bos"})
    yield case("altered", "Q8_0", [], NOT_FOUND, copied(files["Q8_0"], work / "altered.gguf", tensors=altered))
    yield case("sound-0", "Q8_0", ["-ub", 64], NOTHING)
    yield case("sound-1", "Q4_K_M", ["-b", 256], NOTHING)


def ec(work, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "enginecompare", *map(str, arguments)], cwd=work, capture_output=True, text=True
    )
    with (work / "log.txt").open("a") as log:
        print("$ ec", *arguments, f"\n{done.stderr}{done.stdout}", file=log)
    if done.returncode not in (0, 1):
        sys.exit(f"ec {arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def measured(folder, part, seed):
    """Each case, with whether it came out right and the seconds that it took."""
    chance, work = random.Random(f"{part} {seed}"), folder / f"seed-{seed}" / part
    files = model_files(folder, "granite" if part == "granite" else "smol")
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    baselines = {name: f"llama-server:{files[name]}" for name in ("Q8_0", "Q4_K_M")}
    with ExitStack() as stack:
        if part == "urls":
            cases, amount = list(url_cases(files, work, chance, stack)), ["--generated"]
        else:
            cases = list(file_cases(files, work, chance, part == "granite"))
            baselines["unscaled"] = f"{baselines['Q8_0']} --rope-scaling none"
            (work / "text.txt").write_text("\n".join(chance.sample(list(topics.values()), len(topics))))
            windows, tokens = (9, 96) if part == "granite" else (10, 192)
            amount = ["--text", "text.txt", "--windows", windows, "--window-tokens", tokens]
        arms = [f"--arm={name}={form}" for name, form in (baselines | {one.name: one.form for one in cases}).items()]
        ec(work, "init", "study", "--model", files["F16"], "--blocks", "q", *arms, *amount)
        if part == "urls":
            shorten(work / "study/protocol.toml", seed)
        ec(work, "run", "--protocol", "study")
    for case in cases:
        started = time.monotonic()
        said = json.loads(
            ec(work, "explain", case.name, "--baseline", case.baseline, "--run", "results/study", "--json")
        )
        seconds, first = time.monotonic() - started, next(iter(said["causes"]), None)
        if isinstance(case.wanted, set):
            is_right = bool(first) and set(first["names"]) == case.wanted
        else:
            is_right = not first and (case.wanted == NOTHING or NOT_FOUND in said["found"])
        text = f"{first['text']} ({first.get('share') or 0:.0%})" if first else said["found"]
        print(
            f"{'right' if is_right else 'WRONG'} {part}/{case.name}, {seconds:.0f} s, {said['trials']} trials: {text}",
            flush=True,
        )
        yield case, is_right, seconds
    for file in work.glob("*.gguf"):
        file.unlink()


def shorten(protocol, seed):
    """To a few greedy replies, which are all that `ec explain` reads."""
    import tomlkit

    document = tomlkit.parse(protocol.read_text())
    kept = {key: document["generated"][key] for key in ("teacher", "arms", "tasks")}
    document["generated"] = kept | {"prompts": 12, "max_tokens": 24, "seed": seed, "stop_early": False}
    document.pop("panels", None)
    document["comparisons"] = [{"baseline": kept["arms"][0], "candidate": kept["arms"][1], "measures": ["gen.regret"]}]
    protocol.write_text(tomlkit.dumps(document))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="smol,urls,granite")
    given = parser.parse_args()
    results = [
        (part, *one) for part in given.only.split(",") for one in measured(given.folder.resolve(), part, given.seed)
    ]
    for title, kind in (
        ("Planted, and named first", set),
        ("Sound, and given no cause", NOTHING),
        ("Unknown, and not found", NOT_FOUND),
    ):
        own = [is_right for _, case, is_right, _ in results if kind in (case.wanted, type(case.wanted))]
        print(f"{title}: {sum(own)} of {len(own)}")
    if times := [seconds for part, case, _, seconds in results if part != "granite" and isinstance(case.wanted, set)]:
        print(
            f"With SmolLM2, the median case took {statistics.median(times):.0f} s, and the longest {max(times):.0f} s"
        )
