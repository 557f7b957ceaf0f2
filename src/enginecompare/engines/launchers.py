"""Engines whose container is started by a script in their own checkout."""

import os
import re
import shutil
import subprocess
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import ArmSetup, HostNeed
from enginecompare.engines.containers import DockerServer
from enginecompare.engines.processes import exit_status, is_running, new_log, read_log, spawn, terminate
from enginecompare.protocol.sources import HubSource
from enginecompare.runs.settings import hub_cache

# These launchers take dozens of settings from the environment, so only what a shell and docker need is passed on.
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TMPDIR|XDG_\w+|DOCKER_\w+")
_SETTING = re.compile(r"^([A-Z0-9_]+)=(.*)$", re.MULTILINE)
_SCRIPT_TIMEOUT_S = 600


def launch_settings(setup: ArmSetup, capture: bool, *, off: str = "off", on: str = "on") -> dict[str, str]:
    """The KEY=VALUE lines of the arm's launch file, then its own settings, with false and true as `off` and `on`."""
    settings = dict(_SETTING.findall(setup.config or ""))
    for key, value in setup.settings(capture).items():
        settings[key] = (on if value else off) if isinstance(value, bool) else str(value)
        if not _SETTING.fullmatch(f"{key}={settings[key]}"):
            raise InputError(f"Arm {setup.name}: the setting {key} must be named in capitals, and hold one line.")
    return settings


def hub_source(setup: ArmSetup, role: str) -> HubSource:
    source = setup.sources.get(role)
    if not isinstance(source, HubSource):
        raise InputError(f"Arm {setup.name} needs `{role}` from the Hugging Face Hub: its launcher looks nowhere else.")
    return source


def hf_home() -> str:
    if hub_cache().name != "hub":
        raise InputError(
            f"The engine's launcher looks in $HF_HOME/hub, but the Hub cache is {hub_cache()}. Unset HF_HUB_CACHE."
        )
    return str(hub_cache().parent)


def script_needs(*programs: str) -> list[HostNeed]:
    """A launcher finds its programs on PATH, whatever ec.toml says."""
    return [
        HostNeed(f"the program {name}", shutil.which(name) is not None, "Install it, and put it on PATH.")
        for name in ("git", "bash", "docker", "python3", *programs)
    ]


@dataclass(kw_only=True)
class LauncherServer(DockerServer):
    capture: bool

    @property
    def checkout(self) -> Path:
        if "checkout" not in self.setup.paths:
            raise InputError(f"Arm {self.setup.name} needs `checkout`: the source that holds its launcher.")
        return self.setup.paths["checkout"]

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """The launcher's own variables."""

    @abstractmethod
    def stop_command(self) -> list[str]: ...

    def _whole_environment(self) -> Mapping[str, str]:
        inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        return inherited | self.environment() | self.setup.arm.env

    def run_script(self, command: Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Through a pipe: on a terminal, a launcher may print a link that holds a secret."""
        try:
            return subprocess.run(
                command,
                cwd=self.checkout,
                env=self._whole_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=_SCRIPT_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MachineError(f"Cannot run {command[0]} in {self.checkout}: {error}") from error

    def launch(self, command: Sequence[str]) -> Json:
        log = new_log(self.setup.work)
        log.touch()
        launcher_log = log.with_suffix(".launcher")
        process = spawn(command, self._whole_environment(), launcher_log, self.checkout)
        return {"name": self.container_name, "log": str(log), "process": process, "launcher_log": str(launcher_log)}

    def failure(self, handle: Json) -> str | None:
        # Asked first: the container may appear, and the launcher end, between the two questions.
        launching = is_running(handle["process"])
        if status := exit_status(handle["process"]):
            return f"its launcher has exited with status {status}"
        return None if launching and self.inspect(handle) is None else super().failure(handle)

    def log(self, handle: Json) -> str:
        script_log = super().log(handle)
        return (
            script_log + read_log(handle["launcher_log"])
            if exit_status(handle["process"]) or not script_log
            else script_log
        )

    def stop(self, handle: Json) -> None:
        terminate(handle["process"])
        if self.inspect(handle):
            self.save_log(handle)  # the script may remove the container, and its log with it
            try:
                self.run_script(self.stop_command())
            finally:
                super().stop(handle)
