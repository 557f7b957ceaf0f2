"""What a search leaves in a run: its trials, and which of them are to be held against each other."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import model_validator

from enginecompare.base.stored import Stored
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Appendable, Artifact, RecordPath

BANDS = (0, 16, 64, 256, 1024, 4096, 16_384)
"""The first position of each band of a window."""


class Trial(Stored):
    """One variant of an arm on one window."""

    variant: str
    window: str
    sums: list[float]
    """The loss in nats, summed over the positions from 0, 16, 64, 256 and so on."""
    rows: list[int]
    """How many rows each sum has."""

    @model_validator(mode="after")
    def _has_rows(self) -> "Trial":
        if not (len(self.sums) == len(self.rows) == len(BANDS) and sum(self.rows) > 0 <= min(self.rows)):
            raise ValueError(f"a trial has {len(BANDS)} sums, and some rows")
        return self

    @property
    def loss(self) -> float:
        return math.fsum(self.sums) / sum(self.rows)


class TrialLog(Appendable):
    item_kind = Trial

    variants: dict[str, str]
    """What each variant is, in words."""
    trials: list[Trial]

    def take_in(self, items: Sequence[Trial]) -> None:
        self.trials += items

    def of(self, variant: str) -> dict[str, Trial]:
        """By window."""
        return {trial.window: trial for trial in self.trials if trial.variant == variant}

    def loss(self, variant: str, windows: Iterable[str]) -> float:
        """Each window counts once. NaN unless it has them all."""
        own = self.of(variant)
        losses = [own[window].loss if window in own else math.nan for window in windows]
        return math.fsum(losses) / len(losses) if losses else math.nan


class Group(Stored):
    """The tensors of one kind in some layers."""

    kind: str
    """Such as `ffn_down`."""
    layers: tuple[int, int] | None
    """The first and the last. Tensors such as `token_embd` are in none."""

    def __str__(self) -> str:
        if self.layers is None:
            return self.kind
        first, last = self.layers
        return f"{self.kind} in layer {first}" if first == last else f"{self.kind} in layers {first} to {last}"


def kind_and_layer(tensor: str) -> tuple[str, int | None]:
    named = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?", tensor, re.DOTALL)
    assert named
    return named[2], int(named[1]) if named[1] else None


def group_of(tensors: Sequence[str]) -> Group:
    """Of some tensors of one kind."""
    kinds, layers = zip(*map(kind_and_layer, tensors), strict=True)
    return Group(kind=kinds[0], layers=None if None in layers else (min(layers), max(layers)))


class Contrast(Stored):
    """Two variants. What lies between them is the loss of the first less that of the second."""

    worse: str
    better: str


CauseKind = Literal[
    "build", "setting", "header", "tensor", "rounding", "weights", "file", "prompt",
    "tokenising", "rendering", "stopping", "condition",
]  # fmt: skip


class Suspect(Contrast):
    """What a search has arrived at. Only the fresh windows can make it a cause."""

    kind: CauseKind
    names: list[str]
    """The settings, keys or tensors, if they are few."""
    text: str
    remedy: str


class GroupTrial(Group, Contrast):
    """A variant that takes one group of tensors from the arm."""


class Search(TrialLog):
    """The search for why an arm is worse than its baseline."""

    format_name = "search"

    arm: str
    baseline: str
    fingerprint: str
    """A hash of what the run had measured of both. With another, the search counts for nothing."""
    method: Literal["changes", "imitation"] | None = None
    """Either the arm's `changes` are made to the baseline, or a model is given faults in `imitation` of its replies."""
    part: str = ""
    searched: list[str] = []
    fresh: list[str] = []
    """These windows are used only once the suspects are fixed."""
    gap: Contrast | None = None
    """The whole that is to be explained."""
    suspects: list[Suspect] = []
    groups: list[GroupTrial] = []
    is_finished: bool = False


class CostLog(TrialLog):
    """The trials of `ec recipe`. They are kept in the cache, for any size."""

    format_name = "cost-trials"

    fixed: dict[str, list[str]] = {}
    """For each llama-quantize, by its hash: the tensors that it leaves as they are."""


class GroupCost(Group):
    """What one group of tensors costs."""

    tensors: list[str]
    sizes: dict[str, int]
    """In bytes, by type."""
    costs: dict[str, float]
    """The KL from the model if only this group has that type."""
    probed: str
    """The type in which it was measured alone. In the others it has the same share of its kind's cost."""


class Costs(Artifact):
    """What `ec recipe` has chosen its mix from."""

    format_name = "costs"

    groups: list[GroupCost]
    mixes: dict[str, list[str]]
    """For each arm that is a mix: the type of each group."""


SEARCH = RecordPath(f"{layout.SEARCHES}/<arm>-against-<baseline>.json", Search)
COSTS = RecordPath(f"{layout.SEARCHES}/costs.json", Costs)
