"""Panel P-B on loose files."""

import math

import numpy as np
import pytest
from precision_support import (
    Study,
    arm_flags,
    block_of,
    check_columns,
    check_stat,
    close,
    dump_json,
    replicates,
)
from support import read

from enginecompare.base.errors import InputError
from enginecompare.layouts.fidelity import Loss, OneSidedComparison, paired_verdict
from enginecompare.layouts.row_sources import ReferenceFacts

EVERY_ID = ["legacy"] + [f"{b}{i:02d}" for b, n in zip("abcde", (26, 12, 10, 6, 9), strict=True) for i in range(n)]
QUICK = "legacy a00 a04 a08 a20 c00 d00 e00"
DECODE = (
    "a00 a01 a04 a05 a08 a09 a10 a12 a17 a19 a21 a24 a25 b01 b02 b06 b07 b08 b10 "
    "c01 c04 c06 c08 c09 d01 d02 d04 e00 e02 e05 e06 e07"
)


@pytest.fixture
def study(tmp_path):
    return Study.random(tmp_path, ids=["legacy", "a00", "a01", "b00", "b01", "c00"], length=40, scored=30)


def records(study, arm):
    rows = study.reference_oracle(arm)
    names = {"agree": "top1", "top3_contained": "top3", "reference_argmax": "ref_argmax"}
    names |= {name: name for name in ("confident", "agree_text", "kl", "nll", "ref_nll", "argmax")}
    places = [(id_, int(row) + 1) for id_, own in study.rows.items() for row in own]
    return [
        {"window": id_, "block": block_of(id_), "bucket": "0-2K", "role": study.roles(id_)[position]}
        | {"position": position}
        | {name: rows[column][index].item() for name, column in names.items()}
        for index, (id_, position) in enumerate(places)
    ]


def test_the_command_gives_the_oracles_groups_verdicts_and_comparison(ec, study):
    study.arm("A", 0.01)
    study.arm("B", 1.5, layout="dump")
    study.arm("C", 0.01)
    own = study.reference_oracle("B")
    score = {"records": records(study, "B"), "kl": own["kl"].mean(), "top1": own["top1"].mean()}
    dump_json(ec.folder / "cli.json", {"schema": "cuteafd.fidelity.run/2", "score": score})
    flags = "--pair=A,B", "--pair=A,C", "--cli-records=B=cli.json", "--out", study.out
    ec("score", "--reference", study.reference(), *arm_flags(study, "A", "B", "C"), *flags)
    a, b, windows = study.reference_oracle("A"), own, study.of_rows()
    gen, result = b["generated"], read(study.out / "pb-B.json")
    check_columns(study.table("pb-B"), b)
    assert read(study.out / "pb-B.validation.json")["pass"] and result["layout"] == "cuteafd-dump"
    for role, rows in (("gen", gen), ("ctx", ~gen), ("all", gen | True)):
        summary, in_a = result["summary"][role], rows & (study.of_rows(block_of) == "A")
        check_stat(summary["overall"]["kl"], b["kl"][rows], windows[rows], "splitmix")
        check_stat(summary["by_block"]["A"]["nll"], b["nll"][in_a], windows[in_a], "splitmix")
        assert summary["by_bucket"]["0-2K"] == summary["overall"]
        close(summary["by_window"]["b00"]["top1"], b["top1"][rows & (windows == "b00")].mean())

    verdict = result["cuteafd_verdict_gen"]
    assert not verdict["pass"] and read(study.out / "pb-A.json")["cuteafd_verdict_gen"]["pass"]
    close([verdict["kl"], verdict["confident_top1"]], [b["kl"][gen].mean(), b["top1"][gen & b["confident"]].mean()])
    low = [id_ for id_ in sorted(set(windows[gen])) if b["top1"][gen & (windows == id_)].mean() < 0.8]
    assert verdict["windows_below_80pct"] == low != []

    pair, lost = read(study.out / "pb-pair-A-B.json"), a["top1"] * 1.0 - b["top1"]
    compare, only = pair["cuteafd_compare"], ((lost[gen] > 0).sum(), (lost[gen] < 0).sum())
    check_stat(pair["gen"]["overall"]["kl"], (b["kl"] - a["kl"])[gen], windows[gen], "splitmix")
    assert (compare["baseline_only"], compare["candidate_only"], compare["windows"]) == (*only, 4)
    spread = replicates(lost[gen], windows[gen], "splitmix").std(ddof=1)
    close(compare["top1_upper95"], lost[gen].mean() + 1.6448536269514722 * spread)
    close(compare["kl_upper95"], np.quantile(replicates((b["kl"] - a["kl"])[gen], windows[gen], "splitmix"), 0.95))
    chi2 = (abs(only[0] - only[1]) - 1) ** 2 / sum(only)
    assert compare["mcnemar_p"] == pytest.approx(math.erfc(math.sqrt(chi2 / 2)), rel=2e-7)
    for name, column, rows in (("confident_top1", "top1", gen & a["confident"]), ("top3", "top3", gen)):
        drawn = replicates((a[column] * 1.0 - b[column])[rows], windows[rows], "splitmix")
        close([compare[name]["lower95"], compare[name]["upper95"]], np.quantile(drawn, [0.05, 0.95]))
    assert not pair["cuteafd_paired_gate"]["pass"]
    assert read(study.out / "pb-pair-A-C.json")["cuteafd_paired_gate"] == {"pass": True, "reasons": []}
    assert read(study.out / "pb-tails.json")["arms"]["B"]["n"] == gen.sum()


