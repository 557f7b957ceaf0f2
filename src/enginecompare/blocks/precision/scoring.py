"""Scoring windows, whatever the kind of panel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from enginecompare.base.windows import Window
from enginecompare.blocks.precision import pair_panel, reference_panel, teacher_panel
from enginecompare.blocks.precision.records import WindowScores
from enginecompare.blocks.precision.row_files import Rows
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.protocol.panels import TEACHER, PanelKind

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class WindowScorer:
    kind: PanelKind
    vocab: int | None
    top_k: int | None
    is_sketched: bool = False

    def score(self, window: Window, wanted: Sequence[Series], files: Mapping[str, Path]) -> dict[Series, WindowScores]:
        """`files` holds the rows of this window for each side of each series."""
        if not wanted:
            return {}
        if self.kind == "pair":
            return {
                series: pair_panel.score_pair(window, [(side, files[side]) for side in series], self.vocab, self.top_k)
                for series in wanted
            }
        arms = {series.second: files[series.second] for series in wanted}
        if self.kind == "reference":
            assert self.vocab
            scores = reference_panel.score_arms(window, files[TEACHER], arms, self.vocab, self.top_k)
        elif self.is_sketched:
            assert self.vocab
            scores = teacher_panel.score_by_sketch(window, files[TEACHER], arms, self.vocab)
        elif self.top_k:
            scores = teacher_panel.score_top_rows(window, files[TEACHER], arms, self.vocab, self.top_k)
        else:
            scores = teacher_panel.score_full_rows(window, files[TEACHER], arms, self.vocab)
        return {series: scores[series.second] for series in wanted}

    def score_passing(self, window: Window, series: Series, sides: tuple[Rows, Rows]) -> WindowScores:
        """Of full rows, where one side comes straight from its engine."""
        first, second = sides
        if self.kind == "pair":
            return pair_panel.score_full_pair(window, list(zip(series, sides, strict=True)), self.vocab)
        assert isinstance(first, Path) and self.vocab
        if self.kind == "reference":
            return reference_panel.score_arms(window, first, {series.second: second}, self.vocab, None)[series.second]
        return teacher_panel.score_full_rows(window, first, {series.second: second}, self.vocab)[series.second]


def in_parallel(work: Callable[[ItemT], ResultT], items: Sequence[ItemT], jobs: int) -> Iterator[ResultT]:
    """Results in order. Threads will do: reading, hashing and the kernel all release the interpreter."""
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
