"""Runs inside the sandbox: limits itself, runs the unittest files in tests/ beside it, and reports each result.

Arguments: CPU seconds, bytes of memory, bytes of output. Each line of the report is [outcome, test id, exception].
"""

import json
import os
import resource
import signal
import sys
import unittest
from pathlib import Path
from typing import Any, TextIO


class Report(unittest.TestResult):
    def __init__(self, lines: TextIO) -> None:
        super().__init__()
        self._lines = lines

    def write(self, outcome: str, name: str = "", error: Any = None) -> None:
        print(json.dumps([outcome, name, error[0].__name__ if error else ""]), file=self._lines, flush=True)

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.write("passed", test.id())

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self.write("failed", test.id(), err)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.write("error", test.id(), err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self.write("skipped", test.id())

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.write("failed" if issubclass(err[0], AssertionError) else "error", test.id(), err)


def confine(seconds: int, memory_bytes: int, output_bytes: int) -> None:
    for kind, wanted in (
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_FSIZE, output_bytes),
        (resource.RLIMIT_NPROC, 1),
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        allowed = resource.getrlimit(kind)[1]
        limit = wanted if allowed == resource.RLIM_INFINITY else min(wanted, allowed)
        resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # What the reply prints goes to a file, where the size limit holds and where it cannot pass for the report.
    printed = os.open("/tmp/printed", os.O_WRONLY | os.O_CREAT)
    os.dup2(printed, 1)
    os.dup2(printed, 2)


def main() -> None:
    report = Report(os.fdopen(os.dup(1), "w"))
    confine(*map(int, sys.argv[1:]))
    report.write("started")
    tests = Path(__file__).with_name("tests")
    sys.path.append(str(tests))
    for file in sorted(tests.glob("test*.py")):
        try:
            unittest.defaultTestLoader.loadTestsFromModule(__import__(file.stem)).run(report)
        except BaseException:
            report.write("error", file.stem, sys.exc_info())
    report.write("finished")
    os._exit(0)  # without the exit handlers that the reply may have set


if __name__ == "__main__":
    main()
