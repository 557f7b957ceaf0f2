"""Messages and tools in the spellings of other APIs and data sets, as those of the chat API."""

import json
from collections.abc import Iterator
from typing import Any

from enginecompare.base.chats import Message, ToolCall, ToolFunction
from enginecompare.base.jsonio import Json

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
