"""llama.cpp as its makers release it on GitHub: an archive for each platform and kind of GPU."""

import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import requests

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.gpus import cuda_version
from enginecompare.base.jsonio import Json
from enginecompare.protocol.sources import ReleaseSource, this_platform
from enginecompare.sources.web import download

MIRROR_VARIABLE = "EC_GITHUB_MIRROR"
PACKAGE, REPO = "llama.cpp", "ggml-org/llama.cpp"
_TIMEOUT_S = 10
_SYSTEMS = {"linux": "ubuntu", "osx": "macos"}
_GRAPHICS = Path("/dev/dri")


def _releases(version: str | None) -> list[Json]:
    """The newest first. The builds are pre-releases, so the one that GitHub calls the latest has none."""
    route = f"/tags/{'b' * version.isdigit()}{version}" if version else "?per_page=10"
    url = f"{os.environ.get(MIRROR_VARIABLE, 'https://api.github.com').rstrip('/')}/repos/{REPO}/releases{route}"
    try:
        reply = requests.get(url, timeout=_TIMEOUT_S)
        reply.raise_for_status()
        return [reply.json()] if version else list(reply.json())
    except requests.RequestException as error:
        cause = f"HTTP {error.response.status_code}" if error.response is not None else type(error).__name__
        raise MachineError(f"GitHub does not give the releases of {PACKAGE} ({cause})") from error


def _variants(names: list[str]) -> list[str]:
    """Of the archives that this machine could use, the best first: what stands between `bin-` and the suffix."""
    system, _, machine = this_platform().partition("-")
    system, machine = _SYSTEMS.get(system, system), "x64" if machine == "64" else "arm64"
    plain, vulkan = f"{system}-{machine}", f"{system}-vulkan-{machine}"
    if driver := cuda_version():
        labels = {found for name in names for found in re.findall(rf"{system}-cuda-(\d+)\.(\d+)-{machine}", name)}
        taken = sorted((label for label in labels if int(label[0]) <= driver), key=lambda one: list(map(int, one)))
        return [*(f"{system}-cuda-{major}.{minor}-{machine}" for major, minor in reversed(taken)), vulkan]
    return [vulkan, plain] if any(_GRAPHICS.glob("renderD*")) else [plain]


def offered_releases(version: str | None) -> Iterator[ReleaseSource]:
    """Those of one release that may suit this machine, the best first. An archive without a hash is passed over."""
    for release in _releases(version):
        tag = release["tag_name"]
        lines = {
            asset["name"]: f"{asset['name']} {asset['size']} {asset['digest'].removeprefix('sha256:')}"
            for asset in release["assets"]
            if str(asset.get("digest")).startswith("sha256:")
        }
        names = [name for one in _variants(list(lines)) if (name := f"llama-{tag}-bin-{one}.tar.gz") in lines]
        for name in names:
            lock = {this_platform(): tuple(lines[one] for one in (name, f"cudart-{name}") if one in lines)}
            yield ReleaseSource(kind="release", package=PACKAGE, repo=REPO, version=tag, lock=lock)
        if names:
            return


def is_for_gpu(source: ReleaseSource) -> bool:
    return bool(re.search("-(cuda|vulkan)-", source.lines[0]))


def unpack_release(source: ReleaseSource, scratch: Path, cache_dir: Path) -> None:
    """The top folders of its archives become one."""
    root = os.environ.get(MIRROR_VARIABLE, "https://github.com").rstrip("/")

    def below_top(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        name = member.name.partition("/")[2]
        return tarfile.data_filter(member.replace(name=name), folder) if name else None

    for name, _, sha256 in map(str.split, source.lines):
        archive = cache_dir / "release" / f"{sha256[:16]}-{name}"
        download(f"{root}/{source.repo}/releases/download/{source.version}/{name}", archive, sha256, cache_dir)
        try:
            with tarfile.open(archive) as members:
                members.extractall(scratch, filter=below_top)
        except tarfile.TarError as error:
            raise InputError(f"{name} cannot be unpacked: {error}.") from error
        archive.unlink()
