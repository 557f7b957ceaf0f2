"""The analysis of one saved reply. It needs no engine, and gives the same result every time."""

from dataclasses import asdict

import numpy as np

from enginecompare.base.jsonio import Json
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.blocks import Analysis
from enginecompare.serving.loops import find_loop, pieces_encoding
from enginecompare.serving.reply import CONTENT, REASONING, THINK_CLOSE
from enginecompare.serving.reply_texts import ReplyText
from enginecompare.serving.study_loops import study_detector


def split_reply(text: ReplyText) -> tuple[str, str]:
    """Reasoning and answer, also where the server sent its reasoning as content."""
    leaked, tag, answer = text.content.rpartition(THINK_CLOSE)
    if not tag and text.content.lstrip().startswith("<think>"):
        return text.reasoning + text.content, ""
    return text.reasoning + leaked + tag, answer


def analyse_reply(text: ReplyText, request: Json, tokenizer: Tokenizer, sizes: Analysis) -> Json:
    """Lengths, loops and decode rate by position. Without a tokenizer, positions count words and marks."""
    encode = tokenizer.encode if tokenizer.name else pieces_encoding
    reasoning, answer = split_reply(text)
    thought, said = encode(reasoning), encode(answer)
    total = len(thought.ids) + len(said.ids)
    in_answer = bool(answer.strip())
    last_part = (answer, said) if in_answer else (reasoning, thought)
    loop = find_loop(*last_part, sizes, cut_off=request.get("finish_reason") != "stop")
    place = (
        {"onset": loop.onset + len(thought.ids) * in_answer, "onset_in": "content" if in_answer else "reasoning"}
        if loop
        else {}
    )
    completion = request.get("completion_tokens")
    exact = tokenizer.name is not None
    return {
        "unit": f"tokens of {tokenizer.name}" if exact else "words and marks",
        "reasoning_tokens": len(thought.ids),
        "content_tokens": len(said.ids),
        "retokenized_tokens": total,
        "drift": completion - total if exact and completion is not None else None,
        "loop": asdict(loop) | place if loop else None,
        "study_detector": study_detector(thought.ids, said.ids, sizes) if exact else None,
        "position_rates": _position_rates(
            text, thought, said, len(reasoning), None if exact else completion or 0, sizes.rate_bucket
        ),
    }


def _position_rates(
    text: ReplyText, thought: Encoding, said: Encoding, reasoning_chars: int, completion: int | None, bucket: int
) -> Json:
    """`completion` is given where tokens cannot be placed, and must be spread evenly over the characters."""
    sizes, kinds = np.array(text.chunk_chars, np.int64), np.array(list(text.chunk_kind), "U1")
    # Offsets into reasoning and content joined, whichever kinds the chunks had.
    offsets = np.where(
        kinds == CONTENT,
        len(text.reasoning) + np.cumsum(sizes * (kinds == CONTENT)),
        np.cumsum(sizes * (kinds == REASONING)),
    )
    if completion is None:
        positions = np.searchsorted(np.concatenate([thought.ends, reasoning_chars + said.ends]), offsets, side="right")
    else:
        positions = np.cumsum(sizes) * completion // max(1, sizes.sum())
    reached = np.maximum.accumulate(positions) if len(positions) else np.zeros(1, np.int64)
    starts = np.arange(0, reached[-1] + 1, bucket)
    entries = np.searchsorted(reached, starts)
    buckets = []
    for start, first, last in zip(starts.tolist(), entries.tolist(), entries[1:].tolist(), strict=False):
        seconds = text.chunk_t[last] - text.chunk_t[first]
        # The tokens that really arrived in that time: the first chunk's own were made before the clock started.
        buckets.append(
            {"start": start, "tok_s": round(int(reached[last] - reached[first]) / seconds, 2) if seconds > 0 else None}
        )
    return {
        "bucket_tokens": bucket,
        "method": "retokenized" if completion is None else "by characters",
        "buckets": buckets,
    }
