"""Panel Q2 on loose files, and the plans that name its windows."""

import hashlib
import json

import numpy as np
import pytest
from precision_support import Study, arm_flags, check_columns, check_stat, close, dump_json, pair_oracle
from support import read

from enginecompare.base.errors import InputError
from enginecompare.base.windows import Window
from enginecompare.layouts.plans import plan_bytes, read_plan, registry_bytes

IDS = ["q2-prose-pg7412-032k", "q2-prose-pg7412-064k", "q2-prose-pg28988-032k", "q2-code-c0-032k", "q2-code-c1-032k"]
EXAMPLE = [Window("w0", np.array([5, 0, 154879]), np.array([0, 1]))]


def test_the_command_clusters_by_document_and_gives_floors_on_the_same_rows(ec, tmp_path):
    study = Study.random(tmp_path, ids=IDS, scored=12)
    for arm, noise in (("C", 0.5), ("V", 0.1), ("again", 0.1)):
        study.arm(arm, noise)
    for id_ in (IDS[0], IDS[2], IDS[4]):
        study.file("again", id_).unlink()
    ec("score", "--plan", study.plan(), *arm_flags(study, "C", "V"), "--repeat=V=again", "--out", study.out)
    between, floor = study.oracle(pair_oracle, "C", "V"), study.oracle(pair_oracle, "V", "again")
    documents, repeated = study.of_rows(lambda id_: id_.split("-")[2]), np.isin(study.of_rows(), [IDS[1], IDS[3]])
    check_columns(study.table("q2-C-vs-V"), between)
    result = read(study.out / "q2-C-vs-V.json")
    overall = result["groups"]["overall"]
    assert result["documents"] == ["c0", "c1", "pg28988", "pg7412"] and "noise_floor_A" not in overall
    check_stat(overall["nll_paired"], between["b_nll"] - between["a_nll"], documents)
    own = overall["noise_floor_B"]
    for name, column in {"kl_ab": "kl", "kl_ba": "kl_ba", "js": "js", "top1_agree": "top1"}.items():
        check_stat(overall["between_engines"][name], between[column], documents)
        check_stat(own[name], floor[column][repeated], documents[repeated])
        close(own["between_engines_same_rows"][name], between[column][repeated].mean())
    check_stat(own["dnll_repeat"], (floor["b_nll"] - floor["a_nll"])[repeated], documents[repeated])
    check_stat(result["groups"]["type=code"]["between_engines"]["js"], between["js"][36:], documents[36:])
    close(result["per_window"][IDS[3]]["kl_ab_BB2"], floor["kl"][36:48].mean())
    assert set(result["per_window"][IDS[3]]["alignment"]) == {"A", "B", "B2"}

    lines = (study.out / "q2-rows.csv").read_text().splitlines()[1:]
    assert [not line.endswith(",,") for line in lines] == repeated.tolist()
    tails = read(study.out / "q2-tails.json")
    close(tails["between_engines"]["KL(C || V)"]["kl_mean"], between["kl"].mean(), 1e-7)
    close(tails["within_engine"]["KL(V || Vr)"]["kl_mean"], floor["kl"][repeated].mean(), 1e-7)


def test_a_plan_is_serialised_as_published():
    data = plan_bytes(154880, EXAMPLE)
    assert len(data) == 170
    assert hashlib.sha256(data).hexdigest() == "699e97d39afec25e2c5e94e3762af136ef5f1b8af60a788ebbfe301aa8b51f51"
    assert registry_bytes("pa", 154880, EXAMPLE) == (
        b'{"schema":"engine-compare.vllm-registry/1","panel":"pa","vocab":154880,"row_convention":"row r = '
        b'distribution after tokens[0..r], predicting tokens[r+1]","windows":[{"window_id":"w0",'
        b'"tokens":[5,0,154879],"rows":[0,1]}]}'
    )


@pytest.mark.parametrize(
    "data", [plan_bytes(154880, EXAMPLE), registry_bytes("q2", 154880, EXAMPLE)], ids=["plan", "registry"]
)
def test_plans_and_registries_read_back(tmp_path, data):
    (tmp_path / "q2.plan.json").write_bytes(data)
    dump_json(tmp_path / "q2.meta.json", {"windows": [{"window_id": "w0", "doc_id": "book"}]})
    vocab, [window] = read_plan(tmp_path / "q2.plan.json")
    assert plan_bytes(vocab, [window]) == plan_bytes(154880, EXAMPLE) and window.labels["doc_id"] == "book"


def test_source_windows_hold_positions_not_rows(tmp_path):
    dump_json(tmp_path / "q2/w.json", {"window_id": "w", "kind": "code", "tokens": [1] * 10, "rows": [7, 8, 9]})
    entry = {"window_id": "w", "file": "q2/w.json", "document": "c0", "length": 10, "first_row": 7, "last_row": 9}
    dump_json(tmp_path / "q2/index.json", {"windows": [entry]})
    dump_json(tmp_path / "list.json", [{"window_id": "w", "doc_id": "c0", "tokens": [1] * 10, "n_score": 3}])
    for name in ("q2/index.json", "list.json"):
        [window] = read_plan(tmp_path / name)[1]
        assert (window.rows.tolist(), window.labels["doc_id"]) == ([6, 7, 8], "c0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda windows: windows.clear(), "nothing to score"),
        (lambda windows: windows.append(windows[0]), "w0 twice"),
        (lambda windows: windows[0].update(tokens=[5, 1, 2]), "do not have the hash"),
        (lambda windows: windows[0].update(positions=[1, 2]), r"rows lie in 0\.\.1"),
        (lambda windows: windows[0].update(positions=[]), "no row to score"),
    ],
)
def test_a_faulty_plan_is_refused(tmp_path, change, message):
    plan = json.loads(plan_bytes(154880, EXAMPLE))
    change(plan["windows"])
    dump_json(tmp_path / "plan.json", plan)
    with pytest.raises(InputError, match=message):
        read_plan(tmp_path / "plan.json")
