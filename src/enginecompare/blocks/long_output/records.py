"""Block L's records: the receipt of its stages, the saved text of each reply, and what was found in it."""

import gzip
import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field
from typing_extensions import Self

from enginecompare.base.chats import ToolFunction
from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout, parse_json, strict
from enginecompare.base.stored import Stored
from enginecompare.base.text import read_bytes
from enginecompare.blocks.long_output.checkers.reply_check import ReplyCheck
from enginecompare.client.receipt import Receipt
from enginecompare.client.reply import CONTENT, REASONING, Reply
from enginecompare.client.request import Request, disagreements
from enginecompare.client.telemetry import Watch
from enginecompare.engines.identity import Origin
from enginecompare.layouts.loop_flag import LoopFlag
from enginecompare.runs.artifacts import Artifact, RecordPath


class StageSlot(Stored):
    """A request's place in a stage's queue."""

    stage: str = ""
    content: str
    prompt_index: int
    rep: int
    seed: int

    @property
    def key(self) -> str:
        return f"{self.stage}-{self.content}-p{self.prompt_index}-r{self.rep}"


class NotStarted(StageSlot):
    """A planned request that has not been sent."""

    reason: str


class PositionRate(Stored):
    """The decode rate in the bucket that starts at a token."""

    start: int
    tok_s: float | None


class PositionRates(Stored):
    """How the decode rate changed along a reply."""

    bucket_tokens: int = 0
    method: str = ""
    buckets: list[PositionRate]


# Two bases, only so that their fields are written before those of any request.
class _Named(Stored):
    request_id: str


class _Sent(StageSlot, _Named):
    cap: int
    """Its `max_tokens`."""
    nonce: str | None = None
    attempt: int = 1


class LongRequest(Request, _Sent):
    """One request of a stage. Its text is kept in the data folder."""

    hit_cap: bool = False
    text_file: str = ""
    text_file_sha256: str | None = None
    launch: str | None = None
    build: str | None = None
    """The digest of the receipt's identity."""
    fingerprint: str = ""
    is_right_unstreamed: bool | None = None
    """A wrong tool call is asked for again without streaming. This says whether it was right then."""
    position_rates: PositionRates | None = None
    """Only the published study's receipts have these. Those of ec are in the analysis of the replies."""

    @property
    def was_cut(self) -> bool:
        return self.hit_cap or self.finish_reason == "length"

    def metrics(self) -> dict[str, float | str | None]:
        metrics = super().metrics()
        return metrics | {"hit_cap": int(metrics["completion_tokens"] or 0) >= self.cap}


class LogStart(Stored):
    """Where in which server's log an unfinished stage began."""

    launch: str | None
    characters: int


class StageRecord(Stored):
    """One stage, as far as it has come."""

    stage: str
    started: str | None = None
    requests: list[LongRequest]
    """In the order in which they ended."""
    telemetry: list[Watch] = []
    cap: int
    concurrency: int
    gate: object = None
    """`pending`, `open` or `closed`."""
    gate_reasons: list[str] = []
    """Why later stages do not run."""
    log_start: LogStart | None = None
    not_started: list[NotStarted] = []
    errors: int | None = None
    """Requests that ended in an error."""
    finished: str | None = None
    gates_checked: list[str] = []
    waits_s: list[float] = []
    """Each wait for a rate limit. The refused request was then sent again, and is no failure."""

    def count_errors(self) -> int:
        return sum(bool(request.error) for request in self.requests)


