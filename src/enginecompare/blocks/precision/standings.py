"""Where each arm of a panel stands against its teacher, and the ladder that files of different sizes make."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import PurePosixPath

import numpy as np

from enginecompare.blocks.precision.measures import PanelSide, clusters_of, is_broken, kl_ratio, panel_difference
from enginecompare.blocks.precision.panel_figures import PanelFigures
from enginecompare.blocks.precision.pooling import TAIL_SHARE, kl_beyond
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.blocks.records import Records
from enginecompare.compare.bootstrap import clustered_quantile, supports_quantile
from enginecompare.compare.intervals import Interval
from enginecompare.compare.ladder import Ladder, Rung
from enginecompare.compare.measure import Difference
from enginecompare.protocol.panels import TEACHER
from enginecompare.sources.record import SourceRecord


@dataclass(frozen=True, eq=False)
class Standing:
    name: str
    side: PanelSide
    unit: str
    checkpoint: SourceRecord | None

    @property
    def is_teacher(self) -> bool:
        return not self.side.labels

    @property
    def is_broken(self) -> bool:
        return not self.is_teacher and is_broken(self.side.table)

    @property
    def size(self) -> int | None:
        """Of its checkpoint's weights, in bytes."""
        return self.checkpoint.facts.checkpoint_bytes if self.checkpoint else None

    @property
    def files(self) -> dict[str, str]:
        """Those that hold its weights, with their hashes. A file that ec has made goes by its type."""
        if self.checkpoint and self.checkpoint.source.get("kind") == "gguf":
            return {
                f"{self.checkpoint.source.get('quantisation')}.gguf": one for one in self.checkpoint.hashes.values()
            }
        hashes = self.checkpoint.hashes if self.checkpoint else {}
        return {
            name: one for name, one in hashes.items() if len(hashes) == 1 or name.endswith((".gguf", ".safetensors"))
        }

    @property
    def file_name(self) -> str:
        return next((PurePosixPath(name).name for name in self.files if name.lower().endswith(".gguf")), self.name)

    def over(self, baseline: "Standing | None", metric: str) -> Difference:
        """This arm less another, or else less the teacher, row by row."""
        first = baseline.side if baseline else PanelSide(self.side.panel, [])
        difference = panel_difference(first, self.side, metric, self.unit)
        assert difference
        return difference

    @cached_property
    def kl(self) -> Difference:
        return self.over(None, "kl")

    @property
    def tail(self) -> Interval | None:
        """The 99th percentile of KL in its first pass, if there are rows and clusters enough for it."""
        panel, series = self.side.panel, Series(TEACHER, self.side.labels[0])
        table, spread = panel.tables[series], panel.spreads[series]
        group = clusters_of(panel, table, self.unit, self.side.rows())
        if not (
            self.kl.is_claimable and supports_quantile(len(group.rows), TAIL_SHARE) and spread and spread.quantiles
        ):
            return None
        if panel.is_whole_text:
            return Interval(*[kl_beyond(spread, TAIL_SHARE)] * 3)
        beyond = np.array(spread.beyond_p99)[table["window"]]
        return clustered_quantile(group, table["kl"], beyond, partial(kl_beyond, spread), TAIL_SHARE)


def by_size(arms: list[Standing]) -> list[Standing]:
    """The largest first, and among equals the closest to the teacher."""
    return sorted(arms, key=lambda arm: (-(arm.size or 0), arm.kl.estimate))


def differ_in_size(arms: list[Standing]) -> bool:
    return len({arm.size for arm in arms if arm.size}) > 1


@dataclass
class Standings:
    records: Records
    derived: PanelFigures

    def _standing(self, name: str, side: PanelSide) -> Standing:
        arm = self.records.protocol.arms.get(name)
        checkpoint = self.records.sources.get(arm.model) if arm and arm.model else None
        return Standing(name, side, self.derived.unit() or "document", checkpoint)

    @cached_property
    def teacher(self) -> Standing:
        """Without one, the first arm stands in its place."""
        panel = self.derived.against_one
        return self._standing(panel.reference.teacher or "teacher", PanelSide(panel, []))

    @cached_property
    def declared(self) -> list[str]:
        protocol, panel = self.records.protocol, self.derived.panel
        arms = [arm for arm in protocol.panels[panel.name].arms if not protocol.arms[arm].relaunch_of]
        return [arm for arm in arms if panel.kind != "pair" or arm != self.teacher.name]

    def is_void(self, arm: str) -> bool:
        return self.records.has_void_figures(self.derived.panel.name, self.teacher.name, arm)

    @cached_property
    def arms(self) -> list[Standing]:
        """In the protocol's order. What is unfinished, stale or void gets no figure on a page that travels alone."""
        panel = self.derived.against_one
        whole = (arm for arm in self.declared if arm in panel.arms and not self.records.hindrance(panel.name, arm))
        sides = {arm: PanelSide.of(panel, arm) for arm in whole if not self.is_void(arm)}
        return [self._standing(arm, side) for arm, side in sides.items() if side and side.rows().any()]

    @cached_property
    def is_ladder(self) -> bool:
        protocol, part, teacher = self.records.protocol, self.derived.panel.name, self.teacher
        if self.derived.panel.kind == "pair" or not protocol.panels[part].teacher_is_right:
            return False
        sizes = self.records.sizes
        between = [pair for pair in protocol.declared_pairs(part, self.declared) if teacher.name not in pair]
        able = [arm for arm in self.records.able_arms(part) if arm in self.declared]
        unlike = {sizes.get(arm) for arm in able} | (set() if between else {teacher.size})
        is_judged = any(sizes.get(first) != sizes.get(second) for first, second in between)
        return bool(protocol.max_size) or not (is_judged or len(unlike) < 2 or not sizes.keys() >= set(able))

    def ladder(self) -> Ladder | None:
        if not self.is_ladder:
            return None
        protocol, part, teacher = self.records.protocol, self.derived.panel.name, self.teacher
        measure = self.records.measures[f"{part}.kl"]
        objections = [one for one in self.records.objections if not one.subject.is_pair]
        sound = {
            arm.name: arm
            for arm in self.arms
            if not any(one.bears_on(measure, (teacher.name, arm.name)) for one in objections)
        }
        rungs = [Rung(name, arm.size, arm.kl.estimate) for name, arm in sound.items() if arm.size]
        log_ratio = cache(lambda first, second: kl_ratio(sound[first].side, sound[second].side, teacher.unit))
        rungs.sort(key=lambda rung: (rung.size, rung.kl))
        # With no sound arm there is still a ladder, so that no other rule picks one.
        return Ladder(part, teacher.name, rungs, log_ratio, protocol.max_size)
