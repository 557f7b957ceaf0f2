"""Where a reply's reasoning ends, when a server sends it as content."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning with its tags, and the answer. A reply that is still reasoning at its end has no answer."""
    reasoning, tag, answer = content.rpartition(THINK_CLOSE)
    if answer.lstrip().startswith(THINK_OPEN):
        return content, ""
    return reasoning + tag, answer
