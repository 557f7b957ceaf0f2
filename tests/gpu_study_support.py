"""A toy world for the two-GPU protocols: Hub snapshots, git repositories, images, and protocols that name them."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from fake_vllm import fake_logits
from faults import fault_file
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from precision_support import Study, save, sha256
from support import ROOT, STANDINS, Ec, toy_text, write_toy_tokenizer

from enginecompare.protocol.bundle import builtin_root, load_bundle

ABSENT_IMAGES = {
    "vllm-image": f"registry.invalid/fork@sha256:{'a' * 64}",
    "cuteafd-image": f"registry.invalid/cuteafd-coordinator:v3.0.1@sha256:{'c' * 64}",
}
NOISE = {"k325-core-fp8": 0.05, "k325-v1": 0.6, "k4": 0.2, "dflash2": 0}
"""Of each checkpoint's logits. That of k325-v1 is enough to fail the fidelity tool's quality gate."""
BOOKS = (28988, 7412, 30754, 30312, 6941)
REFERENCE_WINDOWS = ("legacy", "a00", "a01", "b00", "c00")

_GIT_HOST = "https://git.invalid/"
_STUDY = load_bundle(builtin_root() / "protocol" / "glm53-k4").protocol
VLLM_PACKAGE = _STUDY.sources["vllm-source"].path
_REVISIONS = {
    key: getattr(source, "revision", None)
    for protocol in (_STUDY, load_bundle(builtin_root() / "protocol" / "glm53-k325").protocol)
    for key, source in protocol.sources.items()
}
_PUBLISHED_HASHES = [
    *(f"sources.{key}.sha256" for key in ("humanevalplus", "mbppplus", "teacher-files", "cuteafd-fidelity")),
    *(f"panels.{name}.file_sha256" for name in ("pa", "pb", "q2")),
    *("panels.pa.tokens_sha256", "panels.q2.tokens_sha256", "pools.vllm.list_sha256"),
    *("sources.pg19", "sources.longwriter"),
]
_SIZES = """
panels.q2 = { lengths = [64, 160], scored_rows = 24 }
pools.vllm.min_bytes = 100

[block_t]
lengths = ["2k", "3k"]
levels = [1, 2]
replicates = 2
max_tokens = 8
contents.reasoning.lengths = ["2k"]
contents.json.lengths = ["2k"]
skips = [{ lengths = ["3k"], levels = [2], reason = "cost" }]
warmup = { length = "2k", level = 2 }
cached.length = "3k"
drift = { lengths = ["2k"], levels = [1], replicates = 2 }

[block_l.stages]
L1.cap = 8
L2.cap = 12
L3.cap = 16
L3s.cap = 16
"""


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def _json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_the_hub_stores_it(path):
    """Turns a file into a link to its repository's blob, which huggingface_hub then moves to the shared blobs."""
    repository, digest, size = path.parents[2], sha256(path), path.stat().st_size
    (repository / "blobs").mkdir(exist_ok=True)
    blob = path.rename(repository / "blobs" / digest)
    path.symlink_to(f"../../blobs/{digest}")
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash=digest, cache_dir=repository.parent, expected_size=size
    )


