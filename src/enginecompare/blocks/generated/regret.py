"""Scoring one reply. It is a pure function of the reply and of the rows that the teacher gives for it.

A model does not always split its text as the tokenizer would, and the wrong split of a right text looks like a large
error. So the server's own word for its tokens is taken wherever there is one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Literal

import numpy as np

from enginecompare.base.chats import THINK_CLOSE, THINK_OPEN
from enginecompare.base.repeats import periodic_ending, shared_length
from enginecompare.base.windows import Array
from enginecompare.blocks.generated.records import (
    ALONE,
    BLUNDER_NATS,
    SAMPLED,
    Candidate,
    Evidence,
    Gaps,
    GeneratedRequest,
    Regrets,
    ReplyScore,
    SavedReply,
    SavedRows,
    SentToken,
    Signs,
    TeacherPass,
    Unscored,
)
from enginecompare.blocks.generated.sampler import draws_of
from enginecompare.prompts.tokenizer import Tokenizer


class Speller:
    """Turns tokens into bytes, and bytes into tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.pieces = tokenizer, tokenizer.pieces()
        # Tokens that stand for single bytes come first in a vocabulary, so an ordinary one with the same bytes wins.
        self._ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._longest = max(map(len, self._ids))
        self._controls = {text.encode() for text in (*tokenizer.control_strings, THINK_OPEN, THINK_CLOSE)}

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)

    def text(self, tokens: Sequence[int]) -> str:
        return self.spell(tokens).decode(errors="replace")

    def token_of(self, candidate: Candidate) -> int | None:
        return self._ids.get(candidate.piece) if candidate.id is None else candidate.id

    def known_tokens(self, reply: SavedReply, count: int | None) -> tuple[Evidence, list[int]] | None:
        """By the best evidence that spells the reply's text, and agrees with the server's `count` of its tokens."""
        for evidence, found in self._evidence(reply, count):
            tokens = [token for token in found if token is not None and 0 <= token < len(self.pieces)]
            # The count may hold a token that ended the reply, and that was never sent.
            if not tokens or len(tokens) < len(found) or count not in (None, len(tokens), len(tokens) + 1):
                continue
            if self.pieces[tokens[-1]] in self._controls:
                tokens.pop()
            if tokens and (reply.has_tool_call or self._bare(self.spell(tokens)) == self._bare(_utf8(reply.text))):
                return evidence, tokens
        return None

    def _evidence(self, reply: SavedReply, count: int | None) -> Iterator[tuple[Evidence, Sequence[int | None]]]:
        yield "ids", reply.token_ids
        if reply.has_tool_call or (reply.reasoning and count is None):  # the tokens around these are not streamed
            return
        yield "ids", [entry.id for entry in reply.logprobs]
        yield "log-probs", [self._ids.get(entry.piece) for entry in reply.logprobs if entry.piece]
        if count is not None and not reply.reasoning:
            yield "chunks", [self._ids.get(_utf8(chunk)) for chunk in reply.chunks]

    def _bare(self, text: bytes) -> bytes:
        """Without what servers leave out of a reply: control tokens, and the white space around them."""
        for control in self._controls:
            text = text.replace(control, b"")
        return b"".join(text.split())

    def split(self, text: str) -> list[int]:
        """As the tokenizer would, and only as far as no character was damaged."""
        text = text.partition("\ufffd")[0]
        tokens: list[int] = self.tokenizer.encode(text).ids.tolist()
        return tokens if self.spell(tokens) in (_utf8(text), b" " + _utf8(text)) else self._longest_first(_utf8(text))

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            heads = (text[:size] for size in range(min(len(text), self._longest), 0, -1))
            if (head := next((head for head in heads if head in self._ids), None)) is None:
                break
            tokens.append(self._ids[head])
            text = text[len(head) :]
        return tokens

    def with_token(self, tokens: Sequence[int], place: int, token: int) -> list[int] | None:
        """Another split of the same text that has this token in this place, if it fits there."""
        piece, rest = self.pieces[token], self.spell(tokens[place:])
        if place == 0:  # some tokenizers put a space before any text, and some servers take it away
            rest = b" " + rest.removeprefix(b" ") if piece.startswith(b" ") else rest.removeprefix(b" ")
        if not piece or not rest.startswith(piece):
            return None
        rest = rest.removeprefix(piece)
        sizes = accumulate(len(self.pieces[later]) for later in reversed(tokens[place + 1 :]))
        ending = tokens[len(tokens) - sum(size <= len(rest) for size in sizes) :]
        between = rest[: len(rest) - len(self.spell(ending))]
        filling = self._longest_first(between)
        return [*tokens[:place], token, *filling, *ending] if self.spell(filling) == between else None


