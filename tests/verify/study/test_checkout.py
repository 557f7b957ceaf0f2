"""A checkout in the published study's layout, built from its description and from excerpts of its files."""

import shutil
import statistics

import pytest
from precision_support import Study
from support import SHARED, edit, needs_shared, read
from verify_support import change_json, change_text, names, save_json, sha256

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import strict
from enginecompare.layouts.positions import compute_tails, parse_cells
from enginecompare.workflow.verify import verify_run

MAIN, CHECK = "results/2026-10-26-main", "results/2026-10-26-checks"
REPOSITORY = "https://github.com/UrbanAstroLA/cuteafd-eval"
FORWARDING = '<meta http-equiv="refresh" content="0"><script>var a = 1; location.replace("index.html" + a);</script>'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def sealed(root):
    for folder in (*sorted((root / "results").iterdir()), root):
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        kept = {n: sha256(path) for n, path in files.items() if n != "MANIFEST.json" and "__pycache__" not in n}
        save_json(folder / "MANIFEST.json", {"about": "Hashes", "files": kept})
    return verify_run(root, deny=())


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    section = f"<!-- results:start -->\n[Main]({MAIN}/README.md)\n<!-- results:end -->\n[Checks]({CHECK})\n"
    write(root / "README.md", section)
    write(root / "docs/index.html", '<h1 id="top">A</h1><a href="#top"></a><a href="method.html#how"></a>')
    write(root / "docs/method.html", f'<p id="how"><a href="{REPOSITORY}/blob/main/README.md"></a>')
    write(root / "protocol/SOURCES.json", "{}")
    write(root / "repro/block_t.py", "raise SystemExit('<run>/t')")
    write(root / "tools/__pycache__/a.pyc", "\0")
    write(root / "iterations/TEMPLATE/FROZEN.json", '{"sha256": {"a": "<sha256>"}}')
    write(root / "repro/stage0/prompts/MANIFEST.json", '{"files": {"not-here.json": "0"}}')
    same = {"frozen_sha256": sha256(root / "protocol/SOURCES.json"), "published": "protocol/SOURCES.json"}
    driver = {"name": "block_t.py", "published": "repro/block_t.py", "published_identical": False}
    frozen = [
        {"name": "sources.json", **same, "published_identical": True},
        {**driver, "frozen_sha256": "1" * 64},
        {"name": "plan.json", "frozen_sha256": "2" * 64, "published": None, "published_identical": False},
    ]
    stage0 = [driver | {"frozen_sha256": "3" * 64}]
    save_json(root / "protocol/HASHES.json", {"frozen": frozen, "stage0_manifest": stage0})
    save_json(root / "protocol/FROZEN.json", {"sha256": {entry["name"]: entry["frozen_sha256"] for entry in frozen}})
    slots = {"T": {"status": "done", "files": ["t/a.json"]}, "L": {"status": "pending", "files": ["l/a.json"]}}
    save_json(root / MAIN / "RUN.json", {"kind": "measurement", "slots": slots, "extra": 1})
    save_json(root / MAIN / "NOT-PUBLISHED.json", {"files": [{"file": "<run>/x (derived)", "sha256": "4" * 64}]})
    save_json(root / CHECK / "RUN.json", {"kind": "check", "slots": {}})
    write(root / MAIN / "t/a.json", '{"value": NaN}')
    write(root / MAIN / "README.md", "# Main")
    write(root / CHECK / "README.md", "**CHECK**")
    return root


def test_the_traps_cause_no_false_failure(checkout, ec):
    assert sealed(checkout).failures == []
    assert ec("verify", checkout).out.endswith(f"OK, digest {sha256(checkout / 'MANIFEST.json')}\n")
    with pytest.raises(InputError, match="Give the checkout"):
        verify_run(checkout / MAIN)


