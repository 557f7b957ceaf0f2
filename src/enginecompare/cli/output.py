"""What a command prints: one JSON object, or tables and lines, and then the next command."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from enginecompare.base.console import note
from enginecompare.base.errors import CheckFailed, EcError
from enginecompare.base.jsonio import strict
from enginecompare.base.secrets import mask
from enginecompare.base.text import counted, printable

if TYPE_CHECKING:
    from enginecompare.client.request import Request
    from enginecompare.compare.decision import Decision
    from enginecompare.display.table import Table
    from enginecompare.runs.run import Run

_printed_json = False


def emit(as_json: bool, content: object, lines: Iterable[str] = (), tables: Iterable["Table"] = ()) -> None:
    global _printed_json
    if as_json:
        print(mask(json.dumps(strict(content), indent=1, default=str)), flush=True)
        _printed_json = True
        return
    if shown := list(tables):
        from enginecompare.display.terminal import print_tables, terminal

        print_tables(shown, terminal())
        print()
    for line in lines:
        print(printable(mask(line)), flush=True)


def report_failure(error: EcError, as_json: bool) -> None:
    note(f"Error: {error}")
    if as_json and not _printed_json:
        emit(True, {"error": mask(str(error)), "exit_status": error.exit_status})


def name_next(run: "Run") -> None:
    from enginecompare.workflow.status import next_command

    note(f"Next: {next_command(run)}")


def name_explain(run: "Run", decisions: Sequence["Decision"]) -> None:
    """For the first loss that it could say something of."""
    from enginecompare.search.causes import losing_pair

    if pair := losing_pair(decisions):
        has_choice = len({one.baseline for one in decisions if one.candidate == pair[1] != one.baseline}) > 1
        baseline = ["--baseline", pair[0]] * (has_choice and pair[0] != pair[1])
        note(f"Next, to learn why {pair[1]} is worse: {run.command('explain', pair[1], *baseline)}")


def require_no_failed_requests(run: "Run", failed: Sequence["Request"]) -> None:
    if failed:
        words = (
            f" The server's own words are in {run.data / 'errors'}." if any(one.error_file for one in failed) else ""
        )
        raise CheckFailed(
            f"{counted(len(failed), 'request')} failed; each reason is in the receipt.{words} To send them again,"
            " repeat this command with --redo failed."
        )
