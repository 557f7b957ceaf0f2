"""Nothing wrong is scored in silence: each fault is refused or reported, with its arm, window and row."""

import math

import numpy as np
import pytest
from precision_support import Study, arm_flags, close, save, token_hash
from support import read

from enginecompare.base.errors import InputError
from enginecompare.blocks.precision.sketch_cache import sketch_of_folder

LN3 = math.log(3)
each_kind = pytest.mark.parametrize("kind", ["teacher", "reference", "pair"])


@pytest.fixture
def study(tmp_path):
    study = Study.random(tmp_path, ids=["a00", "a01"])
    study.arm("A")
    study.arm("B")
    return study


def one_row(folder, teacher, engine, dtype="F64", **options):
    values = {"teacher": {"w": np.array([teacher], float)}, "A": {"w": np.array([engine], float)}}
    study = Study(folder, {"w": [0, 1]}, {"w": np.array([0])}, values)
    study.write("A", dtype=dtype)
    study.score("teacher", "A", source=study.teacher(dtype), **options)
    return read(study.out / "pa-A.json")


@pytest.mark.parametrize(
    ("teacher", "engine", "expected"),
    [([0, 0], [0, LN3], 0.143841), ([0, -np.inf], [0, 0], 0.693147), ([0, -np.inf], [0, -np.inf], 0)],
)
@pytest.mark.thorough
def test_known_divergences(tmp_path, teacher, engine, expected):
    close(one_row(tmp_path, teacher, engine)["overall"]["kl"]["value"], expected, 1e-6)


def test_padding_is_cut_before_normalising(tmp_path):
    result = one_row(tmp_path, [0, 0], [0, LN3, 9, np.nan], vocab=2)
    close(result["overall"]["kl"]["value"], 0.143841, 1e-6)
    assert "2 columns of padding dropped" in result["notes"][0]
    with pytest.raises(InputError, match=r"Arm A, window w: .* 4 columns, .* have 2"):
        one_row(tmp_path, [0, 0], [0, LN3, 9, 9])
    with pytest.raises(InputError, match=r"Arm A, window w: .* 2 columns, but the vocabulary has 3"):
        one_row(tmp_path, [0, 0, 0], [0, LN3], vocab=3)


def test_cutting_to_the_top_does_not_hide_unequal_widths(study):
    study.values["B"] = {id_: np.pad(values, ((0, 0), (0, 8))) for id_, values in study.values["B"].items()}
    study.write("B")
    with pytest.raises(InputError, match=r"Arm B, window a00: .* 208 columns, .* have 200"):
        study.score("pair", "A", "B", top_k=20)


@pytest.mark.thorough
def test_nothing_is_clipped_and_rounding_is_no_divergence(tmp_path):
    close(one_row(tmp_path, [0, -20], [0, -20], "F32")["overall"]["teacher_nll"]["value"], 20, 1e-8)
    close(one_row(tmp_path, [1000, 1000], [1000, 1000 + 2**-10], "F32")["overall"]["kl"]["value"], 1.192e-7, 1e-10)


@pytest.mark.parametrize("flag", ["--teacher", "--reference", "--plan"])
@pytest.mark.thorough
def test_an_infinite_kl_is_reported_as_such_in_valid_json(ec, study, flag):
    study.values["B"]["a01"][4, study.next_tokens("a01")[4]] = -np.inf
    study.write("B")
    source = getattr(study, flag[2:])()
    result = ec("score", flag, source, *arm_flags(study, "A", "B"), "--pair=A,B", "--out", study.out)
    assert "B, window a01: KL is infinite in row 4" in result.err
    documents = {path.name: read(path) for path in study.out.glob("*.json")}
    tails = next(content for name, content in documents.items() if "tails" in name)
    assert (tails.get("arms", {}).get("B") or tails["between_engines"]["KL(A || B)"])["kl_mean"] == "Infinity"


@each_kind
@pytest.mark.parametrize("top_k", [None, 20])
@pytest.mark.parametrize(("place", "value"), [(17, np.nan), (17, np.inf), (slice(None), -np.inf)])
def test_rows_that_are_no_distribution_are_refused(study, kind, top_k, place, value):
    study.values["B"]["a01"][4, place] = value
    study.write("B")
    with pytest.raises(InputError, match=r"Arm B, window a01, row 4\b"):
        study.score(kind, "A", "B", top_k=top_k)
    assert not list(study.out.iterdir())


