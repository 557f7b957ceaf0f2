"""Bringing a source, recording its hashes in the run, and finding it again."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import JsonValue

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, fingerprint
from enginecompare.base.jsonio import MAX_JSON_BYTES
from enginecompare.base.text import listing
from enginecompare.protocol import sources as kinds
from enginecompare.protocol.conda_lock import this_platform
from enginecompare.runs.door import short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.checkouts import checked_commit, clone
from enginecompare.sources.conda import install_build
from enginecompare.sources.descriptions import describe_checkpoint
from enginecompare.sources.gguf_checkpoints import derive_gguf
from enginecompare.sources.gguf_header import shards_of, with_shards
from enginecompare.sources.hub import download_from_hub
from enginecompare.sources.images import copy_from_image, pull_image
from enginecompare.sources.known_hashes import hash_ahead, known_sha256
from enginecompare.sources.patterns import matching, visible_files
from enginecompare.sources.places import GGUF_FILE, is_local, model_path, source_path
from enginecompare.sources.programs import quantiser
from enginecompare.sources.record import SOURCE, SourceFacts, SourceFile, SourceRecord
from enginecompare.sources.teacher_set import lay_out_teacher
from enginecompare.sources.web import download_package, download_urls

_PRIVATE_NAME = "<private-name:"


@dataclass(frozen=True)
class Fetched:
    key: str
    folder: Path
    files: dict[str, str]
    """The hash of each file."""
    private: frozenset[str] = frozenset()
    """The files whose names may not be published."""


def fetch_source(run: Run, key: str) -> SourceRecord:
    source, earlier = run.protocol.sources[key], run.find(SOURCE, key)
    with alone_with(run, key):
        names, facts = _bring(run, key)
    folder = _folder(run, key)
    files = _hashed(run, key, folder, sorted({*names, *source.sha256}))
    identity = fingerprint({name: file.sha256 for name, file in files.items()}, facts.commit, facts.reference)
    if isinstance(source, kinds.CondaSource) and facts.build:
        identity = fingerprint(identity, sorted(source.archives()))
    if earlier and earlier.identity == identity:
        facts = earlier.facts  # measurements name this record by its hash, so it must not gain facts
    else:
        described = describe_checkpoint(folder, files)
        facts = SourceFacts.model_validate(facts.as_json() | described.as_json())
    files = {name if run.door.foreign(name) == name else _alias(name): file for name, file in files.items()}
    record = SourceRecord(
        key=key, about=source.about, source=_declaration(source), identity=identity, facts=facts, files=files
    )
    run.write(SOURCE.path(key), record, run.inputs(*map(SOURCE.path, source.origins.values())))
    return record


def _hashed(run: Run, key: str, folder: Path, names: list[str]) -> dict[str, SourceFile]:
    hash_ahead((folder / name for name in names), run.settings.cache_dir)
    files = {}
    for name in names:
        path = folder / name
        if not path.is_file():
            raise InputError(f"The source {key} lacks {name}, which the protocol pins (looked in {folder}).")
        sha256 = known_sha256(path, run.settings.cache_dir)
        if sha256 != (pinned := run.protocol.sources[key].sha256.get(name, sha256)):
            converted = path.stat().st_size < MAX_JSON_BYTES and differs_by_line_ends(path.read_bytes(), pinned)
            reason = LINE_ENDS_ADVICE if converted else f"it has {sha256}"
            raise InputError(f"{path} does not have the pinned sha256 {pinned}: {reason}.")
        files[name] = SourceFile(sha256=sha256, bytes=path.stat().st_size)
    return files


def hash_local_files_ahead(run: Run, keys: Iterable[str]) -> None:
    """Of the sources that are a file, or the parts of one; a folder's files are started when it is fetched."""
    places = [source_path(run, key) for key in keys if is_local(run, key)]
    hash_ahead((file for place in places for file in shards_of(place)), run.settings.cache_dir)


def alone_with(run: Run, key: str) -> FileLock:
    """Runs share the cache. One that comes second waits, and finds the source there."""
    locks = run.settings.cache_dir / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / f"{short_hash(str(source_path(run, key)))}.lock")


def _alias(name: str) -> str:
    """What stands in a record for the name of a file that holds something private, such as an e-mail address."""
    return f"{_PRIVATE_NAME}{short_hash(name)}>"


def _declaration(source: kinds.Source) -> dict[str, JsonValue]:
    return {name: value for name, value in source.declared().items() if name not in ("sha256", "windows")}


def _folder(run: Run, key: str) -> Path:
    path = source_path(run, key)
    return path.parent if path.is_file() else path


