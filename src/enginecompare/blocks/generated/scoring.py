"""Scoring saved replies: with the teacher, or again from the rows that it gave."""

from collections.abc import Callable, Sequence
from functools import partial

from enginecompare.blocks.generated.course import Course
from enginecompare.blocks.generated.records import ReplyScore, Slot
from enginecompare.blocks.generated.regret import score_reply
from enginecompare.blocks.generated.saved import SavedReply, SavedRows, TeacherPass, load
from enginecompare.blocks.generated.spelling import Speller
from enginecompare.prompts.prompt_set import load_prompts, load_tokenizer
from enginecompare.protocol.generated import GENERATED
from enginecompare.runs.run import Run

Rows = Callable[[Sequence[int], Sequence[int]], TeacherPass]
"""Gives the teacher's rows for a prompt's tokens and a reply's."""


class Scoring:
    def __init__(self, run: Run, course: Course) -> None:
        """`run` is placed on this machine, with its bulk data."""
        self._run, self._course = run, course
        self.speller, self.prompts = Speller(load_tokenizer(run)), load_prompts(run, GENERATED)

    def score(self, arm: str, slot: Slot, rows: Rows) -> tuple[ReplyScore, SavedRows | None]:
        run, course, tokenizer = self._run, self._course, self.speller.tokenizer
        request, beside = course.requests[arm][slot], course.beside(arm, slot)
        reply, chat = load(run, request.reply_sha256, SavedReply), self.prompts.of(slot.content)[slot.prompt_index].chat
        prompt = tokenizer.encode(tokenizer.render(chat, run.protocol.sampling.thinking, day=reply.day)).ids.tolist()
        score = ReplyScore(arm=arm, key=slot.key, fingerprint=course.score_fingerprint(arm, slot))
        other = load(run, beside.reply_sha256, SavedReply) if beside else None
        return score, score_reply(score, request, reply, other, prompt, partial(rows, prompt), self.speller)
