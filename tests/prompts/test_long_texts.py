"""Only the start of a long text is read and tokenized, and it gives the tokens that the whole would."""

import random
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TOY_PANEL, read, toy_study, toy_text, write_toy_tokenizer

from enginecompare.base.errors import InputError
from enginecompare.prompts import documents, records
from enginecompare.prompts.documents import Document
from enginecompare.prompts.records import Text, text_file
from enginecompare.prompts.tokenizer import ModelTokenizer


@given(st.text("a \r\né→😀", max_size=30), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(4, 9))
def test_a_file_reads_alike_wherever_its_chunks_end(tmp_path_factory, content, encoding, chunk_bytes):
    path = tmp_path_factory.getbasetemp() / "text.txt"
    path.write_bytes(data := content.encode(encoding))
    expected = content.replace("\r\n", "\n")
    expected = expected if b"\r\n" in data else expected.replace("\r", "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK_BYTES", chunk_bytes)
        text = text_file(path, "it")
        assert (text.length, text.is_blank) == (len(expected), not expected.strip())
        assert [text.head(count) for count in (0, 3, 99)] == [expected[:count] for count in (0, 3, 99)]


@given(st.lists(st.text("ab", max_size=4), min_size=1, max_size=4), st.integers(0, 25))
def test_joined_texts_begin_as_joined_strings_do(parts, count):
    joined = Text.joined(list(map(Text.of, parts)), "--")
    assert (joined.head(count), joined.length) == ("--".join(parts)[:count], len("--".join(parts)))


def test_a_fault_far_into_a_file_is_found_with_its_line(tmp_path):
    (tmp_path / "long.txt").write_bytes(b"line\n" * 500_000 + b"caf\xe9\n")
    with pytest.raises(InputError, match="line 500001: this is not UTF-8"):
        text_file(tmp_path / "long.txt", "it")


def test_an_opening_has_the_tokens_of_the_whole_text_wherever_it_was_cut(tmp_path, monkeypatch):
    write_toy_tokenizer(tmp_path / "tokenizer")
    tokenizer, generator = ModelTokenizer("toy", tmp_path / "tokenizer"), random.Random(1)
    for _ in range(200):
        content = toy_text(generator.random(), 300).replace(" ", generator.choice([" ", "", "   "]))
        monkeypatch.setattr(documents, "_CHARACTERS_AT_ONCE", generator.randint(16, 64))
        document, whole = Document("d", "prose", Text.of(content), {}, tokenizer), tokenizer.encode(content)
        for count in sorted(generator.sample(range(1, 600), 5)):
            opening = document.opening(count)
            assert (opening.ids.tolist(), opening.ends.tolist()) == (
                whole.ids[:count].tolist(),
                whole.ends[:count].tolist(),
            )


@pytest.mark.thorough
def test_windows_of_a_large_file_need_little_memory(ec):
    def little_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)

    protocol = toy_study(ec, TOY_PANEL, "windows = 8", documents=1)
    ec("fetch", "--protocol", protocol)
    ec("build-prompts")
    hashes = [window["tokens_sha256"] for window in read(ec.run / "prompts/pa.meta.json")["windows"]]
    (protocol.parent / "texts/doc0.txt").write_text(toy_text(1) * 4000)
    ec("fetch")
    ec("build-prompts", preexec_fn=little_memory, env={"OPENBLAS_NUM_THREADS": "1"})
    assert [window["tokens_sha256"] for window in read(ec.run / "prompts/pa.meta.json")["windows"]] == hashes
