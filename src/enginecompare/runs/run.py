"""A run: its small, publishable folder, and its bulk data elsewhere."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import json_bytes, timestamp, write_json
from enginecompare.base.secrets import mask
from enginecompare.base.stored import Stored
from enginecompare.base.text import ec_command
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.model import Arm, Protocol
from enginecompare.runs import layout
from enginecompare.runs.artifacts import (
    Artifact,
    ArtifactT,
    Deviation,
    Inputs,
    Place,
    Provenance,
    same_but_for_versions,
)
from enginecompare.runs.command import Command
from enginecompare.runs.door import Door
from enginecompare.runs.journal import append_item, journal_of, with_journal
from enginecompare.runs.manifest import write_manifest
from enginecompare.runs.run_record import RunRecord, StepRecord, run_kind
from enginecompare.runs.settings import Settings, hub_cache

# The settings that each command takes as flags. Any other command takes those of `fetch`.
_SETTING_FLAGS = {
    "fetch": ("cache_dir", "data_dir"),
    "verify": ("data_dir",),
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
    """The arms that `with_arm` has added."""
    _journalled: dict[str | Path, type[Artifact]] = field(default_factory=dict)
    _doors: dict[Path, Door] = field(default_factory=dict)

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
    def door(self) -> Door:
        if self.data not in self._doors:
            self._doors[self.data] = self._new_door()
        return self._doors[self.data]

    def _new_door(self) -> Door:
        local = {f"source:{key}": path for key, path in self.settings.paths.items()}
        places = {"cache": self.settings.cache_dir, "data": self.data, "run": self.folder, "hf-hub": hub_cache()}
        if hub_cache().name == "hub":
            places["hf-home"] = hub_cache().parent
        # The protocol is published as it is, and the names in it must stay the same in every record.
        own_words = b"".join(file.data for file in self.bundle.chain).decode(errors="replace").lower()
        deny = [word for word in self.settings.deny if word.lower() not in own_words]
        return Door({"protocol": self.bundle.folder, **local, **places}, deny)

    def command(self, step: Command | str, *more: object) -> str:
        """A command line for this run, ready to paste. `step` may be only its name."""
        name, rest = (step, []) if isinstance(step, str) else (step.name, step.arguments(self.protocol.names_panels))
        given = [key for key in _SETTING_FLAGS.get(name, _SETTING_FLAGS["fetch"]) if self.flags.get(key) is not None]
        flags = [word for key in given for word in (f"--{key.replace('_', '-')}", self.flags[key])]
        return ec_command(name, *rest, *more, *(() if name == "verify" else ("--run",)), self.folder, *flags)

    def with_protocol(self, protocol: Protocol) -> "Run":
        """The same run, as it would be under a protocol that no file holds."""
        return replace(self, bundle=replace(self.bundle, protocol=protocol))

    def with_arm(self, name: str, arm: Arm) -> "Run":
        """The same run with one more arm, which a search has made up."""
        protocol = self.protocol.model_copy(update={"arms": self.protocol.arms | {name: arm}})
        return replace(self.with_protocol(protocol), made_up=self.made_up | {name})

    def has(self, name: str | Path) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str | Path, kind: type[ArtifactT]) -> ArtifactT | None:
        """An artifact, or None if it has not been written."""
        path = self.folder / name
        return with_journal(kind.read(path), path) if path.is_file() else None

    def find(self, place: Place[ArtifactT], *names: object) -> ArtifactT | None:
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
        return json_bytes(self.door.apply(record.as_json()))

    def append(self, name: str | Path, kind: type[Artifact], item: Stored) -> None:
        """Save one more item of a record that this step has already written."""
        self._journalled[name] = kind
        append_item(self.folder / name, self.door.apply(item.as_json()))

    def set_aside(self, text: str) -> Path:
        """Keep among the bulk data what a server said, which may quote a prompt."""
        data = mask(text).encode(errors="backslashreplace")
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
        write_json(self.folder / layout.RUN, self.door.apply(record.as_json()))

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
