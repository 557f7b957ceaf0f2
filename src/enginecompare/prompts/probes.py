"""Short texts and chats on which tokenizers and templates tend to differ."""

from enginecompare.base.jsonio import Json

AWKWARD_TEXTS = {
    "digits": "In 1987 it cost 3.50, then 12,345,678 or 1e-9; call 0800123456 at 07:45.",
    "spaces": "a  b   c\tone\n\ntwo\n\n\n  three \r\n    four     five\n",
    "English": "She said: \"I'm sure they've GONE, haven't they?\" It's the dogs' well-known ball...",
    "code": 'def fit_size(self, x=0):\n    return {"k": [x**2, -x]} if x != None else getHTTPName(x)  # ok\n',
    "other scripts": "Grüße aus Köln. ¿Qué tal? Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते 🌲",  # noqa: RUF001
}
_QUESTION = {"role": "user", "content": "Is it warm in Lima?"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
AWKWARD_CHATS: dict[str, Json] = {
    "one message": {"messages": [_QUESTION]},
    "a system prompt": {"messages": [{"role": "system", "content": "Answer briefly."}, _QUESTION]},
    "earlier turns": {
        "messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}, _QUESTION]
    },
    "empty content": {
        "messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": ""}, _QUESTION]
    },
    "tools": {"messages": [_QUESTION], "tools": [_TOOL]},
    "a tool's result": {
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "24 degrees"},
        ],
        "tools": [_TOOL],
    },
}
