"""Reading a protocol, those it extends and the material it names."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from enginecompare.base.earlier import with_defaults_of_format_1
from enginecompare.base.errors import InputError
from enginecompare.base.files import is_plain_relative
from enginecompare.base.hashing import fingerprint, sha256_bytes
from enginecompare.base.jsonio import Json
from enginecompare.base.text import decode_text, read_bytes, unknown_name
from enginecompare.protocol.fields import Record
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.grid import OWN_LENGTH, BlockT, Rounds, Warmup
from enginecompare.protocol.model import ARMS_IN_TITLE, Protocol
from enginecompare.protocol.panels import BootstrapSettings, Panel
from enginecompare.protocol.part import Names, unknown_names
from enginecompare.protocol.stages import AnalysisSizes, BlockL
from enginecompare.protocol.tasks import tasks_of
from enginecompare.protocol.toml_file import Key, Problem, TomlFile, problems_error, validate


def reference_problems(protocol: Protocol) -> Iterator[Problem]:
    names = Names(
        arms=protocol.arms,
        sources=protocol.sources,
        images=[key for key, source in protocol.sources.items() if source.kind == "image"],
        documents=protocol.documents,
        chats=[name for name, documents in protocol.documents.items() if documents.chat],
        tasks=protocol.tasks,
        has_tokenizer=protocol.tokenizer is not None,
    )
    yield from _source_problems(protocol, names)
    for name, part in protocol.named_parts():
        yield from part.problems(name, names)
    for index, comparison in enumerate(protocol.comparisons):
        yield from unknown_names(("comparisons", index, "candidate"), "arm", comparison.pair, protocol.arms)
    if protocol.generated and GENERATED in map(str.casefold, [*protocol.panels, *protocol.blocks]):
        yield ("generated",), f"This panel is named {GENERATED!r}, and so is another panel or block. Rename that one."
    if not protocol.parts:
        yield ("arms",), "There is nothing to measure: add [panels], [generated], [block_t] or [block_l]."


def _leads_to(protocol: Protocol, start: str, goal: str) -> bool:
    reached = [start]
    for key in reached:
        if key in protocol.sources:
            reached += [origin for origin in protocol.sources[key].origins.values() if origin not in reached]
    return goal in reached


def _source_problems(protocol: Protocol, names: Names) -> Iterator[Problem]:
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
        yield from unknown_names(("arms", name, "image"), "image", [arm.image], names.images)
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


RecordT = TypeVar("RecordT", bound=Record)


def with_defaults(protocol: Protocol) -> Protocol:
    grid, stages, generated = protocol.block_t, protocol.block_l, protocol.generated
    if generated:  # each look starts the arms again
        arms = (protocol.arms.get(arm) for arm in generated.measured_arms)
        generated = _filled(generated, stop_early=all(arm and arm.engine == "url" for arm in arms))
    parts = {"block_t": grid and _grid(grid), "block_l": stages and _stages(stages, protocol), "generated": generated}
    title = protocol.title.replace(ARMS_IN_TITLE, protocol.arms_in_words)
    panels = {name: _panel(name, panel, protocol) for name, panel in protocol.panels.items()}
    return protocol.model_copy(
        update={"title": title, "panels": panels, **{key: part for key, part in parts.items() if part}}
    )


def _filled(record: RecordT, **defaults: object) -> RecordT:
    return record.model_copy(update={key: one for key, one in defaults.items() if key not in record.model_fields_set})


def _panel(name: str, panel: Panel, protocol: Protocol) -> Panel:
    if panel.kind != "teacher" or panel.source:
        return panel
    units = {one.unit for one in protocol.comparisons if one.metrics_of(name) and "unit" in one.model_fields_set}
    is_drawn = len(panel.lengths) == 1 and not panel.windows_from and "document" not in units
    # No decision rests on the bootstrap, and the study's 20,000 replicates would take longer than all the rest.
    quick = None if panel.resample else BootstrapSettings(iters=1000, seed=20260929, rng="numpy")
    panel = _filled(panel, sketch=panel.can_be_sketched, cut="random" if is_drawn else None, bootstrap=quick)
    return _filled(panel, windows=256, goal=0.1) if panel.cut == "random" and panel.windows is None else panel


def _grid(block: BlockT) -> BlockT:
    content = next(iter(block.contents))
    length = block.lengths_of(content)[0]
    warmup = Warmup(content=content) if length == OWN_LENGTH else Warmup(content=content, length=length)
    is_one_by_one = block.drift or "replicates" in block.model_fields_set
    return _filled(block, rounds=None if is_one_by_one else Rounds(), warmup=warmup)


def _stages(block: BlockL, protocol: Protocol) -> BlockL:
    tasks = (protocol.tasks.get(name) for name in tasks_of(block.contents))
    is_graded = all(one and one.has_answers for one in tasks)
    if is_graded:
        stages = {name: _filled(stage, gates=("log", "memory")) for name, stage in block.stages.items()}
        block = block.model_copy(update={"stages": stages})
    largest = AnalysisSizes()
    window = max(8, min(largest.window, next(iter(block.stages.values())).cap // 2))
    sizes = AnalysisSizes(window=window, ngram=min(largest.ngram, window // 8), rate_bucket=window // 2)
    return _filled(block, greedy=is_graded, analysis=sizes)


DEFAULT_PROTOCOL = "quickstart-r2"
"""It runs on the base install."""
PROTOCOL_FILE = "protocol.toml"
MAX_MATERIAL_BYTES = 16_000_000
_MAX_EXTENDS = 16
# A run's copy of a protocol keeps the extended one here, and so stands alone.
_EXTENDED = "extends"
_PROSE_FILE = "PROTOCOL.md"


def builtin_root() -> Path:
    """The folder that holds protocol/, stage0/ and repro/: inside the wheel, or else the checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "builtin" if (package / "builtin").is_dir() else package.parent.parent


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in (builtin_root() / "protocol").glob(f"*/{PROTOCOL_FILE}"))


