"""How a reply's text was delivered, and from that, which of its tokens the client's clock has seen being made."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from enginecompare.base.stored import Stored
from enginecompare.prompts.tokenizer import Tokenizer

# No model decodes one stream this fast: the reply was held back somewhere and then delivered at once.
BURST_TOK_S = 20_000
BURST_TOKENS = 8
# The fastest services reach this. It is believed unless the span is also a sliver of the reply's whole time.
_FAST_TOK_S = 2_000
_SLIVER = 0.1
_SHORT_SPAN_S = 0.05
_LONGEST_BURST_S = 0.5
_AT_ONCE_S = 0.002
_AT_ONCE_SHARE = 0.2
_TOO_SOON = 0.8
# The tags around an empty piece of reasoning are tokens too.
_FEW_TOKENS = 4
# A template has tokens without text too, so a small surplus does not show hidden reasoning.
_LEAST_SUSPECTED = 8
# The spread of tokens' lengths, relative to their mean, and the standard error that a rate may have from it.
_LENGTH_SPREAD = 0.5
_MOST_ERROR = 0.03
_MOST_UNSEEN = 0.05
# Now and then a character takes several tokens, and they come as one chunk.
_ONE_TO_A_CHUNK = 1.1
_TOKEN_LIKE = re.compile(r" ?(?:[A-Z]?[a-z]{1,7}|[A-Z]{1,2}|\S)|\s{1,4}")

AT_ONCE, BUNDLED, UNSEEN, SUMMARISED = "at-once", "bundled", "unseen", "summarised"
NO_RATE_REASONS = {
    AT_ONCE: "the text was held back and arrived at once; look for a proxy that buffers the stream",
    BUNDLED: "the first chunk held too many of the tokens to tell how many came later; allow longer replies, or name"
    " the server's `tokenizer`",
    UNSEEN: "the server counted far more tokens than the text holds, as when reasoning is hidden; have it stream its"
    " reasoning, or name its `tokenizer`",
    SUMMARISED: "only a part of the reasoning was streamed; have the server stream all of it, or none",
}


class Delivery(Stored):
    """A reply's opening, which is the text that arrived before its pace could be seen, and the size of its text."""

    t_opened: float
    """The opening is the first chunk and all that arrived with it. This is when the last of it came."""
    opening_chunks: int
    opening_tokens: int
    text_tokens: int
    reasoning_tokens: int
    """This and the two before are counted in the text."""
    is_exact: bool
    """Whether the server's own tokenizer counted them. If not, they are estimates from words and marks."""
    usual_gap_s: float
    """The median time between chunks. Those that were read together have none."""
    running_usage: tuple[int, int] | None = None
    """The server's count with the opening and with the last text, if it counts as it goes."""


class Chunk(NamedTuple):
    when: float
    text: str
    tokens_so_far: int | None
    """By the server's count, if its event had one."""


def at_once_s(times: Sequence[float]) -> float:
    """Chunks that follow each other as closely as this were made earlier, and have waited somewhere."""
    return min(_AT_ONCE_S, _AT_ONCE_SHARE * (times[-1] - times[0]) / max(1, len(times) - 1))


def _estimate(text: str) -> int:
    beyond_ascii = len(text.encode(errors="replace")) - len(text)
    return len(_TOKEN_LIKE.findall(text)) + beyond_ascii // 3


def _end_of_opening(chunks: Sequence[Chunk]) -> int:
    times = [chunk.when for chunk in chunks]
    gap = at_once_s(times)
    last = max(index for index, when in enumerate(times) if when - times[0] <= index * gap)
    if len(later := times[last + 1 :]) > 1 and _estimate(chunks[last + 1].text) >= _FEW_TOKENS:
        # A buffer may let the opening go when the next bundle is half made, which then comes too soon.
        usual = (later[-1] - later[0]) / (len(later) - 1)
        if later[0] - times[last] < _TOO_SOON * usual and later[1] - later[0] > gap:
            return last + 1
    return last


def delivery_of(chunks: Sequence[Chunk], reasoning: str, tokenizer: Tokenizer | None) -> Delivery:
    """`tokenizer` is given only if it is the server's."""
    last = _end_of_opening(chunks)
    texts = ["".join(chunk.text for chunk in part) for part in (chunks[: last + 1], chunks)] + [reasoning]
    opening, whole, thought = tokenizer.counts(texts) if tokenizer else map(_estimate, texts)
    delivery = Delivery(
        t_opened=chunks[last].when,
        opening_chunks=last + 1,
        opening_tokens=opening,
        text_tokens=whole,
        reasoning_tokens=thought,
        is_exact=tokenizer is not None,
        usual_gap_s=median([later.when - earlier.when for earlier, later in pairwise(chunks)] or [0.0]),
    )
    if 0 < (opened := chunks[last].tokens_so_far or 0) < (ended := chunks[-1].tokens_so_far or 0):
        delivery.running_usage = opened, ended
    return delivery


