"""Each check of a precision comparison, on made-up per-row results that trigger it and on some that do not."""

import numpy as np
import pytest
from scipy import stats

from enginecompare.blocks.precision import row_checks, window_checks
from enginecompare.blocks.precision.measures import PanelSide, panel_difference, panel_measures
from enginecompare.blocks.precision.panel_figures import FidelityVerdicts
from enginecompare.blocks.precision.records import WindowRecord
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.blocks.precision.window_checks import Contrast
from enginecompare.blocks.throughput.measures import throughput_measures
from enginecompare.compare.decision import decide
from enginecompare.compare.finding import Finding
from enginecompare.compare.intervals import Interval
from enginecompare.compare.measure import Difference, Unit
from enginecompare.layouts.fidelity import AbsoluteVerdict, OneSidedComparison, PairedVerdict
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.protocol.bundle import find_protocol, load_bundle
from enginecompare.protocol.model import Margins
from enginecompare.protocol.panels import TEACHER, BootstrapSettings

ROWS = 20
BOOTSTRAP = BootstrapSettings(iters=2000, seed=1, rng="numpy")


def panel_of(arms, documents=None, kind="teacher", sizes=None, **labels):
    """`arms` maps a label to columns, each given by window or by row; the others are the same for all."""
    count = len(documents) if documents else 12
    sizes = [ROWS] * count if sizes is None else sizes
    windows = [
        WindowRecord(
            window_id=f"w{i:02d}",
            doc_id=documents[i] if documents else f"d{i}",
            n_rows=sizes[i],
            **{name: values[i] for name, values in labels.items()},
        )
        for i in range(count)
    ]
    repeats = {arm: [f"{arm}r"] for arm in arms if f"{arm}r" in arms}
    panel = ScoredPanel("p", kind, None, BOOTSTRAP, windows, ReferenceFacts(), [], repeats)
    window = np.repeat(np.arange(count), sizes)
    base = {"window": window, "row": np.concatenate([np.arange(size) for size in sizes])}
    for label, given in arms.items():
        values = {"kl": 0.05, "nll": 2.0, "top1": 1.0, "top3": 1.0, "agree_text": 1.0, "entropy": 1.0} | given
        columns = {
            n: np.asarray(v)[window] if np.size(v) == count else np.broadcast_to(v, window.shape)
            for n, v in values.items()
        }
        panel.tables[Series(*label.split("|")) if "|" in label else Series(TEACHER, label)] = base | columns
        panel.sources[label.rpartition("|")[2]] = dict.fromkeys(w.window_id for w in windows)
    return panel


def contrast(panel, unit="document", metrics=("kl",)):
    return Contrast(PanelSide.of(panel, "A"), PanelSide.of(panel, "B"), ("A", "B"), metrics, unit, Margins())


def said(results, severity=None):
    return [r for r in results if isinstance(r, Finding) and severity in (None, r.severity)]


def verdict(panel, unit="document", metric="kl", margin=0.005):
    sides = contrast(panel)
    measure = panel_measures("p", panel.kind, Margins(**{metric: margin}))[metric]
    return decide(("A", "B"), measure, panel_difference(sides.baseline, sides.candidate, metric, unit))


def wobble(size, count=12):
    return size * np.resize([1.0, -1.0], count)


def test_the_interval_by_document_is_students_with_its_far_end_widened_for_skew():
    gaps = np.random.default_rng(0).normal(0.02, 0.005, 12)
    found = verdict(panel_of({"A": {}, "B": {"kl": 0.05 + gaps}}))
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    g = stats.t.ppf(0.975, 11) * stats.sem(0.1 + gaps) / (0.1 + gaps).mean()
    expected = low, gaps.mean() + (high - gaps.mean()) / (1 - g)
    assert (found.outcome, found.figures["low"], found.figures["high"]) == ("worse", *map(pytest.approx, expected))
    assert "worse" in found.text and "no repeat" in found.text


