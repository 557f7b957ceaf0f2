"""How a reply ends, and whether it is text at all."""

import json

import pytest

from enginecompare.client.reply import Reply, is_garbage


def ended(reason):
    reply = Reply()
    reply.take(json.dumps({"choices": [{"delta": {"content": "a"}, "finish_reason": reason}]}).encode(), 0)
    return reply


@pytest.mark.parametrize(
    "sent, kept",
    [("stop", "stop"), ("STOP", "stop"), ("eos_token", "stop"), ("MAX_TOKENS", "length"), ("tool_calls", "tool_calls")],
)
def test_a_known_finish_reason_is_a_success(sent, kept):
    assert (ended(sent).finish_reason, ended(sent).error) == (kept, None)


@pytest.mark.parametrize("sent", ["network_error", "content_filter", "RECITATION", "MALFORMED_FUNCTION_CALL", "abort"])
def test_any_other_fails_and_is_named(sent):
    assert ended(sent).error.endswith(f"the finish reason is {sent.lower()}")


def test_one_that_may_quote_the_prompt_is_not_named():
    assert ended("Blocked: the merger").error.endswith("is other")


def test_garbage_is_a_few_characters_over_and_over_or_no_text():
    assert all(map(is_garbage, ["!" * 32, "Sure, " + "GG" * 15, " the" * 30, "a\ufffd\ufffd" * 6]))
    sound = ["", "Yes.", "!!!", "It is so. " * 30, "A title\n" + "=" * 7, "A whole sentence stands here." + "\n" * 20]
    assert not any(map(is_garbage, sound))
