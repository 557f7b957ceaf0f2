"""Running a reply's code against hidden tests in a sandbox: bubblewrap, or else a container.

The kernel does not apply RLIMIT_NPROC to root, even inside a user namespace. This filter holds for everyone, and
with one process the limit on its address space is a limit for the whole sandbox.
"""

import errno
import io
import json
import platform
import re
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import psutil

from enginecompare.base.containers import docker_client
from enginecompare.base.errors import MachineError
from enginecompare.blocks.long_output.checkers.reply_check import excerpt
from enginecompare.sources.images import docker_reference, has_image

if TYPE_CHECKING:
    from docker import DockerClient
    from docker.models.containers import Container


WORK_FOLDER = "/sandbox"
NOBODY = 65534
SCRATCH_BYTES = 64 * 1024**2
# A fixed hash seed, so that a reply that depends on the order of a set gets the same verdict on every run.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": "/tmp"}
# No installed packages, and no bytecode.
PYTHON_FLAGS = ("-S", "-s", "-B")


@dataclass(frozen=True)
class Limits:
    seconds: int = 60
    memory_bytes: int = 2 * 1024**3
    output_bytes: int = 8 * 1024**2
    """For what is printed, and for any one file."""


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Ended:
    status: int | None
    """The exit status, 128 plus the number for a signal, or None if the time ran out."""
    output: bytes


class Sandbox(Protocol):
    @property
    def label(self) -> str:
        """Its name and version."""

    def run(self, files: Mapping[str, bytes], arguments: list[str], limits: Limits) -> Ended:
        """Runs Python with `files` read-only in WORK_FOLDER. Raises MachineError if the sandbox itself fails."""


# Numbers on (x86_64, aarch64).
_REFUSED = {
    # New processes and threads, and new namespaces.
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "io_uring_setup": (425, 425),
    # Memory that is not counted in the address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "bpf": (321, 280),
    # The user's kernel keyrings, which no namespace hides.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Some socket families, such as vsock, reach past a network namespace.
    "socket": (41, 198),
}
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
_FIRST_X32_CALL = 0x40000000


def seccomp_filter(machine: str) -> bytes | None:
    """A classic BPF program, or None for a processor whose call numbers are not listed."""
    if machine not in _ARCHITECTURES:
        return None
    column, architecture = _ARCHITECTURES[machine]
    refuse = (_RETURN, 0, 0, _REFUSE)
    program = [(_LOAD, 0, 0, _ARCHITECTURE_OFFSET), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER_OFFSET), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), refuse]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), refuse]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)


_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
# What a pyenv, uv or conda Python keeps beside its standard library and links to.
_OWN_LIBRARIES = ("python", "z", "bz2", "lzma", "ffi", "crypto", "ssl", "sqlite3", "expat", "uuid", "mpdec", "gcc_s")


_WATCH_S = 0.02


