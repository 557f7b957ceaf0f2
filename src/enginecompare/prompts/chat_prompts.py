"""Tasks as chat prompts: selected, counted with template and nonce, and stored."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import strict
from enginecompare.base.reasoning import THINK_CLOSE, THINK_OPEN
from enginecompare.prompts.index import IndexedPrompt, NonceRule, PromptIndex
from enginecompare.prompts.nonces import choose_nonces
from enginecompare.prompts.tasks import Task, TaskSelector, filler_of
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.tasks import Content
from enginecompare.sources.fetching import Fetched


@dataclass
class ChatPrompts:
    """Builds prompt files into `files`, by their path in the prompt set."""

    bundle: Bundle
    tokenizer: Tokenizer
    locate: Callable[[str], Fetched]
    files: dict[str, bytes]
    warnings: list[str]

    def __post_init__(self) -> None:
        protocol, wrapping = self.bundle.protocol, self.bundle.protocol.prompts
        self._frame = self.tokenizer.chat_frame(protocol.sampling.thinking)
        self._nonces = choose_nonces(self.tokenizer, wrapping.nonce_line, self._frame, wrapping.nonce_seed)
        framing = self.bundle.text(wrapping.frame) if protocol.frames_tasks else "{{ task }}"
        self.framed = filler_of(framing, wrapping.frame)
        selector = TaskSelector(
            self.bundle, self.tokenizer, self.locate, lambda task: self.count(self.framed(context="", task=task))
        )
        self._tasks = selector.select_all()
        self.selection = {name: [task.item.id for task in tasks] for name, tasks in self._tasks.items()}
        for name, ids in self.selection.items():
            if (expected := list(protocol.tasks[name].expect)) and expected != ids:
                self.warnings.append(f"The selection {name} gives {ids}, where the protocol expects {expected}.")

    def count(self, message: str) -> int:
        """The tokens that an engine sees of a message."""
        before, after = self._frame
        return self.tokenizer.count(before + self._nonces.prepend(self._nonces.reference, message) + after)

    def keeps_counts(self, messages: Sequence[str]) -> bool:
        """Whether these messages have the same count under any nonce."""
        return self._nonces.keep_count(self.tokenizer, self._frame, messages, self.bundle.protocol.prompts.nonce_seed)

    def tasks_of(self, content: Content) -> list[Task]:
        return [task for name in content.tasks for task in self._tasks[name]]

    def empty_index(self) -> PromptIndex:
        opening = self._frame[0] + self._nonces.prepend(self._nonces.reference, "")
        return PromptIndex(
            tokenizer=self.tokenizer.name,
            chat_template=self.tokenizer.has_template,
            nonce=NonceRule.of(self._nonces),
            # A cache may hold the template's prefix, and the first digits of a nonce can agree by chance.
            cacheable_tokens=self.tokenizer.count(opening) if self.tokenizer.has_template else None,
        )

    def store(self, file: str, entry: IndexedPrompt, message: str, tokens: int, **details: object) -> None:
        """Keep one prompt's file, and complete its entry."""
        # Engines disagree on whether the think tags are text or control tokens, whatever the tokenizer says.
        controls = sorted({*self.tokenizer.control_strings, THINK_OPEN, THINK_CLOSE})
        if held := [f"{text} ({message.count(text)}x)" for text in controls if text in message]:
            self.warnings.append(f"{entry.id} holds {', '.join(held)}, which engines may tokenize differently.")
        exact = tokens if self.tokenizer.has_template else None
        body = {**entry.as_json(), "messages": [{"role": "user", "content": message}], "prompt_tokens": exact}
        self.files[file] = (json.dumps(strict(body | details), indent=1) + "\n").encode()
        entry.prompt_tokens, entry.file, entry.sha256 = exact, file, sha256_bytes(self.files[file])
