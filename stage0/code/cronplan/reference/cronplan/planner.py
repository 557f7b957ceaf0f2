from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from .errors import CronError, NeverFires, UnknownJob
from .schedule import TICK, Schedule

Run = tuple[datetime, str]


@dataclass
class _Job:
    schedule: Schedule
    priority: int
    catch_up: bool
    paused: bool = False


class Planner:
    def __init__(self, now: datetime) -> None:
        self.now = now
        self._jobs: dict[str, _Job] = {}

    def _job(self, name: str) -> _Job:
        if name not in self._jobs:
            raise UnknownJob(name)
        return self._jobs[name]

    def _order(self, run: Run) -> tuple[datetime, int, str]:
        return run[0], -self._jobs[run[1]].priority, run[1]

    def add(self, name: str, expression: str, priority: int = 0, catch_up: bool = True) -> None:
        if name in self._jobs:
            raise CronError(f"{name} exists")
        self._jobs[name] = _Job(Schedule(expression), priority, catch_up)

    def remove(self, name: str) -> None:
        if self._jobs.pop(name, None) is None:
            raise UnknownJob(name)

    def pause(self, name: str) -> None:
        self._job(name).paused = True

    def resume(self, name: str) -> None:
        self._job(name).paused = False

    def advance(self, to: datetime) -> list[Run]:
        if to < self.now:
            raise CronError("time cannot go back")
        runs = []
        for name, job in self._jobs.items():
            times = [] if job.paused else job.schedule.between(self.now + TICK, to + TICK)
            runs += [(when, name) for when in (times if job.catch_up else times[-1:])]
        self.now = to
        return sorted(runs, key=self._order)

    def peek(self) -> Run | None:
        runs = []
        for name, job in self._jobs.items():
            if not job.paused:
                with suppress(NeverFires):
                    runs.append((job.schedule.next_after(self.now), name))
        return min(runs, key=self._order, default=None)