def test_a_constant_row_is_refused_before_it_is_cut_down(study):
    study.values["B"]["a01"][4] = study.values["teacher"]["a00"][2] = 0
    study.write("B")
    with pytest.raises(InputError, match="Arm B, window a01, row 4: its values are constant"):
        study.score("pair", "A", "B", top_k=20)
    with pytest.raises(InputError, match="The teacher, window a00, row 2: its values are constant"):
        sketch_of_folder(study.teacher(), study.folder / "made", 16, None)


def test_nan_in_the_teacher_is_laid_at_its_door(study):
    study.values["teacher"]["a01"][4, 0] = np.nan
    with pytest.raises(InputError, match="The teacher, window a01, row 4: it holds NaN"):
        study.score("teacher", "A")


@each_kind
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data + b"x", "where its header describes"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "is labelled F16"),
        (lambda data: data.replace(b'"F32"', b'"F31"'), "unknown dtype"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "not rows of floats"),
        (lambda data: data.replace(b"logprobs", b"whatever"), "neither"),
    ],
)
@pytest.mark.parametrize("window", ["a00", "a01"])
def test_truncated_and_mislabelled_files_are_refused(study, kind, spoil, message, window):
    study.file("B", window).write_bytes(spoil(study.file("B", window).read_bytes()))
    with pytest.raises(InputError, match=f"Arm B, window {window}: .*{message}"):
        study.score(kind, "A", "B")


@each_kind
@pytest.mark.parametrize(
    ("index", "message"),
    [
        (lambda rows: np.delete(rows, 4), "lacks row 4"),
        (lambda rows: np.insert(rows, 4, 4), "row 4 twice"),
        (lambda rows: rows[[0, 2, 1, *rows[3:]]], "row 1 out of order"),
        (lambda rows: rows + 1, "lacks row 0.* are they positions"),
    ],
)
def test_missing_doubled_and_disordered_rows_are_refused(study, kind, index, message):
    rows = index(study.rows["a01"])
    save(study.file("B", "a01"), {"logits": ("F32", np.zeros((len(rows), 200))), "rows": ("I32", rows)})
    with pytest.raises(InputError, match=f"Arm B, window a01: .*{message}"):
        study.score(kind, "A", "B")


@pytest.mark.parametrize(
    ("kind", "count", "indexed", "message"),
    [
        ("teacher", 26, True, "row 25, which the plan does not"),
        ("pair", 24, False, "24 rows where 25 are planned"),
        ("reference", 25, False, "no `rows` tensor"),
    ],
)
def test_each_panel_holds_to_its_rule_for_rows(study, kind, count, indexed, message):
    index = {"rows": ("I32", np.arange(count))} if indexed else {}
    save(study.file("B", "a01"), {"logits": ("F32", np.zeros((count, 200)))} | index)
    with pytest.raises(InputError, match=f"Arm B, window a01: .*{message}"):
        study.score(kind, "A", "B")


@each_kind
@pytest.mark.parametrize("key", ["tokens_sha256", "token_ids_sha256_raw", "window_id"])
def test_rows_of_other_tokens_are_refused(study, kind, key):
    tensors = {"logits": ("F32", study.values["B"]["a01"]), "rows": ("I32", study.rows["a01"])}
    save(study.file("B", "a01"), tensors, {key: token_hash([1, 2])})
    with pytest.raises(InputError, match=r"Arm B, window a01: .*(other tokens|holds window)"):
        study.score(kind, "A", "B")


@each_kind
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: np.roll(rows, 1, axis=0), "look shifted"),
        (lambda rows: np.roll(rows, -1, axis=0), "look shifted"),
        (lambda rows: rows * (np.arange(25) != 4)[:, None], "constant values in row 4."),
        (lambda rows: rows[[0, 1, 2, 3, 3, *range(5, 25)]], "again in row 4."),
    ],
)
def test_shifted_constant_and_copied_rows_are_reported(study, kind, spoil, message):
    study.values["B"]["a01"] = spoil(study.values["B"]["a01"])
    study.write("B")
    [error] = study.score(kind, "A", "B").errors
    assert error.startswith("B, window a01: ") and message in error


@each_kind
def test_a_window_of_padding_is_not_taken_for_shifted_rows(tmp_path, kind):
    study = Study.random(tmp_path, ids=["a00", "a01", "a02"])
    study.tokens["a01"][:] = 7
    study.values["teacher"]["a01"][:, 7] += 12
    for arm in "AB":
        study.arm(arm)
    assert study.score(kind, "A", "B").errors == []