def _bring(run: Run, key: str) -> tuple[list[str], SourceFacts]:
    """The names of a source's files, and what else is worth recording about it."""
    source, path, cache = run.protocol.sources[key], source_path(run, key), run.settings.cache_dir
    if isinstance(source, kinds.GitSource):
        if key not in run.settings.paths:
            clone(source, path)
        return [], SourceFacts(commit=checked_commit(source, path))
    if isinstance(source, kinds.ImageSource):
        pull_image(source.reference)
        return [], SourceFacts(reference=source.reference)
    if isinstance(source, kinds.LocalSource) or key in run.settings.paths:
        return _local_files(run, key), SourceFacts()
    if isinstance(source, kinds.HubSource):
        return download_from_hub(source, path, cache), SourceFacts()
    if isinstance(source, kinds.UrlSource):
        return download_urls(source, path, run.settings.secret, cache), SourceFacts()
    if isinstance(source, kinds.PackageSource):
        return download_package(source, path, cache), SourceFacts()
    if isinstance(source, kinds.CondaSource):
        install_build(source, path, cache)
        return [], SourceFacts(build=source.build and f"{this_platform()}/{source.build.file_name}")
    origin = source_record(run, source.of)
    if isinstance(source, kinds.GgufSource):
        return [GGUF_FILE], _derive_gguf(run, source, origin.identity, path / GGUF_FILE)
    if isinstance(source, kinds.TeacherSetSource):
        return lay_out_teacher(source, source_path(run, source.of), path), SourceFacts()
    if origin.facts.reference is None:
        raise run.bundle.error(("sources", key, "of"), f"The source {source.of} is not an image.")
    return copy_from_image(source, origin.facts.reference, path), SourceFacts()


def _derive_gguf(run: Run, source: kinds.GgufSource, identity: str, target: Path) -> SourceFacts:
    """`identity` is that of the source which it is made of."""
    model = model_path(run, source.of)
    if model.is_file():
        maker, tool = run.protocol.llama_cpp, quantiser(run)
    else:
        maker, tool = source.converter, source_path(run, source.converter) if source.converter else None
    identity += source_record(run, maker).identity if maker else ""
    return derive_gguf(model, identity, source.quantisation, target, run.settings.cache_dir, tool)


def _local_files(run: Run, key: str) -> list[str]:
    source, path = run.protocol.sources[key], source_path(run, key)
    if path.is_file():
        earlier = run.find(SOURCE, key)
        # A record keeps its files, also if it has only the first part of a split GGUF.
        return [path.name] if earlier and [*earlier.files] == [path.name] else _whole(key, path.parent, [path.name])
    include = getattr(source, "include", ()) or [*source.sha256] or ["**"]
    if not path.is_dir():
        raise InputError(
            f"The source {key} should be at {path}, which does not exist. Say where it is under [paths] in ec.toml, or"
            " name the protocol's own folder with --protocol."
        )
    names = matching(visible_files(path), include)
    if not names:
        raise InputError(f"The source {key} is empty: no file in {path} matches {', '.join(include)}.")
    return _whole(key, path, names)


def _whole(key: str, folder: Path, names: list[str]) -> list[str]:
    names = with_shards(names)
    if absent := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"The source {key} is a split GGUF, and {folder} lacks its part {listing(absent)}.")
    return names


def is_fetched(run: Run, key: str) -> bool:
    """Whether the run has recorded the source as the protocol now pins it."""
    record, source = run.find(SOURCE, key), run.protocol.sources[key]
    if record is None:
        return False
    has_pinned_files = source.sha256.items() <= record.hashes.items()
    return has_pinned_files and record.source == run.door.apply(_declaration(source))


def source_record(run: Run, key: str) -> SourceRecord:
    record = run.find(SOURCE, key)
    if record is None or not is_fetched(run, key):
        raise InputError(f"The source {key} has not been fetched. Next: {run.command('fetch', '--only', key)}")
    return record


def locate(run: Run, key: str) -> Fetched:
    """A source's files, checked to be those that the run recorded."""
    folder = _folder(run, key)
    files, real_names = source_record(run, key).hashes, {}
    if any(name.startswith(_PRIVATE_NAME) for name in files):
        path = source_path(run, key)
        here = with_shards([path.name]) if path.is_file() else visible_files(folder)
        real_names = {_alias(name): name for name in here}
    private = frozenset(real_names[name] for name in files if name in real_names)
    files = {real_names.get(name, name): sha256 for name, sha256 in files.items()}
    for name, recorded in files.items():
        path = folder / name
        if not path.is_file() or known_sha256(path, run.settings.cache_dir) != recorded:
            state = "has changed since it was fetched" if path.is_file() else "is gone"
            raise InputError(f"{path} {state}. Next: {run.command('fetch', '--only', key)}")
    return Fetched(key, folder, files, private)
