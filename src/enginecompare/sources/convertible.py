"""Whether a GGUF can be made of a model, from its small files and before its weights are downloaded."""

from enginecompare.base.jsonio import Json, read_object
from enginecompare.protocol.sources import GgufSource, HubSource, PackageSource
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import alone_with
from enginecompare.sources.gguf_checkpoints import why_not_converted_by
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES, USE_THE_CONVERTER, why_not_converted_here
from enginecompare.sources.hub import download_if_wanted
from enginecompare.sources.places import is_gguf_source, source_path
from enginecompare.sources.web import download_package


def why_not_convertible(run: Run, source: GgufSource, *, may_download: bool) -> str | None:
    """With what to do about it. None also where the files that would tell are not at hand."""
    if is_gguf_source(run, source.of) or (config := _small_file(run, source.of, "config.json", may_download)) is None:
        return None
    if source.quantisation not in CONVERTED_TYPES:
        return f"{source.quantisation} is made from a GGUF. Add a source for F16, and name that one in `of`."
    if source.converter is None:
        tokenizer = _small_file(run, source.of, "tokenizer.json", may_download)
        if tokenizer is None and not may_download:
            return None
        reason = why_not_converted_here(config, tokenizer or {})
        return reason and f"ec's own converter cannot make a GGUF of {source.of}: {reason}. {USE_THE_CONVERTER}"
    converter, folder = run.protocol.sources[source.converter], source_path(run, source.converter)
    if may_download and isinstance(converter, PackageSource) and source.converter not in run.settings.paths:
        with alone_with(run, source.converter):
            download_package(converter, folder, run.settings.cache_dir)
    reason = why_not_converted_by(folder, config) if folder.is_dir() else None
    return reason and f"{reason}. Name a newer converter, or bring a GGUF of your own."


def _small_file(run: Run, key: str, name: str, may_download: bool) -> Json | None:
    source, path = run.protocol.sources[key], source_path(run, key) / name
    if may_download and isinstance(source, HubSource) and key not in run.settings.paths and not path.is_file():
        download_if_wanted(source, name, run.settings.cache_dir)
    return read_object(path) if path.is_file() else None
