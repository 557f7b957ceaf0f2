"""Files at plain URLs, and the source archives of Python packages."""

import os
import re
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from html import unescape
from pathlib import Path
from typing import IO
from urllib.parse import urljoin

import requests

from enginecompare.base.console import progress
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import CHUNK_BYTES, sha256_file
from enginecompare.base.jsonio import read_object, write_json
from enginecompare.protocol.secrets import with_secrets
from enginecompare.protocol.sources import PackageSource, UrlSource
from enginecompare.sources.known_hashes import known_sha256, remember_sha256
from enginecompare.sources.patterns import matching

_TIMEOUT_S = 120


def download(url: str, target: Path, sha256: str, cache_dir: Path) -> None:
    """Fetch a file unless it is there, going on from where an earlier attempt stopped."""
    if target.is_file() and known_sha256(target, cache_dir) == sha256:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.download")
    resumed = partial.is_file()
    _continue_download(url, partial)
    actual = sha256_file(partial)
    if actual == sha256:
        partial.replace(target)
        remember_sha256(target, sha256, cache_dir)
        return
    partial.unlink()
    if not resumed:
        raise InputError(
            f"{url} has sha256 {actual}, not the pinned {sha256}. The file has changed, or the pin is wrong."
        )
    download(url, target, sha256, cache_dir)


def _continue_download(url: str, partial: Path) -> None:
    have = partial.stat().st_size if partial.is_file() else 0
    headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
    try:
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as reply:
            if reply.status_code == 416:  # nothing is left to send
                return
            reply.raise_for_status()
            size = int(reply.headers.get("Content-Length", 0))
            title = f"Downloading {url.rpartition('/')[2]}"
            with partial.open("ab" if reply.status_code == 206 else "wb") as file, progress(title, size) as advance:
                for chunk in reply.iter_content(CHUNK_BYTES // 16):
                    advance(file.write(chunk))
    except requests.RequestException as error:
        raise MachineError(
            f"Cannot download {url}: {error}. The same command goes on from where this one stopped."
        ) from error


def download_urls(source: UrlSource, folder: Path, secret: Callable[[str], str], cache_dir: Path) -> list[str]:
    for name, sha256 in source.sha256.items():
        download(with_secrets(source.url, secret).replace("{file}", name), inside(folder, name), sha256, cache_dir)
    return list(source.sha256)


def download_package(source: PackageSource, folder: Path, cache_dir: Path) -> list[str]:
    """Unpacking takes seconds, so files that are as they were unpacked are left alone."""
    unpacked = folder.with_suffix(".json")
    with suppress(OSError, InputError):
        hashes = read_object(unpacked)
        if all(sha256_file(folder / name) == sha256 for name, sha256 in hashes.items()):
            return list(hashes)
    archive = folder.with_name(f"{source.archive_sha256[:16]}-{source.archive}")
    if not (archive.is_file() and known_sha256(archive, cache_dir) == source.archive_sha256):
        download(_archive_url(source), archive, source.archive_sha256, cache_dir)
    with archive.open("rb") as file:
        names = unpack(file, folder, source.include, strip_top=True)
    write_json(unpacked, {name: sha256_file(folder / name) for name in names})
    return names


def _archive_url(source: PackageSource) -> str:
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/")
    page = f"{index}/{re.sub(r'[-_.]+', '-', source.package).lower()}/"
    try:
        reply = requests.get(page, headers={"Accept": "text/html"}, timeout=_TIMEOUT_S)
        reply.raise_for_status()
    except requests.RequestException as error:
        raise MachineError(f"Cannot look up the package {source.package}: {error}") from error
    for link in re.findall(r'href="([^"#]+)', reply.text):
        if unescape(link).rpartition("/")[2] == source.archive:
            return urljoin(reply.url, str(unescape(link)))
    raise InputError(f"The package {source.package} has no file {source.archive}.")


def unpack(archive: IO[bytes], folder: Path, include: Iterable[str], *, strip_top: bool) -> list[str]:
    """Write the regular files of a tar stream that match; links and devices are never made."""
    names = []
    with tarfile.open(fileobj=archive, mode="r|*") as members:
        for member in members:
            name = member.name.partition("/")[2] if strip_top else member.name
            if member.isfile() and matching([name], include) and (content := members.extractfile(member)):
                path, data = inside(folder, name), content.read()
                if not path.is_file() or path.read_bytes() != data:
                    write_atomic(path, data)
                names.append(name)
    return names
