"""The prompts of Blocks T and L, with their indexes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json
from enginecompare.prompts.contexts import cut_context, filler_document
from enginecompare.prompts.documents import Library
from enginecompare.prompts.nonces import choose_nonces
from enginecompare.prompts.panel_windows import size_label
from enginecompare.prompts.tasks import Task, TaskSelector, filler_of
from enginecompare.prompts.tokenizer import Tokenizer
from enginecompare.protocol.blocks import BlockL, BlockT, Content
from enginecompare.protocol.bundle import Bundle
from enginecompare.sources.fetching import Fetched

# Engines disagree on whether these are text or control tokens, whatever the tokenizer says.
_THINK_TAGS = ("<think>", "</think>")


@dataclass
class ChatPrompts:
    """Builds prompt files into `files`, by their path in the prompt set."""

    bundle: Bundle
    tokenizer: Tokenizer
    library: Library
    locate: Callable[[str], Fetched]
    files: dict[str, bytes] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        protocol = self.bundle.protocol
        self._frame = self.tokenizer.chat_frame(protocol.sampling.thinking)
        self._nonces = choose_nonces(
            self.tokenizer, protocol.prompts.nonce_line, self._frame, protocol.prompts.nonce_seed
        )
        framing = self.bundle.text(protocol.prompts.frame) if protocol.block_t else "{{ task }}"
        self._framed = filler_of(framing, protocol.prompts.frame)
        selector = TaskSelector(
            self.bundle, self.tokenizer, self.locate, lambda task: self._total(self._framed(context="", task=task))
        )
        self._tasks = selector.select_all()
        self.selection = {name: [task.item["id"] for task in tasks] for name, tasks in self._tasks.items()}
        for name, ids in self.selection.items():
            if (expected := list(protocol.tasks[name].expect)) and expected != ids:
                self.warnings.append(f"The selection {name} gives {ids}, where the protocol expects {expected}.")

    def _total(self, message: str) -> int:
        return self.tokenizer.count(
            self._frame[0] + self._nonces.prepend(self._nonces.reference, message) + self._frame[1]
        )

    def _tasks_of(self, content: Content) -> list[Task]:
        return [task for name in content.tasks for task in self._tasks[name]]

    def _index_head(self) -> Json:
        opening = self._frame[0] + self._nonces.prepend(self._nonces.reference, "")
        return {
            "tokenizer": self.tokenizer.name,
            "chat_template": self.tokenizer.has_template,
            "nonce": self._nonces.describe(),
            # A cache may hold the template's prefix, and the first digits of a nonce can agree by chance.
            "cacheable_tokens": self.tokenizer.count(opening) if self.tokenizer.has_template else None,
        }

    def _add(self, file: str, head: Json, message: str, tokens: int, details: Json) -> Json:
        """Store one prompt, and return its entry in the index."""
        exact = tokens if self.tokenizer.has_template else None
        controls = {
            text: times for text in {*self.tokenizer.control_strings, *_THINK_TAGS} if (times := message.count(text))
        }
        if controls:
            found = ", ".join(f"{text} ({times}x)" for text, times in sorted(controls.items()))
            self.warnings.append(f"{head['id']} holds {found}, which engines may tokenize differently.")
        body = head | {"messages": [{"role": "user", "content": message}], "prompt_tokens": exact} | details
        self.files[file] = (json.dumps(body, indent=1) + "\n").encode()
        return head | {"prompt_tokens": exact, "file": file, "sha256": sha256_bytes(self.files[file])}

    def build_throughput(self, block: BlockT) -> Json:
        cells, shortest = [], []
        for name, content in block.contents.items():
            lengths = block.lengths_of(name)
            context = (
                self.library.joined(content.context)
                if content.context
                else filler_document(self.tokenizer, max(lengths))
            )
            for length in lengths:
                for index, task in enumerate(self._tasks_of(content)):
                    prompt_id = f"T-{name}-{size_label(length)}-p{index}"

                    def message(text: str, task: Task = task) -> str:
                        return self._framed(context=text, task=task.text)

                    cut = cut_context(
                        context, lambda text: self._total(message(text)), length, f"The prompt {prompt_id}"
                    )
                    head = {"id": prompt_id, "content": name, "input_length": length, "prompt_index": index}
                    used = {
                        "document": context.id,
                        "chars_used": len(cut.text),
                        "cut": "rstrip" if cut.trimmed else "raw",
                    }
                    file = f"T/{name}/{size_label(length)}/p{index}.json"
                    entry = self._add(file, head, message(cut.text), cut.tokens, {"context": used, "item": task.item})
                    cells.append(entry | {"deviation": cut.tokens - length})
                    if (length, index) == (min(lengths), 0):
                        shortest.append(message(cut.text))
        if not self._nonces.keep_count(self.tokenizer, self._frame, shortest, self.bundle.protocol.prompts.nonce_seed):
            raise InputError("A nonce changes the token count of a Block T prompt. Try another nonce_line.")
        return self._index_head() | {"cells": cells}

    def build_long_output(self, block: BlockL) -> Json:
        prompts = []
        for name, content in block.contents.items():
            for index, task in enumerate(self._tasks_of(content)):
                head = {"id": f"L-{name}-p{index}", "content": name, "prompt_index": index}
                details = {"checker": task.checker, "item": task.item}
                entry = self._add(f"L/{name}/p{index}.json", head, task.text, self._total(task.text), details)
                prompts.append(entry | {"checker": task.checker["kind"]})
        return self._index_head() | {"prompts": prompts}
