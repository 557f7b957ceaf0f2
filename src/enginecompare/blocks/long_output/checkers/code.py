"""A package, taken from a reply and held against its hidden tests."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from enginecompare.base.errors import MachineError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.blocks.long_output.checkers.reply_check import Details, excerpt
from enginecompare.blocks.long_output.checkers.sandbox import Limits, Sandbox, SuiteRun, find_sandbox, run_suite
from enginecompare.prompts.grading import Checker

_HEADER = re.compile(r"(?:#{1,6}\s*)?(?:\*\*\s*)?FILE:(?:\*\*)?\s*`?([^\s`*]+)`?(?:\s*\*\*)?")
_OPENING_FENCE = re.compile(r"```\s*[\w+.-]*")
# No dots in folder names, so that no path can be both a file and a folder.
_PLAIN_PATH = re.compile(r"(?:[\w-]{1,100}/){1,8}[\w.-]{1,100}", re.ASCII)
_MAX_FILES = 200


@dataclass
class ReplyFiles:
    kept: dict[str, str] = field(default_factory=dict)
    ignored: list[tuple[str, str]] = field(default_factory=list)
    """Path and reason."""


def extract_files(text: str, package: str, only_file: str | None = None) -> ReplyFiles:
    """With `only_file`, a reply without headers gives that file as its first fenced block."""
    lines = text.replace("\r\n", "\n").split("\n")
    files = ReplyFiles()
    for path, body in _headed_blocks(lines):
        if body is None:
            files.ignored.append((path, "no complete fenced block"))
        elif reason := _refusal(path, package):
            files.ignored.append((path, reason))
        elif len(files.kept) == _MAX_FILES and path not in files.kept:
            files.ignored.append((path, "too many files"))
        else:
            files.kept[path] = body
    if only_file and not files.kept and not files.ignored:
        fence = next((index for index, line in enumerate(lines) if line.lstrip().startswith("```")), len(lines))
        if (body := _block_at(lines, fence)[0]) is not None:
            files.kept[only_file] = body
    return files


def as_reply(files: Mapping[str, str], header: str = "### FILE: {}") -> str:
    """The reply that gives these files."""
    return "\n".join(f"{header.format(path)}\n```python\n{body}```\n" for path, body in files.items())


def _headed_blocks(lines: list[str]) -> Iterator[tuple[str, str | None]]:
    index = 0
    while index < len(lines):
        header = _HEADER.fullmatch(lines[index].strip())
        index += 1
        if header:
            while index < len(lines) and not lines[index].strip():
                index += 1
            body, index = _block_at(lines, index)
            yield header[1], body


def _block_at(lines: list[str], start: int) -> tuple[str | None, int]:
    """The body of the block that opens at `start`, if it does and is closed, and the line to go on from."""
    if start == len(lines) or not _OPENING_FENCE.fullmatch(lines[start].strip()):
        return None, start
    for end in range(start + 1, len(lines)):
        if lines[end].lstrip().startswith("```"):
            return "".join(line + "\n" for line in lines[start + 1 : end]), end + 1
    return None, len(lines)


def _refusal(path: str, package: str) -> str | None:
    if path.startswith("/"):
        return "absolute path"
    if ".." in path.split("/"):
        return "path with .."
    if not path.endswith(".py"):
        return "not a .py file"
    if not path.startswith(f"{package}/"):
        return "outside the package"
    return None if _PLAIN_PATH.fullmatch(path) else "not a plain file name"


_NOT_RUN = SuiteRun(outcomes={}, exceptions=[], finished=False, limit=None)
_IGNORED_SHOWN = 4


class CodeChecker:
    def __init__(self, material: Callable[[str], dict[str, bytes]], sandbox_image: str | None, limits: Limits) -> None:
        self._material, self._image, self._limits = material, sandbox_image, limits
        self._reference_runs: dict[str, SuiteRun] = {}

    @cached_property
    def _sandbox(self) -> Sandbox | str:
        return find_sandbox(self._image)

    def check(self, final_text: str, checker: Checker) -> Details:
        # Also for a reply without files: if only those were judged, the pass rate would read as zero.
        if isinstance(sandbox := self._sandbox, str):
            raise MachineError(sandbox)
        project = checker.project
        tests, reference = self._material(f"{project}/tests"), self._material(f"{project}/reference")
        if {name: sha256_bytes(data) for name, data in tests.items()} != checker.tests_sha256:
            raise MachineError("The hidden tests are not those that the prompts were built with.")
        if project not in self._reference_runs:
            self._reference_runs[project] = run_suite(sandbox, reference, tests, self._limits)
        if not self._reference_runs[project].all_passed:
            raise MachineError(
                f"The task's reference solution does not pass its hidden tests under {sandbox.label}. "
                "Both must use only the standard library, in one process and one thread."
            )

        files = extract_files(final_text, checker.package, next(iter(reference)) if len(reference) == 1 else None)
        package = {path: body.encode(errors="replace") for path, body in files.kept.items()}
        run = run_suite(sandbox, package, tests, self._limits) if package else _NOT_RUN
        return {**_details(files, run, self._reference_runs[project]), "sandbox": sandbox.label}


def _details(files: ReplyFiles, run: SuiteRun, reference: SuiteRun) -> Details:
    all_pass = run.finished and run.outcomes == reference.outcomes
    outcomes = {name: run.outcomes.get(name, "not_run") for name in reference.outcomes}
    counts = Counter(outcomes.values())
    failure = "no_files" if not files.kept else "timeout" if run.limit == "time" else "fail"
    return {
        "status": "all_pass" if all_pass else failure,
        "all_pass": all_pass,
        "tests": len(outcomes),
        "tests_passed": counts["passed"],
        "failures": counts["failed"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
        "not_run": counts["not_run"],
        "first_failed_test": next((name for name, outcome in outcomes.items() if outcome != "passed"), None),
        # The class alone: a message can hold paths, addresses and whatever the reply chose.
        "first_exception": excerpt(run.exceptions[0], 40) if run.exceptions else None,
        "limit": run.limit,
        "n_files": len(files.kept),
        "n_ignored": len(files.ignored),
        "ignored": [{"path": excerpt(path, 40), "reason": reason} for path, reason in files.ignored[:_IGNORED_SHOWN]],
    }
