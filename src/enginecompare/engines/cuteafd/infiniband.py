"""CuteAFD's launcher always hands the coordinator /dev/infiniband, and Docker refuses a device that is not there."""

import re
from pathlib import Path

from enginecompare.base.errors import MachineError
from enginecompare.base.files import replacing

DEVICE = Path("/dev/infiniband")

_SCRIPT = "scripts/launch/run-family.sh"
_OPTION = "--device=/dev/infiniband"
_GUARDED = f"$([ -e /dev/infiniband ] && echo {_OPTION})"
# Unindented: remote workers are started through ssh, and the other model family inside a branch.
_TOP_LEVEL_RUN = re.compile(r"^docker run\b(?:.*\\\n)*.*", re.MULTILINE)


def _has_it_once_and_bare(command: str) -> bool:
    """Within quotes or a longer word, the guard would leave Docker an empty or a broken argument."""
    return command.count(_OPTION) == 1 and _OPTION in command.split()


def guard_infiniband(checkout: Path) -> bool:
    """Make that one option conditional, if this host needs it. Returns whether the launcher is guarded."""
    path = checkout / _SCRIPT
    script = path.read_text() if path.is_file() else ""
    if _GUARDED in script or DEVICE.exists():
        return _GUARDED in script
    commands = [match for match in _TOP_LEVEL_RUN.finditer(script) if "coordinator" in match[0]]
    if commands and _OPTION not in commands[-1][0]:
        return False  # guarded by hand, or a release that no longer needs it
    if not commands or not _has_it_once_and_bare(commands[-1][0]):
        raise MachineError(
            f"This host has no {DEVICE}, and the guard for that does not fit {path}. "
            f"Take {_OPTION} out of the `docker run` that starts the coordinator, and start again."
        )
    command = commands[-1]
    with replacing(path) as partial:
        partial.write_text(script[: command.start()] + command[0].replace(_OPTION, _GUARDED) + script[command.end() :])
        partial.chmod(path.stat().st_mode)
    return True
