"""The panel's prompts. They have no nonce: every arm, and the teacher, must read the very same tokens."""

import random

from enginecompare.base.errors import InputError
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.chat_prompts import Wanted
from enginecompare.prompts.contexts import filler_document
from enginecompare.prompts.index import IndexedPrompt
from enginecompare.prompts.tasks import Task
from enginecompare.protocol.generated import GENERATED, Generated


def _wanted(content: str, number: int, task: Task) -> Wanted:
    entry = IndexedPrompt(id=f"G-{content}-p{number}", content=content, prompt_index=number, nonce_place="none")
    return Wanted(f"G/{content}/p{number}.json", entry, task.chat, {"item": task.item})


def build_panel_prompts(build: PromptBuild, panel: Generated) -> None:
    if not build.tokenizer.has_template:
        raise InputError(
            f"The tokenizer {build.tokenizer.name} has no chat template, so the teacher cannot read a prompt as the"
            " servers do. Name a tokenizer that has one, or leave out [generated]."
        )
    chat, tasks = build.chat, build.chat.tasks_of(panel.tasks)
    random.Random(panel.seed).shuffle(tasks)
    tasks = tasks[: panel.prompts]
    entries = chat.add([_wanted("short", number, task) for number, task in enumerate(tasks)])
    if "long" in panel.conditions:
        length = panel.long_tokens
        context = build.library.joined(panel.context) if panel.context else filler_document(build.tokenizer, length)
        for number, task in enumerate(tasks):
            chat.add_filled(wanted := _wanted("long", number, task), context, length)
            entries.append(wanted.entry)
    index = chat.index()
    index.prompts = entries
    build.add_index(GENERATED, index)
