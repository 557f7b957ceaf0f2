"""Per-row results against the oracle, for any values, types and widths."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from precision_support import (
    DTYPES,
    Study,
    check_columns,
    close,
    pair_oracle,
    ranked,
    reference_oracle,
    rounded,
    teacher_oracle,
)

from enginecompare.base.windows import Window
from enginecompare.blocks.precision import pair_panel, reference_panel, row_files, teacher_panel
from enginecompare.blocks.precision.kernel import EXP_FLOOR, exp, log, widen_half
from enginecompare.layouts.reference_files import ReferenceRows


@st.composite
def studies(draw):
    """Three rows of a teacher and an arm, with ties, offsets and ruled-out tokens, at widths around a tile's."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    vocab = draw(st.integers(2, 70) | st.sampled_from([1023, 1024, 1025, 2048, 3001]))
    teacher = generator.normal(size=(3, vocab)) * draw(st.sampled_from([0.1, 3, 40, 400]))
    arm = teacher + generator.normal(size=teacher.shape) * draw(st.sampled_from([0, 1e-4, 0.5, 10]))
    if draw(st.booleans()):
        teacher, arm = np.round(teacher / 3), np.round(arm / 3)
    ruled_out = (generator.random(teacher.shape) < 0.2) & (np.arange(vocab) > 0)
    for side in draw(st.sampled_from([(), (), (teacher,), (arm,), (teacher, arm)])):
        side[ruled_out] = -np.inf
    dtypes = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES))
    values = rounded(teacher, dtypes[0]), rounded(arm + draw(st.sampled_from([0, -30, 1000])), dtypes[1])
    return Window("w", generator.integers(0, vocab, 4), np.arange(3)), values, dtypes


def scored(window, sides, dtypes, score):
    with tempfile.TemporaryDirectory() as folder:
        study = Study(Path(folder), {"w": window.tokens}, {"w": window.rows})
        for name, values, dtype in zip("ab", sides, dtypes, strict=True):
            study.values[name] = {"w": values}
            study.write(name, dtype=dtype)
        return score(study.file("a", "w"), study.file("b", "w"))


@given(studies())
def test_teacher_rows_match_the_oracle_and_the_teacher_scores_exactly_0(case):
    window, sides, _ = case
    found = scored(*case, lambda a, b: teacher_panel.score_full_rows(window, a, {"b": b, "same": a}, None))
    expected = teacher_oracle(*sides, window.next_tokens)
    # The oracle's exp(-ln 2) may fall on either side of one half.
    unclear = np.abs(np.exp(-teacher_oracle(*sides, ranked(sides[0])[:, 0])["ref_nll"]) - 0.5) < 1e-12
    expected["confident"] = np.where(unclear, found["b"].columns["confident"], expected["confident"])
    check_columns(found["b"].columns, expected)
    same = found["same"].columns
    assert not same["kl"].any() and same["top1"].all() and np.array_equal(same["nll"], same["ref_nll"])


@given(studies())
def test_pair_rows_match_the_oracle_and_equal_rows_score_exactly_0(case):
    window, sides, _ = case
    found, same = scored(
        *case, lambda a, b: [pair_panel.score_pair(window, [("a", a), ("b", other)], None, None) for other in (b, a)]
    )
    check_columns(found.columns, pair_oracle(*sides, window.next_tokens))
    assert not any(same.columns[name].any() for name in ("kl", "kl_ba", "js"))


@given(studies(), st.integers(1, 40))
def test_reference_rows_match_the_oracle(case, top_k):
    window, (teacher, arm), _ = case
    vocab = teacher.shape[1]
    study = Study(None, {"w": window.tokens}, {"w": window.rows}, {"teacher": {"w": teacher}})
    stored = study.reference_tensors("w", min(top_k, vocab - 1))
    cells = np.column_stack([stored["top_log_probs"].astype(float), stored["tail_log_mass"]])
    cells -= np.logaddexp.reduce(cells, axis=1, keepdims=True)
    reference = ReferenceRows(stored["top_ids"].astype(int), cells, stored["next_token_log_prob"], stored["roles"])
    found = reference_panel.score_blocks("b", window, vocab, [(slice(0, 3), arm[None].copy())], reference)
    expected = reference_oracle(stored, arm)
    check_columns(found, {name: expected[name] for name in ("kl", "nll", "entropy", "argmax")})


def test_an_arm_gets_the_same_bits_whatever_the_blocks_and_the_other_arms(tmp_path, monkeypatch):
    study = Study.random(tmp_path, vocab=2500)
    study.arm("A")
    study.arm("wide", dtype="F64")
    alone = study.score("teacher", "A").derived.panel.table("A")
    monkeypatch.setattr(row_files, "_BLOCK_BYTES", 300_000)
    together = study.score("teacher", "wide", "A").derived.panel.table("A")
    assert {name: values.tobytes() for name, values in alone.items()} == {
        name: values.tobytes() for name, values in together.items()
    }


@pytest.mark.parametrize("kind", ["teacher", "reference", "pair"])
@pytest.mark.thorough
def test_rows_at_the_real_vocabulary_match_the_oracle(tmp_path, kind):
    study = Study.random(tmp_path, ids=["a00"], vocab=154_880, length=9)
    study.arm("A")
    study.arm("B", dtype="F16")
    study.score(kind, "A", "B")
    if kind == "pair":
        check_columns(study.table("q2-A-vs-B"), study.oracle(pair_oracle, "A", "B"))
    elif kind == "reference":
        check_columns(study.table("pb-B"), study.reference_oracle("B"))
    else:
        check_columns(study.table("pa-B"), study.oracle(teacher_oracle, "teacher", "B"))


def test_a_row_with_all_its_mass_on_equal_ids_is_not_constant():
    rows = np.full((2, 3, 40), -np.inf, np.float32)
    rows[:, 0, :1] = rows[:, 1, :39] = rows[:, 2] = 0
    window = Window("w", np.zeros(4, int), np.arange(3))
    [arm] = teacher_panel.score_blocks(["teacher", "A"], window, 40, [(slice(0, 3), rows)])
    assert arm["constant"].tolist() == [False, False, True]


def test_a_mask_of_the_lowest_float64_adds_nothing():
    values = np.array([[[0, 0, np.finfo(float).min]], [[0, np.log(3), -50]]])
    window = Window("w", np.array([0, 1]), np.array([0]))
    [columns] = teacher_panel.score_blocks(["teacher", "A"], window, 3, [(slice(0, 1), values)])
    close(columns["kl"], np.log(4 / 3) / 2)


@given(st.floats(EXP_FLOOR, 0), st.floats(1e-300, 1))
def test_exp_and_log_are_accurate(x, y):
    assert exp(x) == pytest.approx(np.exp(x), rel=1e-13, abs=0)
    assert log(y) == pytest.approx(np.log(y), rel=1e-14, abs=1e-16)


def test_every_float16_widens_exactly():
    stored, out = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.empty(1 << 16, np.float32)
    widen_half(out, stored)
    assert np.array_equal(out, stored.astype(np.float32), equal_nan=True)
