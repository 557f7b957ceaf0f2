"""Hold `ec score` against `llama-perplexity --kl-divergence`, on one GGUF pair and the same tokens.

    python tools/compare_llama_perplexity.py BASE.gguf QUANTISED.gguf TEXT

Needs llama-perplexity on PATH with its libllama.so in ../lib, as conda-forge installs them, on x86-64 Linux. Builds of
llama.cpp differ by more than the tolerance, so ec's rows come from that same library at the same batch sizes. Exits
with 1 if the mean KLs are more than 1% apart.
"""

import argparse
import ctypes
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from enginecompare.base.windows import Window
from enginecompare.blocks.precision.row_writer import write_rows
from enginecompare.study.teacher_files import describe_captured_teacher

CONTEXT = 256
THREADS = 2
TOLERANCE = 0.01
_QUIET = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class Parameters(ctypes.Structure):
    """Room for the model's or the context's parameters, whose layouts change between builds."""

    _fields_ = [("words", ctypes.c_uint32 * 256)]


class Batch(ctypes.Structure):
    _fields_ = [("n_tokens", ctypes.c_int32)] + [
        (name, ctypes.c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")
    ]


def load_library(path: Path) -> ctypes.CDLL:
    library, pointer, integer = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_int32
    signatures = {
        "log_set": (None, pointer, pointer),
        "model_default_params": (Parameters,),
        "context_default_params": (Parameters,),
        "model_load_from_file": (pointer, ctypes.c_char_p, Parameters),
        "init_from_model": (pointer, pointer, Parameters),
        "set_n_threads": (None, pointer, integer, integer),
        "model_get_vocab": (pointer, pointer),
        "vocab_n_tokens": (integer, pointer),
        "vocab_get_add_bos": (ctypes.c_bool, pointer),
        "vocab_bos": (integer, pointer),
        "get_memory": (pointer, pointer),
        "memory_clear": (None, pointer, ctypes.c_bool),
        "decode": (integer, pointer, Batch),
        "get_logits": (ctypes.POINTER(ctypes.c_float), pointer),
        "free": (None, pointer),
        "model_free": (None, pointer),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, f"llama_{name}")
        function.restype, function.argtypes = result, arguments
    library.llama_log_set(_QUIET, None)
    library.llama_backend_init()
    return library


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def windows_of(base_file: Path) -> list[Window]:
    """The tokens that llama-perplexity saved, with the rows that it scores: each chunk's second half."""
    context, _, chunks = np.fromfile(base_file, "<i4", 3, offset=len("_logits_"))
    tokens = np.fromfile(base_file, "<i4", context * chunks, offset=20).reshape(chunks, context)
    rows = np.arange(context // 2, context - 1)
    return [Window(f"chunk{i}", own, rows, {"doc_id": "text", "domain": "text"}) for i, own in enumerate(tokens)]


def capture(library: ctypes.CDLL, path: Path, windows: list[Window], folder: Path) -> None:
    model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
    parameters = library.llama_context_default_params()
    parameters.words[:3] = [CONTEXT] * 3  # context, batch and micro-batch
    context = model and library.llama_init_from_model(model, parameters)
    if not context:
        sys.exit(f"libllama cannot load {path}.")
    library.llama_set_n_threads(context, THREADS, THREADS)
    vocabulary = library.llama_model_get_vocab(model)
    vocab = library.llama_vocab_n_tokens(vocabulary)
    for window in windows:
        tokens, wanted = window.tokens.copy(), (np.arange(CONTEXT) >= window.rows[0]).astype(np.int8)
        if library.llama_vocab_get_add_bos(vocabulary):  # as llama-perplexity does
            tokens[0] = library.llama_vocab_bos(vocabulary)
        library.llama_memory_clear(library.llama_get_memory(context), True)
        if library.llama_decode(context, Batch(CONTEXT, token=tokens.ctypes.data, logits=wanted.ctypes.data)):
            sys.exit(f"llama_decode failed in {window.id}.")
        rows = np.ctypeslib.as_array(library.llama_get_logits(context), (len(window.rows), vocab))
        write_rows(folder / f"{window.id}.safetensors", window, [rows], "prefill", vocab)
    library.llama_free(context)
    library.llama_model_free(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("base", "quantised", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens")
    arguments = parser.parse_args()
    program = shutil.which("llama-perplexity") or sys.exit("llama-perplexity is not on PATH.")
    library = load_library(Path(program).resolve().parent.parent / "lib" / "libllama.so")
    with tempfile.TemporaryDirectory() as scratch:
        teacher, arm, out, base_file = (Path(scratch, name) for name in ("teacher", "arm", "out", "base.kld"))
        perplexity = program, "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS, "--kl-divergence-base", base_file
        run(*perplexity, "-m", arguments.base, "-f", arguments.text, "--chunks", arguments.chunks)
        report = run(*perplexity, "-m", arguments.quantised, "--kl-divergence")
        windows = windows_of(base_file)
        capture(library, arguments.base, windows, teacher)
        capture(library, arguments.quantised, windows, arm)
        describe_captured_teacher(teacher, windows, arguments.base.name)
        run(sys.executable, "-m", "enginecompare", "score", "--teacher", teacher, f"--arm=arm={arm}", "--out", out)
        ours = json.loads((out / "pa-arm.json").read_text())["overall"]
    kl, top1 = (float(re.findall(rf"{label}:\s*([\d.]+)", report)[0]) for label in (r"Mean\s+KLD", "Same top p"))
    gap = ours["kl"]["value"] / kl - 1
    print(f"llama-perplexity: mean KL {kl:.6f}, top-1 {top1:.2f}%")
    print(f"ec:               mean KL {ours['kl']['value']:.6f}, top-1 {100 * ours['top1']['value']:.2f}%")
    print(f"{gap:+.2%} on {ours['rows']} rows")
    sys.exit(abs(gap) > TOLERANCE)


if __name__ == "__main__":
    main()
