"""Panel P-A on loose files."""

import csv
import math

import numpy as np
import pytest
from precision_support import (
    DTYPES,
    Study,
    arm_flags,
    check_columns,
    check_stat,
    close,
    logp,
    save,
    sha256,
    teacher_oracle,
)
from support import SHARED, needs_shared, read


@pytest.fixture
def study(tmp_path):
    return Study.random(tmp_path)


def test_the_command_gives_the_oracles_figures_in_the_same_bytes_for_any_jobs(ec, study):
    for arm in ("A", "B", "again"):
        study.arm(arm)
    command = "score", "--teacher", study.teacher(), *arm_flags(study, "A", "B"), "--repeat=A=again"
    command += "--pair=A,B", "--pair=A+Ar,B"
    assert "full vocabulary" in ec(*command, "--out", study.out, "--jobs", 1).out
    listed = ec(*command, "--out", "two", "--jobs", 2, "--json").json["panels"]["pa"]["files"]
    assert sorted(listed) == sorted(path.name for path in study.out.iterdir())
    for name in listed:
        assert (study.out / name).read_bytes() == (ec.folder / "two" / name).read_bytes()
        assert str(study.folder).encode() not in (study.out / name).read_bytes()

    a, b, again = (study.oracle(teacher_oracle, "teacher", arm) for arm in ("A", "B", "again"))
    windows, result = study.of_rows(), read(study.out / "pa-B.json")
    check_columns(study.table("pa-B"), b)
    renamed = {"teacher_nll": b["ref_nll"], "dnll": b["nll"] - b["ref_nll"], "confident_fraction": b["confident"]}
    for name, values in ({name: b[name] for name in ("kl", "nll", "top1", "top3", "agree_text")} | renamed).items():
        check_stat(result["overall"][name], values, windows)
        close(result["per_window"]["final-0001"][name], values[windows == "final-0001"].mean())
    check_stat(result["overall"]["confident_top1"], b["top1"], windows, counted=b["confident"])
    assert (result["schema"], result["rows"], result["errors"]) == ("engine-compare.pa-score/1", len(windows), [])
    assert result["sources"]["final-0002"]["sha256"] == sha256(study.file("B", "final-0002"))

    pair = read(study.out / "pa-pair-A-vs-B.json")
    check_stat(pair["overall"]["kl"], b["kl"] - a["kl"], windows)
    lost = pair["top1_discordance"]
    assert (lost["A_only"], lost["B_only"]) == ((a["top1"] & ~b["top1"]).sum(), (b["top1"] & ~a["top1"]).sum())
    mean = read(study.out / "pa-pair-A+Ar-vs-B.json")["overall"]
    for name in ("kl", "nll", "top1"):
        check_stat(mean[name], b[name] - (a[name] * 0.5 + again[name] * 0.5), windows)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [*((layout, dtype) for layout in ("vllm", "plan", "legacy") for dtype in DTYPES), ("dump", "F32")],
)
def test_every_layout_and_type_is_read(study, layout, dtype):
    study.arm("A", layout=layout, dtype=dtype)
    assert study.score("teacher", "A").errors == []
    check_columns(study.table("pa-A"), study.oracle(teacher_oracle, "teacher", "A"))
    assert ("BF16" in str(read(study.out / "pa-A.json")["notes"])) == ((layout, dtype) == ("vllm", "BF16"))


def test_logprobs_and_rows_are_preferred_to_logits_and_positions(study):
    study.arm("A")
    values, rows = study.values["A"]["final-0000"], study.rows["final-0000"]
    others = {"logits": ("F32", -values), "positions": ("I32", rows + 1)}
    save(study.file("A", "final-0000"), others | {"logprobs": ("F32", values), "rows": ("I32", rows)})
    study.score("teacher", "A")
    check_columns(study.table("pa-A"), study.oracle(teacher_oracle, "teacher", "A"))


def test_alignment_is_the_mean_nll_of_the_neighbouring_tokens(study):
    study.arm("A")
    study.score("teacher", "A")
    found, tokens = read(study.out / "pa-A.json")["alignment"]["final-0000"], study.tokens["final-0000"]
    for key, side in (("engine", "A"), ("teacher", "teacher")):
        rows = logp(study.values[side]["final-0000"])
        for name, offset in (("minus1", -1), ("0", 0), ("plus1", 1)):
            known = [-row[tokens[r + 1 + offset]] for r, row in enumerate(rows) if r + 1 + offset < len(tokens)]
            close(found[key][f"nll_offset_{name}"], np.mean(known), 1e-6)
        assert found[key]["aligned"]


def test_one_window_has_no_interval(tmp_path):
    study = Study.random(tmp_path, ids=["only"])
    study.arm("A")
    study.score("teacher", "A")
    stat = read(study.out / "pa-A.json")["overall"]["kl"]
    assert stat["value"] > 0 and stat["ci95"] is stat["clustered_se"] is None


def test_tails_follow_from_the_csv(tmp_path):
    study = Study.random(tmp_path, ids=["only"], vocab=1100, length=1100)
    study.arm("A")
    study.score("teacher", "A")
    lines = list(csv.DictReader((study.out / "pa-rows.csv").read_text().splitlines()))
    exact = study.oracle(teacher_oracle, "teacher", "A")
    assert [line["kl_A"] for line in lines] == [f"{value:.7g}" for value in exact["kl"]]
    assert [(line["row"], line["context"]) for line in lines[:2]] == [("0", "1"), ("1", "2")]
    values, tails = np.array([float(line["kl_A"]) for line in lines]), read(study.out / "pa-tails.json")
    expected = {f"kl_p{q:g}": np.percentile(values, q) for q in (50, 90, 99, 99.9)} | {
        "kl_mean": math.fsum(values) / 1099,
        "kl_max": values.max(),
        "kl_share_top1pct": np.sort(values)[-10:].sum() / values.sum(),
        "kl_share_top10pct": np.sort(values)[-109:].sum() / values.sum(),
        "confident_top1": exact["top1"][exact["confident"]].mean(),
        "published_kl_mean": exact["kl"].mean(),
    }
    close([tails["arms"]["A"][name] for name in expected], list(expected.values()), 1e-12)
    assert [band["band"] for band in tails["by_position"]] == ["rows 0-255", "rows 256-1023", "rows 1024-1098"]
    close(tails["by_position"][1]["arms"]["A"]["kl_mean"], values[256:1024].mean(), 1e-12)
    assert tails["input_sha256"] == sha256(study.out / "pa-rows.csv")


@needs_shared
@pytest.mark.parametrize(
    ("kind", "name", "arms"),
    [("teacher", "pa", "V1 V1r V2 C1"), ("reference", "pb", "V1 V1r V2 C1 C0"), ("pair", "q2", "C1 V1")],
)
def test_csv_columns_are_the_published_ones(study, kind, name, arms):
    for arm in arms.split():
        study.arm(arm)
    study.score(kind, *arms.split(), repeats={"V1": study.arm("again")} if kind == "pair" else {})
    ours, theirs = study.out / f"{name}-rows.csv", SHARED / "published" / f"{name}-rows.head.csv"
    assert ours.read_bytes().split(b"\n")[0] == theirs.read_bytes().split(b"\n")[0]
