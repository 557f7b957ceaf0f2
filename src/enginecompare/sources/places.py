"""Where a source's files lie on this machine. It follows from the protocol alone, so a plan needs no download."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.protocol.conda_lock import this_platform
from enginecompare.protocol.sources import CondaSource, HubSource, LocalSource
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE, hub_cache

GGUF_FILE = "model.gguf"


def recipe(run: Run, key: str) -> list[object]:
    """What decides a source's content, through every source that it is derived from."""
    source = run.protocol.sources[key]
    left_out = ("size_bytes", "path", *source.origins)
    identity = {name: value for name, value in source.declared().items() if name not in left_out}
    if isinstance(source, CondaSource):  # other platforms in its lock change nothing here
        identity["lock"] = [*sorted(source.lock.get(this_platform(), ()))]
    if isinstance(source, LocalSource) or key in run.settings.paths:
        identity["place"] = str(source_path(run, key))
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
        return (run.bundle.folder_declaring(key) / Path(source.path.replace("\\", "/")).expanduser()).resolve()
    if isinstance(source, HubSource):
        return hub_repository(source) / "snapshots" / source.revision
    return run.settings.cache_dir / source.kind / fingerprint(recipe(run, key))[:16]


def model_path(run: Run, key: str) -> Path:
    """What an engine is pointed at: a GGUF file, or else a folder."""
    path, source = source_path(run, key), run.protocol.sources[key]
    if source.kind == "gguf" and key not in run.settings.paths:
        return path / GGUF_FILE
    named = [name for name in (*source.sha256, *getattr(source, "include", ())) if name.endswith(".gguf")]
    return path / min(named) if named and not path.is_file() else path
