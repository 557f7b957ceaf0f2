"""The sandbox made by bubblewrap, around the interpreter that runs ec."""

import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from enginecompare.base.errors import MachineError
from enginecompare.blocks.long_output.checkers.sandbox import (
    ENVIRONMENT,
    NOBODY,
    PYTHON_FLAGS,
    SCRATCH_BYTES,
    WORK_FOLDER,
    Ended,
    Limits,
)
from enginecompare.blocks.long_output.checkers.seccomp import seccomp_filter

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
