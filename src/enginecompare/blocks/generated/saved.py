"""The panel's bulk data: replies and the teacher's rows, each in a file that is named by its hash."""

import gzip
import json
import math
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout
from enginecompare.base.secrets import mask
from enginecompare.base.text import read_bytes
from enginecompare.client.reply import CONTENT, REASONING, TOOL_CALL, Reply
from enginecompare.runs.run import Run

FOLDER = "generated"
_SavedT = TypeVar("_SavedT", bound=BaseModel)
_ItemT = TypeVar("_ItemT")


class Candidate(BaseModel):
    """A token in a server's log-probs."""

    id: int | None = None
    token: str = ""
    utf8: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: Annotated[float, BeforeValidator(lambda value: -math.inf if value is None else value)]

    @property
    def piece(self) -> bytes:
        return bytes(self.utf8) if self.utf8 else self.token.encode(errors="replace")


class SentToken(Candidate):
    top_logprobs: list[Candidate] | None = None


class SavedReply(BaseModel):
    day: date
    """Some templates print it."""
    reasoning: str
    content: str
    has_tool_call: bool
    chunks: list[str]
    logprobs: list[SentToken]
    token_ids: list[int]

    @classmethod
    def of(cls, reply: Reply, day: date) -> "SavedReply":
        return cls(
            day=day,
            reasoning=mask(reply.text(REASONING)),
            content=mask(reply.text(CONTENT)),
            has_tool_call=bool(reply.text(TOOL_CALL)),
            chunks=[text for _, _, text in reply.pieces],
            logprobs=_if_well_formed(reply.logprobs, SentToken),
            token_ids=_if_well_formed(reply.token_ids, int),
        )

    @property
    def text(self) -> str:
        return self.reasoning + self.content


def _if_well_formed(sent: Sequence[object], kind: type[_ItemT]) -> list[_ItemT]:
    """Without them a reply is scored from its text, and its record says so."""
    try:
        return list(map(TypeAdapter(kind).validate_python, sent))
    except ValidationError:
        return []


class TeacherPass(BaseModel):
    """The teacher's rows for one split of a reply into tokens."""

    tokens: list[int]
    logprobs: list[float]
    """Of those tokens."""
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]
    """For each token: the teacher's likeliest, with the best first."""


class SavedRows(BaseModel):
    """Every pass that scoring one reply took."""

    passes: list[TeacherPass]
    scored: int
    """The index of the pass that has the best evidence."""


def path_of(run: Run, sha256: str) -> Path:
    return inside(run.data / FOLDER, f"{sha256}.json.gz")


def save(run: Run, record: BaseModel) -> str:
    text = json.dumps(record.model_dump(by_alias=True), default=str)
    data = gzip.compress(text.encode(), compresslevel=3, mtime=0)
    write_atomic(path_of(run, sha256_bytes(data)), data)
    return sha256_bytes(data)


def load(run: Run, sha256: str, kind: type[_SavedT]) -> _SavedT:
    data = read_bytes(path := path_of(run, sha256), MAX_JSON_BYTES)
    if sha256_bytes(data) != sha256:
        raise InputError(f"{path} does not have the hash that the run gives.")
    with expecting_layout(path, "a saved reply or its rows"):
        return kind.model_validate(json.loads(gzip.decompress(data)))
