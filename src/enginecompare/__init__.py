"""What an engine, quantisation or setting costs a language model in precision, throughput and long output.

The names in `__all__` are the public interface; everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from enginecompare.base.version import __version__

if TYPE_CHECKING:
    from enginecompare.base.errors import CheckFailed, EcError, InputError, MachineError
    from enginecompare.base.windows import Window
    from enginecompare.engines.adapter import ArmSetup, CaptureJob, Endpoint, Engine, HostNeed, Scorer, Server
    from enginecompare.engines.command import command_server
    from enginecompare.engines.dialect import Dialect
    from enginecompare.engines.top_rows import TopRows
    from enginecompare.precision.arrays import RowScores, score_logits
    from enginecompare.steps.verify import verify as verify_run
    from enginecompare.verify.outcome import Verification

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
    "Scorer",
    "Server",
    "TopRows",
    "Verification",
    "Window",
    "__version__",
    "command_server",
    "score_logits",
    "verify_run",
]

# Imported on first use, so that `ec --help` loads none of it.
_HOMES = {
    **{name: f"base.errors:{name}" for name in ("CheckFailed", "EcError", "InputError", "MachineError")},
    **{
        name: f"engines.adapter:{name}"
        for name in ("ArmSetup", "CaptureJob", "Endpoint", "Engine", "HostNeed", "Scorer", "Server")
    },
    **{name: f"precision.arrays:{name}" for name in ("RowScores", "score_logits")},
    "Dialect": "engines.dialect:Dialect",
    "TopRows": "engines.top_rows:TopRows",
    "Verification": "verify.outcome:Verification",
    "Window": "base.windows:Window",
    "command_server": "engines.command:command_server",
    "verify_run": "steps.verify:verify",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
