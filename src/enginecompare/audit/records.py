"""A run's raw records, read once. Summaries, findings and pages are pure functions of them."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import Json, expecting_layout, read_object, require_schema
from enginecompare.precision.result_files import ResultFiles, result_files
from enginecompare.precision.scored_panel import ScoredPanel, index_file
from enginecompare.protocol.model import Protocol
from enginecompare.runs import layout
from enginecompare.serving.long_output import long_output_summary
from enginecompare.serving.receipts import Receipt, recompute
from enginecompare.serving.throughput import throughput_summary


@dataclass
class Records:
    folder: Path
    protocol: Protocol
    files: dict[str, Json] = field(default_factory=dict)
    """Every record that was read, by its path in the run."""

    def __post_init__(self) -> None:
        self.unable: dict[str, dict[str, str]] = (self._read(layout.UNABLE, "unable") or {"unable": {}})["unable"]
        self.prompts = self._read(layout.PROMPTS, "prompts") or {}
        self.sources = self._all("sources/*.json", "source", "key")
        self.launches = {name: self.files[name] for name in self._names("launches/*.json", "launch")}
        self.captures = {
            name: self._all(f"q/captures/{name}/*.json", "capture", "label") for name in self.protocol.panels
        }
        self.panels = {name: panel for name in self.protocol.panels if (panel := self._panel(name))}
        self.throughput = self._receipts("t/*-block-t.json", "block-t")
        self.drift = self._receipts("t/drift/*-block-t.json", "block-t")
        self.cache_probes = self._all("t/*-cache-probe.json", "cache-probe", "label")
        self.long_output = self._receipts("l/*-block-l.json", "block-l")
        self.analyses = self._all("l/*-analysis.json", "reply-analysis", "label")

    def _read(self, name: str, schema: str) -> Json | None:
        path = inside(self.folder, name)
        if not path.is_file():
            return None
        self.files[name] = read_object(path)
        require_schema(self.files[name], schema, path)
        return self.files[name]

    def _names(self, pattern: str, schema: str) -> list[str]:
        names = sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))
        return [name for name in names if self._read(name, schema)]

    def _all(self, pattern: str, schema: str, key: str) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for name in self._names(pattern, schema):
            with expecting_layout(self.folder / name, f"a {schema} record"):
                if found.setdefault(self.files[name][key], self.files[name]) is not self.files[name]:
                    raise InputError(
                        f"{self.folder / name} is a second record of {self.files[name][key]}. Move one out of the run."
                    )
        return found

    def _receipts(self, pattern: str, schema: str) -> dict[str, Receipt]:
        """In the protocol's order of arms, then any that were measured by URL."""
        found = self._all(pattern, schema, "label")
        labels = [*(arm for arm in self.protocol.arms if arm in found), *found]
        return {label: recompute(found[label], f"The receipt of {label}") for label in dict.fromkeys(labels)}

    def _panel(self, name: str) -> ScoredPanel | None:
        index = self._read(layout.panel_file(name, index_file(name)), "panel-scores")
        return (
            ScoredPanel.from_index(index, lambda file: inside(self.folder, layout.panel_file(name, file)))
            if index
            else None
        )

    @cached_property
    def results(self) -> dict[str, ResultFiles]:
        return {name: result_files(panel) for name, panel in self.panels.items()}

    @property
    def deviations(self) -> dict[str, list[Json]]:
        return {name: found for name, file in self.files.items() if (found := file["provenance"]["deviations"])}

    def pairs(self, block: str, labels: list[str]) -> list[tuple[str, str]]:
        """The declared comparisons of a block; a label that is in none is set against the first."""
        declared = [
            (comparison.baseline, comparison.candidate)
            for comparison in self.protocol.comparisons
            if any(measure.startswith(f"{block}.") for measure in comparison.measures)
            and {comparison.baseline, comparison.candidate} <= set(labels)
        ]
        others = [(labels[0], label) for label in labels[1:] if not any(label in pair for pair in declared)]
        return list(dict.fromkeys(declared + others))

    @cached_property
    def throughput_summary(self) -> Json:
        return throughput_summary(self.throughput, self.drift, self.pairs("t", list(self.throughput)))

    @cached_property
    def long_output_summary(self) -> Json:
        return long_output_summary(self.long_output, self.analyses, self.pairs("l", list(self.long_output)))

    def absence(self, part: str, arm: str) -> str:
        """What stands in place of an arm's missing results in a panel, or in the block `t` or `l`."""
        reason = self.unable.get(part, {}).get(arm)
        return f"cannot: {reason}" if reason else "not measured"
