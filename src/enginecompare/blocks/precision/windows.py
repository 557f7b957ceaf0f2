"""A panel's windows: cut from documents, built into the prompt set, and read back."""

import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import json_bytes
from enginecompare.base.text import capitalised, counted, listing, read_text
from enginecompare.base.windows import Array, Draw, Window, last_rows
from enginecompare.blocks.precision.records import PANEL_PLAN, PanelPlan, PublishedRows, TextShare, WindowRecord
from enginecompare.compare.bootstrap import splitmix64
from enginecompare.display.page import listed
from enginecompare.layouts.plans import (
    context_bucket,
    labels_of,
    length_label,
    plan_bytes,
    prefix_index,
    prefix_window_id,
    read_plan,
    registry_bytes,
    tokenization,
    window_file,
)
from enginecompare.layouts.reference_files import read_reference_set, read_teacher_set
from enginecompare.layouts.row_sources import ReferenceFacts
from enginecompare.prompts.documents import Document
from enginecompare.prompts.prompt_set import PromptBuild, checked_file
from enginecompare.protocol.panels import Panel
from enginecompare.runs.artifacts import Input
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import Fetched
from enginecompare.sources.quantising import MAX_CALIBRATION_BYTES
from enginecompare.sources.record import SOURCE
from enginecompare.sources.sketch_files import Shelf, spelling_sha256

# A document that is shorter than a window is taken whole, down to this size.
MIN_WINDOW_TOKENS = 32
# In characters for each token of a window. A passage ends with a shorter window, which speaks for long passages. But
# about four are tokenised for each window that is drawn, so a text that is not short gets short ones.
_SHORT_TEXT, _LONG_PASSAGE, _SHORT_PASSAGE = 8192, 512, 32
_MOST_TOKENS_A_CHARACTER = 4
_RUN_TOKENS, _MOST_SEEN = 32, 0.05


class _Span(NamedTuple):
    document: Document
    start: int
    end: int
    """Both count the document's tokens."""
    tokens: Array
    rows: Array
    passage_offset: int = 0


def _opening(panel: Panel, document: Document) -> Array:
    """A model that was trained with a BOS predicts far worse without one, and magnifies every difference."""
    return np.array(document.tokenizer.opening if panel.bos else (), np.int64)


def _as_llama_perplexity_reads(document: Document) -> Document:
    """Without the file's last line break, and with control tokens spelt out."""
    text, last = document.text, document.text.length - 1
    has_break = text.part(last, last + 1).head(1) == "\n"
    return replace(document, text=text.part(0, last) if has_break else text, spells_controls=True)


def _assistant_span(document: Document, turns: Sequence[tuple[int, int]], length: int) -> _Span | None:
    """A conversation's start, with the rows that predict the assistant's tokens. Its template has put any BOS."""
    encoding = document.opening(length)
    ends = encoding.ends[1:]
    rows = np.flatnonzero(np.any([(start < ends) & (ends <= end) for start, end in turns], axis=0))
    return _Span(document, 0, int(rows[-1]) + 2, encoding.ids[: rows[-1] + 2], rows) if len(rows) else None


def _spans_in_turn(documents: Sequence[Document], panel: Panel) -> Iterator[_Span]:
    """The next stretch of each document, round after round, until all are used up."""
    in_chunks = panel.cut == "llama-perplexity"
    offsets = dict.fromkeys(map(_as_llama_perplexity_reads, documents) if in_chunks else documents, 0)
    taken = 0
    while offsets:
        for document, offset in list(offsets.items()):
            opening, length = _opening(panel, document), panel.lengths[taken % len(panel.lengths)]
            if document.turns is not None:
                del offsets[document]
                if span := _assistant_span(document, document.turns, length):
                    taken += 1
                    yield span
                continue
            own = length - len(opening)
            ids = document.opening(offset + own).ids[offset:]
            if len(ids) == own or (offset == 0 and len(ids) >= MIN_WINDOW_TOKENS and not in_chunks):
                # llama-perplexity writes the BOS over a chunk's first token, which is then never seen.
                offsets[document] += length if in_chunks else own
                taken += 1
                tokens = np.concatenate([opening, ids])
                yield _Span(document, offset, offset + len(ids), tokens, _rows(panel, len(tokens)))
            else:
                del offsets[document]


