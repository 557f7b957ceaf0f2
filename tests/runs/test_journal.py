import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import write_json
from enginecompare.base.stored import Stored
from enginecompare.runs.artifacts import Appendable, append_item, journal_of, with_journal


class Word(Stored):
    text: str


class Words(Appendable):
    format_name = "words"
    item_kind = Word

    words: list[Word]

    def take_in(self, items):
        self.words += items


def saved(path, texts):
    write_json(path, Words(words=[Word(text="first")]))
    for text in texts:
        append_item(path, Word(text=text))
    return path


def texts_in(path):
    return [word.text for word in with_journal(Words.read(path), path).words]


@given(st.lists(st.text(), min_size=1, max_size=3), st.data())
def test_a_crash_at_any_byte_costs_only_the_item_being_written(tmp_path_factory, texts, data):
    path = saved(tmp_path_factory.mktemp("journal") / "words.json", texts)
    assert texts_in(path) == ["first", *texts]
    journal = journal_of(path).read_bytes()
    cut = data.draw(st.integers(journal.rindex(b"\n", 0, -1) + 1, len(journal) - 1))
    journal_of(path).write_bytes(journal[:cut])
    assert texts_in(path) == ["first", *texts[:-1]]


def test_saving_an_item_leaves_what_was_saved_before(tmp_path):
    path = saved(tmp_path / "words.json", ["a"] * 5)
    record, journal = path.stat(), journal_of(path).read_bytes()
    append_item(path, Word(text="b"))
    assert path.stat() == record and journal_of(path).read_bytes() == journal + b'{"text": "b"}\n'


def test_items_are_not_doubled_by_a_crash_between_the_records_write_and_the_journals_removal(tmp_path):
    path = saved(tmp_path / "words.json", ["a"])
    write_json(path, with_journal(Words.read(path), path))
    assert journal_of(path).exists() and texts_in(path) == ["first", "a"]


def test_a_damaged_line_is_named_and_not_skipped(tmp_path):
    path = saved(tmp_path / "words.json", ["a", "b"])
    journal_of(path).write_bytes(journal_of(path).read_bytes().replace(b'"a"}', b'"a'))
    with pytest.raises(InputError, match=r"words\.json\.journal"):
        texts_in(path)
