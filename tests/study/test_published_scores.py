"""The study's published means, intervals and standard errors, from the code that writes our result files."""

import json
from pathlib import Path

import numpy as np
import pytest
from precision_support import close, splitmix_matrix
from support import SHARED, needs_shared

from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.records import WindowRecord
from enginecompare.blocks.precision.result_files import result_files
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.compare.bootstrap import NUMPY_BOOTSTRAP, estimate, index_rows
from enginecompare.layouts.row_sources import ReferenceFacts, RowSource
from enginecompare.protocol.panels import TEACHER

NEEDS_ROWS = {"source", "confident_top1", "top3", "top3_contained", "baseline_only", "candidate_only", "discordance"}


def rebuilt(kind, name):
    """The published file, and our documents for rows that have its means in every window."""
    published = json.loads((SHARED / "published" / f"{name}-k325.json").read_text())
    labels = published.get("labels", {})
    windows = [
        {"window_id": id_, "domain": "text"} | {key: labels[key][index] for key in ("block", "bucket") if labels}
        for index, id_ in enumerate(published["window_ids"])
    ]
    pairs = [(pair["A"], pair["B"]) for pair in published["pairs"]]
    expect = {"top1_min": 0.93, "kl_max": 0.05, "tripwires": {"confident_top1_min": 0.96, "top3_min": 0.97}}
    panel = ScoredPanel(
        name,
        kind,
        None,
        default_bootstrap(kind),
        [WindowRecord(**window) for window in windows],
        ReferenceFacts(top_k=1024, expect=expect),
        pairs,
    )
    for arm, content in published["arms"].items():
        means, sizes = content["per_window"], content["per_window"]["rows"]
        row, yes = np.concatenate([np.arange(size) for size in sizes]), np.ones(sum(sizes), bool)
        table = {"window": np.repeat(range(len(sizes)), sizes), "row": row}
        table |= dict.fromkeys(("top3", "confident", "generated", "agree_text"), yes)
        table |= dict.fromkeys(("ref_tie", "constant", "ref_constant"), ~yes)
        for side in ("", "ref_"):
            unused = "nll", "entropy", "argmax", "align_before", "align_here", "align_after"
            table |= {side + column: np.zeros(len(row)) for column in unused}
        table |= {column: np.repeat(means[column], sizes) for column in ("kl", "nll") if column in means}
        table |= {"top1": row < np.repeat(np.round(np.multiply(means["top1"], sizes)), sizes)}
        if kind == "teacher":
            table["ref_nll"] = np.repeat(published["teacher"]["per_window"]["nll"], sizes)
        panel.tables[Series(TEACHER, arm)] = table | {"kl_unclamped": table["kl"]}
    panel.sources = {
        side: {"w": RowSource(path="rows/w", sha256="", layout="window-file")} for side in (TEACHER, *published["arms"])
    }
    return published, {Path(name).name: record.as_json() for name, record in result_files(PanelFigures(panel)).items()}


def matched(ours, theirs):
    """Asserts that we have every figure of theirs, and counts them."""
    if isinstance(theirs, dict):
        return sum(matched(ours[key], value) for key, value in theirs.items() if key not in NEEDS_ROWS)
    close(ours, theirs, 1e-12)
    return np.size(theirs)


@needs_shared
def test_panel_pa():
    published, ours = rebuilt("teacher", "pa")
    count = matched(ours["pa-C1.json"]["overall"]["teacher_nll"], published["teacher"]["overall"]["nll"])
    for arm, content in published["arms"].items():
        count += matched(ours[f"pa-{arm}.json"]["overall"], content["overall"])
    for pair in published["pairs"]:
        count += matched(ours[f"pa-pair-{pair['A']}-vs-{pair['B']}.json"]["overall"], pair["overall"])
    assert count == 102


@needs_shared
def test_panel_pb():
    from enginecompare.layouts.fidelity import mcnemar_p

    published, ours = rebuilt("reference", "pb")
    count = 0
    for arm, content in published["arms"].items():
        count += matched(ours[f"pb-{arm}.json"]["summary"]["gen"]["overall"], content["overall"])
        keys = "positions", "top1", "kl", "top1_min", "kl_max", "confident_top1_min", "top3_min", "windows_below_80pct"
        count += matched(
            ours[f"pb-{arm}.json"]["cuteafd_verdict_gen"], {k: content["cuteafd_verdict_gen"][k] for k in keys}
        )
    [pair] = published["pairs"]
    own, compare = ours["pb-pair-V1-C1.json"], pair["cuteafd_compare"]
    count += matched(own["gen"], {key: pair[key] for key in ("overall", "by_block", "by_bucket")})
    close(mcnemar_p(compare["baseline_only"], compare["candidate_only"]), compare.pop("mcnemar_p"), 1e-12)
    count += matched(own["cuteafd_compare"], compare)
    assert count == 176
    assert any("top1_upper95 is 0.0080" in reason for reason in own["cuteafd_paired_gate"]["reasons"])


def test_the_q2_vector():
    means = [
        0.0007833594491125639, 0.00015022241848894335, 0.007838747512872576,
        -0.0016262303271693905, -0.0032101000286344217, -0.0007188571771778266,
    ]  # fmt: skip
    found = estimate(np.array(means) * 12288, np.full(6, 12288), NUMPY_BOOTSTRAP)
    expected = [0.0005361903079145439, -0.0017525885982765264, 0.0036984095080702353]
    close([found.value, *found.ci95], expected, 1e-14)


@pytest.mark.parametrize("clusters", [2, 6, 25, 53, 301])
def test_index_streams_match_their_plain_definitions(clusters):
    numpy, splitmix = (np.concatenate(list(index_rows(rng, 9, clusters, 1000))) for rng in ("numpy", "splitmix"))
    assert np.array_equal(numpy, np.random.default_rng(9).integers(0, clusters, (1000, clusters)))
    assert np.array_equal(splitmix, splitmix_matrix(clusters, 1000, 9))
