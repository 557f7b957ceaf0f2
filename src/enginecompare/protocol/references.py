"""The check that every name in a protocol names something."""

from collections.abc import Iterator

from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.part import Names, unknown_names
from enginecompare.protocol.toml_file import Problem


def reference_problems(protocol: Protocol) -> Iterator[Problem]:
    yield from _source_problems(protocol)
    names = Names(
        arms=protocol.arms,
        sources=protocol.sources,
        images=_images(protocol),
        documents=protocol.documents,
        chats=[name for name, documents in protocol.documents.items() if documents.chat],
        tasks=protocol.tasks,
        has_tokenizer=protocol.tokenizer is not None,
    )
    for name, part in protocol.named_parts():
        yield from part.problems(name, names)
    for index, comparison in enumerate(protocol.comparisons):
        yield from unknown_names(("comparisons", index, "candidate"), "arm", comparison.pair, protocol.arms)
    if protocol.generated and GENERATED in map(str.casefold, [*protocol.panels, *protocol.blocks]):
        yield ("generated",), f"This panel is named {GENERATED!r}, and so is another panel or block. Rename that one."
    if not protocol.parts:
        yield ("arms",), "There is nothing to measure: add [panels], [generated], [block_t] or [block_l]."


def _images(protocol: Protocol) -> list[str]:
    return [key for key, source in protocol.sources.items() if source.kind == "image"]


def _leads_to(protocol: Protocol, start: str, goal: str) -> bool:
    reached = [start]
    for key in reached:
        if key in protocol.sources:
            reached += [origin for origin in protocol.sources[key].origins.values() if origin not in reached]
    return goal in reached


def _source_problems(protocol: Protocol) -> Iterator[Problem]:
    sources = protocol.sources
    yield from unknown_names(("tokenizer",), "source", [protocol.tokenizer], sources)
    yield from unknown_names(("llama_cpp",), "source", [protocol.llama_cpp], sources)
    if protocol.llama_cpp in sources and sources[protocol.llama_cpp].origins:
        yield ("llama_cpp",), "A build of llama.cpp is not made from another source. Name a `conda` or `local` one."
    for name, source in sources.items():
        for field, origin in source.origins.items():
            yield from unknown_names(("sources", name, field), "source", [origin], sources)
            if _leads_to(protocol, origin, name):
                yield ("sources", name, field), "This source is derived from itself."
    for name, arm in protocol.arms.items():
        for field in ("model", "drafter", "checkout", "build"):
            yield from unknown_names(("arms", name, field), "source", [getattr(arm, field)], sources)
        yield from unknown_names(("arms", name, "image"), "image", [arm.image], _images(protocol))
    for name, pool in protocol.pools.items():
        yield from unknown_names(("pools", name, "source"), "source", [pool.source], sources)
    for name, documents in protocol.documents.items():
        yield from unknown_names(("documents", name, "source"), "source", [documents.source], sources)
        yield from unknown_names(("documents", name, "pool"), "pool", [documents.pool], protocol.pools)
    for index, (name, tasks) in enumerate(protocol.tasks.items()):
        yield from unknown_names(("tasks", name, "source"), "source", [tasks.source], sources)
        context = tasks.recall.context if tasks.recall else None
        yield from unknown_names(("tasks", name, "recall", "context"), "document", [context], protocol.documents)
        yield from unknown_names(
            ("tasks", name, "without"), "earlier selection", [tasks.without], list(protocol.tasks)[:index]
        )
