"""`ec fetch`: pinned downloads and derived checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.files import format_bytes, require_space
from enginecompare.base.jsonio import Json
from enginecompare.base.text import resolve_name
from enginecompare.protocol.sources import HubSource, ImageSource, LocalSource
from enginecompare.runs.run import Run
from enginecompare.runs.settings import hub_cache
from enginecompare.sources.fetching import fetch_source, is_fetched
from enginecompare.sources.hub import hub_state
from enginecompare.sources.places import source_path

_PINS = ("repo", "revision", "url", "tag", "commit", "reference", "archive", "of", "quantisation")


def plan_fetch(run: Run, only: Sequence[str] = (), *, ask_hub: bool = False) -> Json:
    """With `ask_hub`, the size of a whole repository is the Hub's, not the protocol's estimate."""
    protocol = run.protocol
    keys = (
        protocol.with_origins([resolve_name("source", key, protocol.sources) for key in only]) or protocol.used_sources
    )
    sources = []
    for key in keys:
        source = protocol.sources[key]
        path = None if isinstance(source, ImageSource) else source_path(run, key)
        present = (
            is_fetched(run, key)
            if path is None
            else path.exists() and all((path / name).exists() for name in source.sha256)
        )
        size = 0 if isinstance(source, LocalSource) or key in run.settings.paths else source.size_bytes
        if isinstance(source, HubSource) and path and size != 0:
            present, stated = hub_state(source, path, run.settings.cache_dir, ask_hub)
            size = stated or size
        sources.append(
            {
                "key": key,
                "kind": source.kind,
                "pins": {name: value for name in _PINS if (value := getattr(source, name, None))},
                "pinned_files": len(source.sha256),
                "size_bytes": size,
                "present": present,
                "path": path and str(path),
            }
        )
    return {
        "sources": sources,
        "total_bytes": sum(source["size_bytes"] or 0 for source in sources),
        "missing_bytes": sum(source["size_bytes"] or 0 for source in sources if not source["present"]),
        "unknown_sizes": [source["key"] for source in sources if source["size_bytes"] is None],
    }


def describe_size(plan: Json) -> str:
    if not plan["total_bytes"]:
        missing = [source["key"] for source in plan["sources"] if not source["present"]]
        return f"To fetch, of no stated size: {', '.join(missing)}." if missing else "Nothing is left to fetch."
    unknown = f", not counting {', '.join(plan['unknown_sizes'])}, of no stated size" if plan["unknown_sizes"] else ""
    return (
        f"About {format_bytes(plan['total_bytes'])} in all, {format_bytes(plan['missing_bytes'])} still to"
        f" fetch{unknown}."
    )


def download_space(run: Run, plan: Json) -> Iterator[tuple[Path, int, str]]:
    """Each folder that downloads go to, how much is still to go there, and what to do if that is too much."""
    missing = [source for source in plan["sources"] if not source["present"] and source["path"]]
    for from_hub, folder, variable in ((True, hub_cache(), "HF_HOME"), (False, run.settings.cache_dir, "EC_CACHE_DIR")):
        own = [source for source in missing if source["kind"].startswith("hf-") == from_hub]
        yield (
            folder,
            sum(source["size_bytes"] or 0 for source in own),
            f"Free some, or point {variable} at another disk.",
        )


def fetch(run: Run, only: Sequence[str] = ()) -> Json:
    plan = plan_fetch(run, only, ask_hub=True)
    if plan["sources"]:
        note(f"Sources: {describe_size(plan)}")
    for folder, needed, remedy in download_space(run, plan):
        require_space(folder, needed, remedy)
    fetched = {}
    with run.step("fetch"):
        for source in plan["sources"]:
            record = fetch_source(run, source["key"])
            size = sum(file["bytes"] for file in record["files"].values())
            fetched[source["key"]] = {
                "files": len(record["files"]),
                "bytes": size,
                "identity": record["identity"],
                **record["facts"],
            }
            bits = record["facts"].get("bits_per_weight")
            note(
                f"  {source['key']}: checked"
                + f", {format_bytes(size)}" * (size > 0)
                + (f", {bits:.2f} bits per weight" if bits else "")
            )
    return {"sources": fetched}
