"""A run: its small, publishable folder, and its bulk data elsewhere."""

import json
import os
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.gpus import read_gpus
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, json_bytes, read_object, require_schema, timestamp, write_json
from enginecompare.base.text import ec_command
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Protocol
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Inputs, artifact, provenance, same_but_for_versions
from enginecompare.runs.manifest import write_manifest
from enginecompare.runs.private import Placeholders
from enginecompare.runs.settings import Settings, hub_cache


def data_folder(settings: Settings, uid: str) -> Path:
    if not (uid.isascii() and uid.isalnum()):
        raise InputError(f"{layout.RUN} holds an invalid uid.")
    return settings.data_dir / "runs" / uid


@dataclass
class Run:
    folder: Path
    bundle: Bundle
    settings: Settings
    record: Json
    """The content of RUN.json."""

    @property
    def protocol(self) -> Protocol:
        return self.bundle.protocol

    @property
    def uid(self) -> str:
        return str(self.record["uid"])

    @property
    def data(self) -> Path:
        return data_folder(self.settings, self.uid)

    @cached_property
    def protocol_sha256(self) -> str:
        return self.bundle.sha256

    @cached_property
    def placeholders(self) -> Placeholders:
        local = {f"source:{key}": path for key, path in self.settings.paths.items()}
        places = {"cache": self.settings.cache_dir, "data": self.data, "run": self.folder, "hf-hub": hub_cache()}
        if hub_cache().name == "hub":
            places["hf-home"] = hub_cache().parent
        return Placeholders({"protocol": self.bundle.folder, **local, **places})

    def command(self, words: str) -> str:
        """A step's command line, for this run."""
        return ec_command(*words.split(), "--run", self.folder)

    def has(self, name: str | Path) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str | Path, schema: str) -> Json | None:
        """An artifact, or None if it has not been written."""
        if not self.has(name):
            return None
        document = read_object(self.folder / name)
        require_schema(document, schema, self.folder / name)
        return document

    def inputs(self, *names: str) -> dict[str, str]:
        return {name: sha256_file(self.folder / name) for name in names}

    def write(self, name: str | Path, schema: str, body: Json, inputs: Inputs, deviations: Sequence[Json] = ()) -> None:
        """Write an artifact with its provenance. One that is unchanged keeps its bytes, and so the links to it."""
        origin = provenance(self.protocol_sha256, inputs, deviations)
        data = json_bytes(self.placeholders.apply(artifact(schema, body, origin)))
        path = self.folder / name
        with suppress(OSError, ValueError, KeyError, TypeError):
            if same_but_for_versions(json.loads(path.read_bytes()), json.loads(data)):
                return
        if path.resolve().is_relative_to(self.folder.resolve()):
            self._note_deviations(path.resolve().relative_to(self.folder.resolve()).as_posix(), deviations)
        write_atomic(path, data)

    def _note_deviations(self, name: str, deviations: Sequence[Json]) -> None:
        before = self.record["deviating_files"]
        after = sorted({*before, name} if deviations else set(before) - {name})
        if after != before:
            self.record["deviating_files"] = after
            self.save_record()

    def save_record(self) -> None:
        deviating = [name for name in self.record["deviating_files"] if self.has(name) or self._is_busy]
        self.record["deviating_files"] = deviating
        self.record["kind"] = "exploratory" if deviating else "measurement"
        self.record["provenance"] = provenance(self.protocol_sha256, {})
        write_json(self.folder / layout.RUN, self.record)

    @property
    def _is_busy(self) -> bool:
        return any(step["status"] == "running" for step in self.record["steps"].values())

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a step's start and end, and leave the manifest true however it ends."""
        entry = self.record["steps"][name] = {"status": "running", "started": timestamp()}
        self.save_record()
        try:
            yield
        except BaseException as error:
            entry["status"] = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with suppress(EcError, OSError):  # a full disk must not hide the first error
                self.seal()
            raise
        entry.update(status="done", finished=timestamp())
        self.seal()

    def seal(self) -> None:
        self.save_record()
        write_manifest(self.folder)


def describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gpus = [f"{count} x {name}" for name, count in Counter(gpu["name"] for gpu in read_gpus()).items()]
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return ", ".join([*gpus, cpu, f"{os.cpu_count()} logical cores", system])