def _spans_below(documents: Sequence[Document], panel: Panel, size: int, bound: float) -> Iterator[tuple[float, _Span]]:
    """The windows whose random key, from 0 to 1, lies below a bound. `size` is that of a passage.

    A passage has a key for every window that it could hold if each byte were a token. So each window of the text is as
    likely to be taken as any other, and yet only passages with a key below the bound are tokenised.
    """
    length, used = panel.lengths[0], 0

    def keys(count: int) -> list[float]:
        nonlocal used
        used += count
        return list(splitmix64(panel.seed, used - count, count) / 2.0**64)

    for document in documents:
        if document.turns is not None:
            if (key := keys(1)[0]) < bound and (span := _assistant_span(document, document.turns, length)):
                yield key, span
            continue
        opening, offset = _opening(panel, document), 0
        own = length - len(opening)
        for passage in document.text.passages(size):
            if min(drawn := keys(len(passage.encode(errors="replace")) // own + 2)) < bound:
                ids = document.tokenizer.ids(passage)
                for key, start in zip(drawn, range(0, len(ids), own), strict=False):
                    if key < bound and len(part := ids[start : start + own]) >= min(own, MIN_WINDOW_TOKENS):
                        tokens = np.concatenate([opening, part])
                        yield key, _Span(document, start, start + len(part), tokens, _rows(panel, len(tokens)), offset)
            offset += len(passage)


def _drawn_spans(documents: Sequence[Document], panel: Panel, seen: "SeenText") -> tuple[list[_Span], Draw]:
    """A larger sample begins with the windows of a smaller one."""
    length, characters = panel.lengths[0], sum(document.text.length for document in documents)
    wanted = panel.windows if isinstance(panel.windows, int) else characters * _MOST_TOKENS_A_CHARACTER
    size = length * (_LONG_PASSAGE if characters <= _SHORT_TEXT * length else _SHORT_PASSAGE)
    bound = 5 * wanted * length / characters
    while True:
        found = [one for one in _spans_below(documents, panel, size, bound) if not seen.holds(one[1])]
        if len(found) > wanted or bound > 1:
            break
        bound *= 2
    spans = [span for _, span in sorted(found, key=lambda one: one[0])[:wanted]]
    return spans, Draw(documents=len(documents), characters=characters, is_whole=len(found) <= wanted)


def _rows(panel: Panel, length: int) -> Array:
    if panel.cut == "llama-perplexity":
        return np.arange(length // 2, length - 1)
    return last_rows(length, panel.scored_rows)


def _share(documents: Sequence[Document], tokens_taken: Mapping[Document, int]) -> TextShare:
    return TextShare(
        documents=len(documents),
        documents_taken=len(tokens_taken),
        characters=sum(document.text.length for document in documents),
        characters_taken=sum(int(document.opening(count).ends[-1]) for document, count in tokens_taken.items()),
    )


def _run_hashes(tokens: Array, rows: Array) -> Array:
    """For each row that ends one, a hash of the run of tokens up to the one that it predicts."""
    rows, hashes = rows[rows + 2 >= _RUN_TOKENS], np.asarray(tokens, np.uint64) + np.uint64(1)
    rolling = np.zeros(len(rows), np.uint64)
    for back in range(_RUN_TOKENS):
        rolling = rolling * np.uint64(0x9E3779B97F4A7C15) + hashes[rows + 1 - back]
    return rolling


class SeenText:
    """The text that went into making an arm, such as that of its imatrix."""

    def __init__(self, texts: Sequence[Array] = ()) -> None:
        self._runs = {run for ids in texts for run in _run_hashes(ids, np.arange(len(ids) - 1)).tolist()}

    def holds(self, window: Window | _Span) -> bool:
        """Whether more of a window is in it than a stock phrase would explain."""
        runs = _run_hashes(window.tokens, window.rows).tolist() if self._runs else []
        return sum(run in self._runs for run in runs) > _MOST_SEEN * len(runs)


def cut_windows(
    heading: str, panel: Panel, documents: Sequence[Document], seen: SeenText | None = None
) -> tuple[list[Window], TextShare | Draw]:
    """Windows of which no two overlap."""
    unseen = seen or SeenText()
    if panel.cut == "random":
        spans, draw = _drawn_spans(documents, panel, unseen)
    else:
        wanted = None if panel.windows == "all" else panel.windows or len(documents)
        spans, draw = list(islice(filterfalse(unseen.holds, _spans_in_turn(documents, panel)), wanted)), None
    if not spans and seen:
        raise InputError(f"{heading} has no window: all of its text went into making an arm. Score another text.")
    if not spans and any(document.turns is not None for document in documents):
        raise InputError(
            f"{heading} has no window: in no conversation does the assistant speak within a window's length."
        )
    if not spans:
        fewest = panel.lengths[0] if panel.cut == "llama-perplexity" else MIN_WINDOW_TOKENS
        advice = " To make one text of them, give the documents `join`." if len(documents) > 1 else ""
        raise InputError(f"{heading} has no window: each of its documents has under {fewest} tokens.{advice}")
    kinds = list(dict.fromkeys(document.kind for document in documents))
    numbers: Counter[str] = Counter()
    windows = []
    for index, (document, offset, _, tokens, rows, passage) in enumerate(spans):
        labels: dict[str, str | int] = {"doc_id": document.id, "domain": document.kind, "token_offset": offset}
        labels |= {"passage_offset": passage} if passage else {}
        window_id = f"w{index:04d}"
        if panel.kind == "pair":
            labels |= {"doc_type": document.kind, "length_bucket": length_label(len(tokens))}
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
    return windows, draw or _share(documents, {span.document: span.end for span in spans})


def cut_prefix_windows(name: str, panel: Panel, documents: Sequence[Document]) -> tuple[dict[Window, bytes], TextShare]:
    """The windows of a pair panel, each length from the start of each document, with the study's file for each."""
    longest = max(panel.lengths)
    long_enough = (document for document in documents if len(document.opening(longest).ids) == longest)
    chosen = list(islice(long_enough, None if panel.windows == "all" else panel.windows))
    if len(chosen) < (1 if panel.windows else len(documents)):
        short = [
            f"{document.id} ({len(document.opening(longest).ids):,})"
            for document in documents
            if document not in chosen
        ]
        raise InputError(f"Panel {name} needs documents of {longest:,} tokens. Too short: {listing(short)}.")
    windows = {}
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
            windows[Window(window_id, tokens, rows, labels)] = content
    return windows, _share(documents, dict.fromkeys(chosen, longest))


def shared_row_counts(windows: Sequence[Window]) -> list[int]:
    """For each window, the scored rows that end a run of tokens which another window scores too."""
    hashes = [_run_hashes(window.tokens, window.rows) for window in windows]
    values, windows_with_it = np.unique(np.concatenate([np.unique(runs) for runs in hashes]), return_counts=True)
    shared = values[windows_with_it > 1]
    return [int(np.isin(runs, shared).sum()) for runs in hashes]


_TOKENS_FILE = "cuteafd-plan"


def build_panel(build: PromptBuild, name: str, panel: Panel) -> None:
    plan = PanelPlan(
        panel=name,
        kind=panel.kind,
        source=panel.source,
        vocab=0,
        reference=ReferenceFacts(),
        published={},
        errors=[],
        files={},
        windows=[],
    )
    files: dict[str, bytes] = {}
    heading = capitalised(build.protocol.title_of(name))
    documents = [document for key in panel.documents for document in build.library.documents(key)]
    seen_files = [one.folder / file for one in map(build.locate, build.protocol.seen_sources) for file in one.files]
    seen = SeenText([build.tokenizer.ids(read_text(file, MAX_CALIBRATION_BYTES)) for file in seen_files])
    if panel.source:
        windows = _read_published(plan, panel, build.locate(panel.source))
    elif panel.windows_from:
        windows = _read_sketched(plan, panel, build)
    elif panel.takes_prefixes:
        cut, plan.text = cut_prefix_windows(name, panel, documents)
        windows = list(cut)
        files = {str(window.labels["source_file"]): content for window, content in cut.items()}
        files[f"{name}/index.json"] = json_bytes(prefix_index(windows))
    else:
        windows, share = cut_windows(heading, panel, documents, seen if seen_files else None)
        setattr(plan, "draw" if isinstance(share, Draw) else "text", share)
        if panel.kind == "reference":
            plan.reference = ReferenceFacts(teacher=panel.teacher, top_k=panel.reference_top_k)

    if flattering := [window.id for window in windows if seen.holds(window)]:
        raise InputError(
            f"In {heading}, the text of {listing(flattering)} went into making an arm. Score another text."
        )
    plan.vocab = build.protocol.vocab or plan.vocab or build.tokenizer.size
    if not plan.vocab:
        raise InputError(f"The vocabulary of panel {name} is not known: set `vocab` or `tokenizer`.")
    if plan.reference.top_k:
        plan.reference.top_k = min(plan.reference.top_k, plan.vocab)
    _require_expected_tokens(name, panel, windows, plan.vocab)
    for kind, data in (
        (_TOKENS_FILE, plan_bytes(plan.vocab, windows)),
        ("vllm-registry", registry_bytes(name, plan.vocab, windows)),
    ):
        plan.files[kind] = Input(path=f"plans/{name}.{kind}.json", sha256=sha256_bytes(data))
        files[plan.files[kind].path] = data
    plan.windows = list(map(WindowRecord.of, windows))
    for window, shared in zip(plan.windows, shared_row_counts(windows), strict=True):
        window.shared_rows = shared

    build.files |= files
    build.records[PANEL_PLAN.path(name)] = plan
    build.counts[name] = "up to " * (len(panel.looks(len(windows))) > 1) + counted(len(windows), "window")
    hashes = {file.rpartition("/")[2]: sha256_bytes(data) for file, data in files.items()}
    for file, expected in panel.file_sha256.items():
        if hashes.get(file) != expected:
            build.warnings.append(f"{file} does not have the hash that the protocol expects.")
    if isinstance(panel.windows, int) and not (panel.takes_prefixes or panel.goal) and len(windows) < panel.windows:
        build.warnings.append(
            f"{heading} asks for {panel.windows} windows, and its documents have text for {len(windows)}."
        )


def _read_published(plan: PanelPlan, panel: Panel, source: Fetched) -> list[Window]:
    rows = (read_teacher_set if panel.kind == "teacher" else read_reference_set)(source.folder / panel.folder)
    plan.vocab, plan.reference, plan.errors = rows.vocab or 0, rows.facts, rows.errors
    for window_id, path in rows.files.items():
        file = path.relative_to(source.folder).as_posix()
        plan.published[window_id] = PublishedRows(file=file, sha256=source.files.get(file) or sha256_file(path))
    return rows.windows


def _read_sketched(plan: PanelPlan, panel: Panel, build: PromptBuild) -> list[Window]:
    source = build.locate(panel.windows_from or "")
    shelf = Shelf.of_file(source.folder / next(iter(source.files)))
    index, windows = shelf.index, shelf.windows()
    if index.tokenizer and index.tokenizer != spelling_sha256(build.tokenizer.pieces(), windows):
        raise InputError(
            f"The sketch {shelf.path.name} is of {index.model}, whose tokens are not those of the tokenizer"
            f" {build.tokenizer.name}. These files are of another model."
        )
    plan.vocab, plan.draw, plan.given_text = index.vocab, index.draw, index.text
    return windows


def _require_expected_tokens(name: str, panel: Panel, windows: list[Window], vocab: int) -> None:
    for window in windows:
        window.require_vocabulary(vocab)
    hashes = {window.id: window.sha256 for window in windows}
    if wrong := [window_id for window_id, value in panel.tokens_sha256.items() if hashes.get(window_id) != value]:
        raise InputError(
            f"In panel {name}, the tokens of {listing(wrong)} do not have the pinned hash: the tokenizer or the text "
            "is not the protocol's. To go on regardless, extend the protocol with "
            f'without = ["panels.{name}.tokens_sha256"].'
        )


def load_windows(run: Run, plan: PanelPlan) -> list[Window]:
    tokens = plan.files[_TOKENS_FILE]
    _, windows = read_plan(checked_file(run, tokens.path, tokens.sha256))
    described = zip(windows, plan.windows, strict=True)
    return [replace(window, labels=labels_of(record.as_json())) for window, record in described]


def describe_text(run: Run, panel: str) -> str:
    """What a stranger would know it by."""
    protocol, plan = run.protocol, run.find(PANEL_PLAN, panel)
    if plan and plan.given_text:
        return plan.given_text
    records = filter(None, (run.find(SOURCE, key) for key in protocol.text_sources(panel)))
    own = (protocol.documents[name].file for name in protocol.panels[panel].documents)
    return protocol.panels[panel].text or listed([*(record.description for record in records), *filter(None, own)])
