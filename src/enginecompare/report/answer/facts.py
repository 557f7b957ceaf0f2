"""What the answer was measured on: the model, the text and the amount."""

from enginecompare.base.text import listing
from enginecompare.blocks.records import Records
from enginecompare.display.page import sentences

_BUILT_IN_TASKS = "stage0/"


def measured_facts(records: Records) -> dict[str, str]:
    amounts = (
        f"{one.topic.capitalize()}: {amount}" for one in records.results if one.parts and (amount := one.amount())
    )
    facts = {"Model": _model(records), "Text": _text(records), "Amount": sentences(*amounts)}
    return {term: text for term, text in facts.items() if text}


def _model(records: Records) -> str:
    """What the arms' weights were made from, or else what their servers call the model."""
    protocol = records.protocol
    origins = (records.origin_of(protocol.arms[name].model or "") for name in protocol.used_arms)
    if described := dict.fromkeys(origin.description for origin in origins if origin):
        return listing(described, 2)
    return listing(dict.fromkeys(filter(None, map(records.served_models, records.labels))), 3)


def _text(records: Records) -> str:
    protocol = records.protocol
    keys = [key for key in protocol.prompt_sources if key not in (protocol.tokenizer, protocol.llama_cpp)]
    texts = [records.sources[key].description for key in keys if key in records.sources]
    for tasks in (protocol.tasks[name] for name in protocol.used_tasks):
        if tasks.recall:
            texts.append("made-up facts to recall")
        elif not tasks.source:
            texts.append("the model-written prompts of ec" if tasks.file.startswith(_BUILT_IN_TASKS) else tasks.file)
    return "; ".join(dict.fromkeys(texts))
