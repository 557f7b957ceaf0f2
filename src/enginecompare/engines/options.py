"""An arm's settings: checked against what an adapter knows, or spelt as a program's flags."""

import re
import subprocess
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
from pydantic import ValidationError

from enginecompare.base.errors import InputError
from enginecompare.base.text import unknown_name
from enginecompare.engines.adapter import LOOPBACK, ArmSetup
from enginecompare.protocol.fields import Record
from enginecompare.runs.settings import SETTINGS_FILE, Settings

OptionsT = TypeVar("OptionsT", bound=Record)


def checked_options(kind: type[OptionsT], setup: ArmSetup, capture: bool) -> OptionsT:
    try:
        return kind.model_validate(setup.settings(capture))
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        unknown = detail["type"] == "extra_forbidden"
        problem = unknown_name("setting", name, kind.model_fields) if unknown else f"{name}: {detail['msg']}."
        raise InputError(f"Arm {setup.name} ({setup.arm.engine}): {problem}") from None


Switch = Callable[[str, bool], list[str]]
"""How a program spells a flag that is on or off."""


def bare_or_absent(flag: str, on: bool) -> list[str]:
    return [flag] if on else []


def bare_or_negated(flag: str, on: bool) -> list[str]:
    name = flag.lstrip("-")
    negated = f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"
    return [flag if on else negated]


def as_flags(settings: Mapping[str, object], switch: Switch = bare_or_absent) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name if name.startswith("-") else f"--{name}"
        flags += switch(flag, value) if isinstance(value, bool) else [flag, str(value)]
    return flags


def weights_of(setup: ArmSetup) -> dict[str, Path]:
    return {role: setup.paths[role] for role in ("model", "drafter") if role in setup.paths}


def local_places(setup: ArmSetup) -> dict[str, object]:
    """What each placeholder stands for in a command that runs on this machine."""
    return {"host": LOOPBACK, "port": setup.machine.port, **weights_of(setup)}


def filled(arguments: Iterable[str], places: Mapping[str, object]) -> list[str]:
    """Arguments with their placeholders filled; other braces, as in JSON, stay."""
    return [re.sub(r"\{(\w+)\}", lambda match: str(places.get(match[1], match[0])), word) for word in arguments]


PATH_PLACEHOLDER = re.compile(r"\{path:([\w.-]+)\}")


def with_paths(machine: Settings, word: str) -> str:
    """A protocol is published, so it names this machine's paths as `{path:NAME}`."""

    def place(match: re.Match[str]) -> str:
        if match[1] not in machine.paths:
            raise InputError(f'Say where {match[0]} is: put `{match[1]} = "PATH"` under [paths] in {SETTINGS_FILE}.')
        return str(machine.paths[match[1]])

    return PATH_PLACEHOLDER.sub(place, word)


@cache
def usable_cores() -> int:
    """As llama.cpp counts them: no second threads of a core, and none of a Mac's efficiency cores."""
    if psutil.MACOS:
        fast = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True).stdout
        return int(fast or psutil.cpu_count(logical=False) or 1)
    allowed = len(psutil.Process().cpu_affinity() or [0])
    return allowed if allowed <= 4 else min(allowed, psutil.cpu_count(logical=False) or allowed)


def default_jobs() -> int:
    return min(8, usable_cores())
