"""How often the gate passes an arm that lies at or beyond its margin, in seeded trials through ec's own functions.

    python tools/simulate_intervals.py [TRIALS]

At the margin, 2.5% is due. "Plain" is an interval that is not widened, and that takes replies as independent.
"""

import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginecompare.base.windows import Array, Draw
from enginecompare.blocks.long_output.records import LongRequest
from enginecompare.blocks.long_output.replies import LongReply, ReplyRate
from enginecompare.blocks.precision.measures import PanelSide, panel_difference, panel_measures
from enginecompare.blocks.precision.records import WindowRecord
from enginecompare.blocks.precision.sampling import next_look, outcome_in
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series, default_bootstrap
from enginecompare.compare.decision import PASSES, outcome_of
from enginecompare.compare.intervals import LEVEL, level_at, looks, paired_rate_interval
from enginecompare.compare.measure import Difference, Unit
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.protocol.model import Margins
from enginecompare.protocol.panels import TEACHER, Panel

MARGINS = Margins()
_MEASURES = panel_measures("p", "teacher", MARGINS)
_FIRST_LOOK = 8
_ROWS = 256


def _status(metric: str, columns: dict[str, Array], widened: bool, level: float = LEVEL) -> str:
    """Of an arm against the teacher. Each column has a line for each document."""
    documents, rows = columns[metric].shape
    windows = [WindowRecord(window_id=f"w{n}", doc_id=f"d{n}") for n in range(documents)]
    panel = ScoredPanel("p", "teacher", None, default_bootstrap("teacher"), windows, ReferenceFacts(), [])
    where = {"window": np.repeat(np.arange(documents), rows), "row": np.tile(np.arange(rows), documents)}
    panel.tables[Series(TEACHER, "arm")] = where | {name: values.ravel() for name, values in columns.items()}
    sides = PanelSide(panel, []), PanelSide(panel, ["arm"])
    if widened:
        return outcome_of(_MEASURES[metric], panel_difference(*sides, metric, "document", level))
    gaps = columns[metric].mean(axis=1) - (metric == "top1")
    return outcome_of(_MEASURES[metric], Difference.of_gaps(gaps.tolist(), Unit("document"), level))


def _lognormal(rng: np.random.Generator, mean: float, log_sd: float, documents: int) -> Array:
    return mean * rng.lognormal(-(log_sd**2) / 2, log_sd, (documents, 1))


def kl_passes(log_sd: float, documents: int, trials: int, *, widened: bool, stops_early: bool = False) -> float:
    """Mean KL lies at its margin, and that of documents is log-normal."""
    rng, passes = np.random.default_rng(1), 0
    sizes = looks(documents, _FIRST_LOOK) if stops_early else [documents]
    for _ in range(trials):
        kl = _lognormal(rng, MARGINS.kl, log_sd, documents)
        levels = ((size, level_at(size, sizes)) for size in sizes)
        statuses = (_status("kl", {"kl": kl[:size]}, widened, level) for size, level in levels)
        passes += next((status for status in statuses if status != "undecided"), None) in PASSES
    return passes / trials


def kl_passes_with_a_rare_kind(documents: int, trials: int, *, widened: bool) -> float:
    """Mean KL lies at its margin, and 5% of documents are ten times worse than the others."""
    rng, passes = np.random.default_rng(2), 0
    for _ in range(trials):
        kinds = np.where(rng.random((documents, 1)) < 0.05, 10, 1) / 1.45
        passes += _status("kl", {"kl": kinds * _lognormal(rng, MARGINS.kl, 0.13, documents)}, widened) in PASSES
    return passes / trials


def real_windows(arm: str) -> tuple[Array, Array]:
    """The rows and the mean KL of 128 windows of SmolLM2-135M on a folder of five kinds of text, sorted by kind."""
    with (Path(__file__).parents[1] / "tests/data/window-kl.csv").open() as file:
        rows, kl = np.array([(one["rows"], one[arm]) for one in csv.DictReader(file)], float).T
    return rows, kl


