"""Models and datasets from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import read_object, write_json
from enginecompare.base.stored import Stored
from enginecompare.protocol.sources import HubSource
from enginecompare.sources.known_hashes import known_sha256
from enginecompare.sources.patterns import matching


@contextmanager
def _asking_hub(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's error types change with its HTTP library
        cause = error.__cause__ or error
        raise MachineError(
            f"Cannot get {what} from the Hugging Face Hub: {str(cause).strip().splitlines()[0]}\nEither it does not"
            " exist there, or it needs HF_TOKEN, or the Hub cannot be reached and it is not in the cache."
        ) from error


class HubFile(Stored):
    bytes: int | None = None
    sha256: str | None = None


class HubListing(Stored):
    revision: str
    files: dict[str, HubFile]


def repository_listing(repo: str, repo_type: str, revision: str | None) -> HubListing:
    """The commit, and each file's size and hash where the Hub gives them."""
    from huggingface_hub import HfApi

    with _asking_hub(f"the list of files of {repo}"):
        info: Any = HfApi().repo_info(repo, revision=revision, repo_type=repo_type, files_metadata=True)
    files = {
        file.rfilename: HubFile(bytes=file.size, sha256=file.lfs and file.lfs.sha256) for file in info.siblings or []
    }
    return HubListing(revision=info.sha, files=files)


def _listing_file(source: HubSource, cache_dir: Path) -> Path | None:
    """Where the repository's list of files is kept; None if the protocol itself names every file."""
    if source.sha256 and not source.include:
        return None
    return cache_dir / "hub-listings" / f"{fingerprint(source.kind, source.repo, source.revision)[:16]}.json"


def _wanted_files(source: HubSource, cache_dir: Path) -> dict[str, HubFile]:
    """Each file to download, with its size if known, and its hash as pinned or else as the Hub states it."""
    wanted: dict[str, HubFile] = {}
    if kept := _listing_file(source, cache_dir):
        if not kept.is_file():
            write_json(kept, repository_listing(source.repo, source.kind.removeprefix("hf-"), source.revision))
        files = HubListing.model_validate(read_object(kept)).files
        wanted = {name: files[name] for name in matching(files, source.include or ["**"])}
        if not wanted:
            raise InputError(f"No file of {source.repo} matches {', '.join(source.include)}.")
    for name, pinned in source.sha256.items():
        wanted.setdefault(name, HubFile()).sha256 = pinned
    return wanted


def hub_state(source: HubSource, snapshot: Path, cache_dir: Path, ask_hub: bool) -> tuple[bool, int | None]:
    """Whether every file is here, and their size if the Hub has told it."""
    kept = _listing_file(source, cache_dir)
    if kept and not kept.is_file() and not ask_hub:
        return False, None
    files = _wanted_files(source, cache_dir)
    sizes = [file.bytes for file in files.values()]
    return all((snapshot / name).is_file() for name in files), None if None in sizes else sum(filter(None, sizes))


def download_file(repo: str, repo_type: str, revision: str, name: str, *, again: bool = False) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking_hub(f"{name} of {repo} at {revision[:8]}"):
        return Path(hf_hub_download(repo, name, repo_type=repo_type, revision=revision, force_download=again))


def download_from_hub(source: HubSource, snapshot: Path, cache_dir: Path) -> list[str]:
    wanted = {name: file.sha256 for name, file in _wanted_files(source, cache_dir).items()}
    for name, expected in wanted.items():
        path = snapshot / name
        damaged = path.is_file() and expected is not None and known_sha256(path, cache_dir) != expected
        if damaged:
            warn(f"{path} does not have its pinned hash; downloading it again.")
        if damaged or not path.is_file():
            download_file(source.repo, source.kind.removeprefix("hf-"), source.revision, name, again=damaged)
        if expected and (actual := known_sha256(path, cache_dir)) != expected:
            raise InputError(f"{name} of {source.repo} has sha256 {actual}, not the expected {expected}.")
    return list(wanted)
