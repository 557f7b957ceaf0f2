"""Block T's prompts: each task after as much of a context as fills it to each length."""

from itertools import product

from enginecompare.base.errors import InputError
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.chat_prompts import ChatPrompts
from enginecompare.prompts.contexts import cut_context, filler_document
from enginecompare.prompts.documents import Document
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.grid import BlockT
from enginecompare.study.window_names import size_label

CACHE_PROBE_TEXT = "T/cache-probe.txt"
_PROBE_CHARACTERS_PER_TOKEN = 12


def build_grid_prompts(build: PromptBuild, block: BlockT) -> None:
    chat, cells, shortest = build.chat, [], []
    for name, content in block.contents.items():
        lengths = block.lengths_of(name)
        context = (
            build.library.joined(content.context) if content.context else filler_document(build.tokenizer, max(lengths))
        )
        for length, (number, task) in product(lengths, enumerate(chat.tasks_of(content))):
            prompt_id = f"T-{name}-{size_label(length)}-p{number}"
            cells.append(IndexedPrompt(id=prompt_id, content=name, input_length=length, prompt_index=number))
            message = _fill(chat, cells[-1], task, context, length)
            if (length, number) == (min(lengths), 0):
                shortest.append(message)
    if not chat.keeps_counts(shortest):
        raise InputError("A nonce changes the token count of a Block T prompt. Try another nonce_line.")
    index = chat.empty_index()
    index.cells = cells
    build.add_index("t", index)

    if probe := block.cache_probe:
        text = build.library.joined(probe.document).text
        build.files[CACHE_PROBE_TEXT] = text.head(_PROBE_CHARACTERS_PER_TOKEN * max(probe.lengths)).encode()


def _fill(chat: ChatPrompts, entry: IndexedPrompt, task: Task, context: Document, length: int) -> str:
    """Store one prompt, and return its message."""

    def message(text: str) -> str:
        return chat.framed(context=text, task=task.text)

    cut = cut_context(context, lambda text: chat.count(message(text)), length, f"The prompt {entry.id}")
    used = {"document": context.id, "chars_used": len(cut.text), "cut": "rstrip" if cut.trimmed else "raw"}
    file = f"T/{entry.content}/{size_label(length)}/p{entry.prompt_index}.json"
    chat.store(file, entry, message(cut.text), cut.tokens, context=used, item=task.item)
    entry.deviation = cut.tokens - length
    return message(cut.text)
