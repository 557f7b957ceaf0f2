"""Engines that give only their top log-probs."""

import numpy as np
import pytest
from precision_support import (
    Study,
    arm_flags,
    check_columns,
    close,
    coarse,
    kl,
    logp,
    pair_oracle,
    ranked,
    save,
    teacher_oracle,
)
from support import read

from enginecompare.base.errors import InputError


@pytest.fixture
def study(tmp_path):
    study = Study.random(tmp_path, ids=["a00", "a01"])
    study.arm("A", 1.5, layout="top")
    study.arm("B", 1.5)
    return study


def rows(study, side):
    return logp(np.concatenate(list(study.values[side].values())))


def top(row):
    return set(ranked(row)[:20].tolist())


def header(study, name):
    return (study.out / f"{name}-rows.csv").read_text().split("\n")[0].split(",")


def test_against_a_teacher_the_cells_are_the_top_the_actual_token_and_the_rest(ec, study):
    flags = "--top-k", 20, "--pair=A+B,B", "--out", study.out
    ec("score", "--teacher", study.teacher(), *arm_flags(study, "A", "B"), *flags)
    actual = np.concatenate([study.next_tokens(id_) for id_ in study.rows])
    for arm in "AB":
        sides = zip(rows(study, "teacher"), rows(study, arm), actual, strict=True)
        expected = [kl(coarse(t, top(e) | {token}), coarse(e, top(e) | {token})) for t, e, token in sides]
        exact = study.oracle(teacher_oracle, "teacher", arm)
        close(study.table(f"pa-{arm}")["kl"], expected)
        check_columns(study.table(f"pa-{arm}"), {name: exact[name] for name in ("nll", "ref_nll", "top1", "top3")})
    overall = read(study.out / "pa-A.json")["overall"]
    assert "kl_e20" in overall and "kl" not in overall
    assert "kl20_A" in header(study, "pa") and "kl_A" not in header(study, "pa")
    cover = np.mean([study.table(f"pa-{arm}")["cover"] for arm in "AB"])
    close(read(study.out / "pa-pair-A+B-vs-B.json")["overall"]["cover"]["A"], cover)


def test_against_a_reference_the_cells_are_the_top_ids_that_it_holds(study):
    study.score("reference", "A")
    expected = []
    for id_ in study.rows:
        stored = study.reference_tensors(id_)
        cells = logp(np.column_stack([stored["top_log_probs"].astype(float), stored["tail_log_mass"]]))
        for ids, reference, own in zip(stored["top_ids"], cells, logp(study.values["A"][id_]), strict=True):
            held = np.isin(ids, list(top(own)))
            theirs, ours = np.exp(reference[:-1][held]), np.exp(own[ids[held]])
            expected.append(kl(*(np.log(np.append(side, 1 - side.sum())) for side in (theirs, ours))))
    close(study.table("pb-A")["kl"], expected)
    assert "klpb20_A" in header(study, "pb") and read(study.out / "pb-A.json")["cuteafd_verdict_gen"] is None


def test_between_arms_the_cells_are_the_ids_that_both_hold(study):
    study.score("pair", "A", "B", top_k=20)
    cells = [
        [coarse(row, top(a) & top(b)) for row in (a, b)]
        for a, b in zip(rows(study, "A"), rows(study, "B"), strict=True)
    ]
    for name in ("kl", "kl_ba", "js"):
        close(study.table("q2-A-vs-B")[name], [pair_oracle(a[None], b[None], [0])[name][0] for a, b in cells])
    assert "kl20n_A_B" in header(study, "q2")


def test_a_rest_of_nothing_is_floored_and_flagged(study):
    study.values["A"]["a00"][2, study.next_tokens("a00")[2]] += 60
    study.write("A", layout="top")
    study.score("teacher", "A")
    assert np.flatnonzero(study.table("pa-A")["floored"]).tolist() == [2]
    assert np.isfinite(study.table("pa-A")["kl"]).all()


def test_kinds_of_kl_are_not_mixed(study):
    with pytest.raises(InputError, match=r"A: top 20, B: full rows.*--top-k 20"):
        study.score("teacher", "A", "B")
    with pytest.raises(InputError, match=r"Arm A, window a00: .*holds 20 entries a row, where 30"):
        study.score("teacher", "A", top_k=30)


@pytest.mark.parametrize(
    ("tensor", "place", "value", "message"),
    [
        ("top_logprobs", (4, 3), np.nan, "NaN"),
        ("next_token_logprob", 4, np.nan, "NaN"),
        ("top_logprobs", (4, 3), 2.0, "not log-probs"),
        ("top_ids", (4, slice(2)), 7, "twice"),
        ("top_ids", (4, 0), 200, "outside the vocabulary"),
        ("next_token_logprob", 4, -40, "not the log-prob of the planned next token"),
    ],
)
def test_faulty_top_rows_are_refused(study, tensor, place, value, message):
    tensors = study.top_tensors("A", "a01")
    tensors[tensor][1][place] = value
    save(study.file("A", "a01"), tensors)
    with pytest.raises(InputError, match=f"Arm A, window a01, row 4: .*{message}"):
        study.score("teacher", "A")
