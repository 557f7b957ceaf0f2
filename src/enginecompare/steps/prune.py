"""`ec prune`: deleting a run's bulk data, after saying what that costs."""

import shutil
from collections.abc import Sequence

from enginecompare.base.errors import InputError
from enginecompare.base.files import folder_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.text import resolve_name
from enginecompare.runs.run import Run
from enginecompare.steps.serve import launches

# Each kind with its folder, and what can no longer be done without it.
KINDS = {
    "rows": ("rows", "`ec verify --deep` cannot score rows again, and a new arm needs the teacher captured again"),
    "replies": ("replies", "replies cannot be read, analysed or judged again"),
    "logs": ("engines", "the engines' logs cannot be read"),
    "prompts": ("prompts", "nothing: `ec build-prompts` makes them again"),
}


def prune(run: Run, kinds: Sequence[str], *, delete: bool) -> Json:
    chosen = [resolve_name("kind of data", kind, KINDS) for kind in kinds] or list(KINDS)
    if delete and (running := launches(run)):
        raise InputError(
            f"The server of arm {running[0].arm} has not been stopped. Next: {run.command('serve --stop')}"
        )
    entries = []
    for kind in chosen:
        folder, loss = run.data / KINDS[kind][0], KINDS[kind][1]
        if folder.is_dir():
            entries.append({"kind": kind, "path": str(folder), "bytes": folder_bytes(folder), "loses": loss})
            if delete:
                shutil.rmtree(folder)
    return {"deleted": delete, "data": entries}