class World:
    def __init__(self, folder, images=ABSENT_IMAGES, daemon=None):
        self.images, self.daemon = images, daemon
        # The study's own names could be those of somebody's containers.
        self.containers = {
            name: f"{name}-{daemon.token if daemon else 'toy'}"
            for name in ("glm53-flash-exl3-b12x-vllm", "cuteafd-coordinator")
        }
        self.folder, self.hub, self.sources = folder, folder / "hf" / "hub", {}
        write_toy_tokenizer(folder / "tokenizer")
        self.vocab = len(json.loads((folder / "tokenizer" / "tokenizer.json").read_text())["model"]["vocab"])
        self._write_checkpoints()
        self._write_texts()
        self._write_teacher()
        self._write_reference()
        self._write_engines()

    def snapshot(self, key, kind="model"):
        path = self.hub / f"{kind}s--toy--{key}" / "snapshots" / _REVISIONS[key]
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _pin(self, key, kind="dataset"):
        folder = self.snapshot(key, kind)
        hashes = {str(path.relative_to(folder)): sha256(path) for path in folder.rglob("*") if path.is_file()}
        self.sources[key] = {"repo": f"toy/{key}", "size_bytes": 10_000, "sha256": hashes, "public": True}

    def _write_checkpoints(self):
        for key, noise in NOISE.items():
            shutil.copytree(self.folder / "tokenizer", self.snapshot(key), dirs_exist_ok=True)
            (self.snapshot(key) / "config.json").write_text(json.dumps({"vocab_size": self.vocab, "noise": noise}))
            for path in self.snapshot(key).iterdir():
                as_the_hub_stores_it(path)
            self._pin(key, "model")
        self.sources["tokenizer"] = self.sources["k325-v1"]

    def _write_texts(self):
        texts = self.folder / "texts"
        texts.mkdir()
        for book in BOOKS:
            (texts / f"{book}.txt").write_text(toy_text(book, 3000))
        essays = [{"prompt": f"Write about {toy_text(n, 6)}", "length": 1000 + n} for n in range(9)]
        (texts / "essays.jsonl").write_text(_json_lines(essays))
        self.sources["pg19"] = {"kind": "local", "path": "../texts", "include": ["*.txt"], "public": True}
        self.sources["longwriter"] = {"kind": "local", "path": "../texts", "include": ["*.jsonl"], "public": True}
        sums = [
            {"unique_id": f"sum/{n}", "level": 5, "problem": f"Add {n} and 1.", "answer": f"{n + 1}"}
            | {"solution": f"It is $\\boxed{{{n + 1}}}$."}
            for n in range(8)
        ]
        datasets = {
            "math500": sums,
            "humanevalplus": [{"task_id": f"HumanEval/{n}", "prompt": f"def add_{n}(x):"} for n in range(3)],
            "mbppplus": [{"task_id": n, "prompt": f"Add {n}.", "test_list": [f"assert f(0) == {n}"]} for n in range(3)],
        }
        for key, records in datasets.items():
            (self.snapshot(key, "dataset") / "test.jsonl").write_text(_json_lines(records))
            self._pin(key)

    def _true_rows(self, ids, seed, scored=None):
        generator = np.random.default_rng(seed)
        tokens = {id_: generator.integers(0, self.vocab, 48) for id_ in ids}
        rows = {id_: np.arange(47)[-(scored or 0) :] for id_ in ids}
        values = {id_: fake_logits(tokens[id_], self.vocab)[rows[id_]] for id_ in ids}
        return Study(self.folder, tokens, rows, {"teacher": values})

    def _write_teacher(self):
        self.teacher = self._true_rows([f"final-{index:04d}" for index in range(4)], seed=1)
        folder = self.snapshot("teacher-files", "dataset")
        arrays = folder / "calibration/windows/arrays"
        arrays.mkdir(parents=True)
        np.save(arrays / "causal-mask-2048.npy", np.ones(48, np.uint8))
        for index, (id_, values) in enumerate(self.teacher.values["teacher"].items()):
            save(folder / f"teacher/logits/window-{index:04d}.safetensors", {"logits": ("F32", values)})
            np.save(arrays / f"{id_}.tokens.npy", self.teacher.tokens[id_].astype("<i4"))
        self._pin("teacher-files")
        windows = [{"id": id_, "document": f"of-{id_}", "domain": "general"} for id_ in self.teacher.rows]
        self.sources["teacher"] = {"windows": windows}

    def _write_reference(self):
        self.reference = self._true_rows(REFERENCE_WINDOWS, seed=2, scored=16)
        self.reference.reference().rename(self.snapshot("cuteafd-fidelity", "dataset") / _STUDY.panels["pb"].folder)
        self._pin("cuteafd-fidelity")

    def repository(self, name, tag):
        """A launcher, without its requests for GPUs."""
        folder = shutil.copytree(STANDINS / "launchers" / name, self.folder / f"{name}-{tag}")
        for script in folder.rglob("*.sh"):
            text = script.read_text()
            for old, new in {"--gpus all ": "", "--device=nvidia.com/gpu=all ": "", **self.containers}.items():
                text = text.replace(old, new)
            script.write_text(text)
        git = ["git", "-C", folder, "-c", "user.name=toy", "-c", "user.email=toy@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", tag], ["tag", tag], ["rev-parse", "HEAD"]):
            done = subprocess.run(
                [*git, *command], check=True, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}
            )
        return {"url": f"{_GIT_HOST}{folder.name}", "commit": done.stdout[:8]}

    def _write_engines(self):
        self.sources["cuteafd"] = self.repository("cuteafd", "v3.0.1")
        self.sources["vllm-launcher"] = self.repository("vllm-fork", "v0.9.0")
        self.sources["vllm-launcher"]["sha256"] = {"start.sh": sha256(self.folder / "vllm-fork-v0.9.0/start.sh")}
        self.sources |= {key: {"reference": self.images[key], "public": True} for key in ABSENT_IMAGES}
        programs = {
            "nvidia-smi": "true",
            "curl": "false",
        }
        (self.folder / "bin").mkdir()
        for name, command in programs.items():
            (self.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.folder / "bin" / name).chmod(0o755)

    def protocol(self, name, extends, without=(), **tables):
        """Writes a protocol from top-level keys, and returns its folder."""
        extends = f"../{extends.name}" if isinstance(extends, Path) else extends
        values = {"format": 1, "title": name, "extends": extends, "without": list(without), **tables}
        (self.folder / name).mkdir()
        lines = (f"{key} = {toml(value)}\n" for key, value in values.items())
        (self.folder / name / "protocol.toml").write_text("".join(lines))
        return self.folder / name

    def toy_protocol(self, extends):
        """The built-in protocol with only its model, sources and sizes swapped."""
        original = load_bundle(builtin_root() / "protocol" / extends).protocol
        containers = dict(zip(("vllm-fork", "cuteafd"), self.containers.values(), strict=True))
        arms = {name: {"container": containers[arm.engine]} for name, arm in original.arms.items()}
        arms.get("V1", {})["expect"] = {"--served-model-name": "toy/k325-v1"}
        folder = self.protocol(
            f"toy-{extends}",
            extends,
            _PUBLISHED_HASHES,
            vocab=self.vocab,
            sources={key: source for key, source in self.sources.items() if key in original.sources},
            arms=arms,
            documents={f"pg{book}": {"skip_chars": 100} for book in BOOKS}
            | {f"c{number}": {"tokens": "3k"} for number in range(5)},
            tasks={name: {"expect": []} for name in original.tasks},
        )
        with (folder / "protocol.toml").open("a") as file:
            probe = "cache_probe.lengths = [64, 128]\n" if original.block_t.cache_probe else ""
            file.write(_SIZES.replace("[block_l.stages]", f"{probe}[block_l.stages]"))
        return folder

    def follow_up(self, name, toy):
        """A built-in protocol's own text, on top of a toy one."""
        text = (builtin_root() / "protocol" / name / "protocol.toml").read_text()
        (folder := self.folder / f"toy-{name}").mkdir()
        (folder / "protocol.toml").write_text(re.sub(r'extends = ".*"', f'extends = "../{toy.name}"', text))
        return folder

    def newer_cuteafd(self, toy):
        """The docs' example, filled in as they say."""
        text = (ROOT / "docs/examples/newer-cuteafd/protocol.toml").read_text()
        checkout = self.repository("cuteafd", "v4.0.0")
        text = re.sub(r'reference = ".*"', f'reference = "{self.images["newer-image"]}"', text)
        text = text.replace('commit = "00000000"', f'commit = "{checkout["commit"]}"\nurl = "{checkout["url"]}"')
        (folder := self.folder / "newer").mkdir()
        (folder / "protocol.toml").write_text(text.replace('"glm53-k4-r2"', f'"../{toy.name}"'))
        return folder

    @contextmanager
    def fault(self, name):
        files = [fault_file(repository) for repository in self.hub.glob("*--toy--*")]
        for file in files:
            file.write_text(name)
        try:
            yield
        finally:
            for file in files:
                file.unlink()

    def ec(self, folder):
        runner = self.daemon.admit(Ec(folder)) if self.daemon else Ec(folder)
        runner.env = {name: value for name, value in runner.env.items() if not name.startswith("HF_")} | {
            "HF_HOME": str(self.hub.parent),
            "HF_HUB_OFFLINE": "1",
            # A protocol that holds a local path does not verify, so git is told where the repositories are.
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{self.folder.as_uri()}/.insteadOf",
            "GIT_CONFIG_VALUE_0": _GIT_HOST,
            "GIT_ALLOW_PROTOCOL": "file",
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        }
        return runner


def files_holding(text, *folders):
    paths = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in paths if text.encode() in path.read_bytes()]
