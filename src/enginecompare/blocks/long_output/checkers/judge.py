"""One verdict for each reply, from the checker that its task names."""

from collections.abc import Callable

from enginecompare.base.errors import MachineError
from enginecompare.base.reasoning import THINK_CLOSE, split_reasoning
from enginecompare.blocks.long_output.checkers.code import CodeChecker
from enginecompare.blocks.long_output.checkers.json_records import check_json
from enginecompare.blocks.long_output.checkers.maths import check_math
from enginecompare.blocks.long_output.checkers.prose import check_prose
from enginecompare.blocks.long_output.checkers.reply_check import Details, ReplyCheck, excerpt
from enginecompare.blocks.long_output.checkers.sandbox import DEFAULT_LIMITS, Limits
from enginecompare.prompts.answers.boxes import last_boxed
from enginecompare.prompts.tasks import Checker

_PASSING = ("correct", "valid", "all_pass")
_WITHOUT_MARK = ("finished", "unchecked")


class Judge:
    """No reply makes it raise."""

    def __init__(
        self, material: Callable[[str], dict[str, bytes]], sandbox_image: str | None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._code = CodeChecker(material, sandbox_image, limits)

    def judge(self, checker: Checker, content: str, reasoning: str = "") -> ReplyCheck:
        leaked, answer = split_reasoning(content)
        try:
            details = self._check(checker, answer, reasoning or leaked.rpartition(THINK_CLOSE)[0])
        except MachineError as error:
            details = {"status": "unchecked", "reason": str(error)}
        passed = None if details["status"] in _WITHOUT_MARK else details["status"] in _PASSING
        head = {"kind": checker.kind, "passed": passed, "content_had_think_close": THINK_CLOSE in content}
        return ReplyCheck.model_validate({**head, **details})

    def _check(self, checker: Checker, answer: str, reasoning: str) -> Details:
        match checker.kind:
            case "math":
                boxed = last_boxed(reasoning)
                return {**check_math(answer, checker.answer), "reasoning_boxed": boxed and excerpt(boxed)}
            case "json":
                return check_json(answer, checker.n, checker.json_schema)
            case "code":
                return self._code.check(answer, checker)
            case "prose":
                return check_prose(answer, checker.required_words)
        raise MachineError(f"This ec has no checker of the kind {checker.kind!r}. Upgrade it.")
