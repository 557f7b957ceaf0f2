"""What an engine, quantisation or setting costs a language model in precision, throughput and long output.

The names in `__all__` are the public interface; everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from enginecompare.base.version import __version__

if TYPE_CHECKING:
    from enginecompare.base.errors import CheckFailed, EcError, InputError, MachineError
    from enginecompare.base.windows import Window
    from enginecompare.blocks.precision.arrays import RowScores, score_logits
    from enginecompare.engines.adapter import (
        ArmSetup,
        CaptureJob,
        Dialect,
        Endpoint,
        Engine,
        HostNeed,
        Scorer,
        Server,
        TopRows,
    )
    from enginecompare.engines.processes import command_server
    from enginecompare.inspection.inspection import Verification
    from enginecompare.workflow.loading import RunResults, load_run
    from enginecompare.workflow.verify import verify_run

__all__ = [
    "ArmSetup",
    "CaptureJob",
    "CheckFailed",
    "Dialect",
    "EcError",
    "Endpoint",
    "Engine",
    "HostNeed",
    "InputError",
    "MachineError",
    "RowScores",
    "RunResults",
    "Scorer",
    "Server",
    "TopRows",
    "Verification",
    "Window",
    "__version__",
    "command_server",
    "load_run",
    "score_logits",
    "verify_run",
]

# Imported on first use and lightest first, so that `ec --help` loads none of it.
_HOMES = (
    "base.errors",
    "base.windows",
    "engines.adapter",
    "engines.processes",
    "inspection.inspection",
    "blocks.precision.arrays",
    "workflow.loading",
    "workflow.verify",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