def sample_ends(rows: Array, kl: Array, goal: float, trials: int, *, is_asked: bool) -> tuple[float, float, float]:
    """Of a default sample of a long text with such windows: how often it covers, how often it passes, and its size.

    If a decision `is_asked`, the margin lies at the text's own KL.
    """
    rng, sizes = np.random.default_rng(5), np.maximum(1, rows // 32).astype(int)
    truth = float(np.average(kl, weights=sizes))
    spec = Panel(kind="teacher", teacher="t", arms=("arm",), documents=("d",), lengths=(256,), cut="random", goal=goal)
    question = replace(_MEASURES["kl"], tolerance=truth), ("t", "arm")
    windows, ends = [WindowRecord(window_id=f"w{n}") for n in range(256)], []
    for _ in range(trials):
        drawn = rng.integers(len(kl), size=len(windows))
        places = np.repeat(np.arange(len(windows)), sizes[drawn])
        whole = ScoredPanel(
            "p", "teacher", None, default_bootstrap("teacher"), windows, ReferenceFacts(teacher="t"), []
        )
        whole.draw, whole.looks, whole.resamples = (
            Draw(documents=1, characters=1, is_whole=False),
            spec.looks(256),
            False,
        )
        whole.tables[Series(TEACHER, "arm")] = {"window": places, "kl": kl[drawn][places], "top1": np.ones(len(places))}
        panel = whole.first(whole.looks[0])
        while size := next_look(panel, goal, [question] * is_asked):
            panel = whole.first(size)
        gap = panel_difference(PanelSide(panel, []), PanelSide(panel, ["arm"]), "kl", "window")
        assert gap
        ends.append((gap.widest.low <= truth <= gap.widest.high, outcome_in(panel, *question) in PASSES, gap.count))
    return tuple(np.mean(ends, axis=0))


def top1_passes(log_sd: float, documents: int, rows: int, trials: int, *, widened: bool) -> float:
    """The share of rows that lose their top-1 lies at its margin, and that of documents is log-normal."""
    rng, passes = np.random.default_rng(3), 0
    for _ in range(trials):
        kept = rng.random((documents, rows)) >= _lognormal(rng, MARGINS.top1, log_sd, documents)
        passes += _status("top1", {"top1": kept, "kl": np.full(kept.shape, 1e-3)}, widened) in PASSES
    return passes / trials


def rate_passes(share: float, prompts: int, replies: int, trials: int, *, widened: bool) -> float:
    """One arm always loops on this share of all prompts, and the other never does."""
    rng, passes = np.random.default_rng(4), 0
    measure = replace(_MEASURES["kl"], tolerance=MARGINS.loops)
    rate = ReplyRate("loops", "", "", lambda reply: reply.request.seed == 1)

    def reply(prompt: int, loops: bool) -> LongReply:
        return LongReply(LongRequest.model_construct(content="", prompt_index=prompt, seed=int(loops)), None)

    pairs = [{loops: (reply(n, False), reply(n, loops)) for loops in (False, True)} for n in range(prompts)]
    for _ in range(trials):
        drawn = [pair[bool(rng.random() < share)] for pair in pairs] * replies
        plain = paired_rate_interval(0, sum(bool(rate.counts(second)) for _, second in drawn), len(drawn))
        difference = rate.difference(drawn) if widened else Difference(plain.estimate, len(drawn), Unit("reply"), plain)
        passes += outcome_of(measure, difference) in PASSES
    return passes / trials


def _row(case: str, shares: Sequence[float]) -> None:
    print(f"| {case} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def main(trials: int) -> None:
    both = False, True
    print("| Case | Plain | ec's |\n|---|--:|--:|")
    for log_sd in (0.13, 0.67, 1.0):
        _row(f"KL, 12 documents, log sd {log_sd}", [kl_passes(log_sd, 12, trials, widened=one) for one in both])
    for log_sd in (0.13, 0.67, 1.0):
        shares = [kl_passes(log_sd, 64, trials, widened=one, stops_early=True) for one in both]
        _row(f"KL, looks from 8 to 64 documents, log sd {log_sd}", shares)
    for documents in (12, 64):
        shares = [kl_passes_with_a_rare_kind(documents, trials, widened=one) for one in both]
        _row(f"KL, {documents} documents, 5% of all ten times worse", shares)
    for log_sd, rows in ((0.13, _ROWS), (0.67, _ROWS), (1.0, _ROWS), (1.0, 32)):
        shares = [top1_passes(log_sd, 8, rows, trials, widened=one) for one in both]
        _row(f"Top-1, 8 documents of {rows} rows, log sd {log_sd}", shares)
    for share, prompts, replies in ((0.25, 4, 8), (0.15, 17, 1), (0.15, 24, 1), (0.15, 36, 1), (0.15, 64, 1)):
        shares = [rate_passes(share, prompts, replies, trials, widened=one) for one in both]
        _row(f"Loops on {share:.0%} of prompts, {prompts} prompts x {replies}", shares)
    print("\n| Windows | Goal | Covers | Mean windows | Passes at the margin |\n|---|--:|--:|--:|--:|")
    rows, kl = real_windows("Q8_0")
    rare = kl * np.where(np.arange(len(kl)) % 20 == 10, 10, 1)
    cases = [("Real, Q8_0", kl, 0.1), ("Real, Q4_K_M", real_windows("Q4_K_M")[1], 0.1)]
    for name, values, goal in [*cases, *(("Q8_0, with 5% made ten times worse", rare, goal) for goal in (0.1, 0.05))]:
        (covers, _, size), (_, passes, _) = (sample_ends(rows, values, goal, trials // 2, is_asked=one) for one in both)
        print(f"| {name} | {goal:.0%} | {covers:.1%} | {size:.0f} | {passes:.1%} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4_000)
