"""Servers that are local processes, and that outlive the command which started them."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

import psutil

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import LOOPBACK, ArmSetup, Endpoint, Engine, HostNeed, Server
from enginecompare.engines.http import is_serving
from enginecompare.engines.options import as_flags, filled, local_places, with_paths
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.sources.places import program_path

# A server that one of these starts is no child of ours, and neither is the process that holds its port.
_GO_BETWEEN = re.compile(r"docker|podman|nerdctl|rootless|slirp|pasta|conmon|sudo|ssh|kubectl|systemctl|systemd-run")


def port_is_taken(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as a server would, to pass a lingering close
        try:
            trial.bind((LOOPBACK, port))
        except OSError:
            return True
    return False


@contextmanager
def claimed_port(wanted: int) -> Iterator[int | None]:
    """The port, or any for 0, kept from every other ec while an engine loads. None if it is taken.

    The claim is the UDP port of the same number, which holds for all users and ends with the process.
    """
    with closing(socket.socket(type=socket.SOCK_DGRAM)) as claim:
        try:
            claim.bind((LOOPBACK, wanted))
            port = claim.getsockname()[1]
        except OSError:
            port = None
        yield None if port is None or port_is_taken(port) else port


def stranger_at(port: int, pid: int) -> str | None:
    """Who listens on a port, if that is known to be neither the process `pid` nor one that it has started."""

    def listens(connection: Any) -> bool:
        is_here = connection.laddr and connection.laddr.ip.removeprefix("::ffff:") in (LOOPBACK, "0.0.0.0", "::")
        return bool(is_here and connection.status == psutil.CONN_LISTEN and connection.laddr.port == port)

    with suppress(psutil.Error):
        ours = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        if any(_GO_BETWEEN.search(one.name()) or any(map(listens, one.net_connections("tcp"))) for one in ours):
            return None
        try:
            listeners = {one.pid for one in psutil.net_connections("tcp") if listens(one)}
        except psutil.AccessDenied:  # macOS lists them only for root
            listeners = {None}
        others = [psutil.Process(other) for other in listeners if other]
        if not listeners or any(_GO_BETWEEN.search(one.name()) for one in others):
            return None
        return f"process {others[0].pid} ({others[0].name()})" if others else "a process of another user"
    return None


_GRACE_S = 15.0
_MARK = "ENGINECOMPARE_SERVER"
_PROGRAM_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".jar", ".yaml", ".yml", ".toml", ".jinja")
# Popen objects, kept so that an exit status can be read and the child is reaped.
_children: dict[int, subprocess.Popen[bytes]] = {}


def find_program(setup: ArmSetup, name: str, advice: str = "") -> str:
    program = program_path(setup.machine, setup.paths.get("build"), name)
    if program is None and setup.arm.build:
        raise MachineError(f"The build of arm {setup.name}, {setup.arm.build}, has no program {name}.")
    if program is None:
        raise MachineError(
            f"Arm {setup.name} needs the program {name}: put it on PATH, or under [programs] in ec.toml. {advice}"
        )
    return str(program)


def program_need(setup: ArmSetup, name: str, advice: str = "") -> HostNeed:
    if setup.arm.build:
        return HostNeed(f"the program {name}, which is fetched with the source {setup.arm.build}", True, "")
    path = program_path(setup.machine, None, name)
    remedy = f"Put it on PATH, or under [programs] in ec.toml. {advice}".strip()
    return HostNeed(f"the program {name}", path is not None, remedy, is_certain="{" not in name)


EXTRA_REMEDY = "Install the cpu extra with `tools/install`, or with `pip install '.[cpu]'`."


def extra_need(*modules: str) -> HostNeed:
    return HostNeed(" and ".join(modules), all(map(find_spec, modules)), EXTRA_REMEDY, is_certain=True)


def new_log(work: Path) -> Path:
    work.mkdir(parents=True, exist_ok=True)
    return last_log(work, ahead=1)


def last_log(work: Path, ahead: int = 0) -> Path:
    return work / f"server-{len(list(work.glob('server-*.log'))) + ahead}.log"


def read_log(path: str | Path) -> str:
    return Path(path).read_text(errors="replace") if Path(path).is_file() else ""


class ProcessIdentity(TypedDict):
    """Enough to know a process again from a later command. It is stored in a server's handle."""

    pid: int
    born: float


def spawn(command: Sequence[str], env: Mapping[str, str], log: Path, cwd: Path | None = None) -> ProcessIdentity:
    """Start a process in a session of its own, where Ctrl-C does not reach it."""
    try:
        with log.open("ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**env, _MARK: str(log.parent)},
                cwd=cwd,
                start_new_session=True,
            )
    except OSError as error:
        raise MachineError(f"Cannot start {command[0]}: {error.strerror}.") from error
    _children[child.pid] = child
    return {"pid": child.pid, "born": _birth(psutil.Process(child.pid))}


def _birth(process: psutil.Process) -> float:
    # Since boot, so that setting the clock does not make a server a stranger.
    return round(process.create_time() - psutil.boot_time(), 2)


def _is_another(identity: ProcessIdentity) -> bool:
    """Whether the id has meanwhile been given to a process that is not ours."""
    try:
        return bool(abs(_birth(psutil.Process(identity["pid"])) - identity["born"]) > 1)
    except psutil.NoSuchProcess:
        return False


def is_running(identity: ProcessIdentity) -> bool:
    if child := _children.get(identity["pid"]):
        return child.poll() is None
    try:
        return psutil.Process(identity["pid"]).status() != psutil.STATUS_ZOMBIE and not _is_another(identity)
    except psutil.NoSuchProcess:
        return False


