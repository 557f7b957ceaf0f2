"""Cutting a panel's windows from documents."""

import string
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.text import listing
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.prompts.documents import Document
from enginecompare.protocol.panels import Panel
from enginecompare.study.window_files import tokenization, window_file
from enginecompare.study.window_names import context_bucket, length_label, prefix_window_id

# A document that is shorter than a window is taken whole, down to this size.
MIN_WINDOW_TOKENS = 32


def _opening(panel: Panel, document: Document) -> Array:
    """A model that was trained with a BOS predicts far worse without one, and magnifies every difference."""
    return np.array(document.tokenizer.opening if panel.bos else (), np.int64)


def _spans_in_turn(documents: Sequence[Document], panel: Panel) -> Iterator[tuple[Document, int, Array]]:
    """The next stretch of each document, round after round, until all are used up."""
    offsets = dict.fromkeys(documents, 0)
    taken = 0
    while offsets:
        for document, offset in list(offsets.items()):
            opening = _opening(panel, document)
            length = panel.lengths[taken % len(panel.lengths)] - len(opening)
            tokens = document.opening(offset + length).ids[offset:]
            if len(tokens) == length or (offset == 0 and len(tokens) >= MIN_WINDOW_TOKENS):
                offsets[document] += length
                taken += 1
                yield document, offset, np.concatenate([opening, tokens])
            else:
                del offsets[document]


def cut_windows(name: str, panel: Panel, documents: Sequence[Document]) -> list[Window]:
    """The windows of a teacher or reference panel. No two overlap."""
    spans = list(islice(_spans_in_turn(documents, panel), panel.windows or len(documents)))
    if not spans:
        raise InputError(f"Panel {name} has no window: each of its documents has under {MIN_WINDOW_TOKENS} tokens.")
    kinds = list(dict.fromkeys(document.kind for document in documents))
    numbers: Counter[str] = Counter()
    windows = []
    for index, (document, offset, tokens) in enumerate(spans):
        rows = last_rows(len(tokens), panel.scored_rows)
        labels: dict[str, str | int] = {"doc_id": document.id, "domain": document.kind, "token_offset": offset}
        window_id = f"w{index:04d}"
        if panel.kind == "reference":
            block, score_from = string.ascii_uppercase[kinds.index(document.kind) % 26], int(rows[0]) + 1
            labels |= {
                "score_from": score_from,
                "block": block,
                "bucket": context_bucket(score_from),
                "gen_rows": len(rows),
            }
            window_id = f"{block.lower()}{numbers[block]:02d}"
            numbers[block] += 1
        windows.append(Window(window_id, tokens, rows, labels))
    return windows


def cut_prefix_windows(name: str, panel: Panel, documents: Sequence[Document]) -> list[tuple[Window, bytes]]:
    """The windows of a pair panel, each length from the start of each document, with the study's file for each."""
    longest = max(panel.lengths)
    long_enough = (document for document in documents if len(document.opening(longest).ids) == longest)
    chosen = list(islice(long_enough, panel.windows))
    if len(chosen) < (1 if panel.windows else len(documents)):
        short = [
            f"{document.id} ({len(document.opening(longest).ids):,})"
            for document in documents
            if document not in chosen
        ]
        raise InputError(f"Panel {name} needs documents of {longest:,} tokens. Too short: {listing(short)}.")
    windows = []
    for document in chosen:
        opening = _opening(panel, document)
        for length in sorted(panel.lengths):
            tokens = np.concatenate([opening, document.opening(length).ids])[:length]
            rows = last_rows(length, panel.scored_rows)
            window_id = prefix_window_id(document.kind, document.id, length)
            content = window_file(window_id, document, opening, tokens, rows)
            labels: dict[str, str | int] = {
                "doc_id": document.id,
                "doc_type": document.kind,
                "length_bucket": length_label(length),
                "n_score": len(rows),
                "first_position": int(rows[0]) + 1,
                "last_position": int(rows[-1]) + 1,
                "source_file": f"{name}/{window_id}.json",
                "source_sha256": sha256_bytes(content),
                "tokenization": tokenization(opening),
            }
            windows.append((Window(window_id, tokens, rows, labels), content))
    return windows


def shared_row_counts(windows: Sequence[Window], span: int = 32) -> list[int]:
    """For each window, the scored rows that end a run of `span` tokens which another window scores too."""
    hashes = []
    for window in windows:
        padded = np.concatenate([np.zeros(span, np.uint64), window.tokens.astype(np.uint64) + np.uint64(1)])
        rolling = np.zeros(len(window.rows), np.uint64)
        for back in range(span):
            rolling = rolling * np.uint64(0x9E3779B97F4A7C15) + padded[window.rows + 1 + span - back]
        hashes.append(rolling[window.rows + 2 >= span])
    values, windows_with_it = np.unique(np.concatenate([np.unique(runs) for runs in hashes]), return_counts=True)
    shared = values[windows_with_it > 1]
    return [int(np.isin(runs, shared).sum()) for runs in hashes]
