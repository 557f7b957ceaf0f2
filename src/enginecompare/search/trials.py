"""Trials: a made-up arm on a few windows. Each is a step of the scheduler, and none is measured twice."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginecompare.base.console import Advance, hushed
from enginecompare.base.errors import INCONCLUSIVE_STATUS, EcError
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision.row_writer import CheckedRows
from enginecompare.blocks.precision.sketch import read_sketch, reduced, sketch_kl, write_sketch
from enginecompare.engines.adapter import CaptureJob, Scorer
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.failures import Broken
from enginecompare.protocol.model import Arm
from enginecompare.runs import layout
from enginecompare.runs.redaction import hide_private, short_hash
from enginecompare.runs.run import Command, Run
from enginecompare.schedule.engines import ForRows, OpenScorer
from enginecompare.schedule.scheduler import Scheduler
from enginecompare.schedule.step import Items, Job, Step, Turn
from enginecompare.search.records import BANDS, Trial, TrialLog
from enginecompare.sources.record import SOURCE
from enginecompare.sources.sketch_files import window_key

MOST_NATS = 20.0
"""The loss of a row that is no distribution at all."""
MODEL, BUILD = "trial-model", "trial-build"


class OutOfTime(EcError):
    """No further trial is begun."""

    exit_status = INCONCLUSIVE_STATUS


@dataclass(frozen=True)
class Variant:
    label: str
    arm: Arm
    """Its `like` names the arm of the protocol whose context it gets."""
    identity: object = None
    """All that decides its rows beyond the arm's keys, for JSON."""
    gguf: Callable[[], Path] | None = None
    """Makes a file to take the place of its model."""
    build: Path | None = None

    @classmethod
    def of(cls, run: Run, name: str, **keys: object) -> "Variant":
        return cls(name, run.protocol.arms[name].model_copy(update={"like": name, **keys}))

    def placed(self, run: Run, name: str, gguf: Path | None = None) -> Run:
        paths = {key: path for key, path in ((MODEL, gguf), (BUILD, self.build)) if path}
        return run.with_arm(name, self.arm.model_copy(update={key.split("-")[1]: key for key in paths}), paths)

    def key(self, run: Run) -> str:
        arm = self.arm.model_dump(exclude={"about", "like", "relaunch_of"})
        sources = [record and record.identity for key in self.arm.sources for record in [run.find(SOURCE, key)]]
        return short_hash(arm, sources, self.identity, arm_engine(self.placed(run, "trial"), "trial").build_stamp())


class Probe(NamedTuple):
    window: Window
    losses: Callable[[Scorer], Array]
    """Of each of its rows."""
    top_k: int | None = None


def _trial(key: str, window: Window, losses: Array) -> Trial:
    bands = np.searchsorted(BANDS, window.rows, "right") - 1
    sums = np.bincount(bands, np.nan_to_num(losses, nan=MOST_NATS).clip(0, MOST_NATS), len(BANDS))
    return Trial(variant=key, window=window.id, sums=sums.tolist(), rows=np.bincount(bands, None, len(BANDS)).tolist())


class _TrialJob(Job[OpenScorer, Sequence[Probe]]):
    def __init__(self, trials: "Trials", run: Run, key: str, probes: Sequence[Probe]) -> None:
        super().__init__(run, layout.SEARCHES, ForRows(f"trial-{key}"), trials.name, "A trial")
        self._trials, self._key, self._probes = trials, key, probes

    @property
    def record(self) -> TrialLog:
        return self._trials.log

    def write(self) -> None:
        self._trials.save()

    def check_inputs(self) -> None:
        """Its sources are those of arms that have been measured."""

    def due(self, size: int) -> Iterator[Turn[Sequence[Probe]]]:
        yield Turn(self.subject, self._probes, len(self._probes))

    def measure(self, session: OpenScorer, work: Sequence[Probe], advance: Advance) -> Items:
        job = CaptureJob(
            panel=self.part,
            kind="teacher",
            label=self.arm,
            vocab=self._trials.vocab,
            top_k=work[0].top_k,
            windows=[probe.window for probe in work],
            panel_window_ids=[probe.window.id for probe in work],
        )
        session.scorer.begin(job)
        for probe in work:
            yield _trial(self._key, probe.window, probe.losses(session.scorer))


@dataclass
class Trials:
    scheduler: Scheduler
    command: str
    name: str
    """Of the log, in the run."""
    log: TrialLog
    vocab: int
    deadline: float = math.inf
    """By `time.monotonic`."""
    on_trial: Callable[[Variant, float, int], None] = field(default=lambda *_: None)
    """Is told of each that had to be measured, with its loss and its number of windows."""

    @property
    def run(self) -> Run:
        return self.scheduler.run

    def save(self) -> None:
        self.run.write(self.name, self.log, {})

    def loss(self, variant: Variant, probes: Sequence[Probe], *, must_run: bool = False) -> float:
        """NaN for a variant that does not run, as when two of its settings cannot go together."""
        key = variant.key(self.run)
        known = self.log.of(key)
        if due := [probe for probe in probes if probe.window.id not in known]:
            self.measure(variant, key, due, must_run=must_run)
        loss = self.log.loss(key, (probe.window.id for probe in probes))
        if due:
            self.on_trial(variant, loss, len(probes))
        return loss

    def measure(self, variant: Variant, key: str, probes: Sequence[Probe], *, must_run: bool) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime("The time limit is reached. What was measured is kept; the same command goes on.")
        self.log.variants.setdefault(key, hide_private(variant.label))
        job = _TrialJob(self, variant.placed(self.run, f"trial-{key}", variant.gguf and variant.gguf()), key, probes)
        with hushed():
            self.scheduler.take(Step(self.run, Command(self.command), [job]))
        job.catch_up()
        error = self.scheduler.errors.pop(job.arm, None)
        if isinstance(error, Broken):
            self.log.take_in([_trial(key, one.window, np.full(len(one.window.rows), MOST_NATS)) for one in probes])
        elif error and must_run:
            raise error


@dataclass
class Reference:
    """The teacher's sketches, against which a variant's KL is found."""

    trials: Trials
    teacher: Variant
    at_hand: Mapping[str, Path] = field(default_factory=dict)
    """The run's own, by window."""

    def probes(self, windows: Sequence[Window]) -> list[Probe]:
        key = self.teacher.key(self.trials.run)
        folder = self.trials.run.data / "rows" / layout.SEARCHES / key
        paths = {one: self.at_hand.get(one.id) or folder / f"{window_key(one)}.safetensors" for one in windows}
        if due := [Probe(one, partial(self._keep, one, path)) for one, path in paths.items() if not path.is_file()]:
            self.trials.measure(self.teacher, key, due, must_run=True)
        return [Probe(window, partial(self._kl, window, path)) for window, path in paths.items()]

    def _rows(self, window: Window, scorer: Scorer) -> Iterator[Array]:
        return CheckedRows(window, scorer.rows(window), "prefill", self.trials.vocab).shaped

    def _keep(self, window: Window, path: Path, scorer: Scorer) -> Array:
        write_sketch(path, window, reduced(window, self._rows(window, scorer), self.trials.vocab))
        return np.zeros(len(window.rows))

    def _kl(self, window: Window, path: Path, scorer: Scorer) -> Array:
        teacher, _ = read_sketch(path, window, self.trials.vocab)
        return sketch_kl(teacher, reduced(window, self._rows(window, scorer), self.trials.vocab, teacher.ids))
