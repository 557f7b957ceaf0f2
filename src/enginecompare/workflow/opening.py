"""Finding, creating and locking a run, and holding it to its protocol."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from enginecompare.base.console import note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import remove_partial_files, write_atomic
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import write_json
from enginecompare.base.secrets import hide, holds_secret, never_mask
from enginecompare.base.stored import Format
from enginecompare.base.text import listing
from enginecompare.blocks.registry import blocks_of, load_protocol
from enginecompare.protocol.bundle import CORRECTED, DEFAULT_PROTOCOL, PROTOCOL_FILE, Bundle, find_protocol
from enginecompare.protocol.freeze import FREEZE_FILE, Freeze
from enginecompare.protocol.secrets import literal_secrets, named_secrets
from enginecompare.protocol.toml_file import problems_error
from enginecompare.runs import layout
from enginecompare.runs.afresh import Attic
from enginecompare.runs.amended import AMENDED, note_amendment
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.bulk_data import other_owner, take_ownership
from enginecompare.runs.manifest import MANIFEST_FILE, Manifest
from enginecompare.runs.run import ProtocolName, Run, RunRecord, data_folder
from enginecompare.runs.settings import load_settings
from enginecompare.search.records import SEARCH
from enginecompare.workflow.doctor import warn_of_unpublishable_protocol

# Not in the run, since it is a path of this machine.
_ORIGIN_FILE = "origin.json"


class RunOrigin(Format):
    """Where a run's protocol is on this machine, so that an amendment to it is followed."""

    format_name = "origin"

    protocol: str


@dataclass(frozen=True)
class RunChoice:
    """Which run a command means."""

    folder: Path | None = None
    protocol: str | Path | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def locate(self) -> Path:
        if self.folder:
            return self.folder.expanduser()
        return Path("results") / find_protocol(self.protocol or DEFAULT_PROTOCOL).name


def read_record(folder: Path) -> RunRecord:
    if not (folder / layout.RUN).is_file():
        others = sorted(path.parent for path in Path("results").glob(f"*/{layout.RUN}"))
        advice = f"Name one with --run: {listing(others)}." if others else "Start one with `ec run`."
        raise InputError(f"There is no run in {folder}. {advice}")
    return RunRecord.read(folder / layout.RUN)


def stored_run(choice: RunChoice) -> Run:
    """An existing run under its own copy of the protocol, whatever has become of the original."""
    folder = choice.locate()
    record = read_record(folder)
    bundle = load_protocol(folder / layout.PROTOCOL, alone=True)
    freeze = Freeze.in_folder(bundle.folder)
    if freeze is None or freeze.differences(bundle):
        problem = "; ".join(freeze.differences(bundle)) if freeze else f"{FREEZE_FILE} is missing"
        raise InputError(f"The protocol kept in {bundle.folder} differs from its freeze: {problem}. Restore it.")
    return _placed(choice, bundle, record, _origin(choice, record))


def _placed(choice: RunChoice, bundle: Bundle, record: RunRecord, origin: Path | None) -> Run:
    """The run on this machine. From here on, every secret that could get into it is masked."""
    settings = load_settings(choice.settings, origin)
    never_mask(bundle.protocol.arms)
    settings.learn_secrets(named_secrets(bundle))
    for _, secret in literal_secrets(bundle):
        hide(secret)
    return Run(choice.locate(), bundle, settings, record, choice.settings)


def require_no_secret(run: Run) -> Run:
    """Of a protocol that is about to be copied into a run. One that is there already can only be masked."""
    advice = "A protocol is published: write {secret:NAME} there, and give the key in the environment variable NAME."
    if places := dict.fromkeys(key for key, _ in literal_secrets(run.bundle)):
        raise problems_error(run.bundle.chain, [(key, f"This holds a key. {advice}") for key in places])
    for name, data in run.bundle.files.items():
        if holds_secret(data.decode(errors="replace")):
            raise InputError(
                f"{name} of the protocol in {run.bundle.folder} holds one of this machine's keys. {advice}"
            )
    return run


def planned_run(choice: RunChoice) -> Run:
    """The run that a step would work in, new or not. Nothing is written."""
    folder = choice.locate()
    if not (folder / layout.RUN).is_file():
        if folder.exists() and (not folder.is_dir() or any(path.name[0] != "." for path in folder.iterdir())):
            raise InputError(f"{folder} is neither a run nor an empty folder. Choose another with --run.")
        bundle = _frozen_or_new(find_protocol(choice.protocol or DEFAULT_PROTOCOL))
        if bundle.is_builtin and (name := bundle.folder.name) in CORRECTED:
            raise InputError(
                f"{name} departs from the published study, and is kept only for the runs and protocols that build on"
                f" it. Use --protocol {CORRECTED[name]}."
            )
        return require_no_secret(_placed(choice, bundle, RunRecord.new(folder.resolve().name), bundle.folder))

    record = read_record(folder)
    origin = find_protocol(choice.protocol) if choice.protocol else _origin(choice, record)
    if origin is None:
        return stored_run(choice)
    bundle = _frozen_or_new(origin)
    freeze = Freeze.in_folder(origin)
    if record.protocol.sha256 in [bundle.sha256, *(freeze.history if freeze else [])]:
        if (folder / MANIFEST_FILE).is_file():
            stored_run(choice)
        run = _placed(choice, bundle, record, origin)
        return run if record.protocol.sha256 == bundle.sha256 else require_no_secret(run)
    if bundle.is_builtin and origin.name == record.protocol.name:
        return stored_run(choice)  # another release of ec: the run keeps the protocol it began with
    raise InputError(
        f"{folder} follows protocol {record.protocol.name} ({record.protocol.sha256[:12]}), and {origin} is"
        " neither that nor an amendment of it. Start a new run with --run DIR."
    )


