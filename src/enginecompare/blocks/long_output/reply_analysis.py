"""The analysis of one saved reply. It needs no engine, and gives the same result every time."""

import numpy as np

from enginecompare.base.reasoning import split_reasoning
from enginecompare.blocks.long_output.analysis_record import ReplyAnalysis
from enginecompare.blocks.long_output.loops import broken_off_loop, find_loop, pieces_encoding
from enginecompare.blocks.long_output.receipt import PositionRate, PositionRates
from enginecompare.blocks.long_output.reply_texts import ReplyText
from enginecompare.client.delivery import at_once_s
from enginecompare.client.reply import CONTENT, REASONING
from enginecompare.client.request import REPEAT_LIMIT
from enginecompare.layouts.loop_flag import study_detector
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.stages import AnalysisSizes


def analyse_reply(
    text: ReplyText, finish_reason: str | None, completion: int | None, tokenizer: Tokenizer, sizes: AnalysisSizes
) -> ReplyAnalysis:
    """Lengths, loops and decode rate by position. Without a tokenizer, positions count words and marks."""
    exact = tokenizer.name is not None
    encode = tokenizer.encode if exact else pieces_encoding
    leaked, answer = split_reasoning(text.content)
    reasoning = text.reasoning + leaked
    thought, said = encode(reasoning), encode(answer)
    total, cut_off = len(thought.ids) + len(said.ids), finish_reason != "stop"
    ends_in_answer = bool(answer.strip()) or len(answer) >= sizes.min_loop
    ending, encoding = (answer, said) if ends_in_answer else (reasoning, thought)
    loop = find_loop(ending, encoding, sizes, cut_off=cut_off)
    if not loop and finish_reason == REPEAT_LIMIT:
        loop = broken_off_loop(ending, encoding, text.chunk_chars[-1])
    if loop:
        loop.onset += len(thought.ids) if ends_in_answer else 0
        loop.onset_in = "content" if ends_in_answer else "reasoning"
    spread_evenly = None if exact else text.timed_tokens or completion or 0
    return ReplyAnalysis(
        unit=f"tokens of {tokenizer.name}" if exact else "words and marks",
        reasoning_tokens=len(thought.ids),
        content_tokens=len(said.ids),
        retokenized_tokens=total,
        drift=completion - total if exact and completion is not None else None,
        loop=loop,
        study_detector=study_detector(thought.ids, said.ids, sizes) if exact else None,
        position_rates=_position_rates(text, thought, said, len(reasoning), spread_evenly, sizes.rate_bucket),
    )


def _position_rates(
    text: ReplyText, thought: Encoding, said: Encoding, reasoning_chars: int, completion: int | None, bucket: int
) -> PositionRates:
    """`completion` is given where tokens cannot be placed, and must be spread evenly over the characters."""
    sizes, kinds = np.array(text.chunk_chars, np.int64), np.array(list(text.chunk_kind), "U1")
    # Offsets into reasoning and content joined, whichever kinds the chunks had.
    offsets = np.where(
        kinds == CONTENT,
        len(text.reasoning) + np.cumsum(np.where(kinds == CONTENT, sizes, 0)),
        np.cumsum(np.where(kinds == REASONING, sizes, 0)),
    )
    if completion is None:
        positions = np.searchsorted(np.concatenate([thought.ends, reasoning_chars + said.ends]), offsets, side="right")
    else:
        positions = np.cumsum(sizes) * completion // max(1, sizes.sum())
    reached = np.maximum.accumulate(positions) if len(positions) else np.zeros(1, np.int64)
    starts = np.arange(0, reached[-1] + 1, bucket)
    entries = np.searchsorted(reached, starts)
    if text.timed_tokens and text.chunk_t:
        # A bucket begins and ends where a burst of chunks does, since only then have all tokens made so far arrived.
        burst_ends = np.flatnonzero(np.diff(text.chunk_t, append=np.inf) > at_once_s(text.chunk_t))
        entries = burst_ends[np.searchsorted(burst_ends, entries)]
    buckets = []
    for start, first, last in zip(starts.tolist(), entries.tolist(), entries[1:].tolist(), strict=False):
        seconds = text.chunk_t[last] - text.chunk_t[first]
        # The tokens that really arrived in that time: the first chunk's own were made before the clock started.
        is_timed = seconds > 0 and text.timed_tokens != 0
        rate = round(int(reached[last] - reached[first]) / seconds, 2) if is_timed else None
        buckets.append(PositionRate(start=start, tok_s=rate))
    method = "retokenized" if completion is None else "by characters"
    return PositionRates(bucket_tokens=bucket, method=method, buckets=buckets)
