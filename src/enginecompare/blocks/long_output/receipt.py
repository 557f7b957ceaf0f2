"""Block L's receipt: stages, and the record of each long request."""

from collections.abc import Collection, Sequence

from pydantic import Field
from typing_extensions import Self

from enginecompare.base.stored import Stored
from enginecompare.client.origins import Origin
from enginecompare.client.receipt import Receipt
from enginecompare.client.request import Request, disagreements
from enginecompare.client.telemetry import Watch
from enginecompare.runs.artifacts import Place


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


STAGES_RECEIPT = Place("l/<arm>-block-l.json", StagesReceipt)
