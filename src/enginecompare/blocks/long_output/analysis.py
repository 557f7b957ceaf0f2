"""Analysing and judging saved replies. It needs no engine, and gives the same on every machine.

Only the part in which the reply ended is looked at, so an answer that restates its reasoning is no loop. There are
four ways to be one:

- exact: the ending is three or more copies of one stretch;
- blank: the reply was cut off in a long stretch of white space;
- counted: the reply was cut off in a numbered list whose items are all the same words;
- near: the ending is prose in which, with numbers ignored, nearly every phrase has been said twice before.

Tables and arrays repeat by nature, so the last does not apply to them.
"""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np

from enginecompare.base.chats import split_reasoning
from enginecompare.base.console import progress, warn
from enginecompare.base.files import inside
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import write_json
from enginecompare.base.repeats import periodic_ending, run_names, times_seen_before, window_means
from enginecompare.base.windows import Array
from enginecompare.blocks.long_output.checkers.judge import Judge
from enginecompare.blocks.long_output.plan import declared_stages
from enginecompare.blocks.long_output.records import (
    Analyses,
    LongRequest,
    Loop,
    PositionRate,
    PositionRates,
    ReplyAnalysis,
    ReplyText,
    StagesReceipt,
    analyses_beside,
    by_text,
    read_reply_text,
)
from enginecompare.client.delivery import at_once_s
from enginecompare.client.reply import CONTENT, REASONING
from enginecompare.client.request import REPEAT_LIMIT
from enginecompare.layouts.loop_flag import study_detector
from enginecompare.prompts.grading import UNGRADED
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer
from enginecompare.prompts.tokenizer import Encoding, Tokenizer
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.sources import ImageSource
from enginecompare.protocol.stages import AnalysisSizes
from enginecompare.runs.run import Run

_PIECE = re.compile(r"(\d+)|([A-Za-z\xc0-\u024f\u0370-\u052f']+|\w)|\S")
_COUNTER = re.compile(r"(?<![\w.,])(\d{1,6})[.):](?![\d.])")
_COPIES, _COUNTED_ITEMS = 3, 8
# The last token of a reply that is cut off may be half a word, which tokenizes differently.
_RAGGED_TOKENS = 3
_PHRASE_PIECES = 5
_SAID_BEFORE_SHARE = 0.8
_PROSE_WORD_SHARE = 0.6
_SPANS_IN_WINDOW = 16


def find_loop(text: str, encoding: Encoding, sizes: AnalysisSizes, *, cut_off: bool) -> Loop | None:
    """The loop in which the reasoning or the answer ends, if any. Its onset counts from the start of that text."""
    ids = encoding.ids
    ragged = _RAGGED_TOKENS if cut_off else 0
    for end in range(len(ids), max(0, len(ids) - ragged - 1), -1):
        if ending := periodic_ending(ids[:end], sizes.min_loop, _COPIES):
            length, period = ending
            return Loop(kind="exact", onset=end - length, period=period)
    # A tokenizer packs white space into few tokens, and words and marks leave it out.
    if cut_off and len(text) - len(text.rstrip()) >= sizes.min_loop:
        return Loop(
            kind="blank", onset=int(np.searchsorted(encoding.ends, len(text.rstrip()), side="right")), period=None
        )
    if cut_off and (start := _counted_list_start(text, sizes.min_loop)) is not None:
        return Loop(kind="counted", onset=int(np.searchsorted(encoding.ends, start, side="right")), period=None)
    # A near loop has to go on for longer than an exact one before it can be told from a refrain.
    start = _near_loop_start(text, max(sizes.min_loop, sizes.window // _SPANS_IN_WINDOW))
    if start is None:
        return None
    return Loop(kind="near", onset=int(np.searchsorted(encoding.ends, start, side="right")), period=None)


def broken_off_loop(text: str, encoding: Encoding, token_chars: int) -> Loop:
    """The repetition of a text's last token, which the server ended before it was long enough to be found."""
    token, before = text[-token_chars:].strip(), text.rstrip()
    while token and before.endswith(token):
        before = before.removesuffix(token).rstrip()
    return Loop(kind="broken-off", onset=int(np.searchsorted(encoding.ends, len(before), side="right")), period=1)


def pieces_encoding(text: str) -> Encoding:
    """Words, numbers and marks in place of tokens, for a protocol that names no tokenizer."""
    matches = list(_PIECE.finditer(text))
    return Encoding(_numbered([match[0] for match in matches]), np.array([match.end() for match in matches], np.int64))


def _numbered(pieces: list[str]) -> Array:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(piece, len(numbers)) for piece in pieces], np.int64)


