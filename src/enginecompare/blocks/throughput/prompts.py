"""Block T's prompts: each task after as much of a context as fills it to each length."""

from itertools import product

from enginecompare.base.errors import InputError
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.contexts import filler_document
from enginecompare.prompts.index import IndexedPrompt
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
        for length, (number, task) in product(lengths, enumerate(chat.tasks_of(content.tasks))):
            prompt_id, file = (
                f"T-{name}-{size_label(length)}-p{number}",
                f"T/{name}/{size_label(length)}/p{number}.json",
            )
            cells.append(IndexedPrompt(id=prompt_id, content=name, input_length=length, prompt_index=number))
            filled = chat.add_filled(Wanted(file, cells[-1], task.chat, {"item": task.item}), context, length)
            if (length, number) == (min(lengths), 0):
                shortest.append(filled.question)
    if not chat.keeps_counts(shortest):
        raise InputError("A nonce changes the token count of a Block T prompt. Try another nonce_line.")
    index = chat.index()
    index.cells = cells
    build.add_index("t", index)

    if probe := block.cache_probe:
        text = build.library.joined(probe.document).text
        build.files[CACHE_PROBE_TEXT] = text.head(_PROBE_CHARACTERS_PER_TOKEN * max(probe.lengths)).encode()
