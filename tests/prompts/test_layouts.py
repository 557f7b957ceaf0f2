"""Prompts in the layouts that people have them in."""

import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginecompare.base.errors import InputError
from enginecompare.prompts.examples import example_of, prompt_records
from enginecompare.prompts.grading import checker_for


def examples(content, name="p.jsonl", **options):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return [example_of(record, **options) for record in prompt_records(name, data, options.get("named"), None)]


def user(text):
    return {"role": "user", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
AFTER_A_CALL = [
    user("Warm?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "24", "tool_call_id": "c1"},
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.mark.parametrize(
    "record, messages",
    [
        ({"instruction": "Translate.", "input": "Hund", "output": "dog"}, [user("Translate.\n\nHund")]),
        ({"instruction": "Greet.", "input": "", "output": "Hi"}, [user("Greet.")]),
        ({"instruction": "Who?", "context": "Ann came.", "response": "Ann"}, [user("Ann came.\n\nWho?")]),
        ({"System_Prompt": "Be brief.", "Question": "Why?", "response": "So."}, [SYSTEM, user("Why?")]),
        ({"conversation": [user("Why?"), {"role": "assistant", "content": "So."}], "model": "m"}, [user("Why?")]),
        ({"prompt": [SYSTEM, user("Why?")], "completion": [{"role": "assistant"}]}, [SYSTEM, user("Why?")]),
        ({"prompt": "Why?", "messages": [SYSTEM, user("Why?")]}, [SYSTEM, user("Why?")]),
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [user("Why?")]}}, [user("Why?")]),
        ({"request": json.dumps({"messages": [user("Why?")]}), "response": {"choices": []}}, [user("Why?")]),
        ({"instructions": "Be brief.", "input": "Why?"}, [SYSTEM, user("Why?")]),
        ({"system": [{"type": "text", "text": "Be brief."}], "messages": [user("Why?")]}, [SYSTEM, user("Why?")]),
        ({"contents": [{"role": "user", "parts": [{"text": "Why?"}]}]}, [user([{"type": "text", "text": "Why?"}])]),
        ({"question": [[user("Why?")]]}, [user("Why?")]),
        ({"messages": [user([IMAGE])]}, [user([IMAGE])]),
        ({"prompt": "[1, 2] is a list. Sort it."}, [user("[1, 2] is a list. Sort it.")]),
        ({"prompt": '["a", "b"]'}, [user('["a", "b"]')]),
        ({"rows": [{"row_idx": 0, "row": {"question": "Why?"}}], "features": []}, [user("Why?")]),
        ({"system": "Be brief.", "questions": ["Why?"]}, [SYSTEM, user("Why?")]),
    ],
)
def test_a_layout_gives_its_messages(record, messages):
    [example] = examples(record)
    assert example.chat.as_json() == {"messages": messages}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": AFTER_A_CALL, "tools": [TOOL]},
        {"messages": json.dumps(AFTER_A_CALL), "functions": json.dumps([TOOL["function"]])},
        {
            "messages": [
                user("Warm?"),
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Lima"}}],
                },
                user([{"type": "tool_result", "tool_use_id": "c1", "content": "24"}]),
            ],
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
        },
        {
            "input": [
                user("Warm?"),
                {"type": "function_call", "call_id": "c1", **CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "24"},
            ],
            "tools": [{"type": "function", **TOOL["function"]}],
        },
        {
            "conversations": [
                {"from": "human", "value": "Warm?"},
                {"from": "function_call", "value": '{"id": "c1", "name": "weather", "arguments": {"city": "Lima"}}'},
                {"from": "observation", "value": "24"},
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
    ],
)
def test_tools_and_their_results_in_each_apis_spelling(record):
    [example] = examples(record)
    assert example.chat.as_json() == {"messages": AFTER_A_CALL, "tools": [TOOL]}


@pytest.mark.parametrize(
    "suffix, pack",
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".XZ", lzma.compress),
        (".zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    ],
)
def test_a_compressed_file_reads_like_a_plain_one(suffix, pack):
    for name, data in (("p.json", b'["Why?", "How?"]'), ("p.csv", b"prompt\nWhy?\nHow?\n")):
        assert examples(pack(data), name + suffix) == examples(data, name)
        with pytest.raises(InputError, match="cannot be unpacked"):
            examples(data * 9, name + suffix)


