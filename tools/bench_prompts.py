"""Times `ec build-prompts` on a set of the study's shape: 18 Q2 windows, 48 Block T prompts and 16 for Block L.

The tokenizer is SmolLM2's and the text is from the Docutils archive, both as cpu-demo pins them.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Docutils has no book, so each long document joins its files in another order.
DOCUMENTS = {f"{kind[0]}{number}": kind for kind in ("prose", "code") for number in range(4)}
PATTERNS = {"prose": "docs/**/*.txt", "code": "docutils/**/*.py"}
POOL = """
pools.{name} = {{ source = "docutils", include = ["{pattern}"], min_bytes = 2048, seed = {seed} }}
documents.{name} = {{ kind = "{kind}", pool = "{name}", tokens = 131072 }}
"""
HEAD = """
format = 1
title = "Prompt benchmark"
extends = "cpu-demo"
without = ["panels", "block_t", "block_l", "comparisons", "documents", "tasks"]
sources.docutils.include = ["docs/**/*.txt", "docutils/**/*.py"]
tasks.prose = { file = "stage0/small/throughput.toml", where = { kind = "prose" } }
tasks.code = { file = "stage0/small/throughput.toml", where = { kind = "code" } }
tasks.t-json = { file = "stage0/json/throughput.toml", wrapper = "stage0/wrappers/json.jinja", check = "json", max_tokens = 896, take = 4 }
tasks.l-json = { file = "stage0/json/long-output.toml", wrapper = "stage0/wrappers/json.jinja", check = "json" }
"""  # noqa: E501
BLOCKS = """
[panels.q2]
kind = "pair"
arms = ["Q8_0", "Q4_0"]
documents = ["p0", "p1", "p2", "c0", "c1", "c2"]
lengths = [32768, 65536, 131072]
scored_rows = 4096

[block_t]
arms = ["Q8_0"]
lengths = [1024, 8192, 32768, 131072]
levels = [1]
max_tokens = 1024
contents.prose = { tasks = ["prose"], context = "p3" }
contents.code = { tasks = ["code"], context = "c3" }
contents.reasoning = { tasks = ["prose"], context = "p0", lengths = [1024, 8192] }
contents.json = { tasks = ["t-json"], context = "c0", lengths = [1024, 8192] }

[block_l]
arms = ["Q8_0"]
contents = { prose.tasks = ["prose"], code.tasks = ["code"], reasoning.tasks = ["prose"], json.tasks = ["l-json"] }
stages.L1 = { cap = 8192 }
"""


def main() -> None:
    pools = "".join(
        POOL.format(name=name, kind=kind, pattern=PATTERNS[kind], seed=seed)
        for seed, (name, kind) in enumerate(DOCUMENTS.items())
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "study").mkdir()
        (folder / "study/protocol.toml").write_text(HEAD + pools + BLOCKS)
        places = ["--protocol", folder / "study", "--run", folder / "run", "--data-dir", folder / "data"]

        def ec(*arguments: str) -> None:
            subprocess.run([sys.executable, "-m", "enginecompare", *arguments, *map(str, places)], check=True)

        ec("fetch", "--only", "smollm2-tokenizer", "--only", "docutils")
        load, started = os.getloadavg()[0], time.monotonic()
        cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        ec("build-prompts")
        seconds, cpu = time.monotonic() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
        cells = json.loads((folder / "run/prompts/t-index.json").read_text())["cells"]
    exact = sum(cell["deviation"] == 0 for cell in cells)
    print(f"{seconds:.1f} s, {cpu:.1f} CPU-seconds, load {load:.1f} before; {exact} of {len(cells)} lengths exact")


if __name__ == "__main__":
    main()
