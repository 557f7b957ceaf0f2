"""The prompt set while the blocks add to it."""

from functools import cache, cached_property, partial

from enginecompare.base.text import counted
from enginecompare.prompts.chat_prompts import ChatPrompts
from enginecompare.prompts.documents import Library
from enginecompare.prompts.index import PROMPT_INDEX, PromptIndex
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.runs.artifacts import Artifact
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate


class PromptBuild:
    def __init__(self, run: Run, *, is_trial: bool = False) -> None:
        self.is_trial = is_trial
        """Then the sources of published rows are not there yet."""
        self.protocol, self._bundle = run.protocol, run.bundle
        self.tokenizer, self.locate = load_tokenizer(run), cache(partial(locate, run))
        self.library = Library(run.protocol, self.tokenizer, self.locate)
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