def shared_tokens(tokenizer: Tokenizer, first: str, second: str) -> int:
    """How many tokens two texts begin with alike."""
    return shared_length(tokenizer.encode(first).ids, tokenizer.encode(second).ids)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


Teacher = Callable[[Sequence[int]], TeacherPass]
"""Gives the rows of some tokens after one prompt."""

# For a token to which the teacher gives no probability at all.
_MOST_NATS = 100.0
_LOOP_TOKENS, _LOOP_COPIES = 24, 3
# A wrong split shows in the regret of the next few tokens, and each try costs a pass of the teacher.
_SUSPECT_NATS, _SUSPECT_TOKENS, _MOST_TRIES = 0.1, 4, 6
_MISS_NATS, _OWN_TIE_NATS = 0.25, 0.05
_HIDDEN_TOKENS, _HIDDEN_SHARE = 4, 0.15
_LEAST_REST = 1e-6
_WRONG_END_NATS = 4.0
_OPEN, _CLOSED = 0.9, 0.999
# vLLM writes minus infinity as -9999.
_NO_PROBABILITY = -9000.0


def regrets_of(rows: TeacherPass) -> Array:
    """For each token: the teacher's log-prob of its own best token, less that of the one that was sent."""
    best = np.array([top[0] for top in rows.top_logprobs])
    return np.asarray(np.clip(best - np.array(rows.logprobs), 0, _MOST_NATS))


def _sums(rows: TeacherPass) -> Regrets:
    regrets = regrets_of(rows)
    blunders = regrets[regrets > BLUNDER_NATS]
    return Regrets(
        tokens=len(regrets), regret=math.fsum(regrets), blunders=len(blunders), blunder_regret=math.fsum(blunders)
    )


def _loop_onset(tokens: Sequence[int]) -> int | None:
    """A loop has no regret, and would dilute that of the rest. Its first copy is kept."""
    ending = periodic_ending(np.array(tokens), _LOOP_TOKENS, _LOOP_COPIES)
    return ending and len(tokens) - ending[0] + ending[1]


def _other_splits(rows: TeacherPass, speller: Speller) -> Iterator[tuple[list[int], int]]:
    """Those in which a token that the teacher likes better spells the same text.

    With each comes the number of tokens at the end that lie too far on to tell for or against it.
    """
    regrets = regrets_of(rows)
    for place in np.flatnonzero(regrets).tolist():
        if regrets[place : place + _SUSPECT_TOKENS].sum() > _SUSPECT_NATS:
            ranked = zip(rows.top_ids[place], rows.top_logprobs[place], strict=True)
            likelier = (token for token, logprob in ranked if logprob > rows.logprobs[place])
            others = filter(None, (speller.with_token(rows.tokens, place, token) for token in likelier))
            later_tokens = max(0, len(rows.tokens) - place - _SUSPECT_TOKENS)
            yield from ((other, later_tokens) for other in others)


def _regret_before(rows: TeacherPass, later_tokens: int = 0) -> float:
    return math.fsum(regrets_of(rows)[: len(rows.tokens) - later_tokens])


def likeliest_split(tokens: list[int], teacher: Teacher, speller: Speller) -> TeacherPass:
    """The split of a text with the least regret that a short search finds, starting from this one.

    It goes on from any split that is better where it was changed, since a later wrong split can hide that in the sum.
    """
    passes = [current := teacher(tokens)]
    while len(passes) <= _MOST_TRIES:
        tried = [rows.tokens for rows in passes]
        if (found := next((one for one in _other_splits(current, speller) if one[0] not in tried), None)) is None:
            break
        passes.append(teacher(found[0]))
        current = min(current, passes[-1], key=partial(_regret_before, later_tokens=found[1]))
    return min(passes, key=_regret_before)


