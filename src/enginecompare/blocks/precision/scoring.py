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

    def score(self, window: Window, wanted: Sequence[Series], files: Mapping[str, Rows]) -> dict[Series, WindowScores]:
        """`files` holds the rows of this window for each side of each series. An arm's may come from its engine."""
        if not wanted:
            return {}
        if self.kind == "pair":
            return {
                series: pair_panel.score_pair(window, [(side, files[side]) for side in series], self.vocab, self.top_k)
                for series in wanted
            }
        teacher, arms = files[TEACHER], {series.second: files[series.second] for series in wanted}
        assert isinstance(teacher, Path)
        if self.kind == "reference":
            assert self.vocab
            scores = reference_panel.score_arms(window, teacher, arms, self.vocab, self.top_k)
        elif self.is_sketched:
            assert self.vocab
            scores = teacher_panel.score_by_sketch(window, teacher, arms, self.vocab)
        elif self.top_k:
            scores = teacher_panel.score_top_rows(window, teacher, arms, self.vocab, self.top_k)
        else:
            scores = teacher_panel.score_full_rows(window, teacher, arms, self.vocab)
        return {series: scores[series.second] for series in wanted}


def in_parallel(work: Callable[[ItemT], ResultT], items: Sequence[ItemT], jobs: int) -> Iterator[ResultT]:
    """Results in order. Threads will do: reading, hashing and the kernel all release the interpreter."""
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
