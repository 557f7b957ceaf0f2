"""Running a package's hidden tests in a sandbox, and reading what came of them."""

import json
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import MachineError
from enginecompare.blocks.long_output.checkers.reply_check import excerpt
from enginecompare.blocks.long_output.checkers.sandbox import WORK_FOLDER, Ended, Limits, Sandbox

_RUNNER = Path(__file__).with_name("programs") / "run_hidden_tests.py"
_STRING = r'"(?:[ !#-\[\]-~]|\\["\\nrt]|\\u[0-9a-f]{4})*"'
_REPORT_LINE = re.compile(rf'^\["(?:started|finished|passed|failed|error|skipped)", {_STRING}, {_STRING}\]$', re.M)
# The host keeps the time. This ends a run whose host has died.
_SPARE_CPU_SECONDS = 30


@dataclass(frozen=True)
class SuiteRun:
    outcomes: dict[str, str]
    """By test id: passed, failed, error or skipped."""
    exceptions: list[str]
    finished: bool
    limit: str | None
    """The limit that was reached: time, memory or output."""

    @property
    def all_passed(self) -> bool:
        return self.finished and set(self.outcomes.values()) == {"passed"}


def run_suite(sandbox: Sandbox, package: Mapping[str, bytes], tests: Mapping[str, bytes], limits: Limits) -> SuiteRun:
    files = {**package, **{f"tests/{name}": data for name, data in tests.items()}, _RUNNER.name: _RUNNER.read_bytes()}
    numbers = (limits.seconds + _SPARE_CPU_SECONDS, limits.memory_bytes, limits.output_bytes)
    ended = sandbox.run(files, [f"{WORK_FOLDER}/{_RUNNER.name}", *map(str, numbers)], limits)
    text = ended.output.decode(errors="replace")
    report = [json.loads(line) for line in _REPORT_LINE.findall(text)]
    if ["started", "", ""] not in report and _limit_reached(ended, []) != "output":
        said = re.sub(r"/[^\s:'\"]+", "…", text.strip().rpartition("\n")[2])
        raise MachineError(f"{sandbox.label} did not start the tests ({excerpt(said) or 'no message'})")
    outcomes: dict[str, str] = {}
    for outcome, name, _ in report:
        if name and outcomes.get(name, "passed") == "passed":
            outcomes[name] = outcome
    exceptions = [exception for _, _, exception in report if exception]
    finished = ended.status == 0 and report[-1] == ["finished", "", ""]
    return SuiteRun(outcomes, exceptions, finished, _limit_reached(ended, exceptions))


def _limit_reached(ended: Ended, exceptions: list[str]) -> str | None:
    if ended.status is None:
        return "time"
    if ended.status == 128 + signal.SIGXFSZ:
        return "output"
    return "memory" if "MemoryError" in exceptions or ended.status == 128 + signal.SIGKILL else None