def raw_tops(entries: Sequence[SentToken], speller: Speller) -> list[dict[int, float]] | None:
    """The server's top log-probs by token. None if some are missing, as for accepted drafts, or follow sampling."""
    tops = [
        {
            token: candidate.logprob
            for candidate in entry.top_logprobs or ()
            if (token := speller.token_of(candidate)) is not None and candidate.logprob > _NO_PROBABILITY
        }
        for entry in entries
    ]
    is_raw = all(tops) and any(len(top) > 1 for top in tops)
    return tops if is_raw and all(sum(map(math.exp, top.values())) < 1.01 for top in tops) else None


def top_kl(teacher_top: dict[int, float], server_top: dict[int, float]) -> float:
    """Over the tokens that both have, and one cell for the rest."""
    shared = [token for token in server_top if token in teacher_top]
    cells = [(math.exp(teacher_top[token]), math.exp(server_top[token])) for token in shared]
    rest = tuple(max(_LEAST_REST, 1 - sum(cell[side] for cell in cells)) for side in (0, 1))
    return max(0.0, math.fsum(p * math.log(p / max(q, 1e-300)) for p, q in [*cells, rest] if p))


def _gaps(teacher_tops: Sequence[dict[int, float]], server_tops: Sequence[dict[int, float]]) -> Gaps:
    gaps = Gaps(open_rows=0, closed_rows=0, ours=0, theirs=0, both=0)
    for ours, theirs in zip(teacher_tops, server_tops, strict=True):
        if sum(math.exp(ours.get(token, -math.inf)) for token in theirs) < _OPEN:
            gaps.open_rows += 1
            gaps.closed_rows += sum(map(math.exp, theirs.values())) > _CLOSED
        shared = [token for token in ours if token in theirs]
        for token in shared[1:]:
            own, other = ours[shared[0]] - ours[token], theirs[shared[0]] - theirs[token]
            gaps.ours, gaps.theirs, gaps.both = gaps.ours + own**2, gaps.theirs + other**2, gaps.both + own * other
    return gaps


def _signs(prompt: Sequence[int], rows: TeacherPass, tops: Sequence[dict[int, float]] | None) -> Signs:
    seen, regrets = set(prompt), regrets_of(rows)
    signs = Signs(tokens=len(regrets), best_seen=0, misses=0, misses_seen=0, passed_over=0, passed_over_seen=0)
    for place, token in enumerate(rows.tokens):
        is_seen, is_miss = rows.top_ids[place][0] in seen, bool(regrets[place] > _MISS_NATS)
        signs.best_seen += is_seen
        signs.misses += is_miss
        signs.misses_seen += is_miss and is_seen
        if tops:
            favourite = max(tops[place], key=tops[place].__getitem__)
            if tops[place][favourite] - tops[place].get(token, -math.inf) > _OWN_TIE_NATS:
                signs.passed_over += 1
                signs.passed_over_seen += favourite in seen
        seen.add(token)
    return signs


def _why_unscored(request: GeneratedRequest) -> Unscored | None:
    if request.failed:
        return "failed"
    if request.expected_prompt_tokens is None:
        return "not-text"
    return "other-prompt" if request.has_other_prompt else None


def _why_not_from_text(request: GeneratedRequest, reply: SavedReply, tokens: Sequence[int]) -> Unscored | None:
    """The teacher has to read all that the model wrote, in the model's own words."""
    if reply.has_tool_call:
        return "tool-call"
    if reply.reasoning:
        return "reasoning"
    generated, whole = request.completion_tokens or 0, len(tokens) if "\ufffd" not in reply.content else math.inf
    if request.reasoning_tokens or generated - whole > max(_HIDDEN_TOKENS, _HIDDEN_SHARE * generated):
        return "hidden"
    return None if tokens else "empty"


class _Passes:
    """The teacher's passes over the splits of one reply. Each holds the end token too, if the reply had one."""

    def __init__(self, teacher: Teacher, speller: Speller, has_ended: bool) -> None:
        self._teacher, self._speller, self.ends = teacher, speller, speller.tokenizer.reply_ends
        self._end = self.ends[:has_ended]
        self._whole: dict[tuple[int, ...], TeacherPass] = {}

    def __call__(self, tokens: Sequence[int]) -> TeacherPass:
        return self._whole.setdefault(tuple(tokens), self._teacher([*tokens, *self._end])).first(len(tokens))

    def ended(self, rows: TeacherPass, loop_onset: int | None, *, may_be_stripped: bool = False) -> TeacherPass:
        """Any end token will do, and so will white space that a server may have taken off."""
        whole = self._whole[tuple(rows.tokens)]
        if not self._end or loop_onset is not None:
            return rows
        endings = (
            logprob
            for token, logprob in zip(whole.top_ids[-1], whole.top_logprobs[-1], strict=True)
            if token in self.ends or (may_be_stripped and not self._speller.pieces[token].strip())
        )
        return whole.model_copy(update={"logprobs": [*rows.logprobs, max([whole.logprobs[-1], *endings])]})

    def saved(self, scored: TeacherPass) -> SavedRows:
        return SavedRows(passes=list(self._whole.values()), scored=list(self._whole).index(tuple(scored.tokens)))


