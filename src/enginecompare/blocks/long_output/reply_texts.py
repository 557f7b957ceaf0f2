"""The saved text of a Block L reply, with the time of each chunk."""

import gzip
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.chats import ToolFunction
from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout, parse_json, strict
from enginecompare.base.secrets import mask
from enginecompare.base.text import read_bytes
from enginecompare.client.reply import CONTENT, REASONING, Reply
from enginecompare.client.request import Request


@dataclass(frozen=True)
class ReplyText:
    content: str
    reasoning: str
    chunk_t: list[float]
    """Seconds since the request was sent."""
    chunk_chars: list[int]
    chunk_kind: str
    timed_tokens: int | None = None
    """The tokens that were streamed, or 0 if their times give no true rate. None keeps the study's way."""
    tool_calls: Sequence[ToolFunction] = ()

    @classmethod
    def of(cls, reply: Reply, request: Request | None = None) -> "ReplyText":
        times = [round(when - reply.t_send, 4) for when, _, _ in reply.pieces]
        sizes, kinds = [len(text) for _, _, text in reply.pieces], "".join(kind for _, kind, _ in reply.pieces)
        return cls(
            mask(reply.text(CONTENT)),
            mask(reply.text(REASONING)),
            times,
            sizes,
            kinds,
            _timed_tokens(request),
            [ToolFunction(name=mask(call.name), arguments=mask(call.arguments)) for call in reply.tool_calls],
        )


def _timed_tokens(request: Request | None) -> int | None:
    if request is None or request.by_study_formula:
        return None
    return 0 if request.no_rate else (request.completion_tokens or 0) - (request.hidden_tokens or 0)


def in_data_folder(data: Path, published: str) -> Path:
    """Where a path that a receipt gives lies on this machine."""
    return inside(data, published.removeprefix("<data>/"))


def write_reply_text(path: Path, request_id: str, text: ReplyText) -> str:
    """Returns the hash of the compressed bytes."""
    data = gzip.compress(json.dumps({"request_id": request_id, **strict(text)}).encode(), compresslevel=6, mtime=0)
    write_atomic(path, data)
    return sha256_bytes(data)


def read_reply_text(path: Path, sha256: str | None) -> ReplyText:
    data = read_bytes(path, MAX_JSON_BYTES)
    if sha256_bytes(data) != sha256:
        raise InputError(f"{path} does not have the hash that its receipt gives.")
    try:
        text = zlib.decompressobj(wbits=31).decompress(data, MAX_JSON_BYTES).decode()
    except (zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a compressed reply: {error}.") from error
    with expecting_layout(path, "a saved reply"):
        saved = parse_json(text, path)
        content, reasoning, times = saved["content"], saved["reasoning"], saved["chunk_t"]
        calls = list(map(ToolFunction.model_validate, saved.get("tool_calls", ())))
        return ReplyText(
            content, reasoning, times, saved["chunk_chars"], saved["chunk_kind"], saved.get("timed_tokens"), calls
        )
