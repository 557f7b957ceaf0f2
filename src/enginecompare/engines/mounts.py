"""What of this machine a container sees, and whether a checkpoint's links still lead somewhere inside it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from enginecompare.base.text import listing
from enginecompare.engines.adapter import ArmSetup, HostNeed

_MOST_LINKS = 40
_BLOBS = PurePosixPath("/blobs")


class Mount(NamedTuple):
    """A folder that a container may read."""

    host: Path
    inside: PurePosixPath

    @property
    def volume(self) -> str:
        return f"{self.host}:{self.inside}:ro"

    def place_of(self, path: Path) -> PurePosixPath:
        return self.inside / path.relative_to(self.host)


def _repository(path: Path) -> Path | None:
    return next((parent.parent for parent in path.parents if parent.name == "snapshots"), None)


def weights_mount(path: Path, inside: str) -> Mount:
    """A Hub snapshot is made of links into its repository, so that is what gets mounted."""
    return Mount(_repository(path) or (path.parent if path.suffix == ".gguf" else path), PurePosixPath(inside))


def shared_blobs(paths: Iterable[Path]) -> list[Mount]:
    """A repository's large files are links to `../../blobs`, which from a repository at the top leads to `/blobs`."""
    hubs = [repository.parent for repository in filter(None, map(_repository, paths))]
    return [Mount(hub / "blobs", _BLOBS) for hub in hubs[:1]]


def weights_of(setup: ArmSetup) -> dict[str, Path]:
    return {role: setup.paths[role] for role in ("model", "drafter") if role in setup.paths}


def _resolves(place: PurePosixPath, mounts: Sequence[Mount]) -> bool:
    """Follows links a name at a time, as the container's kernel would."""
    reached, ahead, links = PurePosixPath("/"), list(place.parts), 0
    on_host: Path | None = None
    while ahead and links < _MOST_LINKS:
        name = ahead.pop(0)
        reached = reached.parent if name == ".." else reached / name
        within = (mount for mount in mounts if reached.is_relative_to(mount.inside))
        on_host = next((mount.host.resolve() / reached.relative_to(mount.inside) for mount in within), None)
        if on_host and on_host.is_symlink():
            reached, links = reached.parent, links + 1
            ahead[:0] = on_host.readlink().parts
    return not ahead and on_host is not None and on_host.exists()


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_symlink() else []
    return sorted(Path(folder, name) for folder, inner, names in os.walk(path) for name in (*inner, *names))


def resolving_need(arm: str, weights: Mapping[Path, Mount], mounts: Sequence[Mount]) -> HostNeed:
    """`weights` holds each checkpoint with the mount that it is found through."""
    lost = [
        file
        for path, mount in weights.items()
        for file in _files_of(path)
        if file.is_symlink() and not _resolves(mount.place_of(file), mounts)
    ]
    remedy = (
        f"{listing(lost, 3)}: a link to something that the container cannot see. Copy the checkpoint with `cp -rL`,"
        " and name the copy under [paths] in ec.toml; or fetch it into a Hub cache of its own with HF_HOME."
    )
    return HostNeed(f"the files of arm {arm} inside its container", not lost, remedy if lost else "")


def without_absent_blobs(volumes: Iterable[str]) -> list[str]:
    """A plan names them whatever the cache holds. Docker would make the folder, and for root."""
    ending = f":{_BLOBS}:ro"
    return [one for one in volumes if not one.endswith(ending) or Path(one.removesuffix(ending)).is_dir()]