@pytest.mark.parametrize(
    ("change", "both_pass", "rise", "reason"),
    [
        ({}, False, 0, "absolute verdict"),
        ({"windows": 1}, True, 0, "fewer than 2"),
        ({"top1_upper95": 0.005}, True, 0, "top1_upper95"),
        ({"kl_upper95": 0.005}, True, 0, "kl_upper95"),
        ({"kl_upper95": None}, True, 0, "kl_upper95"),
        ({"confident_top1": 0.0101}, True, 0, "confident_top1"),
        ({"top3": 0.0051}, True, 0, "top3"),
        ({}, True, 0.0101, "block C"),
    ],
)
def test_each_condition_alone_fails_the_paired_gate(change, both_pass, rise, reason):
    def verdict(changes, both_pass, rise):
        fields = {"windows": 2, "top1_upper95": 0.0049, "kl_upper95": 0.0049, "confident_top1": 0.01, "top3": 0.005}
        fields |= changes
        losses = {name: Loss.model_construct(lower95=fields[name]) for name in ("confident_top1", "top3")}
        return paired_verdict(OneSidedComparison.model_construct(**fields | losses), both_pass, rise, ReferenceFacts())

    assert verdict({}, True, 0.01).passes
    beyond = verdict(change, both_pass, rise)
    assert not beyond.passes and len(beyond.reasons) == 1 and reason in beyond.reasons[0]


@pytest.mark.parametrize("tier", ["full", "quick", "standard"])
@pytest.mark.thorough
def test_a_dumps_leaves_are_found_in_every_tier(tmp_path, tier):
    study = Study.random(tmp_path, ids=EVERY_ID, length=12, scored=4)
    lists = {
        "full": {"window": EVERY_ID},
        "quick": {"window": QUICK.split()},
        "standard": {"window-decode": DECODE.split(), "window-prefill": sorted(set(EVERY_ID) - set(DECODE.split()))},
    }[tier]
    leaves = {id_: f"{prefix}-{index:03d}" for prefix, ids in lists.items() for index, id_ in enumerate(ids)}
    study.arm("A", layout="dump", leaves=leaves)
    study.score("reference", "A")
    close(study.table("pb-A")["kl"], study.reference_oracle("A")["kl"][np.isin(study.of_rows(), list(leaves))])


def test_more_rows_than_planned_are_passed_over(tmp_path):
    study = Study.random(tmp_path, ids=["a00"])
    study.arm("A")
    study.rows["a00"] = study.rows["a00"][10:]
    study.values = {side: {"a00": own["a00"][10:]} for side, own in study.values.items()}
    study.score("reference", "A")
    check_columns(study.table("pb-A"), study.reference_oracle("A"))


@pytest.mark.parametrize(
    ("field", "change", "fails_separately"),
    [
        ("kl", 2e-10, False),
        ("nll", -2e-10, False),
        ("argmax", 1, False),
        ("ref_nll", 1e-12, True),
        ("position", 99, True),
    ],
)
def test_records_that_differ_fail_in_the_mode_that_covers_them(study, field, change, fails_separately):
    study.arm("A")
    theirs = records(study, "A")
    theirs[40][field] += change
    parts = {"decode": {"score": {"records": theirs[:50]}}, "prefill": {"score": {"records": theirs[50:]}}}
    dump_json(study.folder / "cli.json", parts)
    given = {"A": study.folder / "cli.json"}
    assert "a00" in study.score("reference", "A", cli_records=given).errors[0]
    assert bool(study.score("reference", "A", cli_records=given, same_dump=False).errors) == fails_separately


def test_a_failed_validation_fails_the_command_unless_the_capture_is_another(ec, study):
    study.arm("A")
    study.arm("other")
    dump_json(ec.folder / "cli.json", records(study, "other"))
    command = "score", "--reference", study.reference(), *arm_flags(study, "A"), "--cli-records=A=cli.json", "--out=out"
    assert "disagrees with the engine's own records" in ec(*command, status=1).err
    ec(*command, "--separate-capture")
    gaps = study.reference_oracle("A")["kl"] - study.reference_oracle("other")["kl"]
    found = read(study.out / "pb-A.validation.json")["differences"]["kl"]
    close([found["max_abs"], found["mean"]], [np.abs(gaps).max(), gaps.mean()])


@pytest.mark.parametrize(
    ("tensor", "place", "value", "message"),
    [
        ("positions", 2, 0, "position is not the planned"),
        ("next_token_ids", 2, 999, "next token is not the planned"),
        ("top_ids", (2, slice(2)), 5, "id is there twice"),
        ("top_ids", (2, 0), 200, "outside the vocabulary"),
        ("top_log_probs", (2, 9), 0, "do not fall"),
        ("top_log_probs", (2, 0), np.inf, "it holds NaN"),
        ("tail_log_mass", 2, np.nan, "it holds NaN"),
        ("next_token_log_prob", 2, 0.5, "not a log-prob"),
    ],
)
def test_a_faulty_reference_is_refused_with_window_and_row(study, tensor, place, value, message):
    study.arm("A")
    source = study.reference(spoil=lambda tensors: tensors[tensor].__setitem__(place, value))
    with pytest.raises(InputError, match=f"window legacy, row 11: .*{message}"):
        study.score("reference", "A", source=source)


@pytest.mark.parametrize("name", ["a00.safetensors", "windows.json", "qualification.json"])
def test_a_changed_reference_file_is_refused(study, name):
    study.arm("A")
    source = study.reference()
    (source / name).write_bytes((source / name).read_bytes() + b" ")
    with pytest.raises(InputError, match=name):
        study.score("reference", "A", source=source)


def test_a_wrong_bucket_is_reported(study):
    study.arm("A")
    assert "Window legacy is labelled 2-8K" in study.score("reference", "A", source=study.reference("2-8K")).errors[0]