def existing_run(choice: RunChoice) -> Run:
    """As `planned_run`, for a command that has nothing to do in a new one."""
    read_record(choice.locate())
    return planned_run(choice)


@contextmanager
def open_run(choice: RunChoice, *, stored: bool = False) -> Iterator[Run]:
    """The run, for writing. A step that only derives from records asks for the `stored` protocol."""
    find = stored_run if stored else planned_run
    folder = find(choice).folder
    with _locked(folder):
        run = find(choice)  # again: another process may have written until we held the lock
        refuse_changed_measurements(run)
        remove_partial_files(folder)
        if not stored:
            take_ownership(run)
            remove_partial_files(run.data)
        for step in run.record.steps.values():
            if step.status == "running":
                step.status = "interrupted"
        if run.bundle.folder.resolve() != (folder / layout.PROTOCOL).resolve():
            _adopt_protocol(run, choice)
        _close_journals(run)
        if run.record.discarding and not other_owner(run):
            Attic(run).take(run.record.discarding)
        yield run


def _measured(run: Run) -> list[tuple[str, RecordPath[Artifact]]]:
    places = (place for block in blocks_of(run.protocol) for place in block.records)
    return [(name, place) for place in places for name in place.paths_in(run.folder)]


def _close_journals(run: Run) -> None:
    """Those of a step that was killed."""
    for name, place in _measured(run):
        run.close_journal(name, place.kind)
    for name in SEARCH.paths_in(run.folder):
        run.close_journal(name, SEARCH.kind)


def _locked(folder: Path) -> AbstractContextManager[object]:
    # Beside the folder, so that it is not published with it. The system frees it when its holder dies.
    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(place.with_name(f".{place.name}.lock"), timeout=0).acquire()
    except Timeout:
        raise MachineError(
            f"Another ec is working in {folder}. Wait for it to end; `ec status` shows how far it is."
        ) from None


def _origin_files(choice: RunChoice, record: RunRecord) -> list[Path]:
    """One is in the cache, so that the bulk data can be deleted whole."""
    settings = load_settings(choice.settings)
    data = data_folder(settings, record.data or record.uid)
    return [data / _ORIGIN_FILE, settings.cache_dir / "origins" / f"{data.name}.json"]


def _origin(choice: RunChoice, record: RunRecord) -> Path | None:
    origins = (Path(RunOrigin.read(path).protocol) for path in _origin_files(choice, record) if path.is_file())
    return next((origin for origin in origins if (origin / PROTOCOL_FILE).is_file()), None)


def _frozen_or_new(folder: Path) -> Bundle:
    bundle = load_protocol(folder)
    if freeze := Freeze.in_folder(folder):
        freeze.require_match(bundle)
    return bundle


def _adopt_protocol(run: Run, choice: RunChoice) -> None:
    """Freeze the protocol if this is its first use, and keep a copy of it in the run."""
    bundle = run.bundle
    freeze = Freeze.in_folder(bundle.folder)
    if freeze is None:
        freeze = Freeze.of(bundle, "Frozen on first use.")
        write_json(bundle.folder / FREEZE_FILE, freeze)
        note(f"Froze the protocol in {bundle.folder}. From now on, a change needs `ec freeze --amend`.")
    for path in _origin_files(choice, run.record):
        write_json(path, RunOrigin(protocol=str(bundle.folder)))
    if run.record.protocol.sha256 == bundle.sha256 and run.has(MANIFEST_FILE):
        return
    warn_of_unpublishable_protocol(run)
    if run.has(MANIFEST_FILE) and _measured(run):
        note_amendment(run, stored_run(choice).bundle)
    # Without its manifest the run shows as unfinished, and a crash from here on is repaired by the next command.
    (run.folder / MANIFEST_FILE).unlink(missing_ok=True)
    run.record.title, run.record.protocol = run.protocol.title, ProtocolName(name=freeze.name, sha256=bundle.sha256)
    run.save_record()
    copy = run.folder / layout.PROTOCOL
    shutil.rmtree(copy, ignore_errors=True)
    for name, data in bundle.files.items():
        write_atomic(copy / name, data)
    write_json(copy / FREEZE_FILE, freeze)
    run.seal()


def refuse_changed_measurements(run: Run) -> None:
    """A step ends by hashing the folder anew, which must not bless a measurement that was changed meanwhile."""
    if not run.has(MANIFEST_FILE):
        return
    listed = Manifest.read(run.folder / MANIFEST_FILE).files
    if layout.RUN not in listed:
        raise InputError(f"{run.folder / MANIFEST_FILE} does not list {layout.RUN}. Restore it.")
    if listed[layout.RUN] != sha256_file(run.folder / layout.RUN):
        return  # the last step was killed before it could write the manifest
    folders = {layout.LAUNCHES, layout.SEARCHES, AMENDED.path(), *(block.name for block in blocks_of(run.protocol))}
    names = [
        name for name in listed if name.partition("/")[0] in folders and not layout.is_summary(name) and run.has(name)
    ]
    if changed := [name for name, value in run.inputs(*names).items() if value != listed[name]]:
        raise InputError(
            f"In {run.folder}, {listing(changed)} changed after being measured. Restore it, or delete it to measure"
            " again."
        )


def unchanged_run(choice: RunChoice) -> Run:
    """An existing run, to be read and relied on."""
    run = stored_run(choice)
    refuse_changed_measurements(run)
    return run
