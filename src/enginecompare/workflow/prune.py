"""`ec prune`: deleting a run's bulk data, after saying what that costs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import folder_bytes
from enginecompare.base.text import resolve_name
from enginecompare.blocks.registry import blocks_of
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.launches import launches
from enginecompare.protocol.sources import ImageSource
from enginecompare.runs.bulk_data import other_owner
from enginecompare.runs.run import Run
from enginecompare.search.records import COSTS
from enginecompare.sources.images import remove_folder

_COSTS = "the next recipe of any model has to make its imatrix and measure its costs again"


@dataclass(frozen=True)
class BulkData:
    kind: str
    path: Path
    bytes: int
    loses: str
    """What can no longer be done without it."""


def prune(run: Run, kinds: Sequence[str], *, delete: bool) -> list[BulkData]:
    blocks = blocks_of(run.protocol)
    known = {kind: ([run.data / kind], loss) for block in blocks for kind, loss in block.bulk_data.items()}
    known["recipes"] = [run.settings.cache_dir / one for one in ("recipes", "imatrix") if run.has(COSTS.path())], _COSTS
    known["logs"] = [run.data / "engines"], "the engines' logs cannot be read"
    known["errors"] = [run.data / "errors"], "what the servers said of failed requests cannot be read"
    known["replaced"] = [run.data / "replaced"], "the measurements that --redo all has replaced"
    known["prompts"] = [run.data / "prompts"], "nothing: `ec build-prompts` makes them again"
    known["kernels"] = _engine_caches(run), "nothing, but the engine compiles them again at its next start, in any run"
    known |= {kind: one for block in blocks for kind, one in block.caches(run).items()}
    chosen = [resolve_name("kind of data", kind, known) for kind in kinds] or list(known)
    if original := other_owner(run):
        raise InputError(
            f"This is a copy of the run {original}, and the bulk data in {run.data} is the original's. Prune that"
            " run; or, if it is gone, delete the folder."
        )
    if delete and (running := launches(run)):
        raise InputError(
            f"The server of arm {running[0].arm} has not been stopped. Next: {run.command('serve', '--stop')}"
        )
    entries, sources = [], run.protocol.sources.values()
    images = [source.reference for source in sources if isinstance(source, ImageSource)]
    for kind in chosen:
        folders, loss = known[kind]
        for folder in filter(Path.is_dir, folders):
            entries.append(BulkData(kind, folder, folder_bytes(folder), loss))
            if delete:
                remove_folder(folder, images)
    return entries


def _engine_caches(run: Run) -> list[Path]:
    folders = []
    for arm in run.protocol.used_arms:
        with suppress(InputError):  # the machine that tidies up may lack an engine
            folders += arm_engine(run, arm).caches()
    return list(dict.fromkeys(folders))
