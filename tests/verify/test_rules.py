"""The rules of a run, untrusted folders, the digest and --deep."""

import gzip
import os
import re
import shutil

import pytest
from support import edit, read
from verify_support import change_json, change_row, names, repair, repaired, sha256

from enginecompare.base.errors import InputError
from enginecompare.runs import redaction
from enginecompare.runs.manifest import write_manifest
from enginecompare.workflow.verify import verify_run

pytestmark = pytest.mark.thorough

# Split, so that this file passes a scan itself.
PRIVATE = {
    "local path": "/ho" + "me/ann/models",
    "private address": "192." + "168.7.7",
    "e-mail address": "ann" + "@example.org",
    "credential": "hf" + "_" + "x" * 30,
    "GPU identity": "GPU" + "-1234abcd-56ef",
    "denied word": "Moonbase",
}


def test_the_command_prints_a_digest_that_can_be_expected(whole):
    digest = sha256(whole.run / "SHA256SUMS")
    shown = whole("verify", "--expect", digest.upper()).out
    assert shown.endswith(f"OK, digest {digest}\n") and "not checked: Block L's loops" in shown
    assert names(verify_run(whole.run, expect="0" * 64), "not the expected")
    with pytest.raises(InputError, match="64 hexadecimal digits"):
        verify_run(whole.run, expect=digest[:8])


def test_a_folder_of_runs_says_which_to_choose(run):
    with pytest.raises(InputError, match=f"Choose one: {run}"):
        verify_run(run.parent)


def test_only_a_file_of_the_protocol_may_be_utf_16(run):
    # Read as UTF-16, the path that was appended would be ideographs, and match nothing.
    (run / "notes.txt").write_bytes("seen\n".encode("utf-16") + f" {PRIVATE['local path']}\n".encode())
    (run / "protocol" / "notes.txt").write_bytes(PRIVATE["local path"].encode("utf-16"))
    result = repaired(run)
    assert names(result, "notes.txt: not UTF-8") and names(result, "protocol/notes.txt: line 1: local path")


def test_every_private_match_is_listed_and_masked(run):
    (run / "notes.txt").write_text("".join(f"see {text} here\n" for text in PRIVATE.values()))
    (run / "plot.png").write_bytes(b"\x89PNG\xff")
    result = repaired(run, deny=["moonbase"])
    for line, (kind, text) in enumerate(PRIVATE.items(), 1):
        assert names(result, f"notes.txt: line {line}: {kind}: see <") and not names(result, text)
    assert names(result, "plot.png: not UTF-8") and len(result.failures) == len(PRIVATE) + 1


def test_the_deny_list_is_a_setting(whole, run, tmp_path):
    (tmp_path / "enginecompare").mkdir()
    (tmp_path / "enginecompare/ec.toml").write_text('deny = ["toy study"]')
    shown = whole("verify", run, status=1, env={"XDG_CONFIG_HOME": str(tmp_path)}).out
    assert "denied word" in shown and "toy study" not in shown


def test_a_broken_pattern_fails_the_self_test(run, monkeypatch):
    monkeypatch.setitem(redaction.PRIVATE_PATTERNS, "credential", ((), redaction.PRIVATE_PATTERNS["credential"][1]))
    assert names(verify_run(run), "self-test", "credential")


def test_deviations_need_their_label_everywhere(run):
    deviation = {"key": "block_t.max_tokens", "frozen": 9, "used": 8}
    change_json(run / "t/fine-block-t.json", "provenance/deviations", lambda _: [deviation])
    result = repaired(run)
    assert names(result, "RUN.json: its kind is measurement")
    assert all(names(result, f"{name}: does not say") for name in ("SUMMARY.md", "site/index.html"))


def test_an_exploratory_run_that_says_so_passes(whole, run):
    deviation = {"key": "block_t.max_tokens", "frozen": 9, "used": 8}
    change_json(run / "t/fine-block-t.json", "provenance/deviations", lambda _: [deviation])
    change_json(run / "RUN.json", "deviating_files", lambda _: ["t/fine-block-t.json"])
    repair(run)
    whole("summarize", "--run", run)
    assert verify_run(run).ok and read(run / "RUN.json")["kind"] == "exploratory"


