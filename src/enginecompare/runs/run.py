"""A run: its small, publishable folder, and its bulk data elsewhere."""

import os
import platform
import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.gpus import read_gpus
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import json_bytes, timestamp, write_json
from enginecompare.base.secrets import mask
from enginecompare.base.stored import Stored
from enginecompare.base.text import ec_command
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Arm, Protocol
from enginecompare.protocol.sources import LocalSource
from enginecompare.runs import layout
from enginecompare.runs.artifacts import (
    Artifact,
    ArtifactT,
    Deviation,
    Inputs,
    Provenance,
    RecordPath,
    append_item,
    journal_of,
    same_but_for_versions,
    with_journal,
)
from enginecompare.runs.manifest import write_manifest
from enginecompare.runs.redaction import Redactor
from enginecompare.runs.settings import Settings, hub_cache


@dataclass(frozen=True)
class Command:
    """Without `ec` and `--run`."""

    name: str
    arm: str = ""
    flags: tuple[str, ...] = ()
    panel: str = ""
    remark: str = ""
    """Shown after it, and not typed."""

    def with_flags(self, *flags: str) -> "Command":
        return replace(self, flags=(*self.flags, *flags))

    def arguments(self, names_panel: bool = True) -> list[str]:
        panel = ["--panel", self.panel] if self.panel and names_panel else []
        return [*filter(None, [self.arm]), *panel, *self.flags]

    def shown(self, names_panel: bool = True) -> str:
        """A reader is spared the flag for a panel that is the only one."""
        return " ".join([self.name, *self.arguments(names_panel)]) + (f"  ({self.remark})" if self.remark else "")

    def __str__(self) -> str:
        return self.shown()

    def as_json(self) -> str:
        return str(self)


class ProtocolName(Stored):
    """The protocol that a run follows."""

    name: str
    sha256: str


class StepRecord(Stored):
    """The last time that a command worked in the run."""

    status: Literal["running", "done", "failed", "interrupted"]
    started: str
    finished: str | None = None


class RunRecord(Artifact):
    """What a run is, and how its steps have ended."""

    format_name = "run"

    id: str
    uid: str
    """This salts the run's nonces, and names its data folder."""
    kind: str
    """`measurement`, or `exploratory` if any file deviates from the protocol."""
    title: str
    protocol: ProtocolName
    hardware: str
    steps: dict[str, StepRecord]
    deviating_files: list[str]
    data: str | None = None
    """In a copy of a run that has been worked in: the name of its own data folder."""
    redoing: dict[str, str] | None = None
    """Each `--redo all` that has not come to its end: its command, and a hash of what that chose."""
    discarding: list[str] | None = None
    """The files that one of them has yet to set aside."""

    @classmethod
    def new(cls, name: str) -> "RunRecord":
        return cls(
            id=name,
            uid=secrets.token_hex(8),
            kind=run_kind([]),
            title="",
            protocol=ProtocolName(name="", sha256=""),
            hardware=_describe_machine(),
            steps={},
            deviating_files=[],
        )


def run_kind(deviating_files: Collection[str]) -> str:
    return "exploratory" if deviating_files else "measurement"


def _describe_machine() -> str:
    from archspec.cpu import brand_string

    cpu = brand_string() or platform.machine()
    gpus = [f"{count} x {name}" for name, count in Counter(gpu.name for gpu in read_gpus()).items()]
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return ", ".join([*gpus, cpu, f"{os.cpu_count()} logical cores", system])


# The settings that each command takes as flags. Any other command takes those of `fetch`.
_SETTING_FLAGS = {
    "fetch": ("cache_dir", "data_dir"),
    "verify": ("data_dir",),
    "explain": ("cache_dir", "data_dir", "port"),
    **dict.fromkeys(
        ("run", "serve", "capture", "generate", "block-t", "block-l", "doctor"),
        ("cache_dir", "data_dir", "port", "api_key_file"),
    ),
}


def data_folder(settings: Settings, name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]*", name):
        raise InputError(f"{layout.RUN} holds an invalid uid.")
    return settings.data_dir / "runs" / name


