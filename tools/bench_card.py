"""Hold a model card against `llama-perplexity --kl-divergence`: its figures, and its time by the clock.

    python tools/bench_card.py TEACHER.gguf QUANTISED.gguf... --text FILE
        [--chunks 16] [--tokens 512] [--discard-rows] [--repeats 4]

Both use the build of llama.cpp that is on PATH, the same rows and the same threads. ec is timed from `ec init` to the
table, with an empty cache. Exits with 1 if a perplexity is more than 0.1% off, or a mean KL more than 1%.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from enginecompare.engines.options import usable_cores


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


def _output(*command: object, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


def by_llama_perplexity(job: Job, scratch: Path) -> list[Figures]:
    command = ["llama-perplexity", "-f", job.text, "-c", job.tokens, "--chunks", job.chunks, "-t", usable_cores()]
    command += ["--no-escape", "--kl-divergence-base", scratch / "base.kld"]
    _output(*command, "-m", job.teacher)
    reports = [_output(*command, "-m", file, "--kl-divergence") for file in job.files]
    patterns = r"Mean PPL\(Q\) +: +(\S+)", r"Mean +KLD: +(\S+)"
    return [Figures(*(float(re.findall(pattern, report)[0]) for pattern in patterns)) for report in reports]


def by_ec(job: Job, scratch: Path, *flags: str) -> list[Figures]:
    ec, names = [sys.executable, "-m", "enginecompare"], [f"arm{number}" for number in range(len(job.files))]
    env = os.environ | {"EC_CACHE_DIR": str(scratch / "cache"), "EC_DATA_DIR": str(scratch / "data")}
    arms = [f"--arm={name}={file}" for name, file in zip(names, job.files, strict=True)]
    rows = ["--text", job.text, "--like-llama-perplexity", "--windows", job.chunks, "--window-tokens", job.tokens]
    _output(*ec, "init", scratch / "card", "--model", job.teacher, *arms, *rows, env=env)
    _output(*ec, "run", "--protocol", scratch / "card", "--run", scratch / "run", *flags, env=env)
    means = [json.loads((scratch / f"run/q/pa/pa-{name}.json").read_text())["overall"] for name in names]
    return [Figures(math.exp(mean["nll"]["value"]), mean["kl"]["value"]) for mean in means]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--discard-rows", action="store_true")
    parser.add_argument("--repeats", type=int, default=4)
    given = parser.parse_args()
    job = Job(given.teacher, given.files, given.text, given.chunks, given.tokens)
    flags = ["--discard-rows"] if given.discard_rows else []
    programs = {"llama-perplexity": by_llama_perplexity, "ec": lambda job, scratch: by_ec(job, scratch, *flags)}
    figures, seconds = {}, {name: [] for name in programs}
    for repeat in range(given.repeats):
        # They take turns to go first, since a machine's speed wanders by more than they differ.
        for name in sorted(programs, reverse=repeat % 2 == 1):
            with TemporaryDirectory() as scratch:
                started = time.monotonic()
                figures[name] = programs[name](job, Path(scratch))
                seconds[name].append(time.monotonic() - started)
    theirs, ours = figures["llama-perplexity"], figures["ec"]
    print("| File | Perplexity, llama-perplexity | `ec` | Mean KL, llama-perplexity | `ec` |\n|---|--:|--:|--:|--:|")
    for file, their, our in zip(job.files, theirs, ours, strict=True):
        print(f"| {file.stem} | {their.perplexity:.4f} | {our.perplexity:.4f} | {their.kl:.6f} | {our.kl:.6f} |")
    for name, times in seconds.items():
        print(f"{name}: {', '.join(f'{one:.0f}' for one in times)} s")
    print(f"ec takes {sum(seconds['ec']) / sum(seconds['llama-perplexity']):.2f} times as long.")
    sys.exit(not all(map(Figures.agree_with, ours, theirs)))


if __name__ == "__main__":
    main()
