"""Builds eight windows from text files of 2, 20 and 500 MB, and reports the time and the most memory that each takes.

The tokenizer is SmolLM2's and the text is the Docutils manual over and over, both as cpu-demo pins them. Every file
begins alike, so all must give the tokens that the smallest gives when it is tokenized whole.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from enginecompare.base.windows import tokens_sha256
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.sources.fetching import locate
from enginecompare.workflow.opening import RunChoice, planned_run

WINDOWS, WINDOW_TOKENS = 8, 256
PROTOCOL = f"""
format = 1
title = "A long text"
extends = "cpu-demo"
without = ["panels", "block_t", "block_l", "comparisons", "documents", "tasks"]
sources.long = {{ kind = "local", path = "long.txt" }}
documents.long = {{ source = "long" }}
[panels.pa]
kind = "teacher"
teacher = "HF-F32"
arms = ["HF-F16"]
documents = ["long"]
lengths = [{WINDOW_TOKENS}]
windows = {WINDOWS}
bos = false
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "protocol.toml").write_text(PROTOCOL)
        places = ["--protocol", str(folder), "--run", str(folder / "run"), "--data-dir", str(folder / "data")]

        def ec(*arguments: str) -> int:
            """The most memory that the command held, in bytes."""
            command = [sys.executable, "-m", "enginecompare", *arguments, *places]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            return usage.ru_maxrss * 1024

        ec("fetch", "--only", "smollm2-tokenizer,docutils")
        run = planned_run(RunChoice(folder / "run", folder, {"data_dir": folder / "data"}))
        manual = locate(run, "docutils")
        block = (
            b"".join((manual.folder / name).read_bytes() for name in manual.files).decode().encode("ascii", "ignore")
        )
        block = (block * (2_000_000 // len(block) + 1))[:2_000_000]
        built = []
        for megabytes in (2, 20, 500):
            with (folder / "long.txt").open("wb") as file:
                file.writelines([block] * (megabytes // 2))
            started = time.monotonic()
            peak = max(ec("fetch", "--only", "long"), ec("build-prompts"))
            print(
                f"{megabytes} MB: {time.monotonic() - started:.1f} s to fetch and build, {peak / 1e6:.0f} MB of memory"
            )
            windows = json.loads((folder / "run/prompts/pa.meta.json").read_text())["windows"]
            built.append([window["tokens_sha256"] for window in windows])
        whole = load_tokenizer(run).encode(block.decode()).ids[: WINDOWS * WINDOW_TOKENS]
        expected = list(map(tokens_sha256, whole.reshape(WINDOWS, -1)))
        print("The same tokens as from the whole text:", all(hashes == expected for hashes in built))


if __name__ == "__main__":
    main()
