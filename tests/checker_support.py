from enginecompare.blocks.long_output.checkers.judge import Judge
from enginecompare.prompts.grading import Checker


def judging(*arguments):
    """A judge that takes a checker, and gives its result, as they stand in files."""
    judge = Judge(*arguments)
    return lambda checker, *reply: judge.judge(Checker.model_validate(checker), *reply).as_json()
