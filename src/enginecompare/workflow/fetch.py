"""`ec fetch`: pinned downloads and derived checkpoints."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.files import format_bytes, require_space
from enginecompare.base.text import resolve_name
from enginecompare.changes.record import record_changes
from enginecompare.protocol.sources import HubSource, ImageSource, PinnedBuild
from enginecompare.runs.run import Run
from enginecompare.runs.settings import hub_cache
from enginecompare.sources.builds import UNPACKED_PER_BYTE
from enginecompare.sources.fetching import fetch_source, hash_local_files_ahead, is_fetched
from enginecompare.sources.hub import hub_state
from enginecompare.sources.places import is_local, source_path
from enginecompare.sources.record import SourceRecord


@dataclass(frozen=True)
class PlannedSource:
    key: str
    kind: str
    pins: dict[str, str]
    pinned_files: int
    size_bytes: int | None
    present: bool
    path: Path | None

    @property
    def disk_bytes(self) -> int:
        return (self.size_bytes or 0) * (UNPACKED_PER_BYTE if self.kind in ("conda", "release") else 1)


@dataclass(frozen=True)
class FetchPlan:
    sources: list[PlannedSource]
    total_bytes: int
    missing_bytes: int
    unknown_sizes: list[str]

    @classmethod
    def of(cls, run: Run, only: Sequence[str] = (), *, ask_hub: bool = False) -> "FetchPlan":
        """With `ask_hub`, the size of a whole repository is the Hub's, not the protocol's estimate."""
        protocol = run.protocol
        chosen = protocol.with_origins([resolve_name("source", key, protocol.sources) for key in only])
        sources = [_plan_source(run, key, ask_hub) for key in chosen or protocol.used_sources]
        missing_bytes = _bytes_of(source for source in sources if not source.present)
        return cls(sources, _bytes_of(sources), missing_bytes, [one.key for one in sources if one.size_bytes is None])

    @property
    def missing(self) -> list[str]:
        return [source.key for source in self.sources if not source.present]

    def in_words(self) -> str:
        if not self.total_bytes:
            return (
                f"To fetch, of no stated size: {', '.join(self.missing)}."
                if self.missing
                else "Nothing is left to fetch."
            )
        unknown = f", not counting {', '.join(self.unknown_sizes)}, of no stated size" if self.unknown_sizes else ""
        total, missing = format_bytes(self.total_bytes), format_bytes(self.missing_bytes)
        return f"About {total} in all, {missing} still to fetch{unknown}."

    def space_needed(self, run: Run) -> Iterator[tuple[Path, int, str]]:
        """Each folder that downloads go to, how much is still to go there, and what to do if that is too much."""
        coming = [source for source in self.sources if not source.present and source.path]
        for from_hub, folder, variable in (
            (True, hub_cache(), "HF_HOME"),
            (False, run.settings.cache_dir, "EC_CACHE_DIR"),
        ):
            size = sum(source.disk_bytes for source in coming if source.kind.startswith("hf-") == from_hub)
            yield folder, size, f"Free some, or point {variable} at another disk."


def _bytes_of(sources: Iterable[PlannedSource]) -> int:
    return sum(source.size_bytes or 0 for source in sources)


def _plan_source(run: Run, key: str, ask_hub: bool) -> PlannedSource:
    source = run.protocol.sources[key]
    path = None if isinstance(source, ImageSource) else source_path(run, key)
    present = path.exists() and all((path / name).exists() for name in source.sha256) if path else is_fetched(run, key)
    size = source.download_bytes if isinstance(source, PinnedBuild) else source.size_bytes
    if is_local(run, key):
        size = 0
    if isinstance(source, HubSource) and path and size != 0:
        present, stated = hub_state(source, path, run.settings.cache_dir, ask_hub)
        size = stated or size
    return PlannedSource(key, source.kind, source.pins(), len(source.sha256), size, present, path)


def fetch(run: Run, only: Sequence[str] = ()) -> list[SourceRecord]:
    plan = FetchPlan.of(run, only, ask_hub=True)
    require_disk(run, plan)
    records = fetch_each(run, [source.key for source in plan.sources])
    check_headers(run)
    return records


def check_headers(run: Run) -> None:
    with run.step("fetch"):
        record_changes(run)


def require_disk(run: Run, plan: FetchPlan) -> None:
    if plan.sources:
        note(f"Sources: {plan.in_words()}")
    for folder, needed, remedy in plan.space_needed(run):
        require_space(folder, needed, remedy)


def fetch_each(run: Run, keys: Sequence[str]) -> list[SourceRecord]:
    records = []
    hash_local_files_ahead(run, keys)
    with run.step("fetch"):
        for key in keys:
            records.append(record := fetch_source(run, key))
            facts = [f"  {key}: checked"]
            if record.size_bytes:
                facts.append(format_bytes(record.size_bytes))
            if bits := record.facts.bits_per_weight:
                facts.append(f"{bits:.2f} bits per weight")
            note(", ".join(facts))
    return records
