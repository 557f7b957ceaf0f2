"""Hold the KL that follows from a sketch against the exact one, on real rows.

    python tools/bench_sketch.py TEACHER.gguf QUANTISED.gguf... --text FILE [--windows 6]
    python tools/bench_sketch.py --memory

It uses the library of the llama-server on PATH. `--memory` scores one window of 4,096 made-up rows of 151,936 values.
"""

import argparse
import resource
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np

from enginecompare import score_logits
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.blocks.precision.sketch import reduced, score_against
from enginecompare.engines.options import usable_cores
from enginecompare.libllama.finding import find_library
from enginecompare.libllama.process import DecodeStep, LoadedModel
from enginecompare.libllama.settings import ContextSettings
from enginecompare.prompts.tokenizer import GgufTokenizer

_TOKENS = 256


def compare(teacher: Path, files: list[Path], text: str, count: int) -> None:
    program = Path(shutil.which("llama-server") or "")
    library = find_library(program)
    assert library
    tokens = GgufTokenizer("teacher", teacher, library, program).ids(text)
    starts = np.linspace(0, len(tokens) - _TOKENS, count).astype(int)
    windows = [Window(f"w{start}", tokens[start : start + _TOKENS], last_rows(_TOKENS)) for start in starts]

    def rows_of(file: Path) -> list[Array]:
        with closing(LoadedModel(library, program, file, ContextSettings(_TOKENS, *[usable_cores()] * 2))) as model:
            steps = (DecodeStep(0, window.tokens.tolist(), window.rows.tolist()) for window in windows)
            return np.split(np.concatenate([block.copy() for block in model.blocks(steps)]), count)

    first = rows_of(teacher)
    vocab = first[0].shape[1]
    sketches = [reduced(window, [rows], vocab) for window, rows in zip(windows, first, strict=True)]
    print("| File | Exact KL | Error of the mean | Error of p99 |\n|---|--:|--:|--:|")
    for file in files:
        each = list(zip(windows, sketches, first, rows_of(file), strict=True))
        exact = np.concatenate([score_logits(theirs, own).kl for _, _, theirs, own in each])
        found = np.concatenate([score_against(sketch, window, [own], vocab)["kl"] for window, sketch, _, own in each])
        mean, tail = found.mean() / exact.mean() - 1, np.quantile(found, 0.99) / np.quantile(exact, 0.99) - 1
        print(f"| {file.stem} | {exact.mean():.5f} | {mean:+.2%} | {tail:+.1%} |", flush=True)


def memory(tokens: int = 4096, vocab: int = 151_936, rows_at_once: int = 512) -> None:
    window = Window("w", np.arange(tokens), last_rows(tokens))
    block = np.random.default_rng(0).standard_normal((rows_at_once, vocab), np.float32)
    blocks = [block[: len(part)] for part in np.split(window.rows, range(rows_at_once, tokens, rows_at_once))]
    score_against(reduced(window, blocks, vocab), window, blocks, vocab)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"Peak memory: {(peak - block.nbytes) / 1e6:.0f} MB, beside the engine's {block.nbytes / 1e6:.0f} MB of rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--memory", action="store_true")
    given = parser.parse_args()
    memory() if given.memory else compare(given.models[0], given.models[1:], given.text.read_text(), given.windows)
