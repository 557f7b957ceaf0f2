"""The guides' commands, as they are written, on real engines. Only addresses and amounts are changed."""

import re
import shutil
from contextlib import ExitStack

import pytest
import tomlkit
from docs_support import fenced_commands
from real_support import ec_among, ggufs_and_text, llama_server
from support import QUICKSTART_RUN, ROOT, as_program, needs_program, read

pytestmark = needs_program("llama-quantize", "conda-forge's llama.cpp")

LESS = {"windows": 4, "lengths": [128], "prompts": 8, "max_tokens": 8, "levels": [1]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with ggufs_and_text(tmp_path_factory.mktemp("guides"), "wiki.test.raw") as folder:
        yield folder


@pytest.fixture
def ec(tmp_path, files):
    with ec_among(files, tmp_path) as runner:
        del runner.env["EC_RUN"], runner.env["EC_PORT"]
        yield runner


@pytest.fixture(scope="module")
def urls(files):
    with ExitStack() as stack:
        yield {
            f"http://127.0.0.1:{port}": stack.enter_context(llama_server(files / "quants/Q8_0.gguf"))
            for port in (8000, 9000)
        }


def cut_down(protocol):
    text = protocol.read_text().replace("length = 256", "length = 128")
    for key, value in LESS.items():
        text = re.sub(rf"^{key} = .*", f"{key} = {value}", text, flags=re.MULTILINE)
    document = tomlkit.parse(re.sub(r"^scored_rows = .*", "scored_rows = 32", text, flags=re.MULTILINE))
    if grid := document.get("block_t"):
        grid["rounds"] = {**grid.get("rounds", {}), "cap": 4, "most_passes": 1}
    protocol.write_text(tomlkit.dumps(document))


def follow(ec, guide, replacements=None):
    """What each command gave. With so little measured, a gate may be inconclusive."""
    results = []
    for words in fenced_commands(ROOT / "docs" / f"{guide}.md"):
        for old, new in (replacements or {}).items():
            words = [word.replace(old, new) for word in words]
        results.append(ec(*words, status=None if words[0] == "gate" else 0))
        assert results[-1].status in (0, 4)
        if words[0] == "init":
            cut_down(ec.folder / words[1] / "protocol.toml")
    return results


def marks(ec, run):
    return {(one["candidate"], one["measure"]): one["mark"] for one in read(ec.folder / run / "answer.json")["marks"]}


def test_choose_a_quantisation(ec):
    results = follow(ec, "choose-a-quantisation")
    assert read(ec.folder / "results/quants/answer.json")["favoured"] == ["Q5_0"]
    assert "Take Q4_0" in results[1].said and "Mean KL from F16" in results[-1].said


def test_check_a_setting(ec, urls):
    follow(ec, "check-a-setting", urls)
    assert marks(ec, "results/kv")["q4", "pa.kl"] == "worse"
    lossless = marks(ec, "results/drafting")
    assert ("drafts", "gen.regret-load") in lossless and "worse" not in lossless.values()


def test_compare_two_endpoints(ec, urls):
    follow(ec, "compare-endpoints", urls)
    assert ("theirs", "t.decode") in marks(ec, "results/speed")
    assert marks(ec, "results/same")["theirs", "gen.regret"] in ("within margin", "undecided")


def test_gate_an_upgrade(ec):
    server = as_program(ec.folder, "scripted_server.py")
    results = follow(ec, "gate-an-upgrade", {f"/opt/{build}/serve": str(server) for build in ("old", "new")})
    assert len(results) == 5 and "testsuite" in (ec.folder / "gate.xml").read_text()


def test_review_a_run(ec):
    shutil.copytree(QUICKSTART_RUN, ec.folder / QUICKSTART_RUN.relative_to(ROOT))
    verified, planned = follow(ec, "review-a-run")
    assert verified.out.splitlines()[-1].startswith("OK") and "ec block-t" in planned.out
