"""`ec verify`."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.runs import layout
from enginecompare.runs.manifest import MANIFEST_FILE
from enginecompare.verify.folder import Folder
from enginecompare.verify.outcome import Verification
from enginecompare.verify.run_folder import verify_run


def verify(path: Path) -> Verification:
    if not any((path / name).exists() for name in (layout.RUN, MANIFEST_FILE)):
        raise InputError(f"{path} is not a run: it has neither {layout.RUN} nor {MANIFEST_FILE}.")
    return verify_run(Folder.survey(path))
