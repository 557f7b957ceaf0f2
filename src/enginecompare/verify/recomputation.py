"""Every derived number of a run, worked out again from the per-row files and the receipts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from enginecompare.audit.records import Records
from enginecompare.base.jsonio import Json, schema_label, strict
from enginecompare.base.text import counted
from enginecompare.precision.row_faults import window_spans
from enginecompare.precision.scored_panel import ScoredPanel
from enginecompare.report.summary import build_summary, derived_documents
from enginecompare.runs import layout
from enginecompare.runs.artifacts import inputs_of
from enginecompare.serving.long_output import replies_of
from enginecompare.serving.receipts import recompute
from enginecompare.serving.request_metrics import request_metrics
from enginecompare.verify.compare import Comparer
from enginecompare.verify.folder import Folder
from enginecompare.verify.outcome import Check

OWN_LOGPROB_TOLERANCE = 1e-3
# What vLLM reports in place of minus infinity.
_LOWEST_LOGPROB = -9999.0
_LISTS_BY_ID = ("verdicts", "findings", "not_run", "tables")
_RECEIPTS = (schema_label("block-t"), schema_label("block-l"))


@dataclass
class Recomputation:
    folder: Folder
    artifacts: Mapping[str, Json]
    records: Records
    covered: set[str] = field(default_factory=set)
    """The files that were recomputed, or that something was recomputed from."""
    reworded: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.covered |= self.records.files.keys()

    def _compare(self, check: Check, name: str, schema: str, computed: Json) -> None:
        self.covered.add(name)
        stored = self.artifacts.get(name)
        if stored is None or stored["schema"] != schema_label(schema):
            check.fail(f"{name}: follows from the records, but is missing or not a {schema} file")
            return
        with check.on(name):
            comparer = Comparer.for_artifact(stored)
            if schema in ("findings", "tables"):
                stored, computed = _by_id(stored), _by_id(strict(computed))
            if schema == "tables" and not comparer.complete:
                _drop_new_columns(stored["tables"], computed["tables"])
            check.fail_each(name, comparer.of_artifact(stored, computed))
            self.reworded += [f"{name}: {where}" for where in comparer.reworded]

    def check_panels(self, check: Check) -> None:
        files = rows = samples = 0
        for name, panel in self.records.panels.items():
            self.covered |= {layout.panel_file(name, panel.rows_file(series)) for series in panel.tables}
            results = self.records.results[name]
            csv_name = layout.panel_file(name, results.csv_name)
            self.covered.add(csv_name)
            for file, schema, content in results.documents:
                # The CSV is compared by its cells, so that a later ec may add columns to it.
                link = {"input_sha256": self.folder.hashes.get(csv_name)} if schema == "tails" else {}
                self._compare(check, layout.panel_file(name, file), schema, content | link)
            with check.on(csv_name):
                comparer = Comparer.for_artifact(self.artifacts[layout.panel_file(name, results.documents[0][0])])
                check.fail_each(csv_name, comparer.of_csv(self.folder.bytes(csv_name), results.csv))
            for label, capture in self.records.captures[name].items():
                with check.on(layout.capture(name, label)):
                    check.fail_each(layout.capture(name, label), _against_own_logprobs(panel, label, capture))
                    samples += sum(len(entry.get("own_logprobs", ())) for entry in capture["windows"].values())
            files += len(results.documents) + 1
            rows += sum(len(table["row"]) for table in panel.tables.values())
        check.detail = f"{counted(files, 'file')} from {counted(rows, 'scored row')}"
        check.detail += f", {counted(samples, 'log-prob')} of the engines' own" * bool(samples)

    def check_receipts(self, check: Check) -> None:
        records = self.records
        known = (*records.throughput.values(), *records.drift.values(), *records.long_output.values())
        # A receipt shares its provenance with the record that it was recomputed from.
        disagreements = {id(receipt.content["provenance"]): receipt.disagreements for receipt in known}
        receipts = [name for name, document in self.artifacts.items() if document["schema"] in _RECEIPTS]
        for name in receipts:
            with check.on(name):
                document = records.files.get(name, self.artifacts[name])
                found = disagreements.get(id(document["provenance"]))
                check.fail_each(name, recompute(document, name).disagreements if found is None else found)
        for label, probe in records.cache_probes.items():
            check.fail_each(layout.cache_probe(label), _probe_disagreements(probe))
        for label, receipt in records.long_output.items():
            for reply in replies_of(receipt, records.analyses.get(label)):
                name = layout.analysis_beside(layout.long_output_receipt(label))
                check.fail_each(name, _analysis_disagreements(reply))
        self.covered.update(receipts)
        check.detail = counted(len(receipts) + len(records.cache_probes), "receipt")

    def newer_than_summary(self) -> list[str]:
        """The records that are not those which the summary was made from."""
        then = inputs_of(self.artifacts[layout.FINDINGS])
        now = {name: self.folder.hashes[name] for name in self.records.files}
        return [name for name in then | now if then.get(name) != now.get(name)]

    def check_summary(self, check: Check) -> None:
        summary = build_summary(self.records)
        for name, (schema, content) in derived_documents(summary, self.records).items():
            self._compare(check, name, schema, content)
        audit = summary.audit
        counts = {"verdict": len(audit.verdicts), "finding": len(audit.findings), "table": len(summary.tables)}
        check.detail = ", ".join(counted(count, noun) for noun, count in counts.items())


def _by_id(document: Json) -> Json:
    keyed = {key: {entry["id"]: entry for entry in document[key]} for key in _LISTS_BY_ID if key in document}
    if any(len(entries) != len(document[key]) for key, entries in keyed.items()):
        raise ValueError("an id is there twice")
    return document | keyed


def _drop_new_columns(stored: Json, computed: Json) -> None:
    for table_id in stored.keys() & computed.keys():
        old, table = stored[table_id]["columns"], computed[table_id]
        if set(old) < set(table["columns"]):
            places = [table["columns"].index(column) for column in old]
            table |= {"columns": old, "rows": [[row[place] for place in places] for row in table["rows"]]}


def _against_own_logprobs(panel: ScoredPanel, label: str, capture: Json) -> Iterator[str]:
    """The server's reply is a second witness: rows that were taken from the wrong place cannot agree with it."""
    columns = ("a_nll", "b_nll") if panel.kind == "pair" else ("ref_nll", "nll")
    for series, table in panel.tables.items():
        for window, span in window_spans(panel, table) if label in series else ():
            samples = capture["windows"].get(window["window_id"], {}).get("own_logprobs", ())
            for row, theirs in samples:
                ours = -table[columns[series.index(label)]][span][table["row"][span] == row]
                gaps = np.abs(np.maximum(ours, _LOWEST_LOGPROB) - max(float(theirs), _LOWEST_LOGPROB))
                if not (len(ours) and gaps.max() <= OWN_LOGPROB_TOLERANCE):
                    yield (
                        f"window {window['window_id']}, row {row}: the engine gave the log-prob {theirs}, but"
                        f" {series.name} scores {ours[0] if len(ours) else 'no such row'}"
                    )


def _probe_disagreements(probe: Json) -> Iterator[str]:
    comparer = Comparer.for_artifact(probe)
    for entry in probe["lengths"]:
        for number, send in enumerate(entry["sends"]):
            computed = request_metrics(send)
            stored = {key: value for key, value in send.items() if key in computed or key.endswith("_tok_s")}
            yield from comparer.differences(stored, computed, f"length {entry['length']}, sends[{number}]")


def _analysis_disagreements(reply: Json) -> Iterator[str]:
    """What can be said of an analysis without the reply's text."""
    if analysis := reply["analysis"]:
        total = analysis["reasoning_tokens"] + analysis["content_tokens"]
        computed = {"retokenized_tokens": total}
        if analysis["drift"] is not None:
            computed["drift"] = reply["completion_tokens"] - total
        stored = {key: analysis[key] for key in computed}
        yield from Comparer(complete=True).differences(stored, computed, reply["request_id"])
