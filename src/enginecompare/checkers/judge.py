"""One verdict for each reply, from the checker that its task names."""

from collections.abc import Callable

from enginecompare.base.errors import MachineError
from enginecompare.base.jsonio import Json
from enginecompare.checkers.code import CodeChecker
from enginecompare.checkers.json_records import check_json
from enginecompare.checkers.maths import check_math, last_boxed
from enginecompare.checkers.prose import check_prose
from enginecompare.checkers.reply_text import THINK_CLOSE, excerpt, final_text
from enginecompare.checkers.sandbox import DEFAULT_LIMITS, Limits
from enginecompare.checkers.sandbox_choice import find_sandbox

__all__ = ["Judge", "find_sandbox"]

_PASSING = ("correct", "valid", "all_pass")
_WITHOUT_MARK = ("finished", "unchecked")


class Judge:
    """Results are published: they hold no path, no timing and little reply text, and no reply makes one raise."""

    def __init__(
        self, material: Callable[[str], dict[str, bytes]], sandbox_image: str | None, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._code = CodeChecker(material, sandbox_image, limits)

    def judge(self, checker: Json, content: str, reasoning: str = "") -> Json:
        try:
            result = self._check(checker, final_text(content), reasoning or content.rpartition(THINK_CLOSE)[0])
        except MachineError as error:
            result = {"status": "unchecked", "reason": str(error)}
        return {
            "kind": checker["kind"],
            "status": result["status"],
            "passed": None if result["status"] in _WITHOUT_MARK else result["status"] in _PASSING,
            "content_had_think_close": THINK_CLOSE in content,
        } | result

    def _check(self, checker: Json, text: str, reasoning: str) -> Json:
        match checker["kind"]:
            case "math":
                boxed = last_boxed(reasoning)
                return check_math(text, checker["answer"]) | {"reasoning_boxed": boxed and excerpt(boxed)}
            case "json":
                return check_json(text, checker["n"], checker["schema"])
            case "code":
                return self._code.check(text, checker)
            case "prose":
                return check_prose(text, checker.get("required_words"))
        raise MachineError(f"This ec has no checker of the kind {checker['kind']!r}. Upgrade it.")