def test_both_kinds_of_manifest_list_every_file(checkout):
    sealed(checkout)
    write(checkout / MAIN / "t/a.json", "{}")
    write(checkout / ".hidden", "")
    (checkout / CHECK / "MANIFEST.json").unlink()
    (checkout / "results/empty").mkdir()
    result = verify_run(checkout)
    assert names(result, f"t/a.json: its hash is not the one in {MAIN}/MANIFEST.json")
    assert names(result, "t/a.json: its hash is not the one in MANIFEST.json") and names(result, ".hidden: not listed")
    assert names(result, f"{CHECK}/MANIFEST.json: missing") and names(result, "results/empty/RUN.json: missing")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("docs/index.html", None, "docs/index.html: missing"),
        ("docs/a.html", FORWARDING, "holds a script"),
        ("docs/a.html", "<p style=\"background: URL('//example.org/a')\">", "a remote resource"),
        ("docs/a.html", '<a href="method.html#why">', "method.html#why leads nowhere"),
        ("docs/a.html", '<a href="../README.md">', "README.md leads nowhere"),
        ("protocol/SOURCES.json", "[]", "differs from its frozen hash"),
        ("protocol/SOURCES.json", None, "is missing, though"),
        (f"{MAIN}/t/a.json", None, "slot T is done, but t/a.json is missing"),
        (f"{MAIN}/README.md", " ", "README.md is missing or empty"),
        (f"{CHECK}/README.md", "x" * 600 + "check", "do not say check"),
        (f"{CHECK}/RUN.json", '{"kind": "final", "slots": {}}', "its kind is 'final'"),
        (f"{CHECK}/RUN.json", '{"kind": "check", "slots": {"A": {"status": "soon"}}}', "has the status 'soon'"),
        ("README.md", "<!-- results:end --><!-- results:start -->", "and after it"),
        ("README.md", f"<!-- results:start -->`{CHECK}`<!-- results:end -->", "is not a measurement"),
        ("repro/a.env", "DIR=/da" + "ta/models", "repro/a.env: line 1: local path"),
        ("repro/a.txt", "trt-10." + "3.0.26", "private address"),
        ("repro/a.txt", "sk" + "-learn-user-guide", "credential"),
        (f"{MAIN}/q/pa/a.rows.npz", "\0", "not UTF-8"),
        ("protocol/a.txt", "a\0b\0", "protocol/a.txt: not UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_each_rule_can_fail(checkout, name, text, words):
    if text is None:
        (checkout / name).unlink()
    else:
        write(checkout / name, text)
    assert names(sealed(checkout), words)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("docs/old.html", ";</script>", "; more();</script>", "holds a script"),
        ("docs/old.html", "var a = 1;", "fetch(1);", "holds a script"),
        ("docs/old.html", "var a = 1;", "var a = eval(location.hash);", "holds a script"),
        ("docs/old.html", "var a = 1;", "var a = document.cookie;", "holds a script"),
        ("docs/old.html", '"index.html" + a', '"//example.org/" + a', "holds a script"),
        ("docs/old.html", "</script>", "</script><script>", "holds a script"),
        ("docs/old.html", "chart.svg", "other.svg", "other.svg leads nowhere"),
        ("docs/old.html", "main/protocol", "main/plans", "plans leads nowhere"),
        ("README.md", "| check |", "| measurement |", "but its kind is 'check'"),
    ],
)
def test_the_late_rules(checkout, name, old, new, words):
    write(checkout / "tools/build.py", "raise SystemExit(1)")
    write(checkout / "docs/chart.svg", "<svg/>")
    write(checkout / "docs/old.html", f'{FORWARDING}<a href="chart.svg"><a href="{REPOSITORY}/tree/main/protocol">')
    rows = f"| Run | Kind |\n|---|---|\n| [Main]({MAIN}) | measurement |\n| [Checks]({CHECK}/) | check |\n"
    write(checkout / "README.md", f"<!-- results:start -->\n{rows}<!-- results:end -->")
    result = sealed(checkout)
    assert result.ok and any("study's own scripts" in text for text in result.not_checked)
    edit(checkout / name, old, new)
    assert names(sealed(checkout), words)


def as_score_files(q, panel):
    """The excerpt's parallel arrays and published figures, put back into the layout of the study's files."""
    excerpt = read(SHARED / "published" / f"{panel}-k325.json")
    ids = excerpt["window_ids"]
    for arm, own in excerpt["arms"].items():
        windows = {id_: {key: values[i] for key, values in own["per_window"].items()} for i, id_ in enumerate(ids)}
        body = {"overall": own["overall"], "per_window": windows}
        body = body if panel == "pa" else {"summary": {"gen": {"overall": own["overall"], "by_window": windows}}}
        head = {"schema": f"engine-compare.{panel}-score/1", "arm": arm, "bootstrap": excerpt["bootstrap"]}
        save_json(q / panel / f"{panel}-{arm}.json", head | body)
    for pair in excerpt["pairs"]:
        groups = {key: pair[key] for key in ("overall", "by_block", "by_bucket") if key in pair}
        body = groups if panel == "pa" else {"gen": groups, "cuteafd_compare": pair["cuteafd_compare"]}
        head = {"schema": f"engine-compare.{panel}-paired/1", "A": "<run>/a", "B": "<run>/b"}
        name = f"{panel}-pair-{pair['A']}{'-vs-' if panel == 'pa' else '-'}{pair['B']}.json"
        save_json(q / panel / name, head | {"bootstrap": excerpt["bootstrap"]} | body)
    return excerpt


