"""A package against its hidden tests."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

from enginecompare.base.errors import MachineError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.blocks.long_output.checkers.code_files import ReplyFiles, extract_files
from enginecompare.blocks.long_output.checkers.hidden_tests import SuiteRun, run_suite
from enginecompare.blocks.long_output.checkers.reply_check import Details, excerpt
from enginecompare.blocks.long_output.checkers.sandbox import Limits, Sandbox
from enginecompare.blocks.long_output.checkers.sandbox_choice import find_sandbox
from enginecompare.prompts.grading import Checker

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