def _counted_list_start(text: str, span: int) -> int | None:
    """The character from which only the items' own numbers change. Rows of data differ in other numbers too."""
    counters = list(_COUNTER.finditer(text))
    items = [(int(one[1]), text[one.end() : later.start()].strip()) for one, later in pairwise(counters)]
    steps = [one[0] + 1 == later[0] for one, later in pairwise(items)]
    ending = periodic_ending(_numbered([words for _, words in items]), _COUNTED_ITEMS, _COPIES)
    if ending is None or not all(steps[1 - ending[0] :]) or not any(map(str.isalpha, items[-1][1])):
        return None
    start = counters[-1 - ending[0]].start()
    is_last = len(text) - counters[-1].end() <= 2 * max(len(words) for _, words in items[-ending[1] :]) + 8
    return start if is_last and len(_PIECE.findall(text, start)) >= span else None


def _near_loop_start(text: str, span: int) -> int | None:
    """The character from which every stretch of `span` pieces is mostly phrases that were said twice before."""
    matches = list(_PIECE.finditer(text))
    if (
        len(matches) < span + _PHRASE_PIECES
        or np.mean([bool(match[2]) for match in matches[-span:]]) < _PROSE_WORD_SHARE
    ):
        return None
    ids = _numbered(["0" if match[1] else match[0].casefold() for match in matches])
    worn = times_seen_before(run_names(ids, _PHRASE_PIECES)) >= _COPIES - 1
    covered = np.convolve(worn, np.ones(_PHRASE_PIECES)) > 0
    shares = window_means(covered, span)
    if shares[-1] < _SAID_BEFORE_SHARE:
        return None
    fresh = np.flatnonzero(shares < _SAID_BEFORE_SHARE)
    first = int(fresh[-1]) + 1 if len(fresh) else 0
    return matches[first + int(covered[first:].argmax())].start()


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


# Raised when a reply would be analysed otherwise, so that stored analyses are made again.
METHOD = 2


def sandbox_image(protocol: Protocol) -> str | None:
    image = protocol.sources.get(protocol.block_l.sandbox_image or "") if protocol.block_l else None
    return image.reference if isinstance(image, ImageSource) else None


class ReplyJudging:
    def __init__(self, run: Run) -> None:
        self.checkers = {one.entry.id: one.checker or UNGRADED for one in load_prompts(run, "l").prompts}
        self._tokenizer, self._sizes = load_tokenizer(run), declared_stages(run.protocol).analysis
        self._judge = Judge(run.bundle.under, sandbox_image(run.protocol))

    def analysis(self, request: LongRequest, text_folder: Path) -> ReplyAnalysis:
        text = read_reply_text(inside(text_folder, request.text_file), request.text_file_sha256)
        analysis = analyse_reply(text, request.finish_reason, request.completion_tokens, self._tokenizer, self._sizes)
        analysis.request_id, analysis.text_file_sha256 = request.request_id, request.text_file_sha256
        # What came before an error is not an answer: it is judged as empty, so no code of it runs.
        content, calls = ("", []) if request.error else (text.content, text.tool_calls)
        analysis.check = self._judge.judge(self.checkers[request.prompt_id], content, text.reasoning, calls)
        return analysis


def analyse_replies(run: Run, name: str | Path, text_folder: Path, *, again: bool = False) -> None:
    """Bring a receipt's analysis up to date. Replies that were left unchecked are tried again."""
    if (receipt := run.read(name, StagesReceipt)) is None:
        return
    place, index, sizes = analyses_beside(Path(name)), PROMPT_INDEX.path("l"), declared_stages(run.protocol).analysis
    inputs = run.inputs(index, name) if isinstance(name, str) else run.inputs(index)
    settings, earlier = fingerprint(METHOD, sizes.declared(), inputs[index]), run.read(place, Analyses)
    known = by_text(earlier.results if earlier and earlier.fingerprint == settings and not again else [])

    results, todo = [], []
    for request in receipt.requests:
        analysis = known.get((request.request_id, request.text_file_sha256))
        if analysis is None or (analysis.check.is_unchecked and (text_folder / request.text_file).is_file()):
            todo.append(request)
        else:
            results.append(analysis)
    if todo:
        judging = ReplyJudging(run)
        with progress(f"Analysing the replies of {receipt.label}", len(todo)) as advance:
            for request in todo:
                analysis = judging.analysis(request, text_folder)
                if (published := analysis.check.published()) != analysis.check:
                    write_json(
                        inside(text_folder, request.text_file.replace(".json.gz", ".check.json")), analysis.check
                    )
                analysis.check = published
                results.append(analysis)
                advance(1)
    results.sort(key=lambda analysis: analysis.request_id)
    for reason in sorted({analysis.check.reason for analysis in results if analysis.check.is_unchecked}):
        remedy = run.command("block-l", receipt.label, "--analyse")
        warn(f"Some replies are unchecked: {reason} Then, for this arm and any later one: {remedy}", cause=str(reason))
    record = Analyses(
        label=receipt.label, method=METHOD, fingerprint=settings, sizes=sizes.model_dump(), results=results
    )
    run.write(place, record, inputs)