def test_another_releases_site_has_no_script_and_no_remote_resource(run):
    change_json(run / "findings.json", "provenance/ec_version", lambda _: "1.0.0")
    faults = {
        "<SCRIPT>1</SCRIPT>": "a script",
        '<link rel="stylesheet" href="index.html">': "a linked stylesheet",
        "<style>@import 'a';</style>": "an @import",
        "<style>@font-face {}</style>": "an @font-face",
        '<img src="https://example.org/a.svg">': "a remote resource",
        '<p onclick="f()">': "active content (onclick)",
        '<a href="javascript:f()">': "a link that runs code",
    }
    sound = '<a href="../tables/headline.csv"></a><a href="https://example.org"></a><a href="index.html#headline"></a>'
    (run / "site/more.html").write_text(sound)
    assert repaired(run).ok
    (run / "site/more.html").write_text("".join(faults))
    result = repaired(run)
    assert [words for words in faults.values() if not names(result, "site/more.html", words)] == []


def test_a_changed_protocol_fails_the_freeze(run):
    edit(run / "protocol/protocol.toml", "max_tokens = 8", "max_tokens = 9")
    assert names(repaired(run), "protocol.toml has changed since the freeze")


def test_a_summary_older_than_its_records_says_so(run):
    change_json(run / "t/fine-block-t.json", "started", lambda _: "later")
    write_manifest(run)
    assert names(verify_run(run), "The summary is older than its records (t/fine-block-t.json)")


def test_an_unfinished_run_passes_and_says_what_it_lacks(run):
    for name in ("site", "tables", "l"):
        shutil.rmtree(run / name)
    for name in ("answer.json", "findings.json", "SUMMARY.md", "CARD.md", "CARD.svg", "t/summary.json"):
        (run / name).unlink()
    change_json(run / "RUN.json", "steps/block-l/status", lambda _: "interrupted")
    result = repaired(run)
    said = " ".join(result.not_checked)
    assert result.ok and "unfinished: step block-l is interrupted; Block L of fine is not measured" in said
    assert "has not been summarised" in said


