"""`ec block-t` in rounds: all arms take turns, until the verdicts are decided."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from enginecompare.base.console import format_duration, note, warn
from enginecompare.base.text import listing
from enginecompare.blocks.step import Measuring, Progress, Use
from enginecompare.blocks.tally import Tally
from enginecompare.blocks.throughput.course import ROUNDS_COMMAND, Course, plan_in_rounds, schedule_of
from enginecompare.blocks.throughput.differences import Timings
from enginecompare.blocks.throughput.one_round import Field, RoundSender
from enginecompare.blocks.throughput.receipt import GRID_RECEIPT, GridReceipt, GridRequest
from enginecompare.blocks.throughput.saving import read_receipt, save_receipt
from enginecompare.blocks.throughput.schedule import Round, RoundsOutline
from enginecompare.blocks.throughput.stopping import standings
from enginecompare.client.connection import connect
from enginecompare.client.request import failed_requests
from enginecompare.client.targets import Target
from enginecompare.engines.arms import able_arms, awaits_sources, require_sources
from enginecompare.engines.launches import without_kept_servers
from enginecompare.engines.unstarted import WillNotStart
from enginecompare.prompts.prompt_set import load_prompts
from enginecompare.runs.afresh import Attic
from enginecompare.runs.redo import refuse_stale
from enginecompare.runs.run import Run
from enginecompare.stats.looks import FIRST_LOOK


class RoundsStep(Measuring):
    command = ROUNDS_COMMAND

    def __init__(self, run: Run, flags: Target) -> None:
        """`flags` hold for every arm, whatever their label."""
        self.run, self.redo, self.schedule = run, flags.redo, schedule_of(run)
        targets = (replace(flags, label=arm).checked(run) for arm in able_arms(run, "t"))
        self.plans = {target.label: plan_in_rounds(run, self.schedule, target) for target in targets}
        self.unstarted = {}

    @cached_property
    def receipts(self) -> dict[str, GridReceipt]:
        """As they stand on disk; changed in place from then on."""
        return {arm: read_receipt(self.run, GRID_RECEIPT.path(arm), arm) for arm in self.plans}

    def course(self) -> Course:
        return Course(
            self.run, {arm: None if awaits_sources(self.run, arm) else self.receipts[arm] for arm in self.plans}
        )

    def tallies(self) -> list[Tally]:
        return self.course().tallies

    def progress(self) -> list[Progress]:
        course, cap = self.course(), self.schedule.rounds.cap
        absent = [arm for arm in self.plans if arm not in course.participants]
        missing = course.end if absent else len(course.missing)
        line = Progress.counting(self.command, "rounds", total=course.end, missing=missing, stale=len(course.unusable))
        remarks = [line.detail]
        if missing and course.end < cap:
            remarks.append(f"then up to {cap} as needed")
        if absent and course.participants:
            remarks.append(f"{listing(absent)} took no part")
        if failed := sum(tally.failed for tally in course.tallies):
            remarks.append(f"{failed} failed")
        return [replace(line, detail=", ".join(remarks))]

    def failures(self) -> list[str]:
        return [line for arm, own in self._failed().items() for line in failed_requests(f"{self.command} {arm}", own)]

    def failed_requests(self) -> list[GridRequest]:
        return [request for own in self._failed().values() for request in own]

    def _failed(self) -> dict[str, list[GridRequest]]:
        course = self.course()
        return {arm: receipt.failures for arm, receipt in course.timings(range(course.end)).receipts.items()}

    def outline(self) -> RoundsOutline:
        return self.schedule.outline(list(self.plans))

    @property
    def chosen_items(self) -> list[str]:
        return [plan.settings_fingerprint for plan in self.plans.values()]

    def discard(self, attic: Attic) -> None:
        for arm, receipt in self.receipts.items():
            if receipt.batches or receipt.abandoned:
                attic.keep_copy(GRID_RECEIPT.path(arm))
                (self.run.folder / GRID_RECEIPT.path(arm)).unlink()
        del self.receipts

    def work(self) -> Generator[str, None, None]:
        for arm in self.plans:
            require_sources(self.run, arm)
        course = self.course()
        stale = [f"round {number + 1}" for number in sorted(course.unusable)]
        refuse_stale(self.redo, "Block T", stale)
        again = course.unusable | (course.failed if self.redo.covers(failed=True) else set())
        with self.run.step("block-t"):
            if again or course.missing or self._newcomers(course):
                with without_kept_servers(self.run):
                    yield from self._measure(again)
            else:
                note("Block T: already measured")
            for arm, receipt in self.receipts.items():
                if receipt.batches:
                    receipt.finish()
                    self._save(arm)

    def _use(self, arm: str) -> Use:
        return Use(arm, self.plans[arm].target.capture)

    def _newcomers(self, course: Course) -> list[str]:
        return [arm for arm in self.plans if arm not in course.participants and self._use(arm) not in self.unstarted]

    def _leave_out(self, arm: str, error: WillNotStart) -> None:
        warn(f"Arm {arm} would not start. The others go on.")
        self.unstarted[self._use(arm)] = error

    def _admit_newcomers(self) -> None:
        """Arms compare only within a round, so one that joins late has all of them begin again."""
        course = self.course()
        for arm in self._newcomers(course) if course.whole else ():
            try:
                with connect(self.run, replace(self.plans[arm].target, probe=False), {}):
                    note(f"Arm {arm} took no part in the rounds so far, so they begin again.")
            except WillNotStart as error:
                self._leave_out(arm, error)
            else:
                self.discard(Attic(self.run))
                return

    def _measure(self, again: Collection[int]) -> Iterator[str]:
        self._drop(again, Attic(self.run))
        self._admit_newcomers()
        started, passes, course = time.monotonic(), 1, self.course()
        arms = course.participants if course.whole else [a for a in self.plans if self._use(a) not in self.unstarted]
        with ExitStack() as stack:
            stack.callback(self._save_begun)
            field = Field(self.run, self.schedule, self.plans, self.receipts, load_prompts(self.run, "t"), stack)
            while arms and course.missing:
                self._drop(course.missing)
                for number in course.missing:
                    sender = RoundSender(field, Round(number, passes, number < course.load_end), arms)
                    # An arm that has rounds cannot be left out of the later ones: they would lose their pairs.
                    sender.send(self._leave_out if not any(self.receipts[arm].batches for arm in arms) else None)
                    self._keep(sender)
                    arms, passes = sender.arms, sender.passes_to_match_launches()
                    if not arms:
                        return
                    self._show(number, arms, course.load_end, time.monotonic() - started)
                    yield f"round {number + 1}"
                measured, course = course.missing, self.course()
                assert not set(measured) & set(course.missing), "a round that was just measured is not whole"

    def _keep(self, sender: RoundSender) -> None:
        for arm in sender.arms:
            receipt, batches = self.receipts[arm], sender.batches[arm]
            if arm in sender.newly_met:  # its receipt has gained the server's identity, and is no longer finished
                self._save(arm, batches[0].launch if batches else None)
            for batch in batches:
                self.run.append(GRID_RECEIPT.path(arm), GridReceipt, batch)
            receipt.take_in(batches)

    def _drop(self, numbers: Collection[int], attic: Attic | None = None) -> None:
        for arm, receipt in self.receipts.items():
            if dropped := [batch for batch in receipt.batches if batch.rep in numbers]:
                if attic:
                    attic.keep_copy(GRID_RECEIPT.path(arm))
                receipt.abandoned += [batch for batch in dropped if batch.failed]
                receipt.batches = [batch for batch in receipt.batches if batch.rep not in numbers]
                receipt.unset("finished", "gpu_after")
                self._save(arm)

    def _save(self, arm: str, coming_from: str | None = None) -> None:
        receipt = self.receipts[arm]
        receipt.take_in([])
        deviations = self.plans[arm].target.deviations(self.run)
        save_receipt(self.run, GRID_RECEIPT.path(arm), receipt, deviations, coming_from)

    def _save_begun(self) -> None:
        """However the step ends, each receipt then names all its launches, and keeps what failed."""
        for arm, receipt in self.receipts.items():
            if receipt.batches or receipt.abandoned:
                self._save(arm)

    def _show(self, number: int, arms: Sequence[str], load_end: int, seconds: float) -> None:
        receipts = {arm: self.receipts[arm].in_rounds(range(number + 1), range(load_end)) for arm in arms}
        by_pair: dict[str, list[str]] = {}
        for one in standings(Timings(self.run.protocol, receipts)) if number + 1 >= FIRST_LOOK else ():
            if one.difference.declared and (one.is_declared or one.measure.belongs_to_its_run):
                shown = f"{one.measure.metric} {one.measure.spell_interval(one.difference.declared)}"
                by_pair.setdefault(f"{one.pair[1]} against {one.pair[0]}", []).append(shown)
        head = f"Round {number + 1} of up to {self.schedule.rounds.cap}, {format_duration(seconds)} in"
        lines = [f"{pair}: {', '.join(shown)}" for pair, shown in by_pair.items()]
        note((". " if len(lines) == 1 else "\n  ").join([head, *lines]))
