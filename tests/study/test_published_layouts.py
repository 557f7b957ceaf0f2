"""`ec summarize` on the study's own files, and a run beside them."""

import shutil

import numpy as np
import pytest
from support import SHARED, TOY_PANEL, Ec, needs_shared, read, toy_study
from verify_support import save_json

from enginecompare.layouts.plans import own_label

pytestmark = [needs_shared, pytest.mark.thorough]
LAYOUTS = SHARED / "published/layouts"
MAIN, K4 = "results/2026-10-26-main", "results/2026-10-27-k4"


def test_every_layout_is_read_and_the_pair_is_c1_against_v1(ec):
    summary = ec("summarize", *sorted(LAYOUTS.iterdir()), "--json").json
    published = read(LAYOUTS / "pb-pair-V1-C1.json")["gen"]["overall"]["kl"]
    verdict = summary["verdicts"][0]
    assert summary["skipped"] == [] and verdict["text"].startswith("C1 against V1")
    found = [verdict["figures"][name] for name in ("estimate", "low", "high")]
    assert found == pytest.approx([published["B_minus_A"], *published["ci95"]], rel=1e-9)
    assert "do not give each window's bucket" in str(summary["not_run"])
    assert ec("summarize", LAYOUTS, "--json").json == summary


def test_one_score_file_will_do_and_an_unknown_one_is_named(ec):
    save_json(ec.folder / "other.json", {"about": "something else"})
    result = ec("summarize", LAYOUTS / "pb-C1.json", "other.json")
    assert "0.0484" in result.out and "Skipped other.json" in result.err
    assert "other.json is not" in ec("summarize", "other.json", status=2).err


@pytest.mark.parametrize(("arm", "repeats"), [("V1-r1", ["V1-drift"]), ("V-r1", ["V-d1", "V-d2"])])
def test_a_drift_receipt_is_no_third_arm(ec, arm, repeats):
    labels = [*repeats, arm, "C1-r1"]
    for label in labels:
        save_json(ec.folder / f"{label}.json", read(LAYOUTS / "V1-drift.json") | {"label": label})
    speeds = ec("summarize", *(f"{label}.json" for label in labels), "--json").json["throughput"]
    assert list(speeds["runs"]) == [arm, "C1-r1"] and speeds["drift"][arm]["decode"]["n"] == len(repeats)


def test_the_studys_labels_are_respelt():
    labels = ["V-r1", "V-r1b", "V-r2", "Cr1", "V1r", "C1-r1", "KL20n(V-r2 || C-r1)", "rough-r1"]
    assert list(map(own_label, labels)) == ["V", "Vr", "V2", "C", "V1r", "C1", "KL20n(V2 || C)", "rough-r1"]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """A toy run with the study's names: panels pa, pb and q2 of arms C1 and V1, and of K4's V."""
    ec = Ec(tmp_path_factory.mktemp("ours"))
    panels = TOY_PANEL + '[panels.pb]\nlike = "pa"\nkind = "reference"\nreference_top_k = 32\n'
    panels += '[panels.q2]\nkind = "pair"\narms = ["C1", "V1"]\ndocuments = ["texts"]\nlengths = [32, 48]\n'
    protocol = toy_study(ec, panels)
    protocol.write_text(protocol.read_text().replace("fine", "C1").replace("rough", "V1"))
    ec("run", "--protocol", protocol)
    return ec


def as_published(content):
    return {key: value for key, value in content.items() if key not in ("provenance", "kl_kind")}


@pytest.fixture
def checkout(ours, tmp_path):
    """The run's own P-A, Q2 and tails, as the study lays them out, beside K4's file."""
    for folder in (MAIN, K4):
        save_json(tmp_path / folder / "RUN.json", {"kind": "measurement"})
    for pattern in ("q/pa/pa-?1.json", "q/q2/q2-*-vs-*1.json", "q/tails/*.json"):
        for path in ours.run.glob(pattern):
            save_json(tmp_path / MAIN / path.relative_to(ours.run), as_published(read(path)))
    save_json(tmp_path / K4 / "q/pa20.json", read(LAYOUTS / "pa20.json"))
    return tmp_path


def results(against):
    return {(entry["panel"], entry["arm"]): entry["result"] for entry in against["precision"]}


@pytest.mark.parametrize("place", ["", MAIN])
def test_the_root_or_a_runs_folder_is_searched_for_q2_and_tails_too(ours, checkout, place):
    against = ours("summarize", "--against", checkout / place, "--json").json["against"]
    assert results(against) == {(panel, arm): "within margin" for panel in ("pa", "q2") for arm in ("C1", "V1")}
    assert {(entry["panel"], entry["series"]) for entry in against["tails"]} >= {("pa", "C1"), ("q2", "KL(C1 || V1)")}
    assert against["earlier"] == str(checkout / MAIN) and against["passed_over"] == ["C1 in panel pb", "V1 in panel pb"]


