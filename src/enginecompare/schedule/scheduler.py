"""The one loop over the work. It decides which engine is up and whose turn it is, saves, resumes and stops."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from typing import Any

from enginecompare.base.console import format_duration, note, progress, warn
from enginecompare.base.errors import CheckFailed, MachineError
from enginecompare.base.stored import Stored
from enginecompare.engines.arms import is_launched
from enginecompare.engines.failures import ArmFailed, ArmFailure, Broken, WillNotStart
from enginecompare.engines.launches import stop_leftovers, without_kept_servers
from enginecompare.runs.afresh import Attic, afresh, end_redo
from enginecompare.runs.redaction import short_hash
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run
from enginecompare.schedule.engines import Engines, ForRows, Use
from enginecompare.schedule.step import Job, RoundsStep, Step, Turn

AnyJob = Job[Any, Any]


class _CannotGoOn(Exception):
    """The rest of a step would be of no use."""


class Scheduler:
    """Takes steps one at a time, so the next may be made up from what the last has found."""

    def __init__(self, run: Run) -> None:
        self.run, self._engines = run, Engines()
        self.errors: dict[str, ArmFailed] = {}
        """Of each arm that has failed: the first."""
        self.failures: dict[str, ArmFailure] = {}
        """The same, as it may be published."""
        self._unstarted: set[Use] = set()
        """A failed start can take half an hour, so each is tried once."""
        self._out: set[Use] = set()
        """Those that have no further turn in this step."""

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *failure: object) -> None:
        self._engines.close(*failure)

    def take(self, step: Step, redo: Redo = Redo.NONE) -> None:
        """Do what is left of a step. An arm that fails is noted, and the others go on."""
        for job in step.jobs:
            job.check_inputs()
        self._out = set(self._unstarted)
        with suppress(_CannotGoOn), self.run.step(step.command.name):
            step.resume(redo)
            try:
                if step.afresh:
                    self._engines.stop()
                if isinstance(step, RoundsStep) and step.pace.in_rounds:
                    self._in_rounds(step)
                else:
                    self._in_turns(step)
            except _CannotGoOn:
                self._engines.end_step()
                raise
            self._engines.end_step()
            for job in self._left(step):
                job.finish()
            step.finish()
            if len(self._left(step)) < len(step.jobs):
                raise _CannotGoOn  # so that the step is recorded as failed

    def _left(self, step: Step) -> list[AnyJob]:
        return [job for job in step.jobs if job.use not in self._out]

    @contextmanager
    def _passing_over(self, job: AnyJob) -> Iterator[None]:
        """Whatever the machine or the engine does wrong in an arm's turn ends only that arm's part in the step."""
        try:
            yield
        except MachineError as cause:
            error = cause if isinstance(cause, ArmFailed) else ArmFailed(str(cause), "it stopped with an error")
            # A server that has died says more than the request that met it.
            if isinstance(job.need, ForRows) and (down := self._engines.why_down(job.use)):
                error = ArmFailed(str(down), "its server went down")
            failure = ArmFailure(state=error.state, reason=error.reason, part=job.part)
            self.errors.setdefault(job.arm, error)
            self.failures.setdefault(job.arm, failure)
            self._out.add(job.use)
            if isinstance(error, WillNotStart):
                self._unstarted.add(job.use)
            warn(f"Arm {failure.in_words(job.arm)}.")
            self._engines.release(job.use)

    def _in_turns(self, step: Step) -> None:
        """At each look, one arm after another."""
        had_turns = False
        for size in step.looks():
            for job in step.jobs:
                if job.use not in self._out:
                    with self._passing_over(job):
                        for turn in job.due(size):
                            had_turns = True
                            self._turn(job, turn)
                if job.is_essential and job.use in self._out:
                    raise _CannotGoOn
        if not had_turns and self._left(step):
            note(f"{step.jobs[0].subject}: already measured")

    def _turn(self, job: AnyJob, turn: Turn[Any]) -> None:
        session = self._engines.session(job.run, job.need)
        job.begin(session, turn.work)
        with progress(turn.title, turn.effort) as advance, closing(job.measure(session, turn.work, advance)) as items:
            for item in items:
                job.keep(item)
        job.catch_up()
        job.end(session, turn.work)
        job.save()

    def _in_rounds(self, step: RoundsStep) -> None:
        newcomers = [job for job in self._left(step) if job.arm not in step.participants()]
        if not newcomers and (step.has_enough(step.pace.cap) or not self._left(step)):
            note(f"{step.command}: already measured")
            return
        self._engines.stop()
        with without_kept_servers(self.run):
            try:
                # Arms compare only within a round, so one that joins late has all of them begin again.
                if step.whole_rounds() and (late := next(filter(self._starts, newcomers), None)):
                    note(f"Arm {late.arm} took no part in the rounds so far, so they begin again.")
                    _discard(step)
                self._looks_in_rounds(step)
            finally:
                self._engines.stop()

    def _starts(self, job: AnyJob) -> bool:
        with self._passing_over(job):
            self._engines.session(job.run, job.need)
            self._engines.stop()
        return job.use not in self._out

    def _looks_in_rounds(self, step: RoundsStep) -> None:
        started, passes, done, cap = time.monotonic(), 1, 0, step.pace.cap
        for size in step.pace.looks:
            whole = step.whole_rounds()
            step.drop_rounds(missing := [number for number in range(size) if number not in whole])
            for number in missing:
                passes, done = self._round(step, number, passes), done + 1
                spent, left = time.monotonic() - started, cap - size + len(missing) - missing.index(number) - 1
                head = f"Round {number + 1} of up to {cap}, {format_duration(spent)} in"
                head += f", at most {format_duration(spent / done * left)} left" if left else ""
                lines = step.standings(number + 1)
                note((". " if len(lines) == 1 else "\n  ").join([head, *lines]))
            if step.has_enough(size):
                return

    def _round(self, step: RoundsStep, number: int, passes: int) -> int:
        """Nothing of a round is saved before all of it is measured. Gives the passes for the next."""
        jobs, veterans = {job.arm: job for job in self._left(step)}, set(step.participants())
        turns = step.pace.turns(number, list(jobs), step.begin_round(number, passes))
        turns = [(arm, item) for arm, item in turns if arm in item.arms]
        stints = [turns] if step.pace.side_by_side else [list(own) for _, own in groupby(turns, lambda turn: turn[0])]
        results: dict[str, list[Stored]] = {arm: [] for arm in jobs}
        spent_ns = Counter[str]()

        def require_veterans() -> None:
            """Later rounds without an arm that has earlier ones would leave those without their pairs."""
            if not (left := {job.arm for job in self._left(step)}) or not veterans <= left:
                raise _CannotGoOn

        @contextmanager
        def timed(arm: str, kind: str) -> Iterator[None]:
            require_veterans()
            started = time.monotonic_ns()
            with self._passing_over(jobs[arm]):
                yield
            if kind != "warmup" or is_launched(jobs[arm].run.protocol, arm):
                spent_ns[kind] += time.monotonic_ns() - started

        for stint in stints:
            sessions = {}
            for arm in (arms := dict.fromkeys(arm for arm, _ in stint)):
                with timed(arm, "warmup"):
                    sessions[arm] = self._engines.session(jobs[arm].run, jobs[arm].need, beside=arms.keys() - {arm})
                    jobs[arm].begin(sessions[arm], [work for own, item in stint if own == arm for work in item.work])
            for arm, item in stint:
                if jobs[arm].use not in self._out:
                    with timed(arm, item.kind):
                        results[arm] += jobs[arm].measure(sessions[arm], item.work, lambda _: None)
            self._engines.stop()
        require_veterans()
        for job in self._left(step):
            for result in results[job.arm]:
                job.keep(result)
            job.catch_up()
        # Measuring for as long as launching takes costs at most twice the time of the best division.
        wanted = passes * spent_ns["warmup"] / spent_ns["repeated"] if spent_ns["repeated"] else 1
        return max(1, min(round(wanted), step.pace.most_passes))


def _discard(step: Step) -> None:
    attic = Attic(step.run)
    for job in step.jobs:
        job.discard(attic)


def carry_out(step: Step, redo: Redo = Redo.NONE) -> list[ArmFailed]:
    """A step as a command of its own. Gives the errors of the arms that failed, and raises if that is all of them."""
    run, command = step.run, str(step.command)

    def discard() -> None:
        stop_leftovers(run)
        _discard(step)

    def work() -> list[ArmFailed]:
        with Scheduler(run) as scheduler:
            scheduler.take(step, redo)
        return list(scheduler.errors.values())

    if redo is Redo.ALL:
        choice = short_hash([item for job in step.jobs for item in job.chosen_items])
        errors = afresh(run, command, choice, discard, work)
    else:
        errors = work()
    if not errors:
        end_redo(run, command)
    elif len(errors) == len({job.arm for job in step.jobs}):
        require_sound_arms(errors)
    return errors


def require_sound_arms(errors: Collection[ArmFailed], *more: str) -> None:
    if errors:
        kind = CheckFailed if all(isinstance(error, Broken) for error in errors) else MachineError
        raise kind("\n".join([*map(str, errors), *more]))
