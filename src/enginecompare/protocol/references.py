"""The check that every name in a protocol names something."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from enginecompare.base.text import unknown_name
from enginecompare.protocol.blocks import BlockL, BlockT, Cells
from enginecompare.protocol.model import LONG_METRICS, PANEL_METRICS, SPEED_METRICS, Protocol
from enginecompare.protocol.sources import DerivedSource
from enginecompare.protocol.toml_file import Key, Problem


def reference_problems(protocol: Protocol) -> Iterator[Problem]:
    yield from _source_problems(protocol)
    yield from _panel_problems(protocol)
    for name, block in (("block_t", protocol.block_t), ("block_l", protocol.block_l)):
        if block:
            yield from _known((name, "arms"), "arm", block.arms, protocol.arms)
            for key, content in block.contents.items():
                yield from _known((name, "contents", key, "tasks"), "task selection", content.tasks, protocol.tasks)
                yield from _known((name, "contents", key, "context"), "document", [content.context], protocol.documents)
    if protocol.block_t:
        yield from _grid_problems(protocol, protocol.block_t)
    if protocol.block_l:
        yield from _stage_problems(protocol, protocol.block_l)
    yield from _comparison_problems(protocol)
    if not (protocol.panels or protocol.block_t or protocol.block_l):
        yield ("arms",), "There is nothing to measure: add [panels], [block_t] or [block_l]."


def _known(key: Key, what: str, used: Iterable[object], valid: Collection[object]) -> Iterator[Problem]:
    for name, times in Counter(iter(used)).items():
        if name is not None and name not in valid:
            yield key, unknown_name(what, str(name), map(str, valid))
        elif times > 1:
            yield key, f"The {what} {name!r} is listed twice."


def _source_problems(protocol: Protocol) -> Iterator[Problem]:
    sources = protocol.sources
    yield from _known(("tokenizer",), "source", [protocol.tokenizer], sources)
    for name, source in sources.items():
        chain = [name]
        while isinstance(source, DerivedSource):
            if source.of in chain or source.of not in sources:
                circle = "This source is derived from itself."
                yield (
                    ("sources", name, "of"),
                    circle if source.of in chain else unknown_name("source", source.of, sources),
                )
                break
            chain.append(source.of)
            source = sources[source.of]
    images = [key for key, source in sources.items() if source.kind == "image"]
    for name, arm in protocol.arms.items():
        for field in ("model", "drafter", "checkout"):
            yield from _known(("arms", name, field), "source", [getattr(arm, field)], sources)
        yield from _known(("arms", name, "image"), "image", [arm.image], images)
    for name, pool in protocol.pools.items():
        yield from _known(("pools", name, "source"), "source", [pool.source], sources)
    for name, documents in protocol.documents.items():
        yield from _known(("documents", name, "source"), "source", [documents.source], sources)
        yield from _known(("documents", name, "pool"), "pool", [documents.pool], protocol.pools)
    for index, (name, tasks) in enumerate(protocol.tasks.items()):
        yield from _known(("tasks", name, "source"), "source", [tasks.source], sources)
        yield from _known(
            ("tasks", name, "without"), "earlier selection", [tasks.without], list(protocol.tasks)[:index]
        )


def _panel_problems(protocol: Protocol) -> Iterator[Problem]:
    for name, panel in protocol.panels.items():
        key = ("panels", name)
        yield from _known((*key, "arms"), "arm", panel.arms, protocol.arms)
        yield from _known((*key, "teacher"), "arm", [panel.teacher], protocol.arms)
        yield from _known((*key, "passes"), "arm of this panel", panel.passes, panel.arms)
        yield from _known((*key, "source"), "source", [panel.source], protocol.sources)
        yield from _known((*key, "documents"), "document", panel.documents, protocol.documents)
        yield from _known((*key, "repeat_documents"), "document of this panel", panel.repeat_documents, panel.documents)
        if name.casefold() in ("t", "l", "rows", "tails", "captures"):
            yield key, f"The name {name!r} is taken by a block or a folder of the run."
        if panel.source is None and protocol.tokenizer is None:
            yield key, "Windows are cut with the model's tokenizer: set `tokenizer`."
        labels = Counter(label.casefold() for arm in panel.arms for label in panel.labels(arm))
        for label in [label for label, times in labels.items() if times > 1 or label == "teacher"]:
            yield (
                (*key, "arms"),
                f"The label {label!r} is taken, by the teacher or by another arm or pass. Rename the arm.",
            )


def _grid_problems(protocol: Protocol, block: BlockT) -> Iterator[Problem]:
    yield from _known(("block_t", "lengths"), "length", block.lengths, block.lengths)
    yield from _known(("block_t", "levels"), "level", block.levels, block.levels)
    for name, content in block.contents.items():
        yield from _known(("block_t", "contents", name, "lengths"), "length", content.lengths, block.lengths)
    parts: dict[Key, Cells] = {("block_t", "skips", index): skip for index, skip in enumerate(block.skips)}
    if block.drift:
        parts["block_t", "drift"] = block.drift
    for key, cells in parts.items():
        for field in ("arms", "lengths", "contents", "levels"):
            yield from _known((*key, field), field[:-1], getattr(cells, field), getattr(block, field))
    for name, cell in (("warmup", block.warmup), ("cached", block.cached)):
        if cell:
            yield from _known(("block_t", name, "content"), "content", [cell.content], block.contents)
        if cell and cell.content in block.contents:
            yield from _known(("block_t", name, "length"), "length", [cell.length], block.lengths_of(cell.content))
    if probe := block.cache_probe:
        yield from _known(("block_t", "cache_probe", "arms"), "arm", probe.arms, block.arms)
        yield from _known(("block_t", "cache_probe", "document"), "document", [probe.document], protocol.documents)
        if protocol.tokenizer is None:
            yield ("block_t", "cache_probe"), "The probe is cut with the model's tokenizer: set `tokenizer`."


def _stage_problems(protocol: Protocol, block: BlockL) -> Iterator[Problem]:
    images = [key for key, source in protocol.sources.items() if source.kind == "image"]
    yield from _known(("block_l", "sandbox_image"), "image", [block.sandbox_image], images)
    for name, stage in block.stages.items():
        yield from _known(("block_l", "stages", name, "arms"), "arm", stage.arms, block.arms)
    for name, content in block.contents.items():
        if content.context or content.lengths:
            yield ("block_l", "contents", name), "Block L prompts have neither a context nor lengths."


def _comparison_problems(protocol: Protocol) -> Iterator[Problem]:
    arms_of: dict[str, Collection[str]] = {}
    for name, panel in protocol.panels.items():
        metrics = ("nll",) if panel.kind == "pair" else PANEL_METRICS
        arms_of |= {f"{name}.{metric}": panel.captured_arms for metric in metrics}
    if protocol.block_t:
        arms_of |= {f"t.{metric}": protocol.block_t.arms for metric in SPEED_METRICS}
    if protocol.block_l:
        arms_of |= {f"l.{metric}": protocol.block_l.arms for metric in LONG_METRICS}
    for index, comparison in enumerate(protocol.comparisons):
        key = ("comparisons", index)
        sides = [comparison.baseline, comparison.candidate]
        yield from _known((*key, "measures"), "measure", comparison.measures, arms_of)
        yield from _known((*key, "candidate"), "arm", sides, protocol.arms)
        for measure in comparison.measures:
            for side in sides:
                if side in protocol.arms and measure in arms_of and side not in arms_of[measure]:
                    yield (*key, "measures"), f"Arm {side} is not among the arms that {measure} is measured on."