def test_rows_that_predict_nothing_are_reported_unless_the_text_is_to_blame(tmp_path):
    study = Study.random(tmp_path, ids=["a00", "a01", "a02"])
    for id_ in study.tokens:
        study.values["teacher"][id_] = np.random.default_rng(0).normal(size=study.values["teacher"][id_].shape) / 10
        study.arm("A", noise=0.01)
        assert bool(study.score("teacher", "A").errors) == (id_ != "a00")
    study = Study.random(tmp_path / "one", ids=["a00", "a01", "a02"])
    study.arm("A")
    study.values["A"]["a01"] = np.random.default_rng(0).normal(size=study.values["A"]["a01"].shape) / 10
    study.write("A")
    assert "A, window a01: the rows look shifted" in study.score("teacher", "A").errors[0]


def test_shifted_top_rows_and_a_shifted_teacher_are_reported(study):
    study.values["teacher"]["a00"] = np.roll(study.values["teacher"]["a00"], 1, axis=0)
    study.values["B"]["a01"] = np.roll(study.values["B"]["a01"], 1, axis=0)
    study.write("B", layout="top")
    errors = study.score("teacher", "B").errors
    assert [error.split(": the rows look shifted")[0] for error in errors] == ["B, window a01", "teacher, window a00"]


@each_kind
def test_unequal_window_sets_and_empty_folders_are_refused(study, kind):
    study.file("B", "a01").unlink()
    with pytest.raises(InputError, match="Arm B lacks window a01"):
        study.score(kind, "A", "B")
    study.file("B", "a00").unlink()
    with pytest.raises(InputError, match=r"Arm B: .* holds no rows"):
        study.score(kind, "A", "B")
    with pytest.raises(InputError, match="nothing to score"):
        study.score(kind)


def test_unplanned_windows_and_earlier_results_are_pointed_out(study, capsys):
    study.score("teacher", "B")
    study.file("A", "a02").write_bytes(b"")
    study.score("teacher", "A")
    printed = capsys.readouterr().err
    assert "not scored: a02.safetensors" in printed and "no part of this one: pa-B.json" in printed


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: lines[1:], "lacks row 24"),
        (lambda lines: [*lines, lines[0]], r"\(row 24\) is there twice"),
        (lambda lines: [lines[0].replace('"row-', '"../row-'), *lines[1:]], "leads out of"),
        (lambda lines: [lines[0].replace('"row-', '"gone-'), *lines[1:]], "Cannot read"),
        (lambda lines: [line.replace("200", "201") for line in lines], r"F32 \[201\]"),
    ],
)
def test_a_faulty_dump_is_refused(study, spoil, message):
    manifest = study.arm("D", layout="dump") / "window-001/manifest.jsonl"
    manifest.write_text("\n".join(spoil(manifest.read_text().splitlines())))
    with pytest.raises(InputError, match=f"Arm D, window a01.*{message}"):
        study.score("reference", "D")


def test_changed_teacher_tokens_and_a_mask_with_holes_are_refused(study):
    arrays = study.teacher() / "calibration/panel-v1/arrays"
    np.save(arrays / "causal-mask-25.npy", np.arange(25, dtype=np.uint8) % 2)
    with pytest.raises(InputError, match="masks some positions out"):
        study.score("teacher", "A")
    np.save(arrays / "a01.tokens.npy", study.tokens["a01"][::-1])
    with pytest.raises(InputError, match=r"does not have the hash .* window a01"):
        study.score("teacher", "A", source=study.folder / "teacher")


def test_arms_and_pairs_that_cannot_be_meant_are_refused(study):
    study.arm("pair-A-vs-B")
    with pytest.raises(InputError, match="with itself"):
        study.score("teacher", "A", pairs=[("A", "A")])
    with pytest.raises(InputError, match="both be written"):
        study.score("teacher", "A", "B", "pair-A-vs-B", pairs=[("A", "B")])
    with pytest.raises(InputError, match="is in no pair"):
        study.score("pair", "A", "B", "pair-A-vs-B", pairs=[("A", "B")])


def test_the_exit_status_tells_a_reported_fault_from_a_refusal(ec, study):
    study.values["B"]["a01"] = np.roll(study.values["B"]["a01"], 1, axis=0)
    study.write("B")
    command = "score", "--teacher", study.teacher(), *arm_flags(study, "B"), "--out", study.out
    assert "B, window a01: the rows look shifted" in ec(*command, status=1).err
    assert read(study.out / "pa-B.json")["errors"]
    study.file("B", "a01").write_bytes(b"junk")
    assert "Arm B, window a01" in ec(*command, "--json", status=2).json["error"]
