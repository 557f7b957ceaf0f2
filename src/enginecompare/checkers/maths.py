"""Maths answers, judged by math-verify."""

from enginecompare.base.jsonio import Json


def check_math(final_text: str, answer: str) -> Json:
    from math_verify import parse, verify

    correct = bool(verify(parse(f"${answer}$"), parse(final_text)))
    return {"gold": answer, "correct": correct, "status": "correct" if correct else "wrong"}
