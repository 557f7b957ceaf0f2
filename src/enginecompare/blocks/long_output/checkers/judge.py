"""One verdict for each reply, from the checker that its task names."""

from collections.abc import Callable, Sequence

from enginecompare.base.chats import ToolFunction
from enginecompare.base.errors import MachineError
from enginecompare.base.reasoning import THINK_CLOSE, final_answer, split_reasoning
from enginecompare.blocks.long_output.checkers import short_answers
from enginecompare.blocks.long_output.checkers.code import CodeChecker
from enginecompare.blocks.long_output.checkers.json_records import check_json
from enginecompare.blocks.long_output.checkers.maths import check_math
from enginecompare.blocks.long_output.checkers.prose import check_prose
from enginecompare.blocks.long_output.checkers.reply_check import Details, ReplyCheck, excerpt
from enginecompare.blocks.long_output.checkers.sandbox import DEFAULT_LIMITS, Limits
from enginecompare.blocks.long_output.checkers.tool_calls import check_tool_calls
from enginecompare.prompts.answers.boxes import last_boxed
from enginecompare.prompts.grading import Checker

_PASSING = ("correct", "valid", "all_pass")
_WITHOUT_MARK = ("finished", "unchecked")
_SHORT_ANSWERS = {
    "exact": short_answers.check_exact,
    "contains": short_answers.check_contains,
    "pattern": short_answers.check_pattern,
    "number": short_answers.check_number,
    "choice": short_answers.check_choice,
}


class Judge:
    """No reply makes it raise."""

    def __init__(
        self, material: Callable[[str], dict[str, bytes]], sandbox_image: str | None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._code = CodeChecker(material, sandbox_image, limits)

    def judge(
        self, checker: Checker, content: str, reasoning: str = "", calls: Sequence[ToolFunction] = ()
    ) -> ReplyCheck:
        leaked, answer = split_reasoning(content)[0], final_answer(content)
        try:
            details = self._check(checker, answer, reasoning or (leaked if answer else ""), calls)
        except MachineError as error:
            details = {"status": "unchecked", "reason": str(error)}
        passed = None if details["status"] in _WITHOUT_MARK else details["status"] in _PASSING
        head = {"kind": checker.kind, "passed": passed, "content_had_think_close": THINK_CLOSE in content}
        return ReplyCheck.model_validate({**head, **details})

    def _check(self, checker: Checker, answer: str, reasoning: str, calls: Sequence[ToolFunction]) -> Details:
        if checker.kind in _SHORT_ANSWERS:
            return _SHORT_ANSWERS[checker.kind](answer, checker)
        match checker.kind:
            case "math":
                boxed = last_boxed(reasoning)
                return {**check_math(answer, checker.answer), "reasoning_boxed": boxed and excerpt(boxed)}
            case "json":
                return check_json(answer, checker.n, checker.json_schema)
            case "code":
                return self._code.check(answer, checker)
            case "tools":
                return check_tool_calls(calls, checker)
            case "prose":
                return check_prose(answer, checker.required_words)
        raise MachineError(f"This ec has no checker of the kind {checker.kind!r}. Upgrade it.")
