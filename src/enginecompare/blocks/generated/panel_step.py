"""`ec generate`: every arm and then the teacher, a look at a time, until the verdicts are decided."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace

from enginecompare.base.console import note, warn
from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.plan import PanelPlan
from enginecompare.blocks.generated.records import GeneratedRequest
from enginecompare.blocks.generated.reply_step import ReplyStep
from enginecompare.blocks.generated.score_step import ScoreStep
from enginecompare.blocks.step import Measuring, Progress, Use
from enginecompare.blocks.tally import Tally
from enginecompare.engines.unstarted import WillNotStart
from enginecompare.runs.afresh import Attic
from enginecompare.runs.redo import Redo


class PanelStep(Measuring):
    command = "generate"

    def __init__(self, plan: PanelPlan, redo: Redo) -> None:
        self.run, self.plan, self.unstarted = plan.run, plan, {}
        self._replies, self._scoring = [ReplyStep(plan, arm, redo) for arm in plan.arms], ScoreStep(plan, redo)

    def tallies(self) -> list[Tally]:
        course = Course.on_disk(self.plan)
        return [tally(arm) for arm in self.plan.arms for tally in (course.reply_tally, course.score_tally)]

    def progress(self) -> list[Progress]:
        replies, scores = (tallies := self.tallies())[::2], tallies[1::2]
        total, missing = sum(len(one.planned) for one in scores), sum(len(one.missing) for one in scores)
        stale = sum(len(one.unusable) + len(one.surplus) for one in replies)
        line = Progress.counting(self.command, "replies", total=total, missing=missing, stale=stale)
        failed = sum(one.failed for one in replies)
        remarks = [
            line.detail,
            "or fewer if the verdicts are decided" if missing else "",
            f"{failed} failed" if failed else "",
        ]
        return [replace(line, detail=", ".join(filter(None, remarks)))]

    def failed(self) -> list[GeneratedRequest]:
        return [request for step in self._replies for request in step.failed()]

    def failures(self) -> list[str]:
        return [line for step in self._replies for line in step.failures()]

    @property
    def chosen_items(self) -> list[str]:
        return [item for step in self._replies for item in step.chosen_items]

    def discard(self, attic: Attic) -> None:
        for step in (*self._replies, self._scoring):
            step.discard(attic)

    def work(self) -> Generator[str, None, None]:
        for step in self._replies:
            step.drop_outdated()
        for size in self.plan.looks:
            for step in (step for step in self._replies if step.uses not in self.unstarted):
                with self._passing_over(step.uses):
                    yield from step.send(size)
            with self._passing_over(self._scoring.uses):
                yield from self._scoring.score(size)
            if self._scoring.uses in self.unstarted:
                return
            if Course.on_disk(self.plan).size == size < self.plan.cap:
                note(f"The generated text: decided after {size} of {self.plan.cap} prompts")
                return

    @contextmanager
    def _passing_over(self, use: Use | None) -> Iterator[None]:
        assert use
        try:
            yield
        except WillNotStart as error:
            warn(f"Arm {use.arm} would not start. The others go on.")
            self.unstarted[use] = error
