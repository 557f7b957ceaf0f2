"""Times `ec init` and `ec build-prompts` on very many conversations, beside the tokenizer alone on the same text.

python tools/bench_many_prompts.py [PROMPTS]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_of(folder: str, *arguments: str) -> float:
    started, env = time.monotonic(), os.environ | {"EC_DATA_DIR": f"{folder}/data"}
    command = [sys.executable, "-m", "enginecompare", *arguments]
    subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def main(count: int = 100_000) -> None:
    words, generator = " ".join(topics.values()).split(), random.Random(0)
    texts = [" ".join(generator.choices(words, k=generator.randint(10, 90))) for _ in range(count)]
    tokenizer, started = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), time.monotonic()
    tokenizer.encode_batch_fast(texts)
    alone = time.monotonic() - started
    with tempfile.TemporaryDirectory() as folder:
        records = ({"system": "Answer briefly.", "prompt": text, "answer": "yes"} for text in texts)
        Path(folder, "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        flags = "--model", MODEL, "--arm", "127.0.0.1:9", "--prompts", "prompts.jsonl", "--blocks", "l"
        reading = seconds_of(folder, "init", "study", *flags)
        seconds_of(folder, "fetch", "--protocol", "study")
        building = seconds_of(folder, "build-prompts", "--protocol", "study")
    print(f"{count:,} prompts: init {reading:.1f} s, build {building:.1f} s, tokenizer alone {alone:.1f} s")
    print(f"The build takes {building / alone:.1f} times as long as the tokenizer.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
