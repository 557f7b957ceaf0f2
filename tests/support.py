"""What the tests share: the real command, a toy study, and the reasons to skip."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest
from forked import run_forked
from scripted_server import WORDS

from enginecompare.blocks.registry import records_of
from enginecompare.protocol.bundle import CORRECTED
from enginecompare.runs.artifacts import with_journal
from enginecompare.workflow.opening import RunChoice, stored_run

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
STANDINS = ROOT / "tests" / "standins"
README_RUN = ROOT / "results/2027-01-01-quickstart-r2"
QUICKSTART_RUN = ROOT / "results/2026-12-30-quickstart"


def needs(available, reason):
    """Puts a test in the slow tier, where `conftest` skips it, or in CI fails it, if something is missing."""
    return pytest.mark.slow(lacks=None if available else reason)


def needs_program(name, package):
    return needs(shutil.which(name), f"needs {name} on PATH ({package})")


needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="needs the published study's files and the samples in ../shared"
)
needs_cpu_extra = needs(all(map(find_spec, ("torch", "transformers", "llama_cpp", "gguf"))), "needs the cpu extra")


def read(path):
    """A JSON file, which must be strictly valid."""

    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def read_appendable(path, kind):
    """A record of a step that is at work or was killed, with the items in its journal."""
    return with_journal(kind.read(path), path).as_json()


def records_in(run):
    return records_of(stored_run(RunChoice(run)))


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.01)
    return found


@contextmanager
def serving_folder(folder):
    """Gives its URL."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def said(self):
        """Standard output in one line, so that a sentence is found wherever it was wrapped."""
        return " ".join(self.out.split())


class Ec:
    """Runs `ec` in a folder of its own, with its own cache, data, port and run (`run/`)."""

    starts_afresh = False
    """Whether each command gets a new interpreter, as a user's does."""

    def __init__(self, folder, cache=None):
        self.folder, self.run = folder, folder / "run"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("EC_")} | {
            "EC_RUN": str(self.run),
            "EC_CACHE_DIR": str(cache or folder / "cache"),
            "EC_DATA_DIR": str(folder / "data"),
            "EC_PORT": str(free_port()),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "DOCKER_HOST": f"unix://{folder / 'no-docker.sock'}",
            "PYTHONPATH": str(STANDINS),
            "EC_GITHUB_MIRROR": os.environ["EC_GITHUB_MIRROR"],
        }

    def start(self, *arguments, env=None, **options):
        command = [sys.executable, "-m", "enginecompare", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.env | (env or {}), **pipes, **options)

    def __call__(self, *arguments, status=0, env=None, **options):
        """Asserts the exit status, unless that is None, and that no traceback reached the user."""
        if options or self.starts_afresh:
            with self.start(*arguments, env=env, **options) as process:
                out, err = process.communicate()
            result = Result(process.returncode, out, err)
        else:
            result = Result(*run_forked(list(map(str, arguments)), self.folder, self.env | (env or {})))
        assert status in (None, result.status), f"exit {result.status}\n{result.out}\n{result.err}"
        assert "Traceback" not in result.err and "Unexpected" not in result.err, result.err
        return result

    @property
    def data(self):
        record = read(self.run / "RUN.json")
        return self.folder / "data" / "runs" / record.get("data", record["uid"])

    def stop_servers(self):
        if list((self.folder / "data").glob("runs/*/servers/*.json")):
            self("serve", "--stop", status=None)


def toy_text(seed, words=1500):
    generator = random.Random(seed)
    return " ".join(generator.choice(WORDS) + generator.choice(["", "", "", ",", ".", ".\n\n"]) for _ in range(words))


def write_toy_tokenizer(folder):
    """A byte-level tokenizer of about 300 ids that splits digits, with a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    splitters = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splitters), decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<u>", "<a>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([toy_text(0)], trainer)
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<u>{{ messages[0].content }}<a>")


TOY_BASE = """
format = 1
title = "A toy study"
tokenizer = "tokenizer"
sources.tokenizer = { kind = "local", path = "tokenizer" }
sources.texts = { kind = "local", path = "texts", public = true }
documents.texts = { source = "texts" }
arms.exact = { engine = "toy" }
arms.fine = { engine = "toy", settings = { noise = 0.05, seed = 1 } }
arms.rough = { engine = "toy", settings = { noise = 0.4, seed = 2, gap_s = 0.002 } }
tasks.short = { file = "stage0/small/throughput.toml", take = 2 }
"""
TOY_PANEL = """
[panels.pa]
kind = "teacher"
teacher = "exact"
arms = ["fine", "rough"]
documents = ["texts"]
lengths = [48]
"""
TOY_BLOCK_T = """
[block_t]
arms = ["fine", "rough"]
lengths = [256]
levels = [1, 4]
replicates = 2
max_tokens = 8
contents.prose = { tasks = ["short"], context = "texts" }
warmup = { length = 256, content = "prose", level = 2 }
"""
TOY_BLOCK_L = """
[block_l]
arms = ["fine", "rough"]
contents.prose = { tasks = ["short"] }
stages.L1 = { cap = 16, workers = 2 }
stages.L2 = { cap = 32 }
"""


def toy_study(ec, *parts, documents=5):
    """Writes `study/`: TOY_BASE and the given parts, with its tokenizer and texts. Returns its protocol.toml."""
    folder = ec.folder / "study"
    write_toy_tokenizer(folder / "tokenizer")
    (folder / "texts").mkdir()
    for index in range(documents):
        (folder / "texts" / f"doc{index}.txt").write_text(toy_text(index + 1))
    (folder / "protocol.toml").write_text(TOY_BASE + "".join(parts))
    return folder / "protocol.toml"


def prepared(ec, *parts, **options):
    """A toy study whose run has its sources and prompts."""
    protocol = toy_study(ec, *parts, **options)
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    return protocol


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def recorded_exchange(name):
    """The request and the text of the reply in one of the shared samples of real servers."""
    request, _, reply = (SHARED / "samples" / "logprobs" / f"{name}.txt").read_text().partition("\n\nHTTP 200\n")
    return json.loads(request.partition("\n")[2]), reply


def as_program(folder, standin):
    path = folder / Path(standin).stem
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{STANDINS / standin}" "$@"\n')
    path.chmod(0o755)
    return path


def runnable(folder, name):
    """A built-in protocol. One that is superseded starts no run, but can be extended."""
    if name not in CORRECTED:
        return name
    (extension := folder / f"like-{name}").mkdir(exist_ok=True)
    (extension / "protocol.toml").write_text(f'format = 1\nextends = "{name}"')
    return extension
