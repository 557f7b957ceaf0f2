"""Whether a reply ends in a loop.

Only the part in which the reply ended is looked at, so an answer that restates its reasoning is no loop. There are
three ways to be one:

- exact: the ending is three or more copies of one stretch;
- blank: the reply was cut off in a long stretch of white space;
- near: the ending is prose in which, with numbers ignored, nearly every phrase has been said twice before.

Tables and arrays repeat by nature, so the last does not apply to them.
"""

import re

import numpy as np

from enginecompare.base.windows import Array
from enginecompare.blocks.long_output.analysis_record import Loop
from enginecompare.prompts.tokenizer import Encoding
from enginecompare.protocol.stages import AnalysisSizes
from enginecompare.stats.repeats import periodic_ending, run_names, times_seen_before, window_means

_PIECE = re.compile(r"(\d+)|([A-Za-z\xc0-\u024f\u0370-\u052f']+|\w)|\S")
_COPIES = 3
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
