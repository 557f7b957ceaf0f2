"""Engines from conda-forge: solved once into a lock, and installed from that lock alone."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from enginecompare.base.console import progress, warn
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.base.text import listing
from enginecompare.protocol.sources import CHANNEL, Archive, CondaSource, this_platform

MIRROR_VARIABLE = "EC_CONDA_MIRROR"


def lock_package(package: str, version: str | None, cache_dir: Path, platforms: Sequence[str] = ()) -> CondaSource:
    """The newest version unless one is named, for this machine unless platforms are; the first of them decides."""
    lock = {}
    for platform in platforms or [this_platform()]:
        archives = _solve(package, version, platform, cache_dir)
        archives.sort(key=lambda archive: (archive.name != package, archive.name))
        version, lock[platform] = archives[0].version, tuple(archive.line for archive in archives)
    assert version
    return CondaSource(kind="conda", package=package, version=version, lock=lock)


def _solve(package: str, version: str | None, platform: str, cache_dir: Path) -> list[Archive]:
    def ask(job: str, **request: str) -> Json:
        return _ask_rattler(job, f"look up {package}", cache_dir / "conda" / "index", platform, request)

    offer = ask("builds", package=package)
    builds = _builds_of_version(package, version, platform, list(map(Archive.of, offer["lines"])))
    obstacle = "Its only builds are for CUDA, and no driver for that was found."
    for pattern in _build_patterns(builds, offer["has_cuda"]):
        solved = ask("solve", spec=f"{package} {f'=={builds[0].version}' if version else '*'} {pattern}")
        if "lines" in solved:
            if offer["has_cuda"] and pattern != "cuda*":
                warn(f"{CHANNEL} has no CUDA build of {package} {version or ''} that fits. This one is for the CPU.")
            return list(map(Archive.of, solved["lines"]))
        obstacle = solved["obstacle"]
    raise InputError(f"{CHANNEL}'s {package} {version or builds[-1].version} does not fit {platform} here. {obstacle}")


def _builds_of_version(package: str, version: str | None, platform: str, builds: list[Archive]) -> list[Archive]:
    if not builds:
        raise InputError(f"{CHANNEL} has no {package} for {platform}. Install it otherwise, and name no version.")
    # Their makers write b9222 and v0.24.0.
    chosen = [build for build in builds if version in (None, *(f"{mark}{build.version}" for mark in ("", "b", "v")))]
    if not chosen:
        versions = list(dict.fromkeys(build.version for build in reversed(builds)))
        raise InputError(
            f"{CHANNEL} has no {package} {version} for {platform}. It has, from the newest: {listing(versions, 60)}."
        )
    return chosen


def _build_patterns(builds: list[Archive], has_cuda: bool) -> list[str]:
    """What to solve for, the best first. Not every package names its builds after the processor."""
    patterns = ["cuda*"] if has_cuda and any(build.needs_cuda for build in builds) else []
    if any(build.build.startswith("cpu") for build in builds):
        return [*patterns, "cpu*"]
    return patterns if all(build.needs_cuda for build in builds) else [*patterns, "*"]


def unpack_packages(source: CondaSource, scratch: Path, prefix: Path, cache_dir: Path) -> None:
    """Into `scratch`, as files that expect to be moved to `prefix`."""
    packages, title = cache_dir / "conda" / "packages", f"{source.package} {source.version}"
    packages.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(packages.with_suffix(".lock")), progress(f"Installing {title}", source.download_bytes) as advance:
        if prefix.exists():  # its files are hard links to these, which have changed with them
            shutil.rmtree(packages, ignore_errors=True)
        request = {"lines": source.lines, "scratch": str(scratch), "prefix": str(prefix)}
        _ask_rattler("install", f"install {title}", packages, this_platform(), request, advance)


def _ask_rattler(
    job: str, purpose: str, cache: Path, platform: str, request: Json, advance: Callable[[float], None] | None = None
) -> Json:
    channel = os.environ.get(MIRROR_VARIABLE) or CHANNEL
    request = {"job": job, "channel": channel, "cache": str(cache), "platform": platform, **request}
    command, pipe = [sys.executable, "-m", f"{__package__}.conda_child"], subprocess.PIPE
    env = os.environ | {"PYTHONSAFEPATH": "1"}
    message: Json = {}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env) as child,
    ):
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(json.dumps(request).encode())
            for message in map(json.loads, child.stdout):
                if advance and "bytes" in message:
                    advance(message["bytes"])
        except BaseException:
            child.kill()
            raise
        if "answer" in message:
            return dict(message["answer"])
        if "error" in message:
            raise _explained(purpose, message["error"])
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise MachineError(f"Cannot {purpose}: py-rattler ended with status {child.wait()}. {last_words}")


def _explained(purpose: str, error: str) -> InputError | MachineError:
    cause = f"Cannot {purpose} from {CHANNEL}: {' '.join(error.split())}"
    if "hash mismatch" in error:
        return InputError(
            f"{cause}\nThe lock in the protocol is wrong, or the file has changed. Nothing was installed."
        )
    return MachineError(
        f"{cause}\nIf {CHANNEL} cannot be reached from here, set {MIRROR_VARIABLE} to the URL of a mirror of it."
    )
