"""The teacher's sketch, against plain scipy on full rows; its cache; and the file that is given away."""

import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies
from precision_support import Study
from scipy.special import log_softmax, rel_entr, softmax
from support import Ec, read, toy_text, write_toy_tokenizer

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.sketch import read_sketch, reduced, score_against, write_sketch
from enginecompare.engines.failures import Broken

VOCAB = 5000


def window_of(rows, vocab=VOCAB):
    return Window("w", np.random.default_rng(rows).integers(vocab, size=rows + 1), np.arange(rows))


def language_like(rows, seed=0):
    """Zipf's law in a random order, steeper in some rows than in others, so that a tail holds up to half the mass."""
    rng = np.random.default_rng(seed)
    ranks = np.array([rng.permutation(VOCAB) + 1 for _ in range(rows)])
    return (-rng.uniform(0.9, 2.5, (rows, 1)) * np.log(ranks)).astype(np.float32)


def noisy(rows, noise):
    return (rows + noise * np.random.default_rng(1).normal(size=rows.shape)).astype(np.float32)


def exact_kl(teacher, arm):
    return rel_entr(*(softmax(side.astype(np.float64), axis=1) for side in (teacher, arm))).sum(axis=1)


def scored(teacher, arm):
    vocab = teacher.shape[1]
    window = window_of(len(teacher), vocab)
    return score_against(reduced(window, [teacher], vocab), window, np.array_split(arm, 2), vocab)


@pytest.mark.parametrize("noise", [0.003, 0.1, 0.7])
def test_mean_kl_is_within_one_percent_and_p99_within_five(noise):
    teacher = language_like(1500)
    exact, found = exact_kl(teacher, arm := noisy(teacher, noise)), scored(teacher, arm)["kl"]
    assert found.mean() == pytest.approx(exact.mean(), rel=0.01) and found.min() >= 0
    assert np.quantile(found, 0.99) == pytest.approx(np.quantile(exact, 0.99), rel=0.05)


@pytest.mark.parametrize(("noise", "share"), [(0, 0.0005), (0.1, 0.002), (0.1, 0.3), (0.5, 0.03)])
def test_an_arm_that_favours_one_rare_token_is_not_missed(noise, share):
    """The lower bound of the head and one cell for the rest sees only the large shares."""
    teacher = language_like(255)
    teacher[:, 77] = -40
    arm = log_softmax(noisy(teacher, noise), axis=1)
    without = exact_kl(teacher, arm).mean()
    arm[:, 77] = np.log(share)
    found = scored(teacher, arm)["kl"].mean()
    assert found - without == pytest.approx(exact_kl(teacher, arm).mean() - without, rel=0.15)


def test_equal_rows_give_exactly_zero():
    columns = scored(teacher := language_like(50), teacher.copy())
    assert not columns["kl"].any() and np.array_equal(columns["nll"], columns["ref_nll"])


@given(strategies.integers(2, 1300), strategies.integers(0, 1000), strategies.booleans())
def test_the_head_and_every_other_column_are_exact_at_any_vocabulary(vocab, seed, has_ties):
    rng, window = np.random.default_rng(seed), window_of(4, vocab)
    teacher, arm = (rng.normal(0, 4, (4, vocab)).round(0 if has_ties else 6).astype(np.float32) for _ in range(2))
    padded = np.column_stack([teacher, np.full((4, 3), 99, np.float32)])
    sketch, logq = reduced(window, [padded], vocab), log_softmax(arm.astype(np.float64), axis=1)
    columns = score_against(sketch, window, [arm], vocab)
    assert np.array_equal(sketch.ids[:, : sketch.top], np.argsort(-teacher, axis=1, kind="stable")[:, :64])
    assert np.array_equal(columns["top1"], teacher.argmax(axis=1) == arm.argmax(axis=1))
    assert columns["nll"] == pytest.approx(-logq[np.arange(4), window.next_tokens], abs=1e-5)
    assert columns["entropy"] == pytest.approx(-(np.exp(logq) * logq).sum(axis=1), abs=1e-5)
    assert vocab > 64 or columns["kl"] == pytest.approx(exact_kl(teacher, arm), abs=1e-5)


def test_a_token_that_one_side_rules_out():
    teacher = language_like(4)
    arm, narrow = teacher.copy(), teacher.copy()
    arm[1, teacher[1].argmax()] = narrow[2, 5:] = -np.inf
    assert np.isinf(scored(teacher, arm)["kl"]).tolist() == [False, True, False, False]
    assert scored(narrow, teacher)["kl"] == pytest.approx(exact_kl(narrow, teacher), abs=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, "constant", "all NaN", "all -inf"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_row_that_is_no_distribution_is_broken(value, side):
    sides = [language_like(4), language_like(4)]
    whole = {"constant": 0, "all NaN": np.nan, "all -inf": -np.inf}
    sides[side][2, slice(None) if value in whole else 4321] = whole.get(value, value)
    with pytest.raises(Broken, match="row 2"):
        scored(*sides)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("ids", VOCAB, "outside the vocabulary"), ("logprobs", np.nan, "no log-prob"), ("log_tail", 0, "add up to 1")],
)
def test_a_strangers_sketch_is_checked(tmp_path, name, value, words):
    sketch = reduced(window := window_of(4), [language_like(4)], VOCAB)
    write_sketch(tmp_path / "s", window, replace(sketch, **{name: np.full_like(getattr(sketch, name), value)}))
    with pytest.raises(InputError, match=words):
        read_sketch(tmp_path / "s", window, VOCAB)