@needs_shared
def test_the_published_intervals_follow_from_their_windows(checkout):
    q = checkout / MAIN / "q"
    as_score_files(q, "pa")
    excerpt = as_score_files(q, "pb")
    windows = zip(excerpt["window_ids"], excerpt["labels"]["bucket"], strict=True)
    save_json(checkout / "repro/pb.meta.json", {"windows": [{"window_id": w, "bucket": b} for w, b in windows]})
    assert sealed(checkout).failures == []
    edits = {
        "pa/pa-V1r.json": "overall/top1/ci95/0",
        "pa/pa-pair-V1-vs-C1.json": "overall/kl/boot_se",
        "pb/pb-V1.json": "summary/gen/overall/kl/value",
        "pb/pb-pair-V1-C1.json": "gen/by_bucket/8-16K/kl/ci95/1",
    }
    for name, place in edits.items():
        change_json(q / name, place)
    change_json(q / "pb/pb-pair-V1-C1.json", "cuteafd_compare/top1_upper95")
    result = sealed(checkout)
    assert all(names(result, name) for name in edits) and len(result.failures) == len(edits) + 1


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        ("teacher", "overall/confident_top1/ci95/0"),
        ("reference", "summary/ctx/by_block/A/nll/value"),
        ("pair", "groups/overall/nll_paired/ci95/1"),
    ],
)
def test_whole_score_files_follow_from_their_windows(checkout, tmp_path, kind, place):
    study = Study.random(
        tmp_path / "study", ids=("a00", "a01", "b00", "legacy"), scored=None if kind == "teacher" else 16
    )
    for arm in ("V1", "C1"):
        study.arm(arm)
    study.score(kind, "V1", "C1", pairs=[("V1", "C1")])
    q = shutil.copytree(study.out, checkout / MAIN / "q/scores", ignore=shutil.ignore_patterns("*.npz"))
    result = sealed(checkout)
    assert result.failures == [] and result.checks[-1].detail == ("1 score file" if kind == "pair" else "3 score files")
    change_json(next(q.glob("q2-*-vs-*.json" if kind == "pair" else "p?-V1.json")), place)
    assert len(sealed(checkout).failures) == 1


@pytest.fixture
def tails(checkout):
    """The first rows of the study's P-A, under K4's names, with their tails and a file of means."""
    rows, tails = checkout / MAIN / "q/rows/pa-rows.csv", checkout / MAIN / "q/tails/pa-tails.json"
    write(rows, (SHARED / "published/pa-rows.head.csv").read_text().replace("V1r", "Vr2").replace("V2", "V3"))
    header, *lines = (line.split(",") for line in rows.read_text().splitlines())
    kl = {name[3:]: [float(line[at]) for line in lines] for at, name in enumerate(header) if name.startswith("kl_")}
    means = {arm: statistics.fmean(values) + 2e-10 for arm, values in kl.items()}
    content = strict(compute_tails("P-A", "<run>/rows", rows.read_bytes(), parse_cells(rows.read_bytes(), rows), means))
    own = {"n": 20, "kl_p50": statistics.median(kl["Vr2"]), "kl_max": max(kl["Vr2"])}
    content["arms"]["V-r2"] = content["arms"].pop("Vr2") | own
    save_json(tails, content)
    per_arm = {arm: {"rows": 20, "kl_e20": {"value": mean}} for arm, mean in means.items()}
    per_arm["V-r2"] = per_arm.pop("Vr2")
    save_json(checkout / MAIN / "q/pa20.json", {"schema": "k4.pa20/1", "arms": {}, "per_arm": per_arm})
    return tails


@needs_shared
def test_tails_follow_from_the_per_position_file(checkout, tails):
    shutil.copy(tails, tails.with_name("pb-tails.json"))
    result = sealed(checkout)
    assert result.ok and any("pb-tails.json: its per-position file" in text for text in result.not_checked)
    for place in ("kl_p50", "published_kl_mean"):
        change_json(tails, f"arms/V-r2/{place}")
    change_text(checkout / MAIN / "q/rows/pa-rows.csv", "\n")
    result = sealed(checkout)
    assert all(names(result, "pa-tails.json", words) for words in ("kl_p50", "published_kl_mean", "input_sha256"))


@needs_shared
@pytest.mark.parametrize(
    ("forge", "words"),
    [
        (lambda tails: tails.unlink(), "pa-tails.json: missing"),
        (lambda tails: change_json(tails, "arms", lambda _: {}), "arms.C1 is missing"),
        (lambda tails: change_json(tails, "arms/C1", lambda _: {"n": 20}), "arms.C1.kl_p99 is missing"),
        (
            lambda tails: change_json(
                tails.parent.with_name("pa20.json"), "per_arm/C1/kl_e20/value", lambda kl: kl * 1.01
            ),
            "the mean kl of C1",
        ),
        (lambda tails: tails.parent.with_name("pa20.json").unlink(), "no score file gives the means"),
    ],
)
def test_tails_and_means_cannot_be_taken_out_or_changed(checkout, tails, forge, words):
    forge(tails)
    assert names(sealed(checkout), words)
