"""An arm's settings: checked against what an adapter knows, or spelt as a program's flags."""

import re
import subprocess
from collections.abc import Callable, Iterable, Mapping
from functools import cache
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


def filled(arguments: Iterable[str], *, port: int, model: object = None, host: str = LOOPBACK) -> list[str]:
    """Arguments with their placeholders filled; other braces, as in JSON, stay."""
    values = {"{host}": host, "{port}": str(port), **({"{model}": str(model)} if model else {})}
    arguments = list(arguments)
    for placeholder, value in values.items():
        arguments = [argument.replace(placeholder, value) for argument in arguments]
    return arguments


def with_drafter(arguments: Iterable[str], folders: Mapping[str, str]) -> list[str]:
    """`folders` are by role, as the server sees them."""
    return [argument.replace("{drafter}", folders.get("drafter", "{drafter}")) for argument in arguments]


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