class Stream(NamedTuple):
    """What else is known of a reply."""

    tokens: int
    """All that were generated, with the reasoning."""
    reasoning_tokens: int
    """As the server counts them."""
    chunks: int
    ends_in_stop_token: bool
    t_send: float
    t_last: float
    t_end: float
    server_decode_s: float | None


class Cadence(NamedTuple):
    tok_s: float | None
    no_rate: str | None = None
    """A key of NO_RATE_REASONS."""
    hidden_tokens: int = 0
    """Generated and never streamed, beyond a few. The first text is then not the first token."""
    opens_late: bool = False
    """Whether the first text had to wait for later tokens, so that its time is not that of the prefill."""


def _beyond(count: int, in_text: int, is_exact: bool) -> int:
    """The tokens that a text cannot account for, if they are too many for an error of counting."""
    return count - in_text if count > (1.05 if is_exact else 1.25) * in_text + _FEW_TOKENS else 0


def pace_of(delivery: Delivery, stream: Stream) -> Cadence:
    """The rate of the tokens that were made between the opening and the last text."""
    spare = stream.tokens - stream.chunks
    withheld = 0 if delivery.reasoning_tokens else max(0, min(stream.reasoning_tokens, spare))
    shown, span = stream.tokens - withheld, stream.t_last - delivery.t_opened
    hidden = withheld if withheld > _FEW_TOKENS else 0
    surplus = _beyond(shown, max(stream.chunks, delivery.text_tokens), delivery.is_exact)
    suspected = surplus if surplus > _LEAST_SUSPECTED else 0
    if span <= 0:
        is_held = shown >= BURST_TOKENS or shown > stream.chunks + 1
        return Cadence(None, AT_ONCE if is_held else None, hidden + suspected, is_held)

    if delivery.running_usage:
        opening, ended = delivery.running_usage
        covered = ended - opening
        hidden = _beyond(opening, max(delivery.opening_chunks, delivery.opening_tokens), delivery.is_exact)
        opening -= hidden
    else:
        if surplus and delivery.reasoning_tokens and stream.reasoning_tokens > 2 * delivery.reasoning_tokens:
            return Cadence(None, SUMMARISED, surplus)
        has_one_more = shown == stream.chunks + 1 or shown > max(stream.chunks, delivery.text_tokens)
        if stream.ends_in_stop_token and has_one_more:  # it is counted, has no text, and comes after the span
            shown -= 1
        opening, error = _opening_tokens(delivery, shown, stream.chunks)
        covered = shown - opening
        # Unseen tokens need time. If there was next to none outside the span, they were made within it.
        outside = stream.t_end - stream.t_send - span
        if min(surplus, outside * covered / span) > _MOST_UNSEEN * covered:
            return Cadence(None, UNSEEN, hidden + suspected)
        if covered < 1 or error > _MOST_ERROR:
            return Cadence(None, BUNDLED, hidden, opens_late=True)
    if _was_held_back(delivery, stream, opening, covered, span):
        return Cadence(None, AT_ONCE, hidden, opens_late=True)
    waited_s = (opening - 1) * span / covered
    opens_late = opening > _FEW_TOKENS and waited_s > _SLIVER * (delivery.t_opened - stream.t_send)
    return Cadence(covered / span, None, hidden, opens_late)


def _opening_tokens(delivery: Delivery, shown: int, chunks: int) -> tuple[int, float]:
    """How many of the tokens came with the opening, and the standard error that this leaves in a rate."""
    least = delivery.opening_chunks
    most = least + max(0, shown - chunks)
    share = round(shown * delivery.opening_tokens / max(1, delivery.text_tokens))
    opening = min(most, max(least, share))
    is_counted = delivery.is_exact and abs(shown - delivery.text_tokens) <= 1 + _MOST_UNSEEN * shown
    is_one_to_a_chunk = shown <= _ONE_TO_A_CHUNK * chunks + 1
    if is_counted or opening >= shown or (opening == least and (is_one_to_a_chunk or least == 1)):
        return opening, 0.0
    return opening, _LENGTH_SPREAD * math.sqrt(1 / (shown - opening) - 1 / shown)


def _was_held_back(delivery: Delivery, stream: Stream, opening: int, covered: int, span: float) -> bool:
    """A long prefill also leaves the span a sliver of the whole time, but the tokens then come at an ordinary pace."""
    if opening + covered < BURST_TOKENS:
        return False
    rate, is_sliver = covered / span, span < _SLIVER * (stream.t_last - stream.t_send)
    if stream.server_decode_s and rate > 1.5 * stream.tokens / stream.server_decode_s:
        return True
    # A pause in the midst of a burst lowers its rate, but leaves the usual gap as it was.
    is_crowded = delivery.usual_gap_s < 1 / _FAST_TOK_S and span < _LONGEST_BURST_S
    is_burst = rate > _FAST_TOK_S or is_crowded or (opening >= BURST_TOKENS and span < _SHORT_SPAN_S)
    return rate > BURST_TOK_S or (is_sliver and is_burst)
