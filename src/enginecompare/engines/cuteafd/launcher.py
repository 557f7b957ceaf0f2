"""CuteAFD, started by its own run.sh."""

import json
import os
import re
import secrets
import shutil
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from enginecompare.base.errors import MachineError
from enginecompare.base.files import replacing, write_atomic
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.secrets import read_key
from enginecompare.base.text import strip_colours
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, CaptureJob, Endpoint, Engine, HostNeed, Scorer, Server
from enginecompare.engines.containers import Mount, docker_needs, pinned_image
from enginecompare.engines.cuteafd.probe import ProbeScorer, uses_fidelity_tool
from enginecompare.engines.http import optional_text
from enginecompare.engines.launchers import LauncherServer, hf_home, hub_source, launch_settings, script_needs
from enginecompare.engines.processes import is_running
from enginecompare.runs.settings import hub_cache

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


_PLAN_KEYS = ("family", "snapshot", "rtx_gpus", "speculator", "estimated_placement")


def container_name(setup: ArmSetup) -> str:
    instance = launch_settings(setup, capture=True).get("INSTANCE")
    return setup.arm.container or "cuteafd-coordinator" + (f"-{instance}" if instance else "")


@dataclass(kw_only=True)
class CuteAfdServer(LauncherServer):
    @property
    def container_name(self) -> str:
        return container_name(self.setup)

    @property
    def _config(self) -> Path:
        return self.setup.work / ("capture.config" if self.capture else "serve.config")

    @property
    def _key_file(self) -> Path:
        # The launcher mounts the key's whole folder, so nothing else is kept there.
        return self.setup.work / "secrets" / "bench-api-key"

    @property
    def endpoint(self) -> Endpoint:
        return replace(super().endpoint, key=self._read_key())

    def _read_key(self) -> str | None:
        return read_key(self._key_file) if self.capture and self._key_file.is_file() else None

    def _settings(self) -> dict[str, str]:
        setup = self.setup
        model = hub_source(setup, "model")
        settings = {"MODEL_ID": model.repo, "MODEL_REVISION": model.revision, **launch_settings(setup, self.capture)}
        if "drafter" in setup.sources:
            drafter = hub_source(setup, "drafter")
            settings |= {"SPECULATOR_MODEL_ID": drafter.repo, "SPECULATOR_MODEL_REVISION": drafter.revision}
        settings |= {"ADDR": f"{LOOPBACK}:{setup.machine.port}", "COORDINATOR_DOCKER_INFERENCE": pinned_image(setup)}
        if self.capture:
            settings |= {"ENABLE_BENCH": "on", "API_KEY_FILE": str(self._key_file), "FULL_PREFILL_LOGITS": "on"}
            settings |= {"PROBE_DUMP_ROOT": str(setup.work / "dumps")} if setup.gives_full_rows else {}
        return settings

    def environment(self) -> dict[str, str]:
        return {"HF_HOME": hf_home()}

    def mount_of(self, role: str) -> Mount:
        """Its launcher finds checkpoints in the Hub cache, and mounts all of that."""
        return Mount(hub_cache(), PurePosixPath("/hub"))

    def weight_mounts(self) -> list[Mount]:
        return [self.mount_of("model")]

    def _script(self, name: str, *flags: str) -> list[str]:
        return ["bash", f"./{name}", "--config", str(self._config), *flags]

    def stop_command(self) -> list[str]:
        return self._script("stop.sh")

    def plan(self) -> Json:
        return {
            "command": self._script("run.sh", "--restart")[1:],
            "checkout": str(self.checkout),
            "container": self.container_name,
            "env": self.environment() | self.setup.arm.env,
            "settings": self._settings(),
        }

    def start(self) -> Json:
        self.prepare()  # --restart would remove a running container without a word
        write_atomic(self._config, "".join(f"{key}={value}\n" for key, value in self._settings().items()).encode())
        guarded = guard_infiniband(self.checkout)
        try:
            if self.capture:
                self._make_key()
                (self.setup.work / "dumps").mkdir(exist_ok=True)
            planned = self._dry_run()
            return self.launch(self._script("run.sh", "--restart")) | {"dry_run": planned, "infiniband_guard": guarded}
        except BaseException:
            self._delete_key()
            raise

    def _make_key(self) -> None:
        self._delete_key()
        self._key_file.parent.mkdir(mode=0o700)
        with os.fdopen(os.open(self._key_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(secrets.token_hex(24), file=file)

    def _delete_key(self) -> None:
        shutil.rmtree(self._key_file.parent, ignore_errors=True)

    def _dry_run(self) -> Json:
        """The launcher's own memory plan: kept whole beside the logs, and in brief in the launch record."""
        done = self.run_script(self._script("run.sh", "--dry-run"))
        if done.returncode:
            tail = "\n  ".join(strip_colours(done.stdout).splitlines()[-30:])
            raise MachineError(
                f"CuteAFD's launcher refuses the settings of arm {self.setup.name} (status {done.returncode}):\n "
                f" {tail}"
            )
        digest = sha256_bytes(done.stdout.encode())
        write_atomic(self.setup.work / f"dry-run-{digest[:12]}.log", done.stdout.encode())
        start = re.search(r"^\{", done.stdout, re.MULTILINE)
        try:
            plan = json.JSONDecoder().raw_decode(done.stdout, start.start())[0] if start else {}
        except ValueError:
            plan = {}
        brief = {key: plan.get(key) for key in _PLAN_KEYS}
        brief["estimated_placement"] = {
            key: (brief["estimated_placement"] or {}).get(key) for key in ("pool_tokens", "attention_placement")
        }
        return {"sha256": digest, "notes": re.findall(r"^\w+=auto -> .*$", done.stdout, re.MULTILINE), **brief}

    def is_ready(self, handle: Json) -> bool:
        return not is_running(handle["process"]) and optional_text(self.endpoint, "/health") is not None

    def observe(self, handle: Json) -> Json:
        observed = super().observe(handle)
        revision, snapshot = (
            hub_source(self.setup, "model").revision,
            observed["settings"].get("--snapshot") or handle["dry_run"]["snapshot"],
        )
        if snapshot and revision not in str(snapshot):
            raise MachineError(f"Arm {self.setup.name} serves {snapshot}, not the pinned revision {revision}.")
        capacity = re.findall(r"pool ([\d,]+) tokens", strip_colours(self.log(handle)))
        return observed | {
            "settings": self._settings() | observed["settings"],
            "pool_tokens": int(capacity[-1].replace(",", "")) if capacity else None,
            "dry_run": handle["dry_run"],
            "infiniband_guard": handle["infiniband_guard"],
        }

    def stop(self, handle: Json) -> None:
        try:
            self._read_key()  # a later process has not met the key yet, and has to mask it in the saved log
            super().stop(handle)
        finally:
            self._delete_key()


class CuteAfdEngine(Engine):
    captures_through_server = True
    has_capture_mode = True
    ignored_keys = ("url",)

    def host_needs(self) -> list[HostNeed]:
        checkout = self.setup.paths.get("checkout")
        scripts = [*checkout.glob("*.sh"), *checkout.glob("scripts/launch/*.sh")] if checkout else []
        later = ["jq"] if any(re.search(rb"\bjq ", script.read_bytes()) for script in scripts) else []
        return [*docker_needs(gpus=True, cdi=True), *script_needs("curl", "nvidia-smi", *later)]

    def server(self, capture: bool) -> Server:
        return CuteAfdServer(setup=self.setup, capture=capture)

    def scorer(self, endpoint: Endpoint | None) -> AbstractContextManager[Scorer]:
        assert endpoint
        return closing(
            ProbeScorer(endpoint, self.setup.work / "dumps", container_name(self.setup), self.setup.arm.shape)
        )

    def scratch_bytes(self, job: CaptureJob) -> int:
        rows = [len(window.rows) for window in job.windows]
        dumped = max(rows) * (len(job.panel_window_ids) if uses_fidelity_tool(job) else 1)
        return 0 if job.top_k else 4 * job.vocab * dumped
