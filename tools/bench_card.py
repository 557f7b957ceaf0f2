"""Hold a model card against `llama-perplexity --kl-divergence`: its figures, and its time by the clock.

    python tools/bench_card.py TEACHER.gguf QUANTISED.gguf... --text FILE [--chunks 16] [--tokens 512] [--repeats 2]
    python tools/bench_card.py TEACHER.gguf --tiny --text FILE --chunks 64

Both use the build of llama.cpp that is on PATH, the same rows and the same threads. ec is timed from `ec init` to the
table: once with an empty cache, and once with the teacher's sketch in it. `--tiny` first makes a model of two narrow
layers with the teacher's vocabulary, and four files of it. It stands in for a GPU, where a tool's own work is what one
waits for. Exits with 1 if a perplexity is more than 0.1% off, or a mean KL more than 1%.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gguf
import numpy as np

from enginecompare.engines.options import usable_cores

_TINY_WIDTH, _TINY_TYPES = 64, ("Q8_0", "Q5_1", "Q5_0", "Q4_0")


class Figures(NamedTuple):
    perplexity: float
    kl: float

    def agree_with(self, other: "Figures") -> bool:
        return abs(self.perplexity / other.perplexity - 1) <= 0.001 and abs(self.kl / other.kl - 1) <= 0.01


class Job(NamedTuple):
    teacher: Path
    files: list[Path]
    text: Path
    chunks: int
    tokens: int


def _output(*command: object, statuses: tuple[int, ...] = (0,), **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    if done.returncode not in statuses:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def write_tiny_model(like: Path, target: Path) -> None:
    """Seeded random weights, with the tokenizer of another GGUF."""
    fields, writer = gguf.GGUFReader(like).fields, gguf.GGUFWriter(target, "llama")
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_block_count(2)
    writer.add_context_length(8192)
    writer.add_embedding_length(_TINY_WIDTH)
    writer.add_feed_forward_length(_TINY_WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    generator, vocab = np.random.default_rng(0), len(fields["tokenizer.ggml.tokens"].data)

    def add(name: str, rows: int, scale: float) -> None:
        writer.add_tensor(f"{name}.weight", generator.normal(0, scale, (rows, _TINY_WIDTH)).astype(np.float16))

    add("token_embd", vocab, 1)
    add("output", vocab, 0.3)
    for name in ("output_norm", *(f"blk.{layer}.{part}_norm" for layer in (0, 1) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}.weight", np.ones(_TINY_WIDTH, np.float32))
    for layer in (0, 1):
        for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            add(f"blk.{layer}.{part}", _TINY_WIDTH, 0.1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tiny_files(like: Path, folder: Path) -> list[Path]:
    write_tiny_model(like, folder / "F16.gguf")
    for name in _TINY_TYPES:
        _output("llama-quantize", folder / "F16.gguf", folder / f"{name}.gguf", name)
    return [folder / f"{name}.gguf" for name in ("F16", *_TINY_TYPES)]


def by_llama_perplexity(job: Job, scratch: Path) -> list[Figures]:
    command = ["llama-perplexity", "-f", job.text, "-c", job.tokens, "--chunks", job.chunks, "-t", usable_cores()]
    command += ["--no-escape", "--kl-divergence-base", scratch / "base.kld"]
    _output(*command, "-m", job.teacher)
    reports = [_output(*command, "-m", file, "--kl-divergence") for file in job.files]
    patterns = r"Mean PPL\(Q\) +: +(\S+)", r"Mean +KLD: +(\S+)"
    return [Figures(*(float(re.findall(pattern, report)[0]) for pattern in patterns)) for report in reports]


def by_ec(study: str, job: Job, scratch: Path) -> list[Figures]:
    ec, names = [sys.executable, "-m", "enginecompare"], [f"arm{number}" for number in range(len(job.files))]
    env = os.environ | {"EC_CACHE_DIR": str(scratch / "cache"), "EC_DATA_DIR": str(scratch / "data")}
    arms = [f"--arm={name}={file}" for name, file in zip(names, job.files, strict=True)]
    rows = ["--text", job.text, "--like-llama-perplexity", "--windows", job.chunks, "--window-tokens", job.tokens]
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    _output(*ec, "init", study, "--model", job.teacher, *arms, *rows, env=env, cwd=scratch)
    # Random weights predict no text, so their rows look shifted, and that exits with 1.
    _output(*ec, "run", "--protocol", study, statuses=(0, 1), env=env, cwd=scratch)
    means = [json.loads((scratch / f"results/{study}/q/pa/pa-{name}.json").read_text())["overall"] for name in names]
    return [Figures(math.exp(mean["nll"]["value"]), mean["kl"]["value"]) for mean in means]


def compare(job: Job, repeats: int) -> bool:
    programs = {
        "llama-perplexity": by_llama_perplexity,
        "ec": partial(by_ec, "first"),
        "ec with its teacher cached": partial(by_ec, "second"),
    }
    figures, seconds = {}, {name: [] for name in programs}
    with TemporaryDirectory() as scratch:  # the first use after an install compiles the kernel
        by_ec("warm-up", job._replace(files=job.files[:1], chunks=1), Path(scratch))
    for repeat in range(repeats):
        with TemporaryDirectory() as scratch:
            # They take turns to go first, since a machine's speed wanders by more than they differ.
            for name in sorted(programs) if repeat % 2 else programs:
                started = time.monotonic()
                figures[name] = programs[name](job, Path(scratch))
                seconds[name].append(time.monotonic() - started)
    theirs, ours = figures["llama-perplexity"], figures["ec"]
    print("| File | Perplexity, llama-perplexity | `ec` | Mean KL, llama-perplexity | `ec` |\n|---|--:|--:|--:|--:|")
    for file, their, our in zip(job.files, theirs, ours, strict=True):
        print(f"| {file.stem} | {their.perplexity:.4f} | {our.perplexity:.4f} | {their.kl:.6f} | {our.kl:.6f} |")
    for name, times in seconds.items():
        ratio = sum(times) / sum(seconds["llama-perplexity"])
        print(f"{name}: {', '.join(f'{one:.1f}' for one in times)} s, ratio {ratio:.2f}")
    return all(map(Figures.agree_with, ours, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=lambda text: Path(text).absolute(), nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        teacher, *files = tiny_files(given.models[0], Path(folder)) if given.tiny else given.models
        agrees = compare(Job(teacher, files, given.text.absolute(), given.chunks, given.tokens), given.repeats)
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
