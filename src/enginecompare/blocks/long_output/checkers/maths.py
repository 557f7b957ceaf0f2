"""Maths answers: the last box of a reply against the task's answer."""

from enginecompare.blocks.long_output.checkers.reply_check import Details, excerpt
from enginecompare.prompts.answers.boxes import SHARED_PROCESS, is_answer, last_boxed
from enginecompare.prompts.answers.maths_process import MathsProcess


def check_math(final_text: str, answer: str, process: MathsProcess = SHARED_PROCESS) -> Details:
    boxed = last_boxed(final_text)
    equal = is_answer(boxed, answer, process)
    return {
        "status": "no_answer" if boxed is None else "correct" if equal else "wrong",
        "correct": bool(equal),
        "extracted": boxed and excerpt(boxed),
        "gold": answer,
        "gave_up": equal is None,
    }
