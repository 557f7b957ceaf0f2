"""What is kept of generated text: requests and scores in the run, and the replies and rows among the bulk data."""

import gzip
import json
import math
from collections.abc import Collection, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError
from typing_extensions import Self

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import MAX_JSON_BYTES, Json, expecting_layout
from enginecompare.base.stored import Stored
from enginecompare.base.text import read_bytes
from enginecompare.client.receipt import Receipt
from enginecompare.client.reply import CONTENT, REASONING, TOOL_CALL, Reply
from enginecompare.client.request import Request
from enginecompare.engines.identity import Identity, Origin
from enginecompare.runs.artifacts import Appendable, RecordPath
from enginecompare.runs.run import Run

ALONE = "alone"
CONDITIONS = {ALONE: "alone", "cache": "on a cache hit", "load": "under load", "long": "after a long context"}
"""Those of greedy replies."""
WARM, HOT, NUCLEUS = "warm", "hot", "nucleus"
SAMPLED = {WARM: (0.7, 1.0), HOT: (1.0, 1.0), NUCLEUS: (1.0, 0.5)}
"""The three ways in which `sampling` sends a prompt, each with its temperature and its top-p."""
BLUNDER_NATS = 1.0
Evidence = Literal["ids", "log-probs", "chunks", "text"]
Unscored = Literal["failed", "empty", "other-prompt", "not-text", "hidden", "reasoning", "tool-call"]


class Slot(NamedTuple):
    """One prompt under one condition."""

    condition: str
    prompt_index: int

    @property
    def key(self) -> str:
        return f"{self.condition}-p{self.prompt_index}"

    @property
    def content(self) -> str:
        """Its kind of prompt in the index."""
        return "long" if self.condition == "long" else "short"


class GeneratedRequest(Request):
    """One request of the panel."""

    condition: str
    """`alone`, or one of the panel's conditions. `sampling` is three: `warm`, `hot` and `nucleus`."""
    reply_sha256: str
    """The hash of the saved reply, which is also its name in the data folder."""
    launch: str | None
    build: str | None
    fingerprint: str

    @property
    def slot(self) -> Slot:
        return Slot(self.condition, self.prompt_index)

    @property
    def has_other_prompt(self) -> bool:
        """Whether the server counted other prompt tokens than the model's own template gives."""
        return self.expected_prompt_tokens is not None and self.reported("prompt_tokens") not in (
            None,
            self.expected_prompt_tokens,
        )


class TemplateCheck(Stored):
    """The prompt tokens of one awkward conversation."""

    case: str
    ours: int
    """The chat has this many tokens by the model's own template."""
    theirs: int | None
    """The chat has this many tokens by the server's usage. It is null if the server gave none, or refused the chat."""
    refused: bool

    @property
    def differs(self) -> bool:
        return self.theirs not in (None, self.ours)


class RepeatCheck(Stored):
    """Open-ended prompts, each sent twice at temperature 0."""

    prompts: int
    parted: int
    """This many prompts got two different replies."""
    tokens: int
    """The tokens up to and with the first difference, over all prompts."""


class ServerChecks(Stored):
    """What was found out before the panel's prompts were sent."""

    fields: Json
    """What the server took of the fields that ask for log-probs, ids, no penalties and no cache."""
    templates: list[TemplateCheck]
    repeats: RepeatCheck
    route: Literal["chat", "raw", "rendered"] = "chat"
    """A server with another template is sent the model's own prompt, as a `raw` completion, or else the teacher reads
    what the server says that it has `rendered`."""


class GeneratedReceipt(Receipt):
    """Every request of one arm."""

    format_name = "generated"
    item_kind = GeneratedRequest
    written_last = ("replies", "finished", "gpu_after", "provenance")

    checks: ServerChecks | None = None
    replies: list[GeneratedRequest]

    @property
    def requests(self) -> list[GeneratedRequest]:
        return self.replies

    @property
    def origins(self) -> dict[str, list[Origin]]:
        return {request.slot.key: [request.origin(request.launch, request.build)] for request in self.replies}

    def without(self, keys: Collection[str]) -> Self:
        return self.model_copy(update={"replies": [one for one in self.replies if one.slot.key not in keys]})

    def take_in(self, items: Sequence[GeneratedRequest]) -> None:
        self.replies += items

    def recompute(self) -> list[str]:
        return [f"{one.slot.key}: {problem}" for one in self.replies for problem in one.recompute(is_ours=True)]


class Regrets(Stored):
    """Sums over the tokens of one reply."""

    tokens: int
    regret: float
    """This is the sum of the tokens' regret, in nats."""
    blunders: int
    """The tokens with a regret above 1 nat."""
    blunder_regret: float
    """This much of the regret is that of the blunders."""


class Signs(Stored):
    """Counts of tokens that tell a penalty from noise. A token is seen if the prompt or the reply had it before."""

    tokens: int
    best_seen: int
    """At this many tokens, the teacher's best token is a seen one."""
    misses: int
    """A miss is a token whose regret is clearly above that of a near tie."""
    misses_seen: int
    """At this many misses, the teacher's best token is a seen one."""
    passed_over: int
    """At this many tokens, the server's own log-probs favour another token than it sent."""
    passed_over_seen: int
    """At this many of those, the favoured token is a seen one."""


