"""A conversation as the chat API takes it, and where the reasoning in a reply ends."""

import json
import re
from contextlib import suppress

from typing_extensions import Self

from enginecompare.base.jsonio import Json
from enginecompare.base.stored import Stored


class ToolFunction(Stored):
    """What a tool call asks for."""

    name: str = ""
    arguments: str = ""
    """JSON, as text."""

    def in_words(self) -> str:
        return f"{self.name}({self.arguments})"


class ToolCall(Stored):
    """One call of a tool."""

    id: str = ""
    type: str = "function"
    function: ToolFunction


class Message(Stored):
    """One turn. Its other fields, such as `name` and `tool_call_id`, are sent as they are."""

    role: str
    content: str | list[Json] | None = None
    """Text, or parts in the API's own shapes."""
    tool_calls: list[ToolCall] | None = None

    @property
    def text(self) -> str:
        """Servers join text parts with a line break."""
        if isinstance(self.content, list):
            return "\n".join(part["text"] for part in self.content if part.get("type") == "text")
        return self.content or ""

    @property
    def is_text(self) -> bool:
        return not isinstance(self.content, list) or all(part.get("type") == "text" for part in self.content)

    def between(self, before: str, after: str = "") -> Self:
        """With more text around its own."""
        if not isinstance(self.content, list):
            return self.model_copy(update={"content": before + self.text + after})
        parts = [dict(part) for part in self.content]
        texts = [part for part in parts if part.get("type") == "text"]
        if not texts:
            parts.insert(0, {"type": "text", "text": ""})
            texts = parts[:1]
        texts[0]["text"] = before + texts[0]["text"]
        texts[-1]["text"] += after
        return self.model_copy(update={"content": parts})

    def for_template(self) -> Json:
        """Templates take plain text, and arguments as objects."""
        message: Json = self.as_json() | {"content": self.text}
        for call in message.get("tool_calls") or ():
            with suppress(ValueError, KeyError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return message


class Chat(Stored):
    """What is sent for one reply."""

    messages: list[Message]
    tools: list[Json] = []
    tool_choice: object = None
    response_format: Json | None = None

    @classmethod
    def of(cls, text: str) -> "Chat":
        return cls(messages=[Message(role="user", content=text)])

    @property
    def is_plain(self) -> bool:
        """Whether it is one text of the user's, and nothing else."""
        first = self.messages[0]
        return len(self.messages) == 1 and first.role == "user" and isinstance(first.content, str) and not self.tools

    @property
    def is_text(self) -> bool:
        """Whether its tokens follow from the chat template, which those of an image do not."""
        return all(message.is_text for message in self.messages)

    @property
    def last_of_user(self) -> int:
        """The index of the user's last message."""
        return max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)

    @property
    def question(self) -> str:
        return self.messages[self.last_of_user].text

    def in_words(self) -> str:
        if self.is_plain:
            return self.question
        tools = [str((tool.get("function") or tool).get("name")) for tool in self.tools]
        lines = [f"tools: {', '.join(tools)}"] if tools else []
        for message in self.messages:
            calls = [call.function.in_words() for call in message.tool_calls or ()]
            others = [] if message.is_text else ["(and parts that are not text)"]
            lines.append(" ".join(filter(None, [f"{message.role}:", message.text, *calls, *others])))
        return "\n".join(lines)

    def with_message(self, index: int, message: Message) -> Self:
        return self.model_copy(update={"messages": [*self.messages[:index], message, *self.messages[index + 1 :]]})

    def around(self, index: int, before: str, after: str = "") -> Self:
        """With more text around that of one message."""
        return self.with_message(index, self.messages[index].between(before, after))

    def asking(self, question: str) -> Self:
        """With other text in the user's last message."""
        index = self.last_of_user
        before, found, after = question.rpartition(self.question) if self.question else (question, "", "")
        if found or not self.question:  # parts that are not text then stay where they are
            return self.around(index, before, after)
        return self.with_message(index, self.messages[index].model_copy(update={"content": question}))

    def followed_by(self, *messages: Message) -> Self:
        return self.model_copy(update={"messages": [*self.messages, *messages]})


THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_MARKS = {
    THINK_OPEN: THINK_CLOSE,
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    # Harmony, whose answer is the channel `final`.
    "<|channel|>": "<|channel|>final<|message|>",
}
# The second is Harmony with a format, and the third what is left of it when a server drops the control tokens.
_CLOSING = re.compile(
    "|".join(
        [*map(re.escape, _MARKS.values()), r"<\|channel\|>final <\|constrain\|>\w+<\|message\|>", "assistantfinal"]
    )
)
_ENDING = re.compile(r"<\|(return|end)\|>\s*$")


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning with its marks, and the answer. A reply that is still reasoning at its end has no answer."""
    end = max((mark.end() for mark in _CLOSING.finditer(content)), default=0)
    if content[end:].lstrip().removeprefix("<|start|>assistant").startswith(tuple(_MARKS)):
        return content, ""
    return content[:end], content[end:]


def final_answer(content: str) -> str:
    """What is graded of a reply."""
    return _ENDING.sub("", split_reasoning(content)[1])
