"""Installing a pinned engine into the cache, from its lock alone."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import read_object, write_json
from enginecompare.base.text import listing
from enginecompare.protocol.sources import CondaSource, PinnedBuild, ReleaseSource, this_platform
from enginecompare.sources.conda import lock_package, unpack_packages
from enginecompare.sources.releases import unpack_release

UNPACKED_PER_BYTE = 5
"""About how much disk a build takes for each byte that is downloaded."""
_INVENTORY = ".inventory.json"


def why_not_installed_here(source: PinnedBuild) -> str | None:
    if source.lines or (isinstance(source, CondaSource) and source.solve_elsewhere):
        return None
    platform = this_platform()
    return (
        f"{source.package} {source.version} is locked for {listing(source.lock)}, and this machine is {platform}. Run"
        f" `ec init` here with an arm of that version, and add its list `{platform}` to the lock; or name a build of"
        " your own under [paths] in ec.toml."
    )


def install_build(source: PinnedBuild, prefix: Path, cache_dir: Path) -> tuple[str, ...]:
    """Gives the lines of its lock. The prefix appears whole or not at all, and is made again if a file has changed."""
    if reason := why_not_installed_here(source):
        raise InputError(reason)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not source.lines:
            source = _solved_once(source, prefix.with_suffix(".json"), cache_dir)
        if not is_whole(prefix):
            _install(source, prefix, cache_dir)
    return source.lines


def _solved_once(source: PinnedBuild, memo: Path, cache_dir: Path) -> CondaSource:
    if not memo.is_file():
        write_json(memo, lock_package(source.package, source.version, cache_dir).model_dump(mode="json"))
    return CondaSource.model_validate(read_object(memo))


def _install(source: PinnedBuild, prefix: Path, cache_dir: Path) -> None:
    scratch = prefix.with_name(f".{prefix.name}.installing")
    if prefix.exists():
        warn(f"Files of {source.package} {source.version} in {prefix} have changed; installing it again.")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        if isinstance(source, ReleaseSource):
            unpack_release(source, scratch, cache_dir)
        elif isinstance(source, CondaSource):
            unpack_packages(source, scratch, prefix, cache_dir)
        sizes = {str(one.relative_to(scratch)): one.lstat().st_size for one in scratch.rglob("*") if not one.is_dir()}
        write_json(scratch / _INVENTORY, sizes)
        shutil.rmtree(prefix, ignore_errors=True)
        scratch.rename(prefix)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def is_whole(prefix: Path) -> bool:
    """By each file's size: the archives were hashed as they came, and a build unpacks to a gigabyte."""
    with suppress(OSError, InputError):
        return all(
            os.lstat(f"{prefix}/{name}").st_size == size for name, size in read_object(prefix / _INVENTORY).items()
        )
    return False
