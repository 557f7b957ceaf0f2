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

# Imported on first use, so that `ec --help` loads none of it.
_HOMES = {
    "base.errors": ("CheckFailed", "EcError", "InputError", "MachineError"),
    "base.windows": ("Window",),
    "engines.adapter": (
        "ArmSetup",
        "CaptureJob",
        "Dialect",
        "Endpoint",
        "Engine",
        "HostNeed",
        "Scorer",
        "Server",
        "TopRows",
    ),
    "engines.processes": ("command_server",),
    "blocks.precision.arrays": ("RowScores", "score_logits"),
    "workflow.loading": ("RunResults", "load_run"),
    "workflow.verify": ("verify_run",),
    "inspection.inspection": ("Verification",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