def test_a_small_and_well_measured_gap_is_within_the_margin():
    found = verdict(panel_of({"A": {}, "B": {"kl": 0.05 + wobble(0.001)}}))
    assert found.outcome == "within margin" and "[-0.000664, +0.000668]" in found.text
    assert "12 documents can miss a kind of text that makes up 25% of all" in found.text


def test_an_undecided_verdict_does_not_say_how_many_more_would_settle_it():
    found = verdict(panel_of({"A": {}, "B": {"kl": 0.05 + wobble(0.02)}}))
    assert found.outcome == "undecided" and found.text.endswith("the interval spans the margin of 0.005 nats.")


def test_kl_from_the_teacher_is_judged_by_the_margin_alone():
    def from_teacher(kl):
        panel = panel_of({"A": {"kl": kl + wobble(kl / 10)}})
        difference = panel_difference(PanelSide(panel, []), PanelSide.of(panel, "A"), "kl", "document")
        return decide(("teacher", "A"), panel_measures("p", "teacher", Margins())["kl"], difference)

    assert [from_teacher(kl).outcome for kl in (0.001, 0.005, 0.02)] == ["within margin", "undecided", "worse"]
    assert "within margin; +0.00100 nats" in from_teacher(0.001).text


def test_a_gap_within_the_noise_floor_is_undecided():
    steady = {"kl": 0.06 + wobble(0.001)}
    assert verdict(panel_of({"A": {}, "Ar": {"kl": 0.0501}, "B": steady})).outcome == "worse"
    noisy = verdict(panel_of({"A": {"kl": 0.04}, "Ar": {"kl": 0.06}, "B": steady}))
    assert noisy.outcome == "undecided" and "repeats of one arm differ by 0.0200 nats" in noisy.text


def test_three_documents_allow_no_claim():
    found = verdict(panel_of({"A": {}, "B": {"kl": [0.5, 0.51, 0.52]}}, ["a", "b", "c"]))
    assert found.outcome == "undecided" and "too few to go by" in found.text


def test_an_infinite_kl_is_worse():
    assert verdict(panel_of({"A": {}, "B": {"kl": [np.inf] + [0.05] * 11}})).outcome == "worse"


def test_perfect_agreement_of_unlike_arms_is_bounded_as_documents_of_unlike_rates_allow():
    found = verdict(panel_of({"A": {}, "B": {"kl": 0.051}}), metric="top1", margin=0.05)
    a_document = found.difference.bound * ROWS
    assert stats.nbinom.pmf(0, 0.5, 0.5 / (0.5 + a_document)) ** 12 == pytest.approx(0.025)


def test_one_disagreement_never_gives_a_tighter_bound_than_none():
    none, one = (
        verdict(panel_of({"A": {}, "B": {"kl": 0.051, "top1": np.arange(240) >= lost}}), metric="top1", margin=0.05)
        for lost in (0, 1)
    )
    assert 3 / 240 < none.difference.bound < one.difference.bound < 0.05


@pytest.mark.parametrize("unit", ["document", "window"])
@pytest.mark.parametrize("metric", ["kl", "top1"])
def test_arms_that_are_the_same_to_the_bit_pass_however_skewed_the_documents(metric, unit):
    skewed = {"kl": [1.0] + [0.001] * 11, "top1": [0.5] + [1.0] * 11}
    found = verdict(panel_of({"A": skewed, "B": skewed}), unit, metric, margin=1e-6)
    assert found.outcome == "within margin" and "the same to the last bit; 12 documents can miss" in found.text


def test_speed_is_told_as_a_ratio():
    slower = Interval(*np.log([0.7, 0.65, 0.75]))
    protocol = load_bundle(find_protocol("cpu-demo")).protocol
    decode = next(measure for measure in throughput_measures(protocol) if measure.name == "t.decode")
    found = decide(("A", "B"), decode, Difference(slower.estimate, 3, Unit("replicate"), slower, slower, np.log(1.1)))
    assert "worse; 0.70x [0.65x, 0.75x] over 3 replicates" in found.text
    assert found.figures["noise_floor"] == pytest.approx(1.1)


