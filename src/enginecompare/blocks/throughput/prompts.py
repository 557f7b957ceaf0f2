"""Block T's prompts: each task as it is, or after as much of a context as fills it to each length."""

from itertools import product

from enginecompare.base.errors import InputError
from enginecompare.layouts.window_names import size_label
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.contexts import filler_document
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.grid import OWN_LENGTH, BlockT
from enginecompare.protocol.tasks import Content

CACHE_PROBE_TEXT = "T/cache-probe.txt"
_PROBE_CHARACTERS_PER_TOKEN = 12


def _wanted(name: str, content: Content, length: int, number: int, task: Task) -> Wanted:
    size = "own" if length == OWN_LENGTH else size_label(length)
    entry = IndexedPrompt(id=f"T-{name}-{size}-p{number}", content=name, input_length=length, prompt_index=number)
    if content.nonce:
        entry.nonce_place = content.nonce
    return Wanted(f"T/{name}/{size}/p{number}.json", entry, task.chat, {"item": task.item})


def build_grid_prompts(build: PromptBuild, block: BlockT) -> None:
    chat, cells, shortest = build.chat, [], []
    for name, content in block.contents.items():
        lengths, tasks = block.lengths_of(name), chat.tasks_of(content.tasks)
        wanted = [_wanted(name, content, length, *numbered) for length, numbered in product(lengths, enumerate(tasks))]
        cells += [one.entry for one in wanted]
        if OWN_LENGTH in lengths:
            chat.add(wanted)
            shortest.append(tasks[0].chat.question)
            continue
        context = (
            build.library.joined(content.context) if content.context else filler_document(build.tokenizer, max(lengths))
        )
        for one in wanted:
            filled = chat.add_filled(one, context, one.entry.input_length or 0)
            if (one.entry.input_length, one.entry.prompt_index) == (min(lengths), 0):
                shortest.append(filled.question)
    if not chat.keeps_counts(shortest):
        raise InputError("A nonce changes the token count of a Block T prompt. Try another nonce_line.")
    index = chat.index()
    index.cells = cells
    build.add_index("t", index)

    if probe := block.cache_probe:
        text = build.library.joined(probe.document).text
        build.files[CACHE_PROBE_TEXT] = text.head(_PROBE_CHARACTERS_PER_TOKEN * max(probe.lengths)).encode()