@dataclass
class Run:
    folder: Path
    bundle: Bundle
    settings: Settings
    record: RunRecord
    flags: Mapping[str, object] = field(default_factory=dict)
    """The settings that were given on the command line, which advice has to repeat."""
    made_up: frozenset[str] = frozenset()
    """The arms and sources that `with_arm` has added."""
    _journalled: dict[str | Path, type[Artifact]] = field(default_factory=dict)
    _redactors: dict[Path, Redactor] = field(default_factory=dict)

    @property
    def protocol(self) -> Protocol:
        return self.bundle.protocol

    @property
    def uid(self) -> str:
        return self.record.uid

    @property
    def data(self) -> Path:
        return data_folder(self.settings, self.record.data or self.uid)

    @cached_property
    def protocol_sha256(self) -> str:
        return self.bundle.sha256

    @property
    def redactor(self) -> Redactor:
        if self.data not in self._redactors:
            self._redactors[self.data] = self._new_redactor()
        return self._redactors[self.data]

    def _new_redactor(self) -> Redactor:
        local = {f"source:{key}": path for key, path in self.settings.paths.items()}
        places = {"cache": self.settings.cache_dir, "data": self.data, "run": self.folder, "hf-hub": hub_cache()}
        if hub_cache().name == "hub":
            places["hf-home"] = hub_cache().parent
        # The protocol is published as it is, and the names in it must stay the same in every record.
        own_words = b"".join(file.data for file in self.bundle.chain).decode(errors="replace").lower()
        deny = [word for word in self.settings.deny if word.lower() not in own_words]
        return Redactor({"protocol": self.bundle.folder, **local, **places}, deny)

    def command(self, step: Command | str, *more: object) -> str:
        """A command line for this run, ready to paste. `step` may be only its name."""
        name, rest = (step, []) if isinstance(step, str) else (step.name, step.arguments(self.protocol.names_panels))
        given = [key for key in _SETTING_FLAGS.get(name, _SETTING_FLAGS["fetch"]) if self.flags.get(key) is not None]
        flags = [word for key in given for word in (f"--{key.replace('_', '-')}", self.flags[key])]
        return ec_command(name, *rest, *more, *(() if name == "verify" else ("--run",)), self.folder, *flags)

    def with_protocol(self, protocol: Protocol) -> "Run":
        """The same run, as it would be under a protocol that no file holds."""
        return replace(self, bundle=replace(self.bundle, protocol=protocol))

    def with_arm(self, name: str, arm: Arm, paths: Mapping[str, Path] = {}) -> "Run":
        """The same run with one more arm, which a search has made up. `paths` are of its made-up sources."""
        sources = self.protocol.sources | {key: LocalSource(kind="local") for key in paths}
        protocol = self.protocol.model_copy(update={"arms": self.protocol.arms | {name: arm}, "sources": sources})
        settings = (
            self.settings.model_copy(update={"paths": {**self.settings.paths, **paths}}) if paths else self.settings
        )
        return replace(self.with_protocol(protocol), settings=settings, made_up=self.made_up | {name, *paths})

    def has(self, name: str | Path) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str | Path, kind: type[ArtifactT]) -> ArtifactT | None:
        """An artifact, or None if it has not been written."""
        path = self.folder / name
        return with_journal(kind.read(path), path) if path.is_file() else None

    def find(self, place: RecordPath[ArtifactT], *names: object) -> ArtifactT | None:
        return self.read(place.path(*names), place.kind)

    def inputs(self, *names: str) -> dict[str, str]:
        return {name: sha256_file(self.folder / name) for name in names}

    def write(self, name: str | Path, record: Artifact, inputs: Inputs, deviations: Sequence[Deviation] = ()) -> None:
        """Write an artifact with its provenance. One that is unchanged keeps its bytes, and so the links to it."""
        path, data = self.folder / name, self.publishable(record, inputs, deviations)
        is_unchanged = False
        with suppress(OSError, ValueError, KeyError, TypeError):
            is_unchanged = same_but_for_versions(path.read_bytes(), data)
        if not is_unchanged:
            if path.resolve().is_relative_to(self.folder.resolve()):
                self._note_deviations(path.resolve().relative_to(self.folder.resolve()).as_posix(), deviations)
            write_atomic(path, data)
        journal_of(path).unlink(missing_ok=True)

    def publishable(self, record: Artifact, inputs: Inputs, deviations: Sequence[Deviation] = ()) -> bytes:
        record.provenance = Provenance.of(self.protocol_sha256, inputs, deviations)
        return json_bytes(self.redactor.apply(record.as_json()))

    def append(self, name: str | Path, kind: type[Artifact], item: Stored) -> None:
        """Save one more item of a record that this step has already written."""
        self._journalled[name] = kind
        append_item(self.folder / name, self.redactor.apply(item.as_json()))

    def set_aside(self, text: str) -> Path:
        """Keep among the bulk data what a server said, which may quote a prompt."""
        data = mask(text, shortest=1).encode(errors="backslashreplace")
        path = self.data / "errors" / f"{sha256_bytes(data)[:16]}.txt"
        if not path.is_file():
            write_atomic(path, data)
        return path

    def close_journal(self, name: str | Path, kind: type[Artifact]) -> None:
        """Move the items of a record's journal, if it has one, into the record."""
        if journal_of(self.folder / name).exists() and (record := self.read(name, kind)):
            self.write(name, record, record.provenance.hashes, record.provenance.deviations)

    def _note_deviations(self, name: str, deviations: Sequence[Deviation]) -> None:
        before = self.record.deviating_files
        after = sorted({*before, name} if deviations else set(before) - {name})
        if after != before:
            self.record.deviating_files = after
            self.save_record()

    def save_record(self) -> None:
        record = self.record
        if not any(step.status == "running" for step in record.steps.values()):
            record.deviating_files = list(filter(self.has, record.deviating_files))
        record.kind = run_kind(record.deviating_files)
        record.provenance = Provenance.of(self.protocol_sha256, {})
        write_json(self.folder / layout.RUN, self.redactor.apply(record.as_json()))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a step's start and end, and leave the manifest true however it ends."""
        entry = self.record.steps[name] = StepRecord(status="running", started=timestamp())
        self.save_record()
        try:
            yield
        except BaseException as error:
            entry.status = "failed" if isinstance(error, Exception) else "interrupted"
            with suppress(EcError, OSError):  # a full disk must not hide the first error
                self.seal()
            raise
        entry.status, entry.finished = "done", timestamp()
        self.seal()

    def seal(self) -> None:
        self.save_record()
        while self._journalled:
            self.close_journal(*self._journalled.popitem())
        write_manifest(self.folder)