def test_another_nll_in_q2_does_not_reproduce(ours, checkout):
    path = checkout / MAIN / "q/q2/q2-C1-vs-V1.json"
    content = read(path)
    for window in content["per_window"].values():
        window["nll_A"], window["nll_B"] = window["nll_A"] + 0.003, window["nll_B"] + 0.03
    save_json(path, content)
    found = results(ours("summarize", "--against", checkout, "--json").json["against"])
    assert (found["q2", "C1"], found["q2", "V1"]) == ("within margin", "differs")


def with_results(ours, folder, files):
    """A copy of the run, whose only score files are these. They are derived, so nothing holds them to the rows."""
    run = shutil.copytree(ours.run, folder / "run")
    for path in [*run.glob("q/p?/p?-*.json"), *run.glob("q/q2/q2-*.json"), run / "MANIFEST.json"]:
        path.unlink()
    for name, content in files.items():
        save_json(run / name, content)
    return run


def test_a_run_with_the_studys_own_numbers_reproduces_it(ours, tmp_path):
    excerpt, files = read(SHARED / "published/pb-k325.json"), {}
    for arm, own in excerpt["arms"].items():
        content = read(ours.run / f"q/pb/pb-{arm}.json") | {"kl_kind": excerpt["kl_kind"]}
        content["summary"]["gen"]["by_window"] = {
            id_: {name: own["per_window"][name][place] for name in ("rows", "kl", "top1")}
            for place, id_ in enumerate(excerpt["window_ids"])
        }
        files[f"q/pb/pb-{arm}.json"] = content
    result = ours("summarize", "--run", with_results(ours, tmp_path, files), "--against", LAYOUTS)
    assert "This run reproduces the precision results" in result.out and result.out.count("identical") == 2


@pytest.mark.parametrize(("factor", "result"), [(1, "within margin"), (1.03, "within margin"), (1.2, "differs")])
def test_k4_is_compared_by_its_means(ours, checkout, tmp_path_factory, factor, result):
    kl = read(LAYOUTS / "pa20.json")["per_arm"]["V-r1"]["kl_e20"]["value"] * factor
    windows = {f"final-{n:04d}": {"rows": 2047, "kl_e20": kl + 1e-3 * (n - 12)} for n in range(25)}
    score = read(ours.run / "q/pa/pa-V1.json") | {
        "arm": "V",
        "kl_kind": "engine-top20-plus-rest",
        "per_window": windows,
    }
    run = with_results(ours, tmp_path_factory.mktemp("k4"), {"q/pa/pa-V.json": score})
    against = ours("summarize", "--run", run, "--against", checkout, "--json").json["against"]
    assert results(against) == {("pa", "V"): result} and against["earlier"] == str(checkout / K4)


def test_k4s_other_panels_q2_scores_and_tails_are_summarised(ours, ec):
    ids = ["q2-prose-pg7412-032k", "q2-code-c0-032k"]
    per_arm = {
        arm: {"nll_per_window": dict(zip(ids, (2.0, nll), strict=True))} for arm, nll in (("V-r1", 0.5), ("C-r1", 0.7))
    }
    pair = {"per_window": {id_: {"kl20_xy": kl} for id_, kl in zip(ids, (0.01, 0.03), strict=True)}}
    q2 = {"schema": "k4.q2-top20/1", "arms": {}, "windows": ids, "per_arm": per_arm, "pairs": {"V-r1|C-r1": pair}}
    group = {"rows": 15104, "clusters": 53, "kl_pb20": {"value": 0.0306}, "top1": {"value": 0.9488}, "floored": 3403}
    save_json(ec.folder / "q2-top20.json", q2)
    save_json(ec.folder / "pb20.json", {"schema": "k4.pb20/1", "arms": {}, "per_arm": {"V-r1b": {"gen": group}}})
    words = " ".join(ec("summarize", "q2-top20.json", "pb20.json").out.split())
    assert all(row in words for row in ("Vr 0.0306 94.9%", "V 1.2500", "C 1.3500", "V, C 0.0200"))
    own = ec("summarize", ours.run / "q/q2/q2-C1-vs-V1.json", ours.run / "q/tails/pa-tails.json", "--json").json
    [between] = [table for table in own["tables"] if table["id"] == "q2-between"]
    expected = np.load(ours.run / "q/q2/q2-C1-vs-V1.rows.npz")["kl"].mean()
    assert between["rows"][0][1]["value"] == pytest.approx(expected) and list(own["tails"][0]["arms"]) == ["C1", "V1"]
