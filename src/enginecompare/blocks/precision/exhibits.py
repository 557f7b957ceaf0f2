"""Block Q's panels in `ec show`: the text around the rows with the largest KL."""

from collections.abc import Iterator, Sequence

import numpy as np

from enginecompare.base.errors import EcError, InputError
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.columns import selected
from enginecompare.blocks.precision.panel_plans import load_windows
from enginecompare.blocks.precision.records import PANEL_PLAN
from enginecompare.blocks.precision.scored_panel import ScoredPanel, Series
from enginecompare.display.exhibits import Choice, Exhibits, Passage, Token, token_texts
from enginecompare.prompts.prompt_set import built, load_tokenizer
from enginecompare.protocol.panels import TEACHER
from enginecompare.runs.run import Run
from enginecompare.stats.groups import Columns

_TOKENS_AROUND = 80


def _worst_stretches(table: Columns, limit: int) -> Iterator[tuple[int, range]]:
    """Each as a window's index and the positions of its tokens. No two overlap."""
    kl = np.nan_to_num(table["kl"], nan=0, posinf=np.finfo(float).max)
    for _ in range(limit):
        if kl[worst := int(kl.argmax())] <= 0:
            return
        window, position = int(table["window"][worst]), int(table["row"][worst]) + 1
        is_near = (table["window"] == window) & (abs(table["row"] + 1 - position) <= 2 * _TOKENS_AROUND)
        kl = np.where(is_near, 0, kl)
        yield window, range(max(0, position - _TOKENS_AROUND), position + _TOKENS_AROUND // 2)


def _passages(
    panel: ScoredPanel, series: Series, windows: Sequence[Window], pieces: list[bytes], limit: int
) -> Iterator[Passage]:
    def spelt(token: int) -> str:
        return pieces[token].decode(errors="replace") if token < len(pieces) else f"<id {token}>"

    table = panel.tables[series]
    theirs, own = ("a_argmax", "b_argmax") if panel.kind == "pair" else ("ref_argmax", "argmax")
    teacher = (panel.reference.teacher or "the teacher") if series.first == TEACHER else series.first
    for index, positions in _worst_stretches(table, limit):
        window, rows = windows[index], selected(table, table["window"] == index)
        scored = {
            row + 1: (float(rows["kl"][at]), spelt(rows[theirs][at]), spelt(rows[own][at]))
            for at, row in enumerate(rows["row"].tolist())
            if row + 1 in positions
        }
        texts = token_texts(pieces[token] for token in window.tokens[positions.start : positions.stop])
        tokens = [
            Token(text, *scored.get(position, (None, "", ""))) for position, text in zip(positions, texts, strict=False)
        ]
        yield Passage(
            series.second, teacher, "KL", f"{panel.title}, {panel.windows[index].doc_id or window.id}", tokens
        )


def kl_exhibits(run: Run, panels: Sequence[ScoredPanel], choice: Choice) -> Exhibits:
    """Each arm in the first panel that has it."""
    exhibits, due = Exhibits(), set(choice.arms if "tokens" in choice.kinds else ())
    try:
        pieces = load_tokenizer(run).pieces() if panels and due else []
        for panel in panels:
            for series in (series for series in panel.tables if series.second in due):
                if not pieces:
                    raise InputError("the protocol names no tokenizer.")
                due.remove(series.second)
                windows = load_windows(run, built(run, PANEL_PLAN, panel.name))
                exhibits.passages += _passages(panel, series, windows, pieces, choice.limit)
    except EcError as error:
        exhibits.notes.append(f"The scored text cannot be shown: {error}")
    return exhibits