@dataclass(frozen=True)
class Bubblewrap:
    program: str
    label: str
    call_filter: bytes
    can_size: bool
    """Whether it can limit the size of /tmp, as it can from version 0.7."""

    @classmethod
    def find(cls) -> "Bubblewrap":
        program, call_filter = shutil.which("bwrap"), seccomp_filter(platform.machine())
        if program is None:
            raise MachineError("bwrap is not on PATH")
        if call_filter is None:
            raise MachineError(f"ec has no system call filter for {platform.machine()}")
        try:
            version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60, check=True)
            usage = subprocess.run([program, "--help"], capture_output=True, text=True, timeout=60).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise MachineError("bwrap does not start") from error
        return cls(program, version.stdout.strip(), call_filter, "--size" in usage)

    def run(self, files: Mapping[str, bytes], arguments: list[str], limits: Limits) -> Ended:
        try:
            with tempfile.TemporaryDirectory(prefix="ec-sandbox-") as folder:
                for name, data in files.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(data)
                return self._run_in(folder, arguments, limits)
        except OSError as error:
            raise MachineError(f"Cannot set up bubblewrap: {error.strerror}") from error

    def _run_in(self, folder: str, arguments: list[str], limits: Limits) -> Ended:
        python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        with tempfile.TemporaryFile(buffering=0) as call_filter, tempfile.TemporaryFile() as output:
            call_filter.write(self.call_filter)
            call_filter.seek(0)
            # There is no /proc and no /dev: when root runs ec, the code would own what is in them.
            command = [
                *(self.program, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"),
                *("--cap-drop", "ALL", "--uid", str(NOBODY), "--gid", str(NOBODY), "--hostname", "sandbox"),
                *("--seccomp", str(call_filter.fileno())),
                *(("--size", str(SCRATCH_BYTES)) if self.can_size else ()),
                *("--tmpfs", "/tmp"),
                *_interpreter_mounts(python),
                *("--ro-bind", folder, WORK_FOLDER, "--remount-ro", "/", "--chdir", "/tmp"),
                *(str(python), *PYTHON_FLAGS, *arguments),
            ]
            with subprocess.Popen(
                command,
                env=ENVIRONMENT | {"LD_LIBRARY_PATH": str(_standard_library().parent)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[call_filter.fileno()],
            ) as process:
                try:
                    assert process.stdin
                    process.stdin.close()
                    status = self._wait(process, limits)
                finally:
                    process.kill()
            output.seek(0)
            return Ended(status, output.read(limits.output_bytes))

    def _wait(self, process: subprocess.Popen[bytes], limits: Limits) -> int | None:
        deadline = time.monotonic() + limits.seconds
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_WATCH_S)
            if not self.can_size and _scratch_bytes(process.pid) > SCRATCH_BYTES:
                return 128 + signal.SIGKILL  # as if its memory had run out, which is where /tmp lies
        return None


def _scratch_bytes(pid: int) -> int:
    """What a sandbox holds in its /tmp."""
    with suppress(OSError, psutil.Error):
        for child in psutil.Process(pid).children():
            scratch = Path(f"/proc/{child.pid}/root/tmp")
            if not scratch.samefile("/tmp"):  # until it is set up, it sees the host's
                return shutil.disk_usage(scratch).used
    return 0


def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib")).resolve()


def _interpreter_mounts(python: Path) -> Iterator[str]:
    """File by file, because an interpreter's prefix may be the home folder or hold a user's files."""
    standard = _standard_library()
    bundled = [path for name in _OWN_LIBRARIES for path in sorted(standard.parent.glob(f"lib{name}*.so*"))]
    needed = [path for path in (python, standard, *bundled) if not any(map(path.is_relative_to, _SYSTEM_LIBRARIES))]
    for path in (*_SYSTEM_LIBRARIES, *map(str, needed)):
        yield from ("--ro-bind-try", path, path)
    if (packages := standard / "site-packages").is_dir() and not packages.is_symlink():
        yield from ("--tmpfs", str(packages), "--remount-ro", str(packages))


# The runtime needs a few tasks to start a container. The tests then limit themselves to one.
_MAX_TASKS = 32


@dataclass(frozen=True)
class ContainerSandbox:
    image: str
    label: str

    @classmethod
    def find(cls, reference: str | None) -> "ContainerSandbox":
        if reference is None:
            raise MachineError("the protocol names no block_l.sandbox_image")
        try:
            present = has_image(reference)
            with docker_client() as client:
                version = client.version()["Version"]
        except MachineError as error:
            # The SDK's message may name the socket, and reasons are published.
            raise MachineError("Docker does not answer") from error
        if not present:
            raise MachineError("Docker lacks the sandbox image, which `ec fetch` pulls")
        image = docker_reference(reference)
        return cls(image, f"docker {version}, {image}")

    def run(self, files: Mapping[str, bytes], arguments: list[str], limits: Limits) -> Ended:
        from requests import RequestException

        try:
            with docker_client() as client:
                container = self._create(client, arguments, limits)
                try:
                    container.put_archive(WORK_FOLDER, _archive(files))
                    container.start()
                    try:
                        status = container.wait(timeout=limits.seconds)["StatusCode"]
                    except RequestException:
                        container.kill()  # fails if the wait ended for another reason than time
                        status = None
                    return Ended(status, container.logs()[: limits.output_bytes])
                finally:
                    container.remove(force=True, v=True)
        except MachineError as error:
            raise MachineError("Docker failed to run the sandbox container") from error

    def _create(self, client: "DockerClient", arguments: list[str], limits: Limits) -> "Container":
        from docker.types import LogConfig, Mount

        # An image's PYTHONPATH would bring in its packages, and its PYTHONOPTIMIZE take out the tests' asserts.
        variables = (entry.partition("=")[0] for entry in client.api.inspect_image(self.image)["Config"]["Env"] or [])
        cleared = {name: "" for name in variables if name.startswith("PYTHON") and name != "PYTHONHOME"}
        return client.containers.create(
            self.image,
            [*PYTHON_FLAGS, *arguments],
            entrypoint=["python3"],
            environment=cleared | ENVIRONMENT | {"NVIDIA_VISIBLE_DEVICES": "void"},
            use_config_proxy=False,  # proxy addresses often hold passwords
            user=f"{NOBODY}:{NOBODY}",
            working_dir="/tmp",
            network_mode="none",
            ipc_mode="none",
            read_only=True,
            # Files can be copied into a volume of a read-only container, and nothing of the host is mounted.
            mounts=[Mount(WORK_FOLDER, None)],
            # Its owner is named, since the runtime gives it the mode of the image's own /tmp.
            tmpfs={"/tmp": f"size={SCRATCH_BYTES},uid={NOBODY},gid={NOBODY}"},
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=limits.memory_bytes,
            memswap_limit=limits.memory_bytes,
            pids_limit=_MAX_TASKS,
            init=True,  # as process 1, Python would not be ended by the signal for too much output
            log_config=LogConfig(type="json-file", config={"max-size": str(limits.output_bytes)}),
        )


def _archive(files: Mapping[str, bytes]) -> bytes:
    """Files that root owns, and that the container's user can therefore only read."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o444
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


_RUNNER = Path(__file__).with_name("programs") / "run_hidden_tests.py"
_STRING = r'"(?:[ !#-\[\]-~]|\\["\\nrt]|\\u[0-9a-f]{4})*"'
_REPORT_LINE = re.compile(rf'^\["(?:started|finished|passed|failed|error|skipped)", {_STRING}, {_STRING}\]$', re.M)
# The host keeps the time. This ends a run whose host has died.
_SPARE_CPU_SECONDS = 30


@dataclass(frozen=True)
class SuiteRun:
    outcomes: dict[str, str]
    """By test id: passed, failed, error or skipped."""
    exceptions: list[str]
    finished: bool
    limit: str | None
    """The limit that was reached: time, memory or output."""

    @property
    def all_passed(self) -> bool:
        return self.finished and set(self.outcomes.values()) == {"passed"}


def run_suite(sandbox: Sandbox, package: Mapping[str, bytes], tests: Mapping[str, bytes], limits: Limits) -> SuiteRun:
    files = {**package, **{f"tests/{name}": data for name, data in tests.items()}, _RUNNER.name: _RUNNER.read_bytes()}
    numbers = (limits.seconds + _SPARE_CPU_SECONDS, limits.memory_bytes, limits.output_bytes)
    ended = sandbox.run(files, [f"{WORK_FOLDER}/{_RUNNER.name}", *map(str, numbers)], limits)
    text = ended.output.decode(errors="replace")
    report = [json.loads(line) for line in _REPORT_LINE.findall(text)]
    if ["started", "", ""] not in report and _limit_reached(ended, []) != "output":
        said = re.sub(r"/[^\s:'\"]+", "…", text.strip().rpartition("\n")[2])
        raise MachineError(f"{sandbox.label} did not start the tests ({excerpt(said) or 'no message'})")
    outcomes: dict[str, str] = {}
    for outcome, name, _ in report:
        if name and outcomes.get(name, "passed") == "passed":
            outcomes[name] = outcome
    exceptions = [exception for _, _, exception in report if exception]
    finished = ended.status == 0 and report[-1] == ["finished", "", ""]
    return SuiteRun(outcomes, exceptions, finished, _limit_reached(ended, exceptions))


def _limit_reached(ended: Ended, exceptions: list[str]) -> str | None:
    if ended.status is None:
        return "time"
    if ended.status == 128 + signal.SIGXFSZ:
        return "output"
    return "memory" if "MemoryError" in exceptions or ended.status == 128 + signal.SIGKILL else None


_HINT = (
    "Install bubblewrap (`sudo apt-get install bubblewrap`) and allow it user namespaces: on Ubuntu 24.04, AppArmor "
    "refuses them until bwrap has a profile. Or give Docker the protocol's sandbox image."
)


def find_sandbox(sandbox_image: str | None) -> Sandbox | str:
    """The first sandbox in which the test runner starts, or the reason why there is none."""
    finders: list[Callable[[], Sandbox]] = [Bubblewrap.find, lambda: ContainerSandbox.find(sandbox_image)]
    problems = []
    for find in finders:
        try:
            sandbox = find()
            run_suite(sandbox, {}, {}, DEFAULT_LIMITS)
        except MachineError as error:
            problems.append(str(error))
        else:
            return sandbox
    return f"No sandbox works, so no reply code is run: {'; '.join(problems)}. {_HINT}"
