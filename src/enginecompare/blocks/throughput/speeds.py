"""The speeds of a batch. Each becomes a measure, a table, and a column of every comparison."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from enginecompare.base import figures
from enginecompare.base.figures import Spelling
from enginecompare.blocks.throughput.batch_summary import BatchSummary


@dataclass(frozen=True, kw_only=True)
class Speed:
    metric: str
    of: Callable[[BatchSummary], float | None]
    title: str
    """As in a sentence."""
    column: str
    unit: str
    decimals: int
    higher_is_better: bool = True
    is_main: bool = False
    """Whether it stands in the answer and the short summary, and is gated by default."""
    note: str = ""

    @property
    def heading(self) -> str:
        return f"{self.column}, {self.unit}"

    @property
    def spell(self) -> Spelling:
        return figures.fixed(self.decimals)

    def spell_closely(self, value: float) -> str:
        """With three digits at least, so that a change as large as a margin shows."""
        return figures.fixed(max(self.decimals, 2 - math.floor(math.log10(value))))(value)


DECODE = Speed(
    metric="decode",
    of=lambda batch: batch.decode_tok_s_per_stream_median,
    title="decode rate",
    column="Decode",
    unit="tokens/s a stream",
    decimals=1,
    is_main=True,
)
AGGREGATE = Speed(
    metric="aggregate",
    of=lambda batch: batch.aggregate_tok_s,
    title="aggregate rate",
    column="Aggregate",
    unit="tokens/s",
    decimals=1,
    note=" Includes queueing and prefill.",
)
FIRST_TOKEN = Speed(
    metric="ttft",
    of=lambda batch: batch.ttft_median_s,
    title="time to first token",
    column="First token",
    unit="s",
    decimals=2,
    higher_is_better=False,
    is_main=True,
)
PREFILL = Speed(
    metric="prefill",
    of=lambda batch: batch.aggregate_prefill_tok_s,
    title="prefill rate",
    column="Prefill",
    unit="tokens/s",
    decimals=0,
)
SPEEDS = (DECODE, AGGREGATE, FIRST_TOKEN, PREFILL)