def _wrong_end(rows: TeacherPass, ends: Sequence[int]) -> Literal["early", "late"] | None:
    for place in np.flatnonzero(regrets_of(rows) > _WRONG_END_NATS).tolist():
        if (rows.tokens[place] in ends) != (rows.top_ids[place][0] in ends):
            return "early" if rows.tokens[place] in ends else "late"
    return None


def _score_sampled(
    score: ReplyScore,
    request: GeneratedRequest,
    reply: SavedReply,
    prompt: Sequence[int],
    passes: _Passes,
    speller: Speller,
) -> SavedRows | None:
    """No split is searched for: the likeliest would hide the unlikely tokens that are counted."""
    known = speller.known_tokens(reply, request.reported("completion_tokens"))
    evidence, tokens = known or ("text", speller.split(reply.content))
    if not known and (reason := _why_not_from_text(request, reply, tokens)):
        score.unscored = reason
        return None
    rows = passes(tokens)
    score.evidence, score.draws = evidence, draws_of(prompt, rows, passes.ends)
    return passes.saved(rows)


def score_reply(
    score: ReplyScore,
    request: GeneratedRequest,
    reply: SavedReply,
    beside: SavedReply | None,
    prompt: Sequence[int],
    teacher: Teacher,
    speller: Speller,
) -> SavedRows | None:
    """Fill in a score, and return the rows that it rests on.

    The text is searched even where the tokens are known, so that the reply can be held against that of a server which
    gives only text. A search on one side alone would call equal arms different.
    """
    if reason := _why_unscored(request):
        score.unscored = reason
        return None
    if request.condition in SAMPLED:
        return _score_sampled(score, request, reply, prompt, _Passes(teacher, speller, has_ended=False), speller)
    passes = _Passes(teacher, speller, bool(reply.has_ended) and "\ufffd" not in reply.content)
    scored, ended, tops, split = None, None, None, speller.split(reply.content)
    # Garbage loops from its first token. Cut there, it would weigh next to nothing beside the whole replies.
    onset_in = (lambda _: None) if request.is_garbage else _loop_onset
    if not (reason := _why_not_from_text(request, reply, split)):
        onset = onset_in(split)
        scored = likeliest_split(split[:onset], passes, speller)
        ended = passes.ended(scored, onset, may_be_stripped=True)
        score.evidence, score.from_text, score.loop_onset = "text", _sums(ended), onset
    if known := speller.known_tokens(reply, request.reported("completion_tokens")):
        score.evidence, tokens = known
        score.loop_onset = onset_in(tokens)
        scored = passes(tokens[: score.loop_onset])
        ended = passes.ended(scored, score.loop_onset)
        score.known, entries = _sums(ended), reply.logprobs[: len(scored.tokens)]
        if list(map(speller.token_of, entries)) == scored.tokens and (tops := raw_tops(entries, speller)):
            ours = [dict(zip(*row, strict=True)) for row in zip(scored.top_ids, scored.top_logprobs, strict=True)]
            score.top_kl = math.fsum(map(top_kl, ours, tops))
            if reply.has_ended is not None:
                score.gaps = _gaps(ours, tops)
    if not (scored and ended):
        score.unscored = reason
        return None
    score.signs = _signs(prompt, scored, tops)
    if reply.has_ended is not None and request.condition == ALONE:
        score.draws, score.wrong_end = draws_of(prompt, scored, passes.ends), _wrong_end(ended, passes.ends)
    if beside:
        score.is_same = reply.text == beside.text
        if not score.is_same:
            score.parts_at = shared_tokens(speller.tokenizer, reply.text, beside.text) + 1
    return passes.saved(scored)
