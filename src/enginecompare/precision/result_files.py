"""Every file that follows from a scored panel."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.precision.arm_results import Result, reference_results, teacher_results
from enginecompare.precision.pair_results import pair_results
from enginecompare.precision.rows_csv import csv_bytes, csv_cells
from enginecompare.precision.scored_panel import ScoredPanel
from enginecompare.precision.tails import compute_tails

_RESULTS = {"teacher": teacher_results, "reference": reference_results, "pair": pair_results}


@dataclass(frozen=True)
class ResultFiles:
    documents: list[Result]
    csv_name: str
    csv: bytes

    def messages(self, key: str) -> list[str]:
        """The distinct `errors` or `notes` of all documents."""
        return list(dict.fromkeys(message for _, _, content in self.documents for message in content.get(key, [])))


def result_files(panel: ScoredPanel) -> ResultFiles:
    documents = list(_RESULTS[panel.kind](panel))
    cells = csv_cells(panel)
    csv_name, csv = f"{panel.name}-rows.csv", csv_bytes(cells)
    if "gen" in cells.get("role", ["gen"]):
        tables = {} if panel.kind == "pair" else {arm: panel.table(arm) for arm in panel.arms}
        means = {arm: float(np.mean(table["kl"][table.get("generated", slice(None))])) for arm, table in tables.items()}
        head = {"panel": panel.name, "kl_kind": panel.kl_kind, "input": csv_name, "input_sha256": sha256_bytes(csv)}
        documents.append((f"{panel.name}-tails.json", "tails", head | compute_tails(cells, means)))
    [(name, times)] = Counter(name for name, _, _ in documents).most_common(1)
    if times > 1:
        raise InputError(f"Two results would both be written to {name}. Rename an arm.")
    return ResultFiles(documents, csv_name, csv)
