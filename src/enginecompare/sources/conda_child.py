"""All that is asked of py-rattler. It sometimes crashes as Python exits, so it has a process of its own.

The request is JSON on standard input. Each line of the output is an object of one key: `bytes` for progress, and at
the end `answer` or `error`.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

from enginecompare.base.jsonio import Json
from enginecompare.protocol.sources import Archive, this_platform

# What a machine of another platform is taken to offer.
_ASSUMED = {"linux": {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}, "osx": {"__unix": "0", "__osx": "13.0"}}


def _say(**message: object) -> None:
    os.write(sys.stdout.fileno(), f"{json.dumps(message)}\n".encode())


def _offered(platform: str) -> list[rattler.GenericVirtualPackage]:
    if platform == this_platform():
        return [package.into_generic() for package in rattler.VirtualPackage.detect()]
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in _ASSUMED.get(platform.partition("-")[0], {}).items()
    ]


def _line(record: rattler.RepoDataRecord) -> str:
    folder = "noarch/" if record.subdir == "noarch" else ""
    return f"{folder}{record.file_name} {record.size} {(record.sha256 or b'').hex()}"


async def builds(channel: str, cache: str, platform: str, package: str) -> Json:
    """Each build of a package, the oldest version first."""
    found = await rattler.Gateway(Path(cache)).query(
        [channel], [rattler.Subdir(platform), "noarch"], [package], recursive=False
    )
    records = sorted((record for part in found for record in part), key=lambda record: record.version)
    has_cuda = any(offer.name.normalized == "__cuda" for offer in _offered(platform))
    return {"lines": [_line(record) for record in records if record.sha256], "has_cuda": has_cuda}


async def solve(channel: str, cache: str, platform: str, spec: str) -> Json:
    try:
        records = await rattler.solve(
            [channel],
            [spec],
            gateway=rattler.Gateway(Path(cache)),
            platforms=[rattler.Subdir(platform), "noarch"],
            virtual_packages=_offered(platform),
        )
    except SolverError as error:
        return {"obstacle": str(error).strip()}
    return {"lines": list(map(_line, records))}


class _Progress(rattler.InstallerReporter):
    def __init__(self) -> None:
        self._downloaded: list[int] = []

    def on_download_start(self, cache_entry: int) -> int:
        self._downloaded.append(0)
        return len(self._downloaded) - 1

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        if (more := progress - self._downloaded[download_idx]) >= 1 << 20:
            self._downloaded[download_idx] = progress
            _say(bytes=more)


def _record(channel: str, platform: str, archive: Archive) -> rattler.RepoDataRecord:
    folder, base = "noarch" if archive.is_noarch else platform, rattler.Channel(channel).base_url
    package = rattler.PackageRecord(
        archive.name,
        archive.version,
        rattler.BuildString(archive.build),
        0,
        folder,
        sha256=bytes.fromhex(archive.sha256),
        size=archive.size_bytes,
    )
    return rattler.RepoDataRecord(package, archive.file_name, f"{base}{folder}/{archive.file_name}", base)


async def install(channel: str, cache: str, platform: str, lines: list[str], scratch: str, prefix: str) -> Json:
    """Into `scratch`, as files that expect to be moved to `prefix`. No script of a package is run."""
    await rattler.install(
        [_record(channel, platform, Archive.of(line)) for line in lines],
        target_prefix=scratch,
        alternative_target_prefix=prefix,
        cache_dir=Path(cache),
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Progress(),  # type: ignore[abstract]
    )
    return {}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        _say(answer=asyncio.run(globals()[request.pop("job")](**request)))
    except Exception as error:  # its error types share no base
        _say(error=str(error).strip())
    os._exit(0)
