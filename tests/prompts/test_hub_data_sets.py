import gzip

import pytest
from hub_server import COMMIT, hub_with
from support import read

pytestmark = pytest.mark.thorough

FILES = {
    "README.md": b"A data set",
    "main/test-00000-of-00002.jsonl.gz": gzip.compress(b'{"question": "One and one?", "answer": "#### 2"}'),
    "main/test-00001-of-00002.jsonl.gz": gzip.compress(b'{"question": "Two and two?", "answer": "#### 4"}'),
    "main/train-00000-of-00001.jsonl.gz": gzip.compress(b'{"question": "Six and six?", "answer": "#### 12"}'),
}


def test_a_data_set_is_named_asked_about_and_pinned(ec):
    ec.starts_afresh = True  # the Hub's client reads its variables once
    init = "init", "study", "--arm", "127.0.0.1:9", "--prompts"
    with hub_with("some/sums", FILES) as url:
        ec.env |= {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(ec.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        asked = ec(*init, "hf:some/sums", status=2).err
        assert "Which part of some/sums do you mean? It has main/test, main/train." in asked
        assert "Read 2 prompts" in ec(*init, asked.split()[-1]).out
        ec("fetch", "--protocol", "study")
    ec("build-prompts")
    assert COMMIT in (ec.folder / "study/protocol.toml").read_text()
    assert [entry["checker"] for entry in read(ec.run / "prompts/l-index.json")["prompts"]] == ["number"] * 2