def test_loose_rows_are_scored_against_a_sketch(ec, tmp_path):
    study = Study.random(tmp_path)
    study.arm("A")
    ec("make-reference", "--teacher", study.teacher(), "--out", "made")
    assert "exists already" in ec("make-reference", "--teacher", study.teacher(), "--out", "made", status=2).err
    assert study.score("reference", "A", source=tmp_path / "made").errors == []
    exact = exact_kl(*(np.concatenate(list(study.values[side].values())) for side in ("teacher", "A")))
    assert study.table("pa-A")["kl"].mean() == pytest.approx(exact.mean(), rel=0.01)


def study_in(folder, *flags, teacher="exact=toy:model", cache=None, env=None):
    """Returns the command, and the arms that were run."""
    ec = Ec(folder, cache)
    write_toy_tokenizer(folder / "model")
    (folder / "model/model.safetensors").touch()
    (folder / "text.txt").write_text(toy_text(1, 3000))
    arms = "--model", "model", "--teacher", teacher, "--arm", "rough=toy:model --noise 0.3"
    ec("init", "study", *arms, "--blocks", "q", *flags)
    ec("run", "--protocol", "study", env={"TOY_LOG": str(folder / "log"), **(env or {})})
    return ec, {line.split()[1] for line in (folder / "log").read_text().splitlines()}


TEXT = "--text", "text.txt", "--window-tokens", 64, "--windows", 12


def kl_of(ec):
    return read(ec.run / "q/pa/pa-rough.json")["overall"]["kl"]["value"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return study_in(tmp_path_factory.mktemp("first"), *TEXT)[0]


def test_no_row_reaches_the_disk_and_exact_rows_agree(first, tmp_path):
    assert [path.name for path in (first.data / "rows/pa").iterdir()] == ["teacher"]
    assert sum(path.stat().st_size for path in first.data.glob("rows/**/*.*")) < 12 * 63 * 1100
    assert kl_of(first) == pytest.approx(kl_of(study_in(tmp_path, *TEXT, "--exact-rows")[0]), rel=0.01)


@pytest.mark.thorough
def test_a_second_study_runs_the_teacher_only_if_its_build_has_changed_or_its_cache_is_damaged(first, tmp_path):
    cache = shutil.copytree(first.folder / "cache", tmp_path / "cache")
    second, measured = study_in(tmp_path / "second", *TEXT, teacher="renamed=toy:model", cache=cache)
    assert measured == {"rough"} and kl_of(second) == kl_of(first)
    second("verify", "--deep", "--strict")
    damaged = next(cache.glob("sketches/*/*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))
    third, measured = study_in(tmp_path / "third", *TEXT, cache=cache)
    assert "teacher" in measured and kl_of(third) == kl_of(first)
    assert "teacher" in study_in(tmp_path / "upgraded", *TEXT, cache=cache, env={"TOY_VERSION": "toy 2"})[1]
    third("prune", "--only", "sketches", "--yes")
    assert len(list(cache.glob("sketches/*/sketch.json"))) == 1


@pytest.mark.thorough
def test_a_stranger_measures_against_the_file_and_gets_the_same_figure(first, tmp_path):
    file = tmp_path / "model.sketch"
    assert "holds the tokens of its text" in first("make-reference", "--out", file).err
    stranger, measured = study_in(tmp_path / "stranger", "--margin", "kl=0.5", teacher=file)
    assert measured == {"rough"} and kl_of(stranger) == kl_of(first)
    card = (stranger.run / "CARD.md").read_text()
    assert "text.txt" in card and "drawn at random" in card and "within margin" in card
    stranger("verify", "--deep", "--strict")

    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index, last = json.loads(members["sketch.json"]), list(members)[-1]
    forgeries = {
        "another model": {"sketch.json": json.dumps(index | {"tokenizer": "0" * 64})},
        "is damaged": {last: members[last][:-4] + bytes(4)},
    }
    for number, (words, changes) in enumerate(forgeries.items()):
        with zipfile.ZipFile(forged := tmp_path / f"{number}.sketch", "w") as archive:
            for name, data in (members | changes).items():
                archive.writestr(name, data)
        with pytest.raises(AssertionError, match=words):
            study_in(tmp_path / str(number), teacher=forged)