class Tally(Stored):
    """Tokens of one kind."""

    sent: int
    due: float
    """So many come on average at temperature 1, with no cut."""


class Draws(Stored):
    """Sums over the tokens of one reply, from which its sampler follows. The four lists have a value for each of 21
    temperatures from 0.04 to 4, and count only the teacher's likeliest tokens."""

    tokens: int
    likelier: list[float]
    """By so many nats the tokens were likelier than that temperature would make them."""
    likelier_variance: list[float]
    seen: list[float]
    """So many more of them were among the 64 before than that temperature would make it."""
    seen_variance: list[float]
    by_rank: list[Tally]
    """The teacher's first token, its second, those up to ranks 5, 16 and 48 if it gives so many, and the rest."""
    faint: Tally
    """The tokens with under 3.5% of the first one's chance."""
    outer: Tally
    """The tokens that a top-p of 0.7 would cut."""


class Gaps(Stored):
    """Sums that show whether a server's log-probs are raw. A gap is how far a token lies below the teacher's first."""

    open_rows: int
    """In so many rows, the teacher gives the server's top tokens under 90% together."""
    closed_rows: int
    """In so many of those, the server gives them all."""
    ours: float
    theirs: float
    """This and the one before are the sums of the squares of the teacher's gaps and of the server's."""
    both: float
    """The sum of their products."""


class ReplyScore(Stored):
    """What the teacher makes of one reply."""

    arm: str
    key: str
    fingerprint: str
    unscored: Unscored | None = None
    """If the reply could not be scored, this says why."""
    evidence: Evidence | None = None
    """This is the best evidence that the server gave of which tokens it sent."""
    known: Regrets | None = None
    """These are the sums over the tokens that the server is known to have sent."""
    from_text: Regrets | None = None
    """These are the sums over the tokens that a search finds in the text alone."""
    top_kl: float | None = None
    """Summed over the known tokens but the end token: KL from the teacher, over the server's top tokens and one cell
    for the rest."""
    signs: Signs | None = None
    draws: Draws | None = None
    gaps: Gaps | None = None
    wrong_end: Literal["early", "late"] | None = None
    """Whether it ended where the teacher would go on, or went on where the teacher would end, by over 4 nats."""
    loop_onset: int | None = None
    """The token at which the reply was cut, because it loops from there."""
    parts_at: int | None = None
    """The first token in which it differs from the reply that it is set beside."""
    is_same: bool | None = None
    """Whether the two have the same text."""
    rows_sha256: str | None = None
    """The hash of the teacher's saved rows."""

    @property
    def kl_tokens(self) -> int:
        """The tokens in `top_kl`. Regret also counts the end token, which comes with no log-probs."""
        return self.signs.tokens if self.signs else 0

    def disagreements(self, request: GeneratedRequest) -> list[str]:
        """What no reply can have given."""
        problems = []
        for name, sums in (("known", self.known), ("from_text", self.from_text)):
            if sums is None:
                continue
            rest = sums.regret - sums.blunder_regret
            if not (
                0 <= sums.blunders <= sums.tokens > 0
                and sums.blunder_regret >= sums.blunders * BLUNDER_NATS
                and (sums.blunders or not sums.blunder_regret)
                and -1e-9 <= rest <= (sums.tokens - sums.blunders) * BLUNDER_NATS + 1e-9
            ):
                problems.append(f"the sums of {name} contradict each other")
        if self.top_kl is not None and not (self.known and self.known.tokens - self.kl_tokens in (0, 1)):
            problems.append("its KL is not over its known tokens")
        if self.known and self.known.tokens - 1 > (request.reported("completion_tokens") or self.known.tokens):
            problems.append("it scores more tokens than the reply had")
        if (self.unscored is None) != bool(self.known or self.from_text or self.draws) or request.failed != (
            self.unscored == "failed"
        ):
            problems.append("whether it has figures does not follow from its request")
        return problems


class Scores(Appendable):
    """The teacher's scores of every arm's replies."""

    format_name = "generated-scores"
    item_kind = ReplyScore

    teacher: str
    identity: Identity | None = None
    engine: Json = {}
    """What the teacher's adapter says of itself."""
    results: list[ReplyScore]

    def take_in(self, items: Sequence[ReplyScore]) -> None:
        self.results += items


GENERATED_RECEIPT = RecordPath("gen/<arm>-replies.json", GeneratedReceipt)
SCORES = RecordPath("gen/scores.json", Scores)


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
    has_ended: bool | None = None
    """Whether with an end token. Of a reply that does not say, only the greedy tokens are scored."""
    prompt: str | None = None
    """The server's own rendering, where the teacher reads that."""

    @classmethod
    def of(cls, reply: Reply, day: date, *, has_ended: bool, prompt: str | None) -> "SavedReply":
        return cls(
            has_ended=has_ended,
            prompt=prompt,
            day=day,
            reasoning=reply.text(REASONING),
            content=reply.text(CONTENT),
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

    def first(self, count: int) -> "TeacherPass":
        return TeacherPass.model_construct(**{name: rows[:count] for name, rows in self})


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
