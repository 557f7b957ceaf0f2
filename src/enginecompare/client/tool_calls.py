"""Putting streamed tool calls together."""

import json
from collections.abc import Iterable

from enginecompare.base.chats import ToolFunction
from enginecompare.base.jsonio import Json


def call_pieces(delta: Json) -> list[Json]:
    """Those of one chunk, or of a whole message. The API's first form had a single `function_call`."""
    older = [{"index": 0, "function": delta["function_call"]}] if delta.get("function_call") else []
    return [*(delta.get("tool_calls") or ()), *older]


def piece_text(piece: Json, field: str) -> str:
    """Some servers send the arguments as an object."""
    value = (piece.get("function") or {}).get(field) or ""
    return value if isinstance(value, str) else json.dumps(value)


def assembled(pieces: Iterable[Json]) -> list[ToolFunction]:
    """Pieces of one `index` are one call. Some servers give every call the index 0, or none, and a new id."""
    calls: list[ToolFunction] = []
    open_calls: dict[str, tuple[object, ToolFunction]] = {}
    for piece in pieces:
        index, name = str(piece.get("index")), piece_text(piece, "name")
        call_id, call = open_calls.get(index, (None, None))
        if call is None or (name and piece.get("id") and piece["id"] != call_id):
            calls.append(call := ToolFunction(name="", arguments=""))
            open_calls[index] = piece.get("id"), call
        call.name += name if name != call.name else ""
        call.arguments += piece_text(piece, "arguments")
    return calls