def test_links_and_pipes_are_not_followed(run, tmp_path):
    (tmp_path / "secret").write_text("kept outside")
    (run / "q/pa/.git").mkdir()
    (run / "q/pa/.git/link").symlink_to(tmp_path)
    (run / "SUMMARY.md").unlink()
    (run / "SUMMARY.md").symlink_to(tmp_path / "secret")
    os.mkfifo(run / "pipe")
    result = verify_run(run)
    assert all(names(result, f"{name}: a link or special file") for name in ("q/pa/.git/link", "SUMMARY.md", "pipe"))
    assert not names(result, "kept outside")


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ("panel", "../../../outside", "leads out of"),
        ("windows/0/n_rows", 10**12, "rows; the limit"),
        ("windows/0/doc_id", "d" * 100_000, "characters in a label; the limit"),
        ("pairs", [["fine", "rough"]] * 1000, "series and pairs; the limit"),
        ("bootstrap/iters", 10**12, "less than or equal to 200000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_record_can_neither_lead_out_nor_ask_for_much(run, place, value, words):
    change_json(run / "q/pa/pa.scores.json", place, lambda _: value)
    assert names(verify_run(run), words)


def test_many_windows_cannot_ask_for_many_draws(run):
    change_json(run / "q/pa/pa.scores.json", "windows", lambda windows: windows * 3000)
    assert names(verify_run(run), "bootstrap draws; the limit")


@pytest.mark.parametrize(
    ("name", "addition", "words"),
    [
        ("protocol/protocol.toml", "a." * 10_000 + "a = 1", "dots in one line; the limit"),
        ("protocol/protocol.toml", "#" * 300_000, "bytes of TOML; the limit"),
        ("protocol/protocol.toml", "".join(f'[arms.a{n}]\nlike = "fine"\n' for n in range(300)), "arms and panels"),
        ("protocol/protocol.toml", "[panels.x]\nlike = 'pa'\npasses = { fine = 9000000 }", "passes; the limit"),
        ("protocol/protocol.toml", "[prompts]\nframe = '../RUN.json'", "There is no ../RUN.json"),
        ("deep.json", "[" * 100_000, "nested more than 64 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_beyond_a_limit_is_refused(run, name, addition, words):
    with (run / name).open("a") as file:
        file.write(f"\n{addition}\n")
    assert names(verify_run(run), words)


def test_a_folder_beyond_the_limits_is_refused_unread(run):
    with (run / "large.txt").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(InputError, match="is larger than 256 MB"):
        verify_run(run)
    (run / "/".join("d" * 40)).mkdir(parents=True)
    with pytest.raises(InputError, match="32 levels"):
        verify_run(run)


def test_settings_inside_the_folder_are_not_taken(run, monkeypatch):
    (run / "ec.toml").write_text("deny = []")
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="from outside"):
        verify_run(".")


@pytest.fixture
def data(whole, tmp_path, monkeypatch):
    """A copy of the bulk data."""
    monkeypatch.setenv("EC_CACHE_DIR", str(whole.folder / "cache"))
    shutil.copytree(whole.folder / "data", tmp_path / "data")
    return tmp_path / "data" / "runs" / whole.data.name


def deeply(run, data):
    return repaired(run, deep=True, data_dir=data.parents[1])


def test_deep_scores_every_row_and_judges_every_reply_again(whole):
    result = whole("verify", "--deep", "--json").json
    details = {check["name"]: check["detail"] for check in result["checks"]}
    assert (details["rows"], details["replies"]) == ("1,105 rows scored again", "8 replies judged again")
    assert result["not_checked"] == []


def test_deep_finds_what_is_consistent_within_the_run(run, data):
    change_row(run / "q/pa/pa-rough.rows.npz", "ref_argmax", lambda value: value + 1)
    change_json(run / "l/fine-analysis.json", "results/0/position_rates/bucket_tokens")
    assert repaired(run).ok
    result = deeply(run, data)
    assert names(result, "pa-rough.rows.npz, window w0000: ref_argmax of row 3")
    assert names(result, "l/fine-analysis.json", "bucket_tokens")


def test_the_text_of_plots_is_held_against_a_fresh_drawing(run):
    plot = run / "site/plots" / min(path.name for path in run.glob("site/plots/difference-*"))
    plot.write_text(re.sub(r"(\d)</text>", r"\g<1>7</text>", plot.read_text(), count=1))
    assert names(repaired(run), plot.name, "follows as")


def test_deep_hashes_the_bulk_data(run, data):
    with (data / "rows/pb/fine/a00.safetensors").open("ab") as file:
        file.write(b" ")
    next(data.glob("replies/**/*.json.gz")).write_bytes(gzip.compress(b"{}"))
    result = deeply(run, data)
    assert names(result, "rows of fine for window a00", "hash") and names(result, "hash that its receipt gives")


def test_deep_says_what_is_not_at_hand(run, data):
    shutil.rmtree(data / "rows/q2")
    next(data.glob("replies/**/*.json.gz")).unlink()
    result = deeply(run, data)
    said = " ".join(result.not_checked)
    assert result.ok and "160 rows of panel q2" in said and "1 reply of" in said


def test_deep_follows_no_path_that_the_run_names(run, data, monkeypatch):
    change_json(run / "l/fine-block-l.json", "text_dir", lambda _: "<data>/../..")
    assert names(deeply(run, data), "leads out of")
    (data / "origin.json").unlink()
    monkeypatch.setenv("EC_CACHE_DIR", str(data / "no-cache"))
    assert any("Say where the source tokenizer is" in text for text in deeply(run, data).not_checked)