class StagesReceipt(Receipt):
    """Every long request of one arm, by stage."""

    format_name = "block-l"
    item_kind = LongRequest
    written_last = (
        "started",
        "gpu_before",
        "gates_ignored",
        "abandoned",
        "stages",
        "finished",
        "gpu_after",
        "provenance",
    )

    index_sha256: str = Field("", alias="l_index_sha256")
    text_dir: str = ""
    """Where the replies are."""
    gates_ignored: bool = False
    abandoned: list[LongRequest] = []
    """Failed requests that were sent again, or in which the server died."""
    stages: list[StageRecord]

    @property
    def requests(self) -> list[LongRequest]:
        return [request for stage in self.stages for request in stage.requests]

    @property
    def origins(self) -> dict[str, list[Origin]]:
        return {request.key: [request.origin(request.launch, request.build)] for request in self.requests}

    def without(self, keys: Collection[str]) -> Self:
        stages = [
            stage.model_copy(update={"requests": [request for request in stage.requests if request.key not in keys]})
            for stage in self.stages
        ]
        return self.model_copy(update={"stages": stages})

    def stage(self, name: str) -> StageRecord | None:
        return next((stage for stage in self.stages if stage.stage == name), None)

    def take_in(self, items: Sequence[LongRequest]) -> None:
        for stage in self.stages:
            stage.requests += [request for request in items if request.stage == stage.stage]
            sent = {request.key for request in stage.requests}
            stage.not_started = [slot for slot in stage.not_started if slot.key not in sent]
            stage.errors = stage.count_errors()

    def recompute(self) -> list[str]:
        problems = []
        for stage in self.stages:
            for request in stage.requests:
                place = f"{stage.stage}, seed {request.seed}"
                problems += [f"{place}: {problem}" for problem in request.recompute(is_ours=self.is_ours)]
            if stage.errors is not None:
                counted_again = {"errors": stage.count_errors()}
                problems += [f"{stage.stage}: {problem}" for problem in disagreements(stage, counted_again)]
        return problems

    def unlike(self, later: Self) -> str | None:
        before, after = ({(r.prompt_sha256, r.cap, r.seed) for r in receipt.requests} for receipt in (self, later))
        return super().unlike(later) or (None if before == after else "the prompts, caps or seeds differ")


STAGES_RECEIPT = RecordPath("l/<arm>-block-l.json", StagesReceipt)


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
    def of(cls, reply: Reply, request: Request) -> "ReplyText":
        times = [round(when - reply.t_send, 4) for when, _, _ in reply.pieces]
        sizes, kinds = [len(text) for _, _, text in reply.pieces], "".join(kind for _, kind, _ in reply.pieces)
        calls = [ToolFunction(name=call.name, arguments=call.arguments) for call in reply.tool_calls]
        return cls(reply.text(CONTENT), reply.text(REASONING), times, sizes, kinds, _timed_tokens(request), calls)


def _timed_tokens(request: Request) -> int | None:
    if request.by_study_formula:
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


class Loop(Stored):
    """The repetition in which a reply ends."""

    kind: str
    """`exact`, `near`, `counted`, `blank`, or `broken-off` for a token that repeated until the server ended it."""
    onset: int
    """The token at which it begins."""
    period: int | None
    """An exact loop repeats after this many tokens."""
    onset_in: str = ""
    """`reasoning` or `content`."""


class ReplyAnalysis(Stored):
    """One reply."""

    request_id: str = ""
    text_file_sha256: str | None = None
    unit: str
    """Positions in the reply are counted in this unit."""
    reasoning_tokens: int
    content_tokens: int
    retokenized_tokens: int
    drift: int | None
    """The request's count of tokens, less that of its text."""
    loop: Loop | None
    study_detector: LoopFlag | None
    position_rates: PositionRates
    check: ReplyCheck = ReplyCheck(kind="", status="unchecked", passed=None)

    def disagreements(self, request: LongRequest) -> list[str]:
        """What can be said of it without the reply's text."""
        total = self.reasoning_tokens + self.content_tokens
        drift = None if self.drift is None else (request.completion_tokens or 0) - total
        return disagreements(self, {"retokenized_tokens": total, "drift": drift})


class Analyses(Artifact):
    """Loops, rates by position and the checker's result for each reply of a receipt."""

    format_name = "reply-analysis"

    label: str
    method: int = 1
    """Method 1 finds no counted list, takes a reply's opening label for its choice, finds an answer of one letter
    anywhere, and knows only the first of several answers in maths."""
    fingerprint: str
    sizes: dict[str, int]
    results: list[ReplyAnalysis]


ANALYSES = RecordPath("l/<arm>-analysis.json", Analyses)


def analyses_beside(receipt: Path) -> Path:
    return receipt.with_name(receipt.name.removesuffix(".json").removesuffix("-block-l") + "-analysis.json")


def by_text(analyses: Iterable[ReplyAnalysis]) -> dict[tuple[str, str | None], ReplyAnalysis]:
    """An analysis counts only for the very text that a receipt names."""
    return {(analysis.request_id, analysis.text_file_sha256): analysis for analysis in analyses}