@pytest.mark.parametrize(
    ("documents", "windows_each", "unit"),
    [(4, 6, "document"), (5, 1, "document"), (12, 2, "document"), (6, 1, "window"), (25, 1, "window")],
)
@pytest.mark.thorough
def test_equal_arms_are_called_different_no_more_often_than_the_level(documents, windows_each, unit):
    """Documents differ in size and in spread, and the windows of one share an effect."""
    rng, trials, count = np.random.default_rng(documents), 600, documents * windows_each
    names, called = [f"d{i % documents}" for i in range(count)], 0
    for _ in range(trials):
        effects = rng.normal(0, 0.01, documents) * rng.uniform(0.5, 2, documents)
        gaps = np.tile(effects, windows_each) + rng.normal(0, 0.005, count)
        sides = contrast(
            panel_of({"A": {}, "B": {"kl": 0.05 + gaps}}, names, sizes=rng.integers(2, 20, count).tolist())
        )
        called += sides.difference("kl", unit).is_told_from_zero
    assert called > 0 and stats.binomtest(called, trials, 0.05, alternative="greater").pvalue > 0.05


def test_few_clusters():
    assert [
        f.severity for n in (3, 9, 10) for f in said(window_checks.few_clusters(panel_of({"A": {}}, list(range(n)))))
    ] == ["notice", "note"]


def test_shared_sources():
    gaps = {"A": {}, "B": {"kl": 0.05 + np.tile([0.01, 0.008, 0.009, -0.004], 6)}}
    shared = panel_of(gaps, list("abcd") * 6)
    finding, *_ = said(window_checks.shared_sources(contrast(shared, "window")))
    assert "24 windows come from 4 documents" in finding.text
    assert "by document" in verdict(shared, "window", margin=0.001).text
    assert not said(window_checks.shared_sources(contrast(panel_of(gaps, list(range(24))), "window")))


def test_influence():
    [finding] = said(window_checks.influence(contrast(panel_of({"A": {}, "B": {"kl": [0.2] + [0.049] * 11}}))))
    assert finding.figures["low"] == pytest.approx(-0.001) and "without d0" in finding.text and "hangs" in finding.text
    assert not any(
        "hangs" in one.text for one in said(window_checks.influence(contrast(panel_of({"A": {}, "B": {"kl": 0.06}}))))
    )


def test_baseline_choice():
    candidate = {"kl": 0.052 + wobble(0.001)}
    assert said(window_checks.baseline_choice(contrast(panel_of({"A": {}, "Ar": {"kl": 0.052}, "B": candidate}))))
    assert not said(window_checks.baseline_choice(contrast(panel_of({"A": {}, "Ar": {"kl": 0.0501}, "B": candidate}))))


def test_a_null_result_for_one_metric_only():
    same_kl = {"kl": 0.05 + wobble(0.001)}
    [finding] = said(
        window_checks.overstated_null(contrast(panel_of({"A": {}, "B": same_kl | {"nll": 2.1 + wobble(0.01)}})))
    )
    assert "mean NLL" in finding.text
    assert not said(window_checks.overstated_null(contrast(panel_of({"A": {}, "B": same_kl}))))


def test_a_block_that_fills_one_bucket():
    def findings(blocks):
        arms = {"A": {}, "B": {"kl": 0.05 + wobble(0.001)}}
        panel = panel_of(arms, kind="reference", block=blocks, bucket=["0-2K"] * 4 + ["8-16K"] * 8)
        return said(window_checks.confounded_buckets(contrast(panel)))

    [finding] = findings("AAAAAABBBBBB")
    assert finding.figures == {"rows": 120, "bucket_rows": 160} and "Within block A" in finding.text
    assert not findings("AABBAAAABBBB")


