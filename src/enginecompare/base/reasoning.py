"""Where a reply's reasoning ends, when a server sends it as content."""

import re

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
