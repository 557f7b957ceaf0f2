"""`ec generate --score`: the teacher reads each reply after its prompt."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from enginecompare.base.console import hushed, note, progress
from enginecompare.base.windows import Window, last_rows, tokens_sha256
from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.plan import PanelPlan
from enginecompare.blocks.generated.records import SCORES, Scores, Slot
from enginecompare.blocks.generated.saved import TeacherPass, save
from enginecompare.blocks.generated.scoring import Scoring
from enginecompare.blocks.step import Measuring, Progress, Use
from enginecompare.blocks.tally import Tally
from enginecompare.engines.adapter import CaptureJob, Scorer
from enginecompare.engines.arms import arm_engine, require_sources
from enginecompare.engines.launches import Launch
from enginecompare.engines.scorers import open_scorer, scorer_identity
from enginecompare.prompts.index import PROMPT_INDEX
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.afresh import AnotherEngine, Attic
from enginecompare.runs.redo import Redo

TEACHER_TOP_K = 20
"""As many as vLLM gives unless it is told otherwise."""
# Replies to one prompt are scored in a row, and are often the same.
_PASSES_KEPT = 64


class ScoreStep(Measuring):
    def __init__(self, plan: PanelPlan, redo: Redo) -> None:
        self.run, self.plan, self._redo, self._teacher = plan.run, plan, redo, plan.panel.teacher
        self.command, self.uses = "generate --score", Use(self._teacher, capture=True)

    def tallies(self) -> list[Tally]:
        return list(map(Course.on_disk(self.plan).score_tally, self.plan.arms))

    def progress(self) -> list[Progress]:
        tallies = self.tallies()
        total, missing = sum(len(one.planned) for one in tallies), sum(len(one.missing) for one in tallies)
        return [Progress.counting(self.command, "replies", total=total, missing=missing)]

    @property
    def chosen_items(self) -> list[str]:
        return [self._teacher]

    def discard(self, attic: Attic) -> None:
        attic.take(filter(self.run.has, [SCORES.path()]))

    def work(self) -> Generator[str, None, None]:
        yield from self.score(self.plan.cap)

    def score(self, size: int) -> Iterator[str]:
        """Whatever has been sent of the first so many prompts, and has no score."""
        require_sources(self.run, self._teacher)
        course = Course.on_disk(self.plan)
        if not self._todo(course, size):
            if not self.plan.panel.stop_early:
                note("The generated text: nothing is left to score")
            return
        with self.run.step("generate"), ExitStack() as stack:
            scorer, launch = stack.enter_context(
                open_scorer(self.run, arm_engine(self.run, self._teacher, starts=True))
            )
            scores = self._take_up(course, scorer, launch)
            scoring, todo = Scoring(self.run, course), self._todo(course, size)
            vocab = self.run.protocol.vocab or len(scoring.speller.pieces)
            passes = lru_cache(_PASSES_KEPT)(lambda prompt, reply: _one_pass(scorer, vocab, prompt, reply))
            launched = [launch.state.record] if launch and launch.state.record else []
            inputs = self.run.inputs(PROMPT_INDEX.path(GENERATED), *launched)
            self.run.write(SCORES.path(), scores, inputs)
            with progress(f"Scoring the replies with {self._teacher}", len(todo)) as advance:
                for arm, slot in todo:
                    score, rows = scoring.score(arm, slot, lambda prompt, reply: passes(tuple(prompt), tuple(reply)))
                    if rows:
                        score.rows_sha256 = save(self.run, rows)
                    self.run.append(SCORES.path(), Scores, score)
                    advance(1)
                    yield f"{arm}/{slot.key}"

    def _todo(self, course: Course, size: int) -> list[tuple[str, Slot]]:
        return [
            (arm, slot)
            for slot in self.plan.slots(size)
            for arm in self.plan.arms
            if slot in course.requests[arm] and slot not in course.scored[arm]
        ]

    def _take_up(self, course: Course, scorer: Scorer, launch: Launch | None) -> Scores:
        """The scores that stay, under the teacher that is here now."""
        facts = self.run.door.apply(scorer.facts())
        identity, earlier = scorer_identity(self.run, facts, launch), course.stored and course.stored.identity
        if earlier and any(course.scored.values()) and (changes := earlier.changes(identity)):
            if self._redo is Redo.NONE:
                raise AnotherEngine(
                    f"The replies were first scored by another build of {self._teacher}: {'; '.join(changes)}.\nGo back"
                    " to the first, or have them all scored again with --redo stale."
                )
            course.scored = {arm: {} for arm in course.scored}
        kept = [score for scores in course.scored.values() for score in scores.values()]
        return Scores(teacher=self._teacher, identity=identity, engine=facts, results=kept)


def _one_pass(scorer: Scorer, vocab: int, prompt: Sequence[int], reply: Sequence[int]) -> TeacherPass:
    tokens = np.array([*prompt, *reply], np.int64)
    window = Window(f"g{tokens_sha256(tokens)[:12]}", tokens, last_rows(len(tokens), len(reply)))
    job = CaptureJob(
        panel=GENERATED,
        kind="teacher",
        label="teacher",
        vocab=vocab,
        top_k=TEACHER_TOP_K,
        windows=[window],
        panel_window_ids=[window.id],
    )
    with hushed():
        scorer.begin(job)
    top = scorer.top_rows(window, TEACHER_TOP_K, vocab)
    return TeacherPass(
        tokens=list(reply),
        logprobs=top.next_token_logprob.tolist(),
        top_ids=top.ids.tolist(),
        top_logprobs=top.logprobs.tolist(),
    )