def test_repeats_that_agree_only_in_the_mean():
    candidate = {"nll": 2 + wobble(0.1, 240)}
    [finding] = said(
        row_checks.repeat_noise(contrast(panel_of({"A": {}, "Ar": {"nll": 2 + wobble(0.06, 240)}, "B": candidate})))
    )
    assert finding.figures == pytest.approx({"within": 0.06, "between": 0.1})
    assert not said(row_checks.repeat_noise(contrast(panel_of({"A": {}, "Ar": {}, "B": candidate}))))
    assert (
        "noise floor is unknown" in said(row_checks.repeat_noise(contrast(panel_of({"A": {}, "B": candidate}))))[0].text
    )


def test_where_repeats_part():
    [late] = said(row_checks.determinism(panel_of({"A": {}, "Ar": {"nll": np.tile([2.0] * 15 + [2.1] * 5, 12)}})))
    [never] = said(row_checks.determinism(panel_of({"A": {}, "Ar": {}})))
    assert (late.figures, never.figures) == ({"equal_share": 0.75, "first_differing_row": 15}, {"equal_share": 1})


def test_the_floor_is_taken_on_the_same_rows():
    def findings(floor):
        panel = panel_of({"A|B": {"kl": [0.018] * 2 + [0.033] * 10}, "A|Ar": {"kl": floor}}, kind="pair")
        panel.tables[Series("A", "Ar")] = {
            name: values[: 2 * ROWS] for name, values in panel.tables[Series("A", "Ar")].items()
        }
        panel.pairs, panel.repeats = [("A", "B")], {"A": ["Ar"]}
        return said(row_checks.matched_floor(panel))

    assert "1.80 times the floor" in findings(0.01)[0].text and not findings(0.0)


def test_one_outlying_window():
    [finding] = said(row_checks.outliers(panel_of({"A": {"kl": [1.2] + [0.01] * 11}})))
    assert finding.figures["without"] == pytest.approx(0.01) and "w00 lies far above" in finding.text
    assert not said(row_checks.outliers(panel_of({"A": {"kl": 0.05 + wobble(0.02)}})))


def test_entropy_on_greedy_text():
    flatter = contrast(panel_of({"A": {}, "B": {"entropy": 1.05 + wobble(0.01)}}))
    assert [said(row_checks.entropy(flatter, greedy))[0].severity for greedy in (True, False)] == ["objection", "note"]
    assert not said(row_checks.entropy(contrast(panel_of({"A": {}, "B": {"entropy": 1 + wobble(0.01)}})), True))


def test_duplicated_text_and_fragile_windows():
    assert (
        said(row_checks.duplicated_text(panel_of({"A": {}}, shared_rows=[ROWS] * 2 + [0] * 10)))[0].figures["rows"]
        == 40
    )
    assert not said(row_checks.duplicated_text(panel_of({"A": {}}, shared_rows=[1] * 12)))
    assert "w00" in said(row_checks.fragile_windows(panel_of({"A": {}, "Ar": {"nll": [3.0] + [2.01] * 11}})))[0].text
    assert not said(row_checks.fragile_windows(panel_of({"A": {}, "Ar": {"nll": 2.05}})))


@pytest.mark.parametrize("gate_passes", [False, True])
def test_the_paired_gate_stands_beside_the_absolute_verdict(gate_passes):
    absolute = dict.fromkeys("AB", AbsoluteVerdict.model_construct(passes=True))
    comparison = OneSidedComparison.model_construct(top1_loss=0.005)
    paired = {("A", "B"): (comparison, PairedVerdict.model_construct(passes=gate_passes, reasons=["top1"]))}
    assert bool(said(FidelityVerdicts(absolute, paired).findings(panel_of({"A": {}})))) != gate_passes


def test_a_broken_arm():
    [finding] = said(row_checks.broken_arms(panel_of({"A": {"kl": 0.3}, "B": {"kl": 2.6}})))
    assert finding.id == "broken:p:B"