@dataclass(frozen=True)
class Bundle:
    """A protocol with the bytes of every file that its freeze covers."""

    folder: Path
    protocol: Protocol
    files: Mapping[str, bytes]
    chain: tuple[TomlFile, ...]
    """The protocol's own file, then those it extends."""

    @property
    def hashes(self) -> dict[str, str]:
        return {name: sha256_bytes(data) for name, data in sorted(self.files.items())}

    @property
    def sha256(self) -> str:
        return fingerprint(self.hashes)

    @property
    def is_builtin(self) -> bool:
        return self.folder.parent == builtin_root() / "protocol"

    def text(self, name: str) -> str:
        return decode_text(self.files[name], name)

    def under(self, folder: str) -> dict[str, bytes]:
        """The material below a folder, by its path within it."""
        prefix = folder + "/"
        return {name.removeprefix(prefix): data for name, data in sorted(self.files.items()) if name.startswith(prefix)}

    def folder_declaring(self, source: str) -> Path:
        """The folder that a source's relative path starts from."""
        declares = (file for file in self.chain if "path" in file.values.get("sources", {}).get(source, {}))
        return next(declares, self.chain[0]).path.parent

    def error(self, key: Key, message: str) -> InputError:
        return problems_error(self.chain, [(key, message)])


CORRECTED = {name: f"{name}-r2" for name in ("glm53-k325", "glm53-k325-f1", "glm53-k4")}
"""Built-in protocols that differ from the study which they repeat, each with the one that does not."""


def find_protocol(name_or_path: str | Path, relative_to: Path = Path()) -> Path:
    path = relative_to / Path(name_or_path).expanduser()
    if path.name == PROTOCOL_FILE and path.is_file():
        return path.parent.resolve()
    if (path / PROTOCOL_FILE).is_file():
        return path.resolve()
    name = str(name_or_path)
    if name.lower() in builtin_names():
        return builtin_root() / "protocol" / name.lower()
    if path.exists() or "/" in name:
        raise InputError(f"A protocol is a folder with a file named {PROTOCOL_FILE}; {path} is not one.")
    current = [one for one in builtin_names() if one not in CORRECTED]
    raise InputError(unknown_name("protocol", name, current) + " Or give a folder.")


def load_bundle(folder: Path, *, alone: bool = False) -> Bundle:
    """Read the protocol in `folder`. With `alone`, nothing outside that folder is read."""
    chain = _read_chain(folder, alone)
    values: Json = {}
    for file in reversed(chain):
        formats = values.get("format"), file.values.get("format")
        if formats == (2, 1):
            raise problems_error([file], [(("format",), "It extends a protocol of format 2, and so needs format = 2.")])
        if formats == (1, 2):  # what it inherits keeps its meaning
            with_defaults_of_format_1(values)
        _drop_unwanted(values, file)
        values = _merged(values, file.values)
    if values.get("format") == 1:
        with_defaults_of_format_1(values)
    problems = [*_inherit(values, "arms", "arm"), *_inherit(values, "panels", "panel")]
    if problems:
        raise problems_error(chain, problems)
    protocol = with_defaults(validate(Protocol, values, chain))
    if problems := list(reference_problems(protocol)):
        raise problems_error(chain, problems)

    files = {}
    for depth, file in enumerate(chain):
        prefix = f"{_EXTENDED}/" * depth
        files[prefix + PROTOCOL_FILE] = file.data
        if (prose := file.path.with_name(_PROSE_FILE)).is_file():
            files[prefix + _PROSE_FILE] = read_bytes(prose, MAX_MATERIAL_BYTES)
    roots = [folder] if alone else [*(file.path.parent for file in chain), builtin_root()]
    for key, name in _named_material(protocol):
        root = next((root for root in roots if is_plain_relative(name) and (root / name).exists()), None)
        if root is None:
            raise problems_error(
                chain, [(key, f"There is no {name} below the protocol's folder or among the built-in material.")]
            )
        files |= _read_material(root, name)
    return Bundle(folder, protocol, files, tuple(chain))


