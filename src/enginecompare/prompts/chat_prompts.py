"""Tasks as chat prompts: selected, counted with template and nonce, and stored."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from enginecompare.base.chats import THINK_CLOSE, THINK_OPEN, Chat
from enginecompare.base.console import tracked
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import strict
from enginecompare.prompts.contexts import cut_context
from enginecompare.prompts.documents import Document, Library
from enginecompare.prompts.index import IndexedPrompt, NonceRule, PromptIndex
from enginecompare.prompts.nonces import choose_nonces
from enginecompare.prompts.tasks import Task, TaskSelector, filler_of
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.bundle import Bundle
from enginecompare.protocol.grid import OWN_LENGTH
from enginecompare.protocol.tasks import NoncePlace
from enginecompare.sources.fetching import Fetched

_AT_ONCE = 2000


class Wanted(NamedTuple):
    """A prompt that is to be stored."""

    file: str
    entry: IndexedPrompt
    chat: Chat
    details: Mapping[str, object]
    """What else its file holds."""


@dataclass
class ChatPrompts:
    """Builds prompt files into `files`, by their path in the prompt set."""

    bundle: Bundle
    tokenizer: Tokenizer
    locate: Callable[[str], Fetched]
    library: Library
    files: dict[str, bytes]
    warnings: list[str]

    def __post_init__(self) -> None:
        protocol, wrapping = self.bundle.protocol, self.bundle.protocol.prompts
        self._frame = self.tokenizer.chat_frame(protocol.sampling.thinking)
        self._nonces = choose_nonces(self.tokenizer, wrapping.nonce_line, self._frame, wrapping.nonce_seed)
        # Engines disagree on whether the think tags are text or control tokens, whatever the tokenizer says.
        self._controls = sorted({*self.tokenizer.control_strings, THINK_OPEN, THINK_CLOSE})
        self._any_control = re.compile("|".join(map(re.escape, self._controls)))
        self._openings: set[str] = set()
        framing = self.bundle.text(wrapping.frame) if protocol.frames_tasks else "{{ task }}"
        self._framing = filler_of(framing, wrapping.frame)
        selector = TaskSelector(self.bundle, self.tokenizer, self.locate, self.library, self)
        self._tasks = selector.select_all()
        self.selection = {name: [task.item.id for task in tasks] for name, tasks in self._tasks.items()}
        for name, ids in self.selection.items():
            if (expected := list(protocol.tasks[name].expect)) and expected != ids:
                self.warnings.append(f"The selection {name} gives {ids}, where the protocol expects {expected}.")

    def framed(self, chat: Chat, context: str) -> Chat:
        """With a context before its question."""
        return chat.asking(self._framing(context=context, task=chat.question))

    def _as_read(self, chat: Chat, place: NoncePlace) -> str:
        sent = self._nonces.placed(self._nonces.reference, chat, place)
        if sent.is_plain:
            return sent.question.join(self._frame)
        return self.tokenizer.render(sent, self.bundle.protocol.sampling.thinking)

    def count(self, chat: Chat, place: NoncePlace = "start") -> int:
        """The tokens that an engine sees of a chat."""
        return self.tokenizer.count(self._as_read(chat, place))

    def keeps_counts(self, messages: Sequence[str]) -> bool:
        """Whether these messages have the same count under any nonce."""
        return self._nonces.keep_count(self.tokenizer, self._frame, messages, self.bundle.protocol.prompts.nonce_seed)

    def tasks_of(self, selections: Sequence[str]) -> list[Task]:
        return [task for name in selections for task in self._tasks[name]]

    def index(self) -> PromptIndex:
        """For the prompts that were stored since the last one."""
        openings, self._openings = self._openings, set()
        return PromptIndex(
            tokenizer=self.tokenizer.name,
            chat_template=self.tokenizer.has_template,
            nonce=NonceRule.of(self._nonces),
            cacheable_tokens=max(self.tokenizer.counts(list(openings)))
            if openings and self.tokenizer.has_template
            else None,
        )

    def add(self, wanted: Sequence[Wanted]) -> list[IndexedPrompt]:
        """Store prompts at their own length."""
        coming = tracked("Counting the prompts' tokens", wanted)
        while some := list(islice(coming, _AT_ONCE)):
            texts = [self._as_read(one.chat, one.entry.nonce_place) for one in some]
            for one, text, tokens in zip(some, texts, self.tokenizer.counts(texts), strict=True):
                self._store(one, text, tokens)
        entries, room = [one.entry for one in wanted], self.bundle.protocol.longest_prompt
        if (longest := max((entry.prompt_tokens or 0 for entry in entries), default=0)) > room:
            self.warnings.append(
                f"A prompt has {longest:,} tokens, and the servers that ec starts are sized for {room:,}. Raise"
                " `longest` under [prompts]."
            )
        return entries

    def add_filled(self, wanted: Wanted, context: Document, length: int) -> Chat:
        """Store a prompt after as much of a context as fills it to a length."""
        entry, place = wanted.entry, wanted.entry.nonce_place
        cut = cut_context(
            context, lambda text: self.count(self.framed(wanted.chat, text), place), length, f"The prompt {entry.id}"
        )
        used = {"document": context.id, "chars_used": len(cut.text), "cut": "rstrip" if cut.trimmed else "raw"}
        filled = wanted._replace(chat=self.framed(wanted.chat, cut.text), details={"context": used, **wanted.details})
        self._store(filled, self._as_read(filled.chat, place), cut.tokens)
        entry.deviation = cut.tokens - length
        return filled.chat

    def _store(self, wanted: Wanted, as_read: str, tokens: int) -> None:
        """Keep one prompt's file, and complete its entry."""
        file, entry, chat, details = wanted
        text = "\n".join(message.text for message in chat.messages)
        if self._any_control.search(text):
            held = [f"{control} ({text.count(control)}x)" for control in self._controls if control in text]
            self.warnings.append(f"{entry.id} holds {', '.join(held)}, which engines may tokenize differently.")
        if entry.nonce_place != "none":  # a cache may hold all before the nonce, whose first digits can agree by chance
            self._openings.add("".join(as_read.partition(self._nonces.prepend(self._nonces.reference, ""))[:2]))
        exact = tokens if self.tokenizer.has_template and chat.is_text else None
        body = {**entry.as_json(), **chat.as_json(), "prompt_tokens": exact, **details}
        # The hashes of stored runs fix which files are indented. It is slow, so no others are.
        is_of_first_kind = chat.is_plain and entry.nonce_place == "start" and entry.input_length != OWN_LENGTH
        self.files[file] = (json.dumps(strict(body), indent=1 if is_of_first_kind else None) + "\n").encode()
        entry.prompt_tokens, entry.file, entry.sha256 = exact, file, sha256_bytes(self.files[file])
