"""Prompt and text files as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginecompare.base.errors import InputError
from enginecompare.prompts.records import read_records

TEXTS = ["Name a tree", 'Say "é", twice', "Two\nlines"]


def texts_in(name, content, field=None):
    return [
        record.text(field)
        for record in read_records(name, content if isinstance(content, bytes) else content.encode(), field)
    ]


def table(header=("id", "prompt"), texts=TEXTS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *enumerate(texts)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", table()),
        ("p.CSV", table().encode("utf-8-sig")),
        ("p.csv", table(delimiter="\t").encode("utf-16")),
        ("p.csv", "sep=;\r\n" + table(delimiter=";")),
        ("p.csv", "My prompts,\n,\n" + table((" ID", "Prompt ")) + ",\n\n"),
        ("p.jsonl", "\r\n\r\n".join(json.dumps({"Text": text}) for text in TEXTS)),
        ("p.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS)),
        ("p.json", json.dumps(TEXTS, indent=2)),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, content):
    assert texts_in(name, content) == TEXTS


def test_a_single_column_may_hold_commas():
    assert texts_in("p.csv", 'prompt\nOne, two\n"Three, four"\n') == ["One, two", "Three, four"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id,prompt\n1,fine\n2,One, two\n", "p.csv, line 3: 3 cells under 2 columns"),
        ("p.csv", 'id,prompt\n1,"open\n2,more\n', "p.csv, line 2: a quote is not closed"),
        ("p.csv", "Name a tree\nName a fish\n", "p.csv has no header line"),
        ("p.csv", "prompt\nfine\ncaf\xe9\n".encode("latin-1"), "p.csv, line 3: this is not UTF-8"),
        ("p.jsonl", '{"text": "a"}\n{"text": "b",}\n', "p.jsonl, line 2: not valid JSON"),
        ("p.jsonl", '{"text": "a", "prompt": "b"}', "p.jsonl, line 1: which field holds the text?"),
        ("p.jsonl", '{"text": "a"}\n{}', "p.jsonl, line 2: this record is empty"),
        ("p.json", "[" * 100_000, "nested more than 64 levels"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(name, content, message):
    with pytest.raises(InputError) as raised:
        texts_in(name, content)
    assert message in str(raised.value)


@given(
    st.lists(st.text('ab ,;"|\t\né', min_size=1).map(lambda text: f"x{text}x"), min_size=1), st.sampled_from(",;\t|")
)
def test_any_texts_come_back_from_any_separator(texts, separator):
    assert texts_in("p.csv", table(texts=texts, delimiter=separator)) == texts
