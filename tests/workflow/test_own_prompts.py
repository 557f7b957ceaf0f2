"""A user's own conversations and answers, from `ec init` to the server and back."""

import csv
import io
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from scripted_server import ScriptedServer, steady
from support import SHARED, edit, needs_shared, read, write_toy_tokenizer
from tokenizers import Tokenizer

NONCE = re.compile(r"^\d{12}\.\n")
QUESTIONS = [(f"What is {n} and {n}, in numbers?", str(2 * n)) for n in range(490, 510)]
QUESTIONS += [(f'Which word is "{word}"; say, the\nsame?', word) for word in ["Zürich", "ash", "elm", "fir", "yew"] * 2]


def say(call, text, reason="stop"):
    for piece in re.findall(r"\s*\S+|\s+", text):
        call.delta(content=piece)
    call.finish_reply(reason, prompt_tokens=9, completion_tokens=len(text.split()) + 1)


def answering(wrong=(), spell="Well, that is {}."):
    def script(call):
        asked = call.body["messages"][-1]["content"]
        number = next((n for n, (question, _) in enumerate(QUESTIONS) if question == asked), None)
        say(call, "Hello." if number is None else spell.format("1" if number in wrong else QUESTIONS[number][1]))

    return script


@contextmanager
def study(ec, *flags, **scripts):
    """Gives the servers by arm, and what `ec init` said."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(ScriptedServer(script)) for name, script in scripts.items()}
        arms = [word for name, server in servers.items() for word in ("--arm", f"{name}={server.url}")]
        yield servers, ec("init", "study", *arms, *flags).out


def table(ec, name):
    found = next(one for one in read(ec.run / "tables/tables.json")["tables"] if one["id"] == name)
    return [[cell["text"] for cell in row] for row in found["rows"]]


def sent(server):
    """Each request's messages, less the probe's and without the nonce."""
    chats = [
        json.loads(json.dumps(call.body["messages"])) for call in server.calls if "odd names" not in str(call.body)
    ]
    for first, *_ in chats:
        holder, key = (first["content"][0], "text") if isinstance(first["content"], list) else (first, "content")
        holder[key], found = NONCE.subn("", holder[key])
        assert found == 1
    return chats


def user(text):
    return {"role": "user", "content": text}


ASKED = [
    "Why do kettles whistle?",
    "Plan a picnic for six people.",
    "Name three uses of chalk.",
    "How does a zip fastener work?",
]
BRIEFLY, STEAM = {"role": "system", "content": "Answer briefly."}, {"role": "assistant", "content": "Steam."}
MEANT = {
    "bare-arrays.jsonl": [[BRIEFLY, user(text)] for text in ASKED],
    "system-user.jsonl": [[BRIEFLY, user(text)] for text in ASKED],
    "system-field.jsonl": [[{"role": "system", "content": "Answer in French."}, user(text)] for text in ASKED],
    "multi-turn.jsonl": [
        [user("Hello."), {"role": "assistant", "content": "Hello to you."}, user(text)] for text in ASKED
    ],
    "text-parts.jsonl": [[user([{"type": "text", "text": text}])] for text in ASKED],
    "one-conversation.json": [[BRIEFLY, user(ASKED[0]), STEAM, user(ASKED[1])]],
    "mt-bench.jsonl": [
        chat for text in ASKED for chat in ([user(text)], [user(text), STEAM, user("Now say it in rhyme.")])
    ],
    **{name: [[user(text)] for text in ASKED] for name in ("one-per-line.txt", "sharegpt.json", "wrapped.json")},
}


@needs_shared
@pytest.mark.parametrize("name", MEANT)
@pytest.mark.thorough
def test_each_sample_arrives_as_its_author_meant_it(ec, name):
    flags = "--prompts", SHARED / "samples/prompts" / name, "--blocks", "l"
    with study(ec, *flags, a=lambda call: say(call, "Steam.")) as (servers, said):
        ec("run", "--protocol", "study")
    assert sent(servers["a"]) == MEANT[name]
    assert f"Read {1 if name == 'one-conversation.json' else 4} prompt" in said and "kettles" in said
    assert ("last reply is not sent" in said) == (name == "sharegpt.json")
    assert ("Is that right? If not, give --split" in said) == (name == "one-per-line.txt")
    assert ("Not used: question_id." in said) == (name == "mt-bench.jsonl")


@needs_shared
@pytest.mark.parametrize("check", ["auto", "math"])
@pytest.mark.thorough
def test_a_right_answer_may_be_a_worked_solution(ec, check):
    path = SHARED / "samples/prompts/gsm8k.jsonl"
    right = dict(zip((json.loads(line)["question"] for line in path.open()), (28, 24, 1500, 6), strict=True))

    def script(call):
        say(call, f"So \\boxed{{{right.get(NONCE.sub('', call.message))}}}")

    with study(ec, "--prompts", path, a=script):
        edit(ec.folder / "study/protocol.toml", '"auto"', f'"{check}"')
        ec("run", "--protocol", "study")
    assert table(ec, "headline")[0][-1] == "4 of 4"


def write_questions(ec, name="qa.csv"):
    text = io.StringIO()
    csv.writer(text).writerows([("question", "answer"), *QUESTIONS])
    (ec.folder / name).write_text(text.getvalue())
    return "--prompts", name


def as_a_german_spreadsheet_saves_it():
    text = io.StringIO()
    rows = [(n, question, f" {answer} ", "") for n, (question, answer) in enumerate(QUESTIONS)]
    csv.writer(text, delimiter=";").writerows(
        [("My questions", "", "", ""), (), ("Nr", " Question", "ANSWER ", ""), *rows, ("",) * 4]
    )
    return "qa.csv", text.getvalue().encode("utf-8-sig")


def as_powershell_saves_it():
    lines = (json.dumps({"Question": q, "Answer": int(a) if a.isdigit() else a}) for q, a in QUESTIONS)
    return "qa.jsonl", "\r\n\r\n".join(lines).encode("utf-16")


def with_thousands_apart():
    text = io.StringIO()
    rows = [(question, f"{int(answer):,.2f}" if answer.isdigit() else answer) for question, answer in QUESTIONS]
    csv.writer(text, delimiter="\t").writerows([("Prompt", "Expected answer"), *rows])
    return "qa.tsv", text.getvalue().encode("utf-16")


@pytest.mark.parametrize(
    "saved", [None, as_a_german_spreadsheet_saves_it, as_powershell_saves_it, with_thousands_apart]
)
@pytest.mark.thorough
def test_equal_scores_do_not_hide_answers_that_changed_both_ways(ec, saved):
    name, data = saved() if saved else (write_questions(ec)[1], None)
    if data:
        (ec.folder / name).write_bytes(data)
    wordy = answering({3, 4, 5, 6}, "Well, well, well, well, that is {}.")
    with study(ec, "--prompts", name, a=answering({0, 1, 2, 3}), b=wordy) as (servers, said):
        out = ec("run", "--protocol", "study", "--all").out
    assert "Read 30 prompts" in said and "20 by the final number, 10 by the answer's text" in said and "-> 980" in said
    assert [row[-1] for row in table(ec, "headline")] == ["26 of 30"] * 2
    between, repeat = table(ec, "l-changes")
    assert between[:5] == ["a", "b", "30", "3", "3"] and repeat[:5] == ["a", "its own repeat", "30", "0", "0"]
    assert between[5] == "2.00x [2.00x, 2.00x]" and "Right to wrong" in out
    asked = [call.body for call in servers["b"].calls[-30:]]
    assert [(one["messages"], one["temperature"]) for one in asked] == [([user(q)], 0) for q, _ in QUESTIONS]


@pytest.mark.thorough
def test_graded_answers_are_what_the_gate_goes_by(ec):
    with study(ec, *write_questions(ec), a=answering(), same=answering(), worse=answering(range(15))):
        ec("run", "--protocol", "study")
    checks = ec("gate", "--json", status=1).json["checks"]
    assert {(one["candidate"], one["measure"], one["status"]) for one in checks} == {
        ("same", "l.passed", "pass"),
        ("worse", "l.passed", "regression"),
        *((arm, "l.errors", "pass") for arm in ("same", "worse")),
    }
    [length] = ec("gate", "--candidate", "same", "--measures", "l.length", "--json").json["checks"]
    assert length["difference"].startswith("1.00x")
    assert "120 replies judged again" in ec("verify", "--deep", "--strict").out


@pytest.mark.thorough
def test_a_broken_evaluation_does_not_pass(ec):
    with study(ec, *write_questions(ec), a=answering(), b=answering()):
        edit(ec.folder / "study/protocol.toml", '"auto"', '"math"')
        out = ec("run", "--protocol", "study").said
    assert "no decision on passed tasks, since no reply passed, or no answer could be found" in out
    assert "Block L, a: no answer could be found in 60 of 60" in out and "also has a finding on b." in out
    ec("gate", status=4)


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.thorough
def test_white_space_to_the_cap_is_a_loop_and_a_tool_call_is_output(ec, has_tokenizer):
    def calls(call):
        call.delta(tool_calls=[{"index": 0, "id": "c", "function": {"name": "clock", "arguments": "{}"}}])
        call.finish_reply("tool_calls")

    write_toy_tokenizer(ec.folder / "model")
    flags = "--blocks", "l", "--take", 2, *["--model", "model"] * has_tokenizer
    with study(ec, *flags, blank=lambda call: say(call, "So" + " \n\t\n\n" * 30, "length"), calls=calls):
        outcomes = ec("run", "--protocol", "study", "--json").json["outcomes"]
    assert {name: count for name, count in outcomes.items() if count} == {"looped": 2, "finished": 2}


@pytest.mark.thorough
def test_a_server_that_frames_questions_in_its_own_way_gets_a_caveat(ec):
    write_toy_tokenizer(ec.folder / "model")
    tokenizer = Tokenizer.from_file(str(ec.folder / "model/tokenizer.json"))

    def framing(template):
        def script(call):
            call.delta(content="Seven.")
            count = len(tokenizer.encode(template.format(call.message)).ids)
            call.finish_reply("stop", prompt_tokens=count, completion_tokens=2)

        return script

    scripts = {"right": framing("<u>{}<a>"), "other": framing("You are a helpful assistant.<u>{}<a>")}
    with study(ec, *write_questions(ec), "--model", "model", "--blocks", "l", **scripts):
        out = ec("run", "--protocol", "study").said
    assert "Block L, other: the server read 30 of 30 prompts otherwise" in out
    assert "Block L, right: the server read" not in out


def calling(is_stream_broken):
    def script(call):
        city = call.message.split()[-1]
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        if "Weather" not in call.message:
            say(call, "Hello.")
        elif not call.body["stream"]:
            call.answer(200, {"choices": [{"message": {"tool_calls": [{"id": "c", "function": function}]}}]})
        else:
            call.delta(tool_calls=[{"index": 0, "id": "c", "function": {"name": "weather"}}])
            for piece in function["arguments"][: -1 if is_stream_broken else None]:
                call.delta(tool_calls=[{"index": 0, "function": {"arguments": piece}}])
            call.finish_reply("tool_calls")

    return script


@pytest.mark.thorough
def test_arguments_that_break_only_in_a_stream_are_caught_and_named(ec):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"required": ["city"]}}}]
    records = [
        {"prompt": f"Weather in T{n}", "answer": {"name": "weather", "arguments": {"city": f"T{n}"}}} for n in range(16)
    ]
    records += [{"prompt": "Hi", "answer": []}] * 4
    (ec.folder / "calls.json").write_text(json.dumps([record | {"tools": tools} for record in records]))
    with study(ec, "--prompts", "calls.json", sound=calling(False), broken=calling(True)) as (servers, _):
        out = ec("run", "--protocol", "study").said
    assert servers["sound"].calls[-1].body["tools"] == tools
    assert table(ec, "l-calls")[::2] == [
        ["sound", "answers", "20", *"000000"],
        ["broken", "answers", *"4000", "16", *"00"],
    ]
    assert "broken: 16 tool calls came wrong in the stream, and right when asked for without streaming" in out
    ec("gate", status=1)


@pytest.mark.thorough
def test_recall_is_planted_at_its_depths_and_plotted(ec):
    def reader(reach):
        def script(call):
            thing = re.search(r"What is the code of the (.*)\?", call.message)
            fact = thing and re.search(rf"The code of the {thing[1]} is (\d+)\.", call.message[-reach:])
            say(call, fact[1] if fact else "I do not know.")

        return script

    write_toy_tokenizer(ec.folder / "model")
    with study(ec, "--model", "model", "--recall", "3k", whole=reader(10**6), short=reader(1500)) as (servers, _):
        ec("run", "--protocol", "study")
    assert [row[2:] for row in table(ec, "l-recall")] == [["4 of 4"] * 5, ["0 of 4"] * 3 + ["4 of 4"] * 2]
    assert {entry["prompt_tokens"] for entry in read(ec.run / "prompts/l-index.json")["prompts"]} == {3072}
    asked = [call.message for call in servers["short"].calls[-20:]]
    assert len(set(asked)) == 20 and {text.count("The code of the") for text in asked} == {4}
    assert "short" in (ec.run / "site/plots/l-recall-recall-3072.svg").read_text()


@pytest.mark.parametrize("nonce", ["start", "last-message"])
@pytest.mark.thorough
def test_block_t_sends_conversations_at_their_own_length_with_the_nonce_where_it_says(ec, nonce):
    records = [{"system": "Answer briefly.", "prompt": text} for text in ASKED]
    (ec.folder / "p.json").write_text(json.dumps(records))
    write_toy_tokenizer(ec.folder / "model")
    (ec.folder / "model/chat_template.jinja").write_text("{% for m in messages %}<u>{{ m.content }}{% endfor %}<a>")
    with study(ec, "--prompts", "p.json", "--model", "model", "--nonce", nonce, a=steady()) as (servers, said):
        ec("run", "--protocol", "study")
    assert "at their own length" in said and ("--nonce last-message" in said) == (nonce == "start")
    chats = [call.body["messages"] for call in servers["a"].calls if len(call.body["messages"]) == 2]
    place = int(nonce != "start")
    assert all(NONCE.match(chat[place]["content"]) and not NONCE.match(chat[1 - place]["content"]) for chat in chats)
    assert {NONCE.sub("", chat[1]["content"]) for chat in chats} == set(ASKED)
    cacheable = read(ec.run / "t/a-block-t.json")["cacheable_tokens"]
    assert cacheable == 15 if nonce == "start" else cacheable > 25
    assert "prompts as written" in (ec.run / "SUMMARY.md").read_text()


def test_what_is_left_out_is_said_and_lengths_still_fill(ec):
    (ec.folder / "p.jsonl").write_text(
        "".join(f'{{"prompt": "Say {n}", "rating": 1}}\n' for n in range(30)) + '{"prompt": ""}'
    )
    with study(ec, "--prompts", "p.jsonl", "--blocks", "t,l", "--lengths", "512", a=steady()) as (_, said):
        ec("fetch", "--protocol", "study")
        ec("build-prompts")
    for words in ("Not used: rating.", "Left out: 1 record", "Block L sends 24 of the 30", "after filler up to 512"):
        assert words in said
    assert {entry["input_length"] for entry in read(ec.run / "prompts/t-index.json")["cells"]} == {512}


@pytest.mark.thorough
def test_a_person_at_a_terminal_is_asked_how_to_read_a_text_file(ec):
    (ec.folder / "p.txt").write_text("One\nTwo\n\nThree\n")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "enginecompare", "init", "study", "--prompts", "p.txt", "--arm", "127.0.0.1:9"]
    os.write(ours, b"lines\n")
    done = subprocess.run(command, cwd=ec.folder, env=ec.env, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    assert b"as 3 prompts, one a line, as 2 paragraphs, or as one whole" in os.read(ours, 4096)
    assert b"Read 3 prompts" in done.stdout