@cache
def _built_in_pins() -> list[dict[str, str]]:
    protocols = (load_bundle(builtin_root() / "protocol" / name).protocol for name in builtin_names())
    return [source.pins() for protocol in protocols for source in protocol.sources.values()]


def has_public_text(protocol: Protocol, panel: str) -> bool:
    """A pin alone does not show that: a repository or a URL may well be private."""

    def is_public(key: str) -> bool:
        source = protocol.sources[key]
        if source.public or "of" in source.origins:
            return source.public or is_public(source.origins["of"])
        return bool(source.pins()) and source.pins() in _built_in_pins()

    return all(map(is_public, protocol.text_sources(panel)))


def protocol_folders(folder: Path) -> list[Path]:
    """The folders of the protocols that this one extends, and last its own; only that if they cannot be read."""
    try:
        return [file.path.parent for file in reversed(_read_chain(folder, alone=False))]
    except InputError:
        return [folder]


def _read_chain(folder: Path, alone: bool) -> list[TomlFile]:
    chain = [TomlFile.read(folder / PROTOCOL_FILE)]
    while isinstance(extended := chain[-1].values.get("extends"), str):
        here = chain[-1].path.parent
        if len(chain) > _MAX_EXTENDS:
            raise InputError(f"{chain[0].path} extends itself, or more than {_MAX_EXTENDS} other protocols.")
        try:
            kept = alone or (here / _EXTENDED / PROTOCOL_FILE).is_file()
            parent = here / _EXTENDED if kept else find_protocol(extended, here)
        except InputError as error:
            raise problems_error(chain[-1:], [(("extends",), str(error))]) from None
        chain.append(TomlFile.read(parent / PROTOCOL_FILE))
    return chain


def _drop_unwanted(values: Json, file: TomlFile) -> None:
    unwanted = file.values.get("without", [])
    for dotted in unwanted if isinstance(unwanted, list) else []:
        table, name = values, str(dotted)
        while name not in table and isinstance(table.get(name.partition(".")[0]), dict):
            head, _, name = name.partition(".")
            table = table[head]
        if name not in table:
            raise problems_error([file], [(("without",), unknown_name("key", name, table))])
        del table[name]


def _merged(base: Json, changes: Json) -> Json:
    result = copy.deepcopy(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = _merged(result[key], value) if both_tables else copy.deepcopy(value)
    return result


def _inherit(values: Json, section: str, what: str) -> Iterator[Problem]:
    """Fill in each entry that is `like` an earlier one."""
    entries = values.get(section)
    earlier: Json = {}
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        if not isinstance(entry, dict):
            continue
        for key in ("like", "relaunch_of"):
            if isinstance(model := entry.get(key), str) and model not in earlier:
                yield (section, name, key), unknown_name(f"earlier {what}", model, earlier)
            elif isinstance(model, str):
                inherited = {k: v for k, v in earlier[model].items() if k not in ("about", "relaunch_of")}
                entry = values[section][name] = _merged(inherited, entry)
        earlier[name] = entry


def _named_material(protocol: Protocol) -> Iterator[tuple[Key, str]]:
    for name, arm in protocol.arms.items():
        if arm.config:
            yield ("arms", name, "config"), arm.config
    for name, documents in protocol.documents.items():
        if documents.file:
            yield ("documents", name, "file"), documents.file
    if protocol.frames_tasks:
        yield ("prompts", "frame"), protocol.prompts.frame
    for name in protocol.used_tasks:
        tasks = protocol.tasks[name]
        if tasks.source is None and tasks.recall is None:
            # A pattern freezes the whole folder that it searches.
            yield ("tasks", name, "file"), re.sub(r"/[^/]*[*?].*", "", tasks.file)
        if tasks.wrapper:
            yield ("tasks", name, "wrapper"), tasks.wrapper


def _read_material(root: Path, name: str) -> dict[str, bytes]:
    paths = sorted((root / name).rglob("*")) if (root / name).is_dir() else [root / name]
    names = {path.relative_to(root).as_posix(): path for path in paths if path.is_file()}
    return {
        name: read_bytes(path, MAX_MATERIAL_BYTES)
        for name, path in names.items()
        if not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
    }
