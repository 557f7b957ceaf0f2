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
from enginecompare.sources.gguf_header import with_shards
from enginecompare.sources.known_hashes import hash_ahead, known_sha256
from enginecompare.sources.patterns import matching

_BY_STATUS = {
    401: "Either it does not exist, or it is private or gated and needs HF_TOKEN.",
    403: "Access is refused. If it is gated, ask for access on its page, and set HF_TOKEN.",
    404: "It does not exist there: check the name and the revision.",
}


@contextmanager
def _asking_hub(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's error types change with its HTTP library
        raise MachineError(f"Cannot get {what} from the Hugging Face Hub: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """The Hub's own words, if it has said any. The client wraps them in guesses about connection and token."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    first_line = str(chain[min(1, len(chain) - 1)]).strip().partition("\n")[0]
    status = next((one.response.status_code for one in chain if getattr(one, "response", None) is not None), None)  # type: ignore[attr-defined]
    if status is None:
        is_network = not isinstance(chain[-1], OSError) or not chain[-1].filename
        return f"{first_line}\nThe Hub cannot be reached, and it is not in the cache." if is_network else first_line
    said = next(filter(None, (getattr(one, "server_message", None) for one in chain)), "").strip().partition("\n")[0]
    advice = "" if said and status == 403 else _BY_STATUS.get(status, "Try again later.")
    return f"status {status}{f', {said[:300]!r}' if said else ''}. {advice}".strip()


class HubFile(Stored):
    bytes: int | None = None
    sha256: str | None = None


class HubListing(Stored):
    revision: str
    files: dict[str, HubFile]
    is_public: bool = False


def repository_listing(repo: str, repo_type: str, revision: str | None) -> HubListing:
    """The commit, and each file's size and hash where the Hub gives them."""
    from huggingface_hub import HfApi

    with _asking_hub(f"the list of files of {repo}"):
        info: Any = HfApi().repo_info(repo, revision=revision, repo_type=repo_type, files_metadata=True)
    files = {
        file.rfilename: HubFile(bytes=file.size, sha256=file.lfs and file.lfs.sha256) for file in info.siblings or []
    }
    return HubListing(revision=info.sha, files=files, is_public=info.private is False and not info.gated)


def _listing_file(source: HubSource, cache_dir: Path) -> Path | None:
    """Where the repository's list of files is kept; None if the protocol itself names every file."""
    if source.sha256 and not source.include:
        return None
    return cache_dir / "hub-listings" / f"{fingerprint(source.kind, source.repo, source.revision)[:16]}.json"


def _wanted_files(source: HubSource, cache_dir: Path) -> dict[str, HubFile]:
    """Each file to download, with its size if known, and its hash as pinned or else as the Hub states it."""
    wanted: dict[str, HubFile] = {}
    files: dict[str, HubFile] = {}
    if kept := _listing_file(source, cache_dir):
        if not kept.is_file():
            write_json(kept, repository_listing(source.repo, source.kind.removeprefix("hf-"), source.revision))
        files = HubListing.model_validate(read_object(kept)).files
        wanted = {name: files[name] for name in matching(files, source.include or ["**"])}
        if not wanted:
            raise InputError(f"No file of {source.repo} matches {', '.join(source.include)}.")
    for name, pinned in source.sha256.items():
        wanted.setdefault(name, HubFile()).sha256 = pinned
    return {name: wanted.get(name) or files.get(name) or HubFile() for name in with_shards(wanted)}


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


def _download(source: HubSource, name: str, *, again: bool = False) -> None:
    download_file(source.repo, source.kind.removeprefix("hf-"), source.revision, name, again=again)


def download_if_wanted(source: HubSource, name: str, cache_dir: Path) -> None:
    if name in _wanted_files(source, cache_dir):
        _download(source, name)


def download_from_hub(source: HubSource, snapshot: Path, cache_dir: Path) -> list[str]:
    wanted = {name: file.sha256 for name, file in _wanted_files(source, cache_dir).items()}
    present = [name for name in wanted if (snapshot / name).is_file()]
    hash_ahead((snapshot / name for name in present), cache_dir)
    for name in (name for name in wanted if name not in present):
        _download(source, name)
        hash_ahead([snapshot / name], cache_dir)
    for name, expected in wanted.items():
        path = snapshot / name
        if expected and name in present and known_sha256(path, cache_dir) != expected:
            warn(f"{path} does not have its pinned hash; downloading it again.")
            _download(source, name, again=True)
        if expected and (actual := known_sha256(path, cache_dir)) != expected:
            raise InputError(f"{name} of {source.repo} has sha256 {actual}, not the expected {expected}.")
    return list(wanted)