def test_parquet_gives_every_message_every_field_and_they_are_not_sent(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": AFTER_A_CALL}]), tmp_path / "p.parquet")
    [example] = examples((tmp_path / "p.parquet").read_bytes(), "p.parquet")
    assert example.chat.as_json() == {"messages": AFTER_A_CALL}


def test_a_log_with_a_message_a_row_is_grouped_by_conversation():
    log = b"conversation_id,role,content\n1,system,Be brief.\n2,user,How?\n1,user,Why?\n1,assistant,So.\n"
    assert [one.chat.as_json()["messages"] for one in examples(log, "log.csv")] == [
        [SYSTEM, user("Why?")],
        [user("How?")],
    ]


def test_one_record_that_has_a_list_is_no_wrapper():
    [record] = prompt_records("p.json", b'{"theme": "trees", "test_list": ["a", "b"]}', None, None)
    assert record.fields == {"theme": "trees", "test_list": ["a", "b"]}


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), min_size=1, max_size=12)


@given(
    turns=st.lists(st.lists(TEXTS, min_size=3, max_size=3), min_size=1, max_size=3), indent=st.sampled_from([None, 1])
)
def test_conversations_come_back_from_lines_and_from_one_array(turns, indent):
    chats = [[user(a), {"role": "assistant", "content": b}, user(c)] for a, b, c in turns]
    lines = "\n".join(json.dumps(chat, ensure_ascii=False) for chat in chats)
    for text in (lines, json.dumps([{"messages": chat} for chat in chats], indent=indent)):
        assert [one.chat.as_json()["messages"] for one in examples(text.encode())] == chats


@pytest.mark.parametrize(
    "record, kind, wanted",
    [
        ({"question": "?", "answer": "6*8=48\n#### 1,500"}, "number", "1,500"),
        ({"question": "?", "answer": 0}, "number", "0"),
        ({"problem": "?", "answer": "So it is $\\boxed{\\sqrt{2}}$."}, "math", "\\sqrt{2}"),
        ({"question": "?", "answers": {"text": ["Paris", "in Paris"]}}, "contains", "Paris or in Paris"),
        ({"question": "?", "answer": {"text": "Paris", "answer_start": 3}}, "contains", "Paris"),
        ({"question": "?", "answer": {"value": "Oslo", "aliases": ["Kristiania"]}}, "contains", "Oslo or Kristiania"),
        ({"question": "?", "answer": {"value": 0}}, "number", "0"),
        ({"question": "?", "answer": True}, "choice", "true"),
        ({"question": "?", "choices": ["1", "0", "2"], "answer": 1}, "choice", "B"),
        ({"question": "?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}, "choice", "2"),
        ({"question": "?", "A": "ash", "B": "elm", "answer": "Elm"}, "choice", "B"),
        (
            {"query": "?", "tools": [TOOL], "answers": json.dumps([CALL["function"]])},
            "tools",
            'weather({"city": "Lima"})',
        ),
        ({"messages": AFTER_A_CALL[:2], "tools": [TOOL]}, "tools", 'weather({"city": "Lima"})'),
        ({"messages": [user("Hi"), {"role": "assistant", "content": "Hi"}], "tools": [TOOL]}, "tools", "no call"),
        ({"prompt": "Hi", "tools": [TOOL], "expected": []}, "tools", "no call"),
        ({"question": "?", "answer": " "}, "prose", ""),
    ],
)
def test_the_answer_decides_the_checker(record, kind, wanted):
    checker = checker_for(examples(record)[0], "auto", 0, "here")
    assert (checker.kind, checker.in_words()) == (kind, wanted)


@pytest.mark.parametrize(
    "record, complaint",
    [
        ({"text": "a", "question": "b"}, "which field holds the text"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "has no role such as user"),
        ({"messages": [SYSTEM]}, "none of its messages is the user's"),
        ({"system": "Other.", "messages": [SYSTEM, user("a")]}, "another among its messages"),
        ({"easy": ["a"], "hard": ["b"]}, "several lists"),
        ({"question": "?", "choices": ["a", "b"], "answer": "c"}, "neither the label"),
        ({"question": "?", "answer": {"value": 5, "unit": "km"}}, "an answer is a text"),
        ({"question": "?", "answer": {"city": "Lima"}}, "an answer is a text"),
        ({"prompt": "?", "tools": [TOOL], "answer": [{"name": "clock"}]}, "not among its tools"),
        (
            {"prompt": "?", "tools": [{"name": "f", "parameters": {"type": "dict"}}], "answer": {"name": "f"}},
            "JSON Schema",
        ),
    ],
)
def test_what_cannot_be_understood_is_refused_with_its_place(record, complaint):
    with pytest.raises(InputError, match=rf"p\.jsonl.*{complaint}"):
        checker_for(examples(record)[0], "auto", 0, "p.jsonl")
