"""Known answers of the reply checkers. The code checks need bubblewrap."""

import json
from collections.abc import Iterator
from functools import partial

from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.known_answer import KnownAnswer
from enginecompare.blocks.long_output.checkers.code import as_reply
from enginecompare.blocks.long_output.checkers.judge import Judge
from enginecompare.blocks.long_output.checkers.sandbox import find_sandbox
from enginecompare.prompts.grading import Checker
from enginecompare.protocol.bundle import builtin_root

_EQUAL = (
    (r"\dfrac{2}{3}", r"\frac23"), (".5", "1/2"), ("12,500", "12500"), (r"\text{(B)}", "(B)"), ("y = 7", "7"),
    (r"25\%", "25"), (r"45^\circ", "45"), ("8.00", "8"), (r"-\frac{1}{8}", "-0.125"), (r"\$4.20", "4.2"),
    (r"\left( 1, \sqrt3 \right)", r"(1,\sqrt{3})"), (r"6\text{ cm}", "6"), (r"\sqrt{9}", "3"),
)  # fmt: skip
_UNEQUAL = (("4", "5"), ("(3,4)", "(4,3)"), ("0.333", "1/3"), ("56,78", "5678"))
_BOXES = {
    r"\boxed{1}</think>\boxed{2}": "correct",
    r"\boxed{2}</think>Two.": "no_answer",
    r"\boxed{2}, no: \boxed{1}": "wrong",
    r"\boxed{\frac{4}{2}}": "correct",
    "It is 2.": "no_answer",
}
_SCHEMA = {"additionalProperties": False, "properties": {"id": {"type": "integer"}, "sku": {"pattern": "^A-[0-9]$"}}}
_RECORDS = [{"id": number, "sku": f"A-{number}"} for number in range(1, 6)]
_ARRAY = json.dumps(_RECORDS)
_ARRAYS = {
    "plain": (_ARRAY, "valid"),
    "fenced": (f"```json\n{_ARRAY}\n```", "valid"),
    "after reasoning": (f"Well.</think>{_ARRAY}", "valid"),
    "wrong count": (json.dumps(_RECORDS[:4]), "invalid"),
    "bad SKU": (_ARRAY.replace("A-2", "a2"), "invalid"),
    "repeated SKU": (_ARRAY.replace("A-2", "A-1"), "invalid"),
    "wrong id": (_ARRAY.replace(": 3", ": 9"), "invalid"),
    "extra field": (_ARRAY.replace(": 3", ': 3, "x": 0'), "invalid"),
    "trailing prose": (f"{_ARRAY} Done.", "parse_error"),
    "truncated": (_ARRAY[:-9], "parse_error"),
    "an object": (json.dumps(_RECORDS[0]), "not_array"),
}


def builtin_material(folder: str) -> dict[str, bytes]:
    root = builtin_root() / folder
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(root.rglob("*.py"))}


def code_task(project: str) -> tuple[Checker, dict[str, str]]:
    """The checker and the reference solution of a built-in project."""
    hashes = {name: sha256_bytes(data) for name, data in builtin_material(f"{project}/tests").items()}
    checker = Checker(kind="code", project=project, package=project.rpartition("/")[2], tests_sha256=hashes)
    return checker, {name: data.decode() for name, data in builtin_material(f"{project}/reference").items()}


def _statuses(judge: Judge, *cases: tuple[Checker, str]) -> list[str]:
    results = (judge.judge(checker, reply) for checker, reply in cases)
    return [result.reason or result.status for result in results]


def checks() -> Iterator[KnownAnswer]:
    judge = Judge(builtin_material, None)

    def known(name: str, expected: list[str], *cases: tuple[Checker, str]) -> KnownAnswer:
        return KnownAnswer(name, partial(_statuses, judge, *cases), expected)

    for name, pairs, status in (("equal", _EQUAL, "correct"), ("unequal", _UNEQUAL, "wrong")):
        both_ways = [*pairs, *(pair[::-1] for pair in pairs)]
        cases = [(Checker(kind="math", answer=gold), f"\\boxed{{{answer}}}") for gold, answer in both_ways]
        yield known(f"maths, {name} answers", [status] * len(cases), *cases)
    two = Checker(kind="math", answer="2")
    yield known("maths, the box that counts", list(_BOXES.values()), *((two, reply) for reply in _BOXES))
    for name, (reply, status) in _ARRAYS.items():
        yield known(f"JSON, {name}", [status], (Checker(kind="json", n=5, json_schema=_SCHEMA), reply))
    prose = Checker(kind="prose", required_words=3)
    yield KnownAnswer("prose, length", lambda: judge.judge(prose, "a b c</think>d\ne").ratio, 0.6667)

    tasks = [code_task(f"stage0/code/{path.name}") for path in sorted((builtin_root() / "stage0/code").iterdir())]
    if isinstance(find_sandbox(None), str):
        name = "code is left unchecked, because bubblewrap does not work here"
        yield KnownAnswer(name, lambda: judge.judge(tasks[0][0], as_reply(tasks[0][1])).status, "unchecked")
        return
    for checker, files in tasks:
        replies = (
            as_reply(files),
            "Well.</think>" + as_reply(files, "**FILE: `{}`**"),
            as_reply(dict(list(files.items())[:-1])),
            "I cannot.",
            as_reply({"../a.py": "", "/a.py": ""}),
        )
        expected = ["all_pass", "all_pass", "fail", "no_files", "no_files"]
        yield known(f"code, {checker.package}", expected, *((checker, reply) for reply in replies))
