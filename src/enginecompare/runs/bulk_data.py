"""Which run a data folder belongs to. A copy of a run gets a folder of its own before it changes anything."""

import secrets
import shutil
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.files import link_or_copy
from enginecompare.base.jsonio import write_json
from enginecompare.base.stored import Format, Stored
from enginecompare.runs import layout
from enginecompare.runs.run import Run

_OWNER_FILE = "owner.json"
# The original's servers are not the copy's to stop, and the count of attempts is shared.
_NOT_COPIED = ("servers", "attempts", "replaced")
# Logs and launch files are written in place. All else is replaced whole, which leaves a hard link alone.
_CHANGED_IN_PLACE = "engines"


class Whereabouts(Stored):
    """A folder, which is known again by its path or, after `mv`, by its inode."""

    path: str
    inode: int

    @classmethod
    def of(cls, folder: Path) -> "Whereabouts":
        return cls(path=str(folder.resolve()), inode=folder.stat().st_ino)

    def is_at(self, folder: Path) -> bool:
        now = Whereabouts.of(folder)
        return now.path == self.path or (now.inode == self.inode and not Path(self.path, layout.RUN).exists())


class Owner(Format):
    """The run whose bulk data this is, and where the data itself was when that was noted."""

    format_name = "owner"

    run: Whereabouts
    data: Whereabouts


def other_owner(run: Run) -> str | None:
    """The run that this one is a copy of, as long as they share one data folder."""
    if not (run.data / _OWNER_FILE).is_file():
        # With no owner noted, there is still the name that its folder had.
        is_renamed = run.data.is_dir() and run.record.id != run.folder.resolve().name and not run.record.data
        return run.record.id if is_renamed else None
    owner = Owner.read(run.data / _OWNER_FILE)
    # Data that was itself copied was copied for this run.
    return None if owner.run.is_at(run.folder) or not owner.data.is_at(run.data) else owner.run.path


def take_ownership(run: Run) -> None:
    if original := other_owner(run):
        shared, run.record.data = run.data, f"{run.uid}-{secrets.token_hex(4)}"
        note(f"This is a copy of the run {original}, and gets bulk data of its own in {run.data}")
        for path in shared.rglob("*"):
            name = path.relative_to(shared)
            if path.is_file() and name.parts[0] == _CHANGED_IN_PLACE and path.suffix == ".log":
                (run.data / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, run.data / name)
            elif path.is_file() and name.parts[0] not in (*_NOT_COPIED, _CHANGED_IN_PLACE, _OWNER_FILE):
                link_or_copy(path, run.data / name)
    for folder in (run.folder, run.data):
        folder.mkdir(parents=True, exist_ok=True)
    write_json(run.data / _OWNER_FILE, Owner(run=Whereabouts.of(run.folder), data=Whereabouts.of(run.data)))
    if original:
        run.seal()
