"""A run's prompt set: while the blocks add to it, and read back against its indexes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from enginecompare.base.chats import Chat
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.text import counted
from enginecompare.libllama.finding import find_library
from enginecompare.prompts.chat_prompts import ChatPrompts
from enginecompare.prompts.documents import Library
from enginecompare.prompts.grading import Checker
from enginecompare.prompts.index import PROMPT_INDEX, IndexedPrompt, PromptIndex
from enginecompare.prompts.nonces import Nonces
from enginecompare.prompts.tokenizer import GgufTokenizer, ModelTokenizer, Tokenizer
from enginecompare.protocol.tasks import Content
from enginecompare.runs.artifacts import Artifact, ArtifactT, RecordPath
from enginecompare.runs.run import Run
from enginecompare.runs.settings import Settings
from enginecompare.sources.fetching import locate
from enginecompare.sources.gguf_header import is_gguf
from enginecompare.sources.places import llama_cpp_folder, model_path, program_path


@dataclass(frozen=True)
class Prompt:
    entry: IndexedPrompt
    chat: Chat
    checker: Checker | None
    later_turns: list[str]

    def with_nonce(self, nonces: Nonces, nonce: str | None) -> Chat:
        return nonces.placed(nonce, self.chat, self.entry.nonce_place) if nonce else self.chat


@dataclass(frozen=True)
class BlockPrompts:
    prompts: list[Prompt]
    nonces: Nonces
    cacheable_tokens: int | None

    @cached_property
    def _by_cell(self) -> dict[tuple[str, int | None], list[Prompt]]:
        cells: dict[tuple[str, int | None], list[Prompt]] = {}
        for prompt in self.prompts:
            cells.setdefault((prompt.entry.content, prompt.entry.input_length), []).append(prompt)
        return cells

    def of(self, content: str, length: int | None = None) -> list[Prompt]:
        return self._by_cell.get((content, length), [])


def prompts_folder(run: Run) -> Path:
    return run.data / "prompts"


def load_tokenizer(run: Run) -> Tokenizer:
    key = run.protocol.tokenizer
    if key is None:
        return Tokenizer()
    folder = locate(run, key).folder
    if not is_gguf(gguf := model_path(run, key)) or not gguf.is_file():
        return ModelTokenizer(key, folder)
    return gguf_tokenizer(run.settings, llama_cpp_folder(run), gguf, key)


def gguf_tokenizer(machine: Settings, build: Path | None, gguf: Path, name: str = "") -> Tokenizer:
    """It is read by the llama.cpp in the folder `build`, or else by this machine's."""
    program = next(filter(None, (program_path(machine, build, one) for one in ("llama-server", "llama"))), None)
    library = program and find_library(program)
    if not library and (bindings := find_spec("llama_cpp")) and bindings.origin:
        program = library = next(iter(sorted(Path(bindings.origin).parent.glob("lib/libllama.*"))), None)
    if not (program and library):
        raise MachineError(
            f"The tokenizer of {gguf.name} is read by llama.cpp's shared library, and none was found. Put a build that"
            " has one on PATH, or name its source as `llama_cpp` in the protocol, or name a `tokenizer` with a"
            " tokenizer.json."
        )
    return GgufTokenizer(name or gguf.name, gguf, library, program)


def built(run: Run, place: RecordPath[ArtifactT], *names: str) -> ArtifactT:
    record = run.find(place, *names)
    if record is None:
        raise InputError(f"The prompts have not been built. Next: {run.command('build-prompts')}")
    return record


def checked_file(run: Run, name: str, sha256: str) -> Path:
    path = inside(prompts_folder(run), name)
    if not path.is_file() or sha256_bytes(path.read_bytes()) != sha256:
        state = "differs from its index" if path.is_file() else "is missing"
        raise InputError(f"The prompt file {path} {state}. Next: {run.command('build-prompts')}")
    return path


def load_prompts(run: Run, block: str) -> BlockPrompts:
    index, prompts = built(run, PROMPT_INDEX, block), []
    for entry in index.entries:
        body = json.loads(checked_file(run, entry.file, entry.sha256).read_bytes())
        checker = Checker.model_validate(body["checker"]) if "checker" in body else None
        chat = Chat.model_validate({name: body[name] for name in Chat.model_fields if name in body})
        prompts.append(Prompt(entry, chat, checker, body.get("later_turns", [])))
    return BlockPrompts(prompts, index.nonce.nonces, index.cacheable_tokens)


def prompt_counts(run: Run, block: str, contents: Mapping[str, Content]) -> dict[str, int]:
    """Prompts for each content: as built, or before that as the protocol's selections promise."""
    index = run.find(PROMPT_INDEX, block)
    counts = {entry.content: entry.prompt_index + 1 for entry in index.entries} if index else {}
    for name, content in contents.items():
        takes = [run.protocol.tasks[key].take for key in content.tasks]
        if name not in counts and not all(takes):
            raise InputError(
                f"The prompts of {name} cannot be counted before they are built. Next: {run.command('build-prompts')}"
            )
        counts.setdefault(name, sum(filter(None, takes)))
    return counts


class PromptBuild:
    def __init__(self, run: Run, *, is_trial: bool = False) -> None:
        self.is_trial = is_trial
        """Then the sources of published rows are not there yet."""
        self.protocol, self._bundle = run.protocol, run.bundle
        self.tokenizer, self.locate = load_tokenizer(run), cache(partial(locate, run))
        self.library = Library(run.bundle, self.tokenizer, self.locate)
        self.files: dict[str, bytes] = {}
        """By their path in the prompt set, which lies in the data folder."""
        self.records: dict[str, Artifact] = {}
        """By their path in the run."""
        self.counts: dict[str, str] = {}
        self.warnings: list[str] = []

    @cached_property
    def chat(self) -> ChatPrompts:
        return ChatPrompts(self._bundle, self.tokenizer, self.locate, self.library, self.files, self.warnings)

    def add_index(self, part: str, index: PromptIndex) -> None:
        self.records[PROMPT_INDEX.path(part)] = index
        self.counts[self.protocol.title_of(part).removeprefix("the panel of ")] = counted(len(index.entries), "prompt")
