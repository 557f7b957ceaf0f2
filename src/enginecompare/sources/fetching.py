"""Bringing a source, recording its hashes in the run, and finding it again."""

import math
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import JsonValue

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.hashing import LINE_ENDS_ADVICE, differs_by_line_ends, fingerprint
from enginecompare.base.jsonio import MAX_JSON_BYTES, read_object
from enginecompare.base.tensors import FLOAT_TYPES, read_header
from enginecompare.base.text import listing
from enginecompare.protocol import sources as kinds
from enginecompare.protocol.sources import GitSource, this_platform
from enginecompare.runs.redaction import short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.builds import install_build
from enginecompare.sources.gguf_checkpoints import derive_gguf
from enginecompare.sources.gguf_header import checkpoints_among, read_gguf, shards_of, with_shards
from enginecompare.sources.hub import download_from_hub
from enginecompare.sources.images import copy_from_image, pull_image
from enginecompare.sources.known_hashes import hash_ahead, known_sha256
from enginecompare.sources.patterns import matching, visible_files
from enginecompare.sources.places import GGUF_FILE, is_local, model_path, quantiser, source_path
from enginecompare.sources.quantising import PROGRAM, Quantiser
from enginecompare.sources.record import SOURCE, SourceFacts, SourceFile, SourceRecord
from enginecompare.sources.sketch_files import Shelf, is_sketch_file
from enginecompare.sources.teacher_set import lay_out_teacher
from enginecompare.sources.web import download_package, download_urls


def git(*arguments: str | Path) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], capture_output=True, text=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        )
    except FileNotFoundError:
        raise MachineError("git is not installed; it is needed for the engine's checkout.") from None
    if done.returncode:
        raise MachineError(f"`git {' '.join(map(str, arguments))}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def clone(source: GitSource, folder: Path) -> None:
    if folder.is_dir():
        return
    partial = folder.with_name(f".{folder.name}.cloning")
    shutil.rmtree(partial, ignore_errors=True)
    git(
        "clone",
        "--quiet",
        "--depth=1",
        "--config=core.autocrlf=false",
        f"--branch={source.tag}",
        "--",
        source.url,
        partial,
    )
    partial.rename(folder)


def checked_commit(source: GitSource, folder: Path) -> str:
    commit = git("-C", folder, "rev-parse", "HEAD")
    expected = source.commit or git("-C", folder, "rev-parse", "--verify", f"refs/tags/{source.tag}^{{commit}}")
    if not commit.startswith(expected):
        raise InputError(f"{folder} is at commit {commit[:12]}, but the protocol pins {source.tag} ({expected[:12]}).")
    return commit


_ONE_WEIGHT_EACH = (*FLOAT_TYPES, "F8_E4M3", "F8_E5M2")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def describe_checkpoint(folder: Path, names: Collection[str]) -> SourceFacts:
    """Nothing, unless these files are one model, or the sketch of one."""
    if "config.json" in names and (shards := _safetensors_of_the_model(folder, names)):
        try:
            return _describe_safetensors([folder / name for name in shards])
        except InputError as error:  # the engine may read what ec does not
            warn(f"{error} The checkpoint's size and bits per weight are not recorded.")
            return SourceFacts()
    if len(names) == 1 and is_sketch_file(path := folder / next(iter(names))):
        return Shelf.of_file(path).index.checkpoint
    ggufs = checkpoints_among(names)
    return describe_gguf(folder / ggufs[0]) if len(ggufs) == 1 else SourceFacts()


def describe_gguf(path: Path) -> SourceFacts:
    header = read_gguf(path)
    if not header.weights:  # a vocabulary alone
        return SourceFacts()
    return SourceFacts(
        weights=header.weights,
        bits_per_weight=8 * sum(tensor.size_bytes for tensor in header.tensors) / header.weights,
        tensor_types=dict(Counter(tensor.type_name for tensor in header.tensors).most_common()),
        checkpoint_bytes=header.size_bytes,
    )


def _safetensors_of_the_model(folder: Path, names: Collection[str]) -> list[str]:
    """As transformers chooses them: some repositories hold the same weights twice."""
    if _WHOLE in names:
        return [_WHOLE]
    listed = read_object(folder / _INDEX).get("weight_map") if _INDEX in names else None
    shards = matching(names, ["*.safetensors"])
    return [name for name in shards if name in listed.values()] if isinstance(listed, dict) else shards


def _describe_safetensors(files: list[Path]) -> SourceFacts:
    tensors = [item for file in files for item in read_header(file).tensors.items()]
    facts = SourceFacts(
        tensor_types=dict(Counter(tensor.dtype for _, tensor in tensors).most_common()),
        checkpoint_bytes=sum(file.stat().st_size for file in files),
    )
    # Scales take room, and are no weights. How many weights an integer holds, only its format knows.
    counted = [tensor for name, tensor in tensors if "scale" not in name.rpartition(".")[2]]
    is_packed = any(len(tensor.shape) > 1 and tensor.dtype not in _ONE_WEIGHT_EACH for tensor in counted)
    if not is_packed and (weights := sum(math.prod(tensor.shape) for tensor in counted)):
        facts.weights, facts.bits_per_weight = weights, 8 * sum(tensor.nbytes for _, tensor in tensors) / weights
    return facts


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
        identity = fingerprint(identity, sorted(map(kinds.Archive.of, facts.lock or source.lines)))
    elif isinstance(source, kinds.ReleaseSource) and facts.build:
        identity = fingerprint(identity, source.lines)
    if earlier and earlier.identity == identity:
        facts = earlier.facts  # measurements name this record by its hash, so it must not gain facts
    else:
        described = describe_checkpoint(folder, files)
        facts = SourceFacts.model_validate(facts.as_json() | described.as_json())
    files = {name if run.redactor.foreign(name) == name else _alias(name): file for name, file in files.items()}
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
    if isinstance(source, kinds.PinnedBuild):
        lines = install_build(source, path, cache)
        own = next((line for line in lines if line.startswith(f"{source.package}-{source.version}-")), lines[0])
        facts = SourceFacts(build=f"{this_platform()}/{own.split()[0]}")
        return [], facts if source.lines else facts.model_copy(update={"lock": list(lines)})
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
    cache_dir, imatrix = run.settings.cache_dir, None
    if not source.is_plain and not (model.is_file() and tool):
        raise MachineError(f"Flags and an imatrix are for {PROGRAM}, which takes a GGUF and has to be on PATH.")
    if tool and source.calibration:
        imatrix = Quantiser(tool).imatrix_from(model, identity, only_file(run, source.calibration), cache_dir)
    elif source.imatrix:
        imatrix = only_file(run, source.imatrix)
    identity += known_sha256(imatrix, cache_dir) if imatrix else ""
    return derive_gguf(model, identity, source, target, cache_dir, tool, imatrix)


def only_file(run: Run, key: str) -> Path:
    fetched = locate(run, key)
    if len(fetched.files) != 1:
        raise InputError(f"The source {key} has to be one file. Name it in its `include`.")
    return fetched.folder / next(iter(fetched.files))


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
    return has_pinned_files and record.source == run.redactor.apply(_declaration(source))


def source_record(run: Run, key: str) -> SourceRecord:
    record = run.find(SOURCE, key)
    if record is None or not is_fetched(run, key):
        raise InputError(f"The source {key} has not been fetched. Next: {run.command('fetch', '--only', key)}")
    return record


def locate(run: Run, key: str) -> Fetched:
    """A source's files, checked to be those that the run recorded."""
    folder = _folder(run, key)
    if key in run.made_up:
        return Fetched(key, folder, {})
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
