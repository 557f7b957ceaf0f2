"""The one place where a record becomes a prompt, whichever layout it came in."""

import json
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from enginecompare.base.chats import Chat, Message, ToolCall, ToolFunction
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, expecting_layout
from enginecompare.prompts.records import (
    CHAT_FIELDS,
    QUESTION_FIELDS,
    TextRecord,
    field_key,
    holds_records,
    read_records,
    split_text,
)
from enginecompare.protocol.tasks import Split

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "function_call")},
}
_ROLE_FIELDS, _CONTENT_FIELDS = ("role", "from", "speaker"), ("content", "value", "parts", "text")
_SENT_FIELDS = ("name", "tool_call_id", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text")


def decoded(value: Any) -> Any:
    """A list or an object that a spreadsheet's cell, or a data set, holds as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def role_of(entry: Any) -> str | None:
    named = next((entry[name] for name in _ROLE_FIELDS if name in entry), None) if isinstance(entry, dict) else None
    return _ROLES.get(str(named).lower())


def function_of(call: Any) -> ToolFunction:
    call = call.get("function") or call
    arguments: Any = next((call[name] for name in ("arguments", "input", "args", "parameters") if call.get(name)), {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolFunction(name=call["name"], arguments=text)


def _call(entry: Any, place: int) -> ToolCall:
    own_id = entry.get("call_id") or entry.get("id") or f"call{place:05d}"
    return ToolCall(id=own_id, type="function", function=function_of(entry))


def tool_of(tool: Any) -> Json:
    if tool.get("function") or "name" not in tool:
        return dict(tool)
    schema = tool.get("parameters") or tool.get("input_schema") or {"type": "object", "properties": {}}
    described = {"description": tool["description"]} if tool.get("description") else {}
    return {"type": "function", "function": {"name": tool["name"], **described, "parameters": schema}}


def _part(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.get("type", "text") in _TEXT_PARTS:
        return {"type": "text", "text": "" + part["text"]}
    return {name: value for name, value in part.items() if value is not None}  # Parquet gives every part every field


def _messages_in(entry: Any, earlier: list[Message]) -> Iterator[Message]:
    """Anthropic's API keeps calls and their results among the parts, and the Responses API between the messages."""
    kind = entry.get("type") if isinstance(entry, dict) else None
    role = {"function_call": "function_call", "function_call_output": "tool"}.get(str(kind)) or role_of(entry)
    if role is None:
        raise ValueError(f"{str(entry)[:60]!r} has no role such as user, assistant, system or tool")
    content = next((entry[name] for name in (*_CONTENT_FIELDS, "output") if entry.get(name) is not None), None)
    fields = {name: entry[name] for name in _SENT_FIELDS if entry.get(name)}
    calls = list(entry.get("tool_calls") or filter(None, [entry.get("function_call")]))
    if role == "function_call":
        role, calls, content, fields = "assistant", [entry if kind else decoded(content)], None, {}
    if isinstance(content, list):
        parts = list(map(_part, content))
        for result in (part for part in parts if part["type"] == "tool_result"):
            said = result.get("content") or ""
            said = list(map(_part, said)) if isinstance(said, list) else said
            yield Message.model_validate({"role": "tool", "content": said, "tool_call_id": result["tool_use_id"]})
        calls += [part for part in parts if part["type"] == "tool_use"]
        content = [part for part in parts if part["type"] not in ("tool_result", "tool_use")] or None
        if not (content or calls) and parts:
            return
    if role == "tool" and "tool_call_id" not in fields:
        made = [call.id for message in earlier for call in message.tool_calls or ()]
        answered = sum(message.role == "tool" for message in earlier)
        fields["tool_call_id"] = entry.get("call_id") or made[min(answered, len(made) - 1)]
    if calls:
        fields["tool_calls"] = [_call(call, 100 * len(earlier) + place) for place, call in enumerate(calls)]
    if isinstance(content, str):
        content = content.replace("\r\n", "\n")
    yield Message.model_validate({"role": role, "content": content if content or calls else "", **fields})


def messages_of(entries: Any) -> list[Message]:
    """Raises what `expecting_layout` explains."""
    messages: list[Message] = []
    for entry in entries:
        messages += list(_messages_in(entry, messages))
    return messages


_REQUEST_FIELDS = ("body", "request", "request_body", "row")
_SYSTEM_FIELDS = (
    "system",
    "system_prompt",
    "system_message",
    "instructions",
    "system_instruction",
    "systeminstruction",
)
_CONTEXT_FIELDS = ("context", "passage")
_ASKING_FIELDS = ("instruction", "question", "prompt")
_TOOL_FIELDS = ("tools", "functions")
_CHOICE_FIELDS = ("choices", "options")
_ANSWER_FIELDS = (
    "answer", "answers", "answerkey", "answer_key", "correct_answer", "correct answer", "final_answer", "expected",
    "expected_answer", "expected answer", "expected_output", "expected_calls", "ground_truth", "gold", "target",
    "ideal",
)  # fmt: skip
_REPLY_FIELDS = ("response", "output", "completion")
_DOMAIN_FIELDS = ("domain", "category", "subject", "topic", "kind")
_CONVERSATION_IDS = ("conversation_id", "conv_id", "chat_id", "thread_id", "session_id", "dialog_id", "dialogue_id")
_CHOOSE = "Answer with the {} of the right choice."


@dataclass
class Example:
    """A record, as it is understood."""

    chat: Chat
    """What is sent. It ends where the assistant is to speak."""
    later_turns: list[str] = field(default_factory=list)
    """What the user says after each reply."""
    reply: list[Message] = field(default_factory=list)
    """What the assistant said next, where the record has that."""
    answers: list[str | int] = field(default_factory=list)
    """Any of them is right. An integer may be the index of a choice."""
    choices: dict[str, str] = field(default_factory=dict)
    """By label."""
    calls: list[ToolFunction] | None = None
    """The tool calls that are wanted, if the record says."""
    domain: str = ""
    roles: dict[str, str] = field(default_factory=dict)
    """What each field that was used stands for."""
    unused: list[str] = field(default_factory=list)

    @property
    def whole(self) -> Chat:
        return self.chat.followed_by(*self.reply)


class _Fields:
    """A record's fields, and which of them have been put to use."""

    def __init__(self, record: TextRecord) -> None:
        self.values = dict(record.fields)
        self.roles: dict[str, str] = {}
        for name in _REQUEST_FIELDS:
            if isinstance(inner := decoded(self.values.get(name)), dict):
                del self.values[name]
                self.values |= {field_key(key): value for key, value in inner.items()}

    def has(self, name: str) -> bool:
        value = self.values.get(name)
        return name not in self.roles and value is not None and bool(not isinstance(value, str) or value.strip())

    def take(self, names: Sequence[str], role: str) -> Any:
        """The value of the first of these that holds one."""
        if (name := next(filter(self.has, names), None)) is None:
            return None
        self.roles[name] = role
        return self.values[name]

    def text(self, names: Sequence[str], role: str) -> str:
        value = self.take(names, role)
        if isinstance(value := value.get("parts") if isinstance(value, dict) else value, list):
            return messages_of([{"role": "user", "content": value}])[0].text
        return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _as_conversations(records: list[TextRecord]) -> list[TextRecord]:
    """Where each record is a message, those of one conversation become one record. Without ids, all are of one."""
    if not all(role_of(record.fields) and record.fields.keys().isdisjoint(CHAT_FIELDS) for record in records):
        return records
    name = next((name for name in _CONVERSATION_IDS if records and name in records[0].fields), None)
    if name is None and all(role_of(record.fields) == "user" for record in records):
        return records
    if "parent_id" in records[0].fields:
        raise InputError(
            f"{records[0].file} holds trees of messages. Save each path through them as a list of messages."
        )
    groups: dict[str, list[TextRecord]] = {}
    for record in records:
        groups.setdefault(str(record.get(name)) if name else "", []).append(record)
    return [replace(group[0], fields={"messages": [one.fields for one in group]}) for group in groups.values()]


def _listed(value: Any) -> list[Any] | None:
    """The messages or turns that a field holds, if it holds such."""
    entries = decoded(value)
    if isinstance(entries, list) and len(entries) == 1 and isinstance(entries[0], list):
        entries = entries[0]
    is_text = isinstance(value, str) and not (isinstance(entries, list) and entries and role_of(entries[0]))
    return entries if isinstance(entries, list) and not is_text else None


def _main_field(record: TextRecord, fields: _Fields, named: str | None) -> str:
    if named and holds_records(record.file):
        if field_key(named) not in fields.values:
            record.get(named)
        return field_key(named)
    if listed := [name for name in CHAT_FIELDS if _listed(fields.values.get(name))]:
        return listed[0]
    known = [name for name in (*QUESTION_FIELDS, *CHAT_FIELDS) if name in fields.values]
    others = [name for name in fields.values if name not in (*_SYSTEM_FIELDS, *_ANSWER_FIELDS, *_REPLY_FIELDS)]
    names = list(filter(fields.has, known)) or known[:1] or others
    if "input" in names and any(name in names for name in _ASKING_FIELDS):
        names.remove("input")
    if not names:
        raise InputError(f"{record.place}: this record holds no prompt. Give it a text, or remove it.")
    if len(names) > 1:
        raise InputError(
            f"{record.place}: which field holds the text? Name one of {', '.join(names)} with `field`. To join several,"
            " give the selection a `wrapper`."
        )
    return names[0]


def _choices(fields: _Fields) -> dict[str, str]:
    letters = [letter for letter in string.ascii_lowercase[:10] if fields.has(letter)]
    if letters[:2] == ["a", "b"]:
        return {letter.upper(): fields.text([letter], "a choice") for letter in letters}
    for name in _CHOICE_FIELDS:
        given = decoded(fields.values.get(name))
        if isinstance(given, dict) and {"text", "label"} <= given.keys():
            given = dict(zip(given["label"], given["text"], strict=True))
        # A logged reply has `choices` too, which are objects.
        elif isinstance(given, list) and not any(isinstance(choice, dict) for choice in given):
            given = dict(zip(string.ascii_uppercase, given, strict=False))
        if isinstance(given, dict) and given:
            fields.take([name], "the choices")
            return {str(label): str(text).strip() for label, text in given.items()}
    return {}


def _question(fields: _Fields, name: str, choices: dict[str, str]) -> str:
    """With all that belongs to it."""
    if not isinstance(value := fields.values[name], str | None):
        raise ValueError(f"the field {name!r} should hold text or messages, not {value!r:.60}")
    if not (asked := fields.text([name], "the question")):
        return ""
    context = fields.text(_CONTEXT_FIELDS, "put before the question")
    more = fields.text(["input"], "put after the question") if name in _ASKING_FIELDS else ""
    listed = "\n".join(f"{label}. {text}" for label, text in choices.items())
    wish = _CHOOSE.format("letter" if "".join(choices).isalpha() else "number") if choices else ""
    return "\n\n".join(filter(None, [context, asked, more, listed, wish]))


def _answers(value: Any) -> list[str | int]:
    """TriviaQA and SQuAD wrap theirs in an object. Any other object would be graded by a part of it."""
    if isinstance(value, dict):
        names = [name for name in value if not name.startswith("answer_")]
        if isinstance(value.get("aliases"), list):
            value = list(filter(None, [value.get("value"), *value["aliases"]]))
        elif names in (["text"], ["value"]):
            value = value[names[0]]
    values = value if isinstance(value, list) else [] if value is None else [value]
    if any(isinstance(one, dict | list) for one in values):
        raise ValueError(f"an answer is a text, a number or a list of such, not {value!r:.60}; see --check none")
    return [one if type(one) is int else str(one).strip() for one in values]


def _wanted_calls(value: Any) -> list[ToolFunction] | None:
    value = decoded(value)
    if isinstance(value, str):
        return [] if value.strip().lower() in ("none", "null", "no call") else None
    return list(map(function_of, value if isinstance(value, list) else [value])) if value is not None else None


def example_of(
    record: TextRecord, named: str | None = None, answer_field: str | None = None, *, is_graded: bool = True
) -> Example | None:
    """None if the record is blank. `named` is the field that holds the question or the messages."""
    fields = _Fields(record)
    name = _main_field(record, fields, named)
    if answer_field:
        record.get(answer_field)
    with expecting_layout(record.place, "a prompt"):
        later_turns, choices = [], {}
        if (entries := _listed(fields.values[name])) is None:
            choices = _choices(fields)
            messages = (
                [Message(role="user", content=question)] if (question := _question(fields, name, choices)) else []
            )
        elif all(isinstance(entry, str) for entry in entries):
            messages, later_turns = [Message(role="user", content=first) for first in entries[:1]], entries[1:]
            fields.take([name], "the user's turns")
        else:
            messages = messages_of(entries)
            fields.take([name], "the messages")
        if not messages:
            return None
        if system := fields.text(_SYSTEM_FIELDS, "the system prompt"):
            if messages[0].role != "system":
                messages.insert(0, Message(role="system", content=system))
            elif messages[0].text.strip() != system:
                raise ValueError("it has a system prompt in a field, and another among its messages")
        end = max((place + 1 for place, message in enumerate(messages) if message.role in ("user", "tool")), default=0)
        if not end:
            raise ValueError("none of its messages is the user's")
        example = Example(_chat(messages[:end], fields), later_turns, messages[end:], choices=choices)
        said = next((fields.values[name] for name in _REPLY_FIELDS if fields.has(name)), None)
        if not example.reply and isinstance(said, str) and answer_field is None:
            example.reply = [
                Message(role="assistant", content=fields.text(_REPLY_FIELDS, "a reply, which is not sent"))
            ]
        if is_graded:
            _add_what_is_right(example, fields, [field_key(answer_field)] if answer_field else _ANSWER_FIELDS)
    example.domain = next((fields.text([one], "the domain") for one in _DOMAIN_FIELDS if fields.has(one)), "")
    example.roles, example.unused = fields.roles, list(filter(fields.has, fields.values))
    return example


def _chat(messages: list[Message], fields: _Fields) -> Chat:
    more: Json = {}
    if tools := decoded(fields.take(_TOOL_FIELDS, "the tools")):
        more["tools"] = list(map(tool_of, tools if isinstance(tools, list) else [tools]))
    for name in ("tool_choice", "response_format"):
        if value := decoded(fields.take([name], "sent as it is")):
            more[name] = value
    return Chat(messages=messages, **more)


def _add_what_is_right(example: Example, fields: _Fields, answer_fields: Sequence[str]) -> None:
    answer = fields.take(answer_fields, "the answer")
    if example.chat.tools:
        example.calls = _wanted_calls(answer)
        if answer is None and example.reply:
            example.calls = [call.function for call in example.reply[0].tool_calls or ()]
    if example.calls is None:
        example.answers = _answers(answer)


def prompt_records(name: str, data: bytes, named: str | None, split: Split | None) -> list[TextRecord]:
    """A file's records, each of which is one prompt."""
    records = read_records(name, data, named)
    return split_text(records[0], split) if split and not holds_records(name) else _as_conversations(records)