def exit_status(identity: ProcessIdentity) -> int | None:
    """Known only to the process that started it."""
    child = _children.get(identity["pid"])
    return child.poll() if child else None


def terminate(identity: ProcessIdentity) -> None:
    """End a process and its whole group: asked first, killed if it lingers."""
    if _is_another(identity) or not (is_running(identity) or identity["pid"] in _children):
        return
    try:
        # macOS refuses to signal a group that has only zombies left.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(identity["pid"], signal.SIGTERM)
        _wait_for_end(identity)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(identity["pid"], signal.SIGKILL)
    _wait_for_end(identity)
    _children.pop(identity["pid"], None)


def end_marked(work: Path) -> None:
    """End what was spawned with its log in a folder, and whose identity was never saved."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if process.environ().get(_MARK) == str(work) and os.getpgid(process.pid) == process.pid:
                terminate({"pid": process.pid, "born": _birth(process)})


def end_orphans(identity: ProcessIdentity, work: Path) -> None:
    """End the workers of a server that has died. Their mark shows that the group is still the one that it led."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == identity["pid"] and process.environ().get(_MARK) == str(work):
                process.kill()


def _wait_for_end(identity: ProcessIdentity) -> None:
    deadline = time.monotonic() + _GRACE_S
    while is_running(identity) and time.monotonic() < deadline:
        time.sleep(0.02)


def inherited_environment(*cleared_prefixes: str) -> dict[str, str]:
    """This process's environment, less our own variables and those that would change an engine unseen."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("EC_", *cleared_prefixes))}


@dataclass(kw_only=True)
class ProcessServer(Server):
    """A server that is one command."""

    setup: ArmSetup
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    unrecorded_env: dict[str, str] = field(default_factory=dict)
    """Switches off what a later version of the engine would fetch by itself."""
    cleared_prefixes: tuple[str, ...] = ()
    """Inherited variables that start so are not passed on."""
    ready_route: str = "/v1/models"
    model: str | None = None
    advice: str = ""
    """How to get the program."""
    before_start: Callable[[], object] | None = None
    """Raises if something that the command needs is missing."""
    describe: Callable[[Endpoint], Json] | None = None

    @property
    def endpoint(self) -> Endpoint:
        key = self.setup.machine.api_key(self.setup.name)
        return Endpoint(url=self.setup.local_url, key=key, model=self.setup.arm.served_model or self.model)

    def plan(self) -> Json:
        return {"command": self.command, "env": self.env | self.setup.arm.env}

    def start(self) -> Json:
        if self.before_start:
            self.before_start()
        command = self.as_started()
        log = new_log(self.setup.work)
        env = (
            inherited_environment(*self.cleared_prefixes)
            | {"PYTHONUNBUFFERED": "1"}
            | self.unrecorded_env
            | self.plan()["env"]
        )
        return {"process": spawn(command, env, log), "log": str(log)}

    def as_started(self) -> list[str]:
        return [find_program(self.setup, self.command[0], self.advice), *self.command[1:]]

    def failure(self, handle: Json) -> str | None:
        if is_running(handle["process"]):
            return None
        status = exit_status(handle["process"])
        return "its process has ended" + ("" if status is None else f" with status {status}")

    def is_ready(self, handle: Json) -> bool:
        return is_serving(self.endpoint, self.ready_route)

    def stop_unrecorded(self) -> None:
        end_marked(self.setup.work)

    def stranger(self, handle: Json) -> str | None:
        return stranger_at(self.setup.machine.port, handle["process"]["pid"])

    def program_files(self) -> list[Path]:
        return [Path(find_program(self.setup, self.command[0], self.advice)), *self.named_scripts()]

    def named_scripts(self) -> list[Path]:
        named = [Path(argument.rpartition("=")[2]) for argument in self.command[1:]]
        # An interpreter takes its script first. Any other file may be one that the server writes, such as a log.
        files = [path for path in named if path.suffix in _PROGRAM_SUFFIXES or (path is named[0] and not path.suffix)]
        return list(filter(os.path.isfile, files))

    def log(self, handle: Json) -> str:
        return read_log(handle["log"])

    def stop(self, handle: Json) -> None:
        terminate(handle["process"])
        end_orphans(handle["process"], self.setup.work)

    def observe(self, handle: Json) -> Json:
        return self.describe(self.endpoint) if self.describe else {}


def command_server(setup: ArmSetup, command: Sequence[str], *, ready_route: str = "/v1/models") -> Server:
    """A local command, ready once the route answers. Its placeholders are filled in as an arm's are."""
    arguments = filled((with_paths(setup.machine, word) for word in command), local_places(setup))
    return ProcessServer(setup=setup, command=arguments, ready_route=ready_route)


class InProcessEngine(Engine):
    """A Python package beside ec. Its server is a process of its own, but its rows are computed in this one."""

    ignored_keys = ("url", "image", "command", "config", "drafter", "checkout", "build")

    def cannot_capture(self, top_k: int | None) -> str | None:
        if self.setup.arm.env:
            return "its rows are computed inside ec, which its `env` does not reach; export those variables instead"
        return None


class CommandEngine(PromptLogprobsEngine):
    ignored_keys = ("url", "image")

    def host_needs(self) -> list[HostNeed]:
        setup = self.setup
        return [program_need(setup, with_paths(setup.machine, program)) for program in setup.arm.command[:1]]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if not setup.arm.command:
            raise InputError(
                f"Arm {setup.name} needs `command`: the program and its arguments, with {{port}} among them."
            )
        return command_server(setup, [*setup.arm.command, *as_flags(setup.settings(capture))])
