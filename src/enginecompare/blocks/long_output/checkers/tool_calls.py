"""Tool calls: the right functions, with arguments that are valid by their schemas and equal to the wanted ones."""

import json
from collections import Counter
from collections.abc import Sequence

from enginecompare.base.chats import ToolFunction
from enginecompare.base.jsonio import Json
from enginecompare.blocks.long_output.checkers.json_records import schema_errors
from enginecompare.blocks.long_output.checkers.reply_check import Details
from enginecompare.prompts.grading import Checker


def _whole_if_it_is(text: str) -> float | int:
    return int(value) if (value := float(text)).is_integer() else value


def _arguments(call: ToolFunction) -> Json | None:
    try:
        value = json.loads(call.arguments.strip() or "{}", parse_float=_whole_if_it_is)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _meaning(call: ToolFunction, schema: Json) -> str:
    """An argument that is left out means its default."""
    properties = schema.get("properties") or {}
    defaults = {name: one["default"] for name, one in properties.items() if isinstance(one, dict) and "default" in one}
    both = ToolFunction(arguments=json.dumps(defaults | (_arguments(call) or {})))
    return json.dumps([call.name, _arguments(both)], sort_keys=True)


def call_status(calls: Sequence[ToolFunction], checker: Checker) -> str:
    if not (calls and checker.calls):
        return "unwanted_call" if calls else "no_call" if checker.calls else "correct"
    if Counter(call.name for call in calls) != Counter(call.name for call in checker.calls):
        return "wrong_function"
    if any(_arguments(call) is None for call in calls):
        return "broken_arguments"
    if any(schema_errors([_arguments(call)], checker.schemas[call.name]) for call in calls):
        return "invalid_arguments"
    made, wanted = (sorted(_meaning(one, checker.schemas[one.name]) for one in side) for side in (calls, checker.calls))
    return "correct" if made == wanted else "wrong_arguments"


def check_tool_calls(calls: Sequence[ToolFunction], checker: Checker) -> Details:
    """Several calls may come in any order."""
    return {"status": call_status(calls, checker), "calls": len(calls)}
