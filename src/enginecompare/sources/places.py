"""Where a source's files and an engine's programs lie on this machine."""

import os
import shutil
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.text import listing
from enginecompare.protocol.sources import (
    CondaSource,
    HubSource,
    LocalSource,
    PinnedBuild,
    ReleaseSource,
    Source,
)
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE, Settings, hub_cache
from enginecompare.sources.gguf_header import checkpoints_among, is_gguf, shards_of
from enginecompare.sources.patterns import has_wildcard, matching, visible_files

GGUF_FILE = "model.gguf"


def is_local(run: Run, key: str) -> bool:
    """Whether it is the user's own files, and so neither downloaded nor made."""
    return isinstance(run.protocol.sources[key], LocalSource) or key in run.settings.paths


def _own_recipe(source: Source) -> dict[str, object]:
    left_out = ("size_bytes", "path", *source.origins)
    identity: dict[str, object] = {name: value for name, value in source.declared().items() if name not in left_out}
    if isinstance(source, PinnedBuild):  # other platforms in its lock change nothing here
        identity["lock"] = sorted(source.lines)
    return identity


def build_path(source: CondaSource | ReleaseSource, settings: Settings) -> Path:
    """Where a run will look for it."""
    return settings.cache_dir / source.kind / fingerprint([_own_recipe(source)])[:16]


def recipe(run: Run, key: str) -> list[object]:
    """What decides a source's content, through every source that it is derived from."""
    source = run.protocol.sources[key]
    identity = _own_recipe(source)
    if is_local(run, key):
        identity["place"] = str(source_path(run, key))
    if source.kind == "gguf" and (build := run.protocol.llama_cpp):  # studies with other builds share the cache
        identity["llama_cpp"] = fingerprint(recipe(run, build))
    if source.kind == "image-files":
        identity["path"] = source.path
    return [identity, *(step for origin in source.origins.values() for step in recipe(run, origin))]


def hub_repository(source: HubSource) -> Path:
    return hub_cache() / "--".join([source.kind.removeprefix("hf-") + "s", *source.repo.split("/")])


def source_path(run: Run, key: str) -> Path:
    """The folder of a source; for a local one, possibly a single file."""
    source = run.protocol.sources[key]
    if key in run.settings.paths:
        return run.settings.paths[key]
    if isinstance(source, LocalSource):
        if source.path is None:
            raise InputError(f'Say where the source {key} is: put `{key} = "PATH"` under [paths] in {SETTINGS_FILE}.')
        path = run.bundle.folder_declaring(key) / Path(source.path.replace("\\", "/")).expanduser()
        # The parts of a GGUF are found by its name, which the target of a link may lack, as in the Hub's cache.
        return path.parent.resolve() / path.name if shards_of(path)[1:] else path.resolve()
    if isinstance(source, HubSource):
        return hub_repository(source) / "snapshots" / source.revision
    return run.settings.cache_dir / source.kind / fingerprint(recipe(run, key))[:16]


def _patterns_of(source: Source) -> list[str]:
    return [*getattr(source, "include", ()), *source.sha256]


def is_gguf_source(run: Run, key: str) -> bool:
    """As far as can be told before it is fetched."""
    return is_gguf(model_path(run, key)) or source_path(run, key).is_file()


def model_path(run: Run, key: str, *, wants_gguf: bool = False) -> Path:
    """What an engine is pointed at: a GGUF, or the first file of one that is split, or else a folder.

    Until the files are here, a pattern stands for the name. Only for one who `wants_gguf` is a folder searched for one.
    """
    path, source = source_path(run, key), run.protocol.sources[key]
    if source.kind == "gguf" and key not in run.settings.paths:
        return path / GGUF_FILE
    if path.is_file():
        return shards_of(path)[0]
    patterns = _patterns_of(source)
    named = checkpoints_among(patterns)
    if outright := [name for name in named if not has_wildcard(name)]:
        return path / outright[0]
    found = checkpoints_among(matching(visible_files(path), patterns or ["**"])) if named or wants_gguf else []
    if len(found) > 1:
        raise InputError(f"The source {key} holds several GGUFs: {listing(found)}. Name one of them in its `include`.")
    return path / min(found or named) if found or named else path


def program_path(settings: Settings, build: Path | None, name: str) -> Path | None:
    """Without the folder of a build, `[programs]` in ec.toml goes before PATH."""
    found = (
        shutil.which(name, path=os.pathsep.join(str(build / one) for one in ("bin", ".", "build/bin")))
        if build
        else shutil.which(settings.programs.get(name, name))
    )
    return Path(found) if found else None


def llama_cpp_folder(run: Run) -> Path | None:
    """Of the llama.cpp that serves the protocol as a whole, and no arm. Without one, it is this machine's."""
    return source_path(run, key) if (key := run.protocol.llama_cpp) else None


def quantiser(run: Run) -> Path | None:
    """The llama-quantize of that build. Without one, llama-cpp-python quantises."""
    return program_path(run.settings, llama_cpp_folder(run), "llama-quantize")
