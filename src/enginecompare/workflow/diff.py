"""`ec diff`: what differs between two checkpoints, with no run."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginecompare.changes.change import PATHS, Change
from enginecompare.changes.checkpoints import UNREAD, WEIGHTS, Checkpoint
from enginecompare.drafts.model_facts import TOKENIZER_FILES
from enginecompare.prompts.prompt_set import gguf_tokenizer
from enginecompare.runs.settings import Settings
from enginecompare.sources.gguf_header import is_gguf
from enginecompare.sources.hub import download_file, repository_listing

_SMALL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    not_compared: list[str]

    @property
    def behave_alike(self) -> bool:
        """But for the types of their weights."""
        return all(change.kind == "types" for change in self.changes)

    def lines(self) -> list[str]:
        lines = [
            f"{one.in_words()}  (acts on {' and '.join(PATHS[path] for path in one.paths)})" for one in self.changes
        ]
        return [*(lines or ["No difference was found."]), *(f"Not compared: {text}." for text in self.not_compared)]

    def as_json(self) -> dict[str, object]:
        changes = [{"first": "", "second": "", **one.as_json(), "paths": one.paths} for one in self.changes]
        return {"changes": changes, "not_compared": self.not_compared, "behave_alike": self.behave_alike}


def _located(name: str) -> tuple[Path, list[str | None]]:
    """Of a model on the Hub, only the small files are fetched, and the hashes of its weights."""
    path = Path(name).expanduser()
    if path.exists() or is_gguf(path) or name.startswith((".", "~", "/")) or name.count("/") > 1:
        return path, []
    repo, _, revision = name.partition("@")
    listed = repository_listing(repo, "model", revision or None)
    files = [
        download_file(repo, "model", listed.revision, one)
        for one in _SMALL_FILES
        if one in listed.files or one == _SMALL_FILES[0]
    ]
    return files[0].parent, [file.sha256 for name, file in listed.files.items() if name.endswith(".safetensors")]


def diff(first: str, second: str, machine: Settings) -> Diff:
    (first_path, first_hashes), (second_path, second_hashes) = _located(first), _located(second)
    ours, theirs = (Checkpoint(path, partial(gguf_tokenizer, machine, None)) for path in (first_path, second_path))
    changes, not_compared = ours.changes(theirs), []
    if UNREAD in changes:
        not_compared.append("what their tokenizers and templates do. For a GGUF, that takes a llama-server on PATH")
    if WEIGHTS in changes:
        changes.remove(WEIGHTS)
        if not (first_hashes and second_hashes and all([*first_hashes, *second_hashes])):
            not_compared.append("their weights, which takes two local checkpoints of one format")
        elif ours.traits.types != theirs.traits.types:
            changes.append(Change(kind="types", name="the weights' types"))
        elif first_hashes != second_hashes:
            changes.append(Change(kind="trained", name="other files of weights"))
    return Diff(changes, not_compared)
