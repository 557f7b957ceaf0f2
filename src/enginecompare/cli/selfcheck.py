import typer

from enginecompare.base.text import counted
from enginecompare.cli import options
from enginecompare.cli.output import emit


def command(as_json: options.AsJson = False) -> None:
    """Check this installation against known answers. Needs no model or network."""
    from enginecompare.workflow.selfcheck import run_checks

    checks = list(run_checks())
    failed = sum(not check.ok for check in checks)
    lines = [
        f"ok     {check.group}: {check.name}" if check.ok else f"FAILED {check.group}: {check.name}: {check.failure}"
        for check in checks
    ]
    emit(as_json, {"ok": not failed, "checks": checks}, [*lines, f"{counted(len(checks), 'check')}, {failed} failed."])
    raise typer.Exit(1 if failed else 0)
