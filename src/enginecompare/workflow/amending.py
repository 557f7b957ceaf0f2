"""`ec add-arm` and `ec enlarge`: more arms or more text for a study that has been run, as an amendment."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tomlkit

from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.text import MAX_COUNT, listing, read_text
from enginecompare.blocks.registry import inabilities, load_protocol, records_of
from enginecompare.drafts.arm_forms import LLAMA_SERVER, ArmSpec, parse_arms, with_weights_it_takes
from enginecompare.drafts.arm_tables import MODEL, ArmTables
from enginecompare.drafts.builds import Builds, Pinned
from enginecompare.drafts.draft import Draft
from enginecompare.engines.arms import engine_class
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.generated import GENERATED
from enginecompare.protocol.model import ARMS_IN_TITLE, Protocol
from enginecompare.protocol.sources import LocalSource
from enginecompare.protocol.toml_file import MAX_TOML_BYTES
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.runs.settings import SETTINGS_FILE, load_settings
from enginecompare.sources.gguf_header import is_gguf
from enginecompare.sources.places import source_path
from enginecompare.workflow.freeze import freeze_protocol
from enginecompare.workflow.opening import RunChoice, existing_run

_Toml = MutableMapping[str, Any]


def add_arms(choice: RunChoice, forms: list[str]) -> list[str]:
    """Returns their names. If they give no valid protocol, nothing is changed."""
    run = existing_run(choice)
    folder = _own_folder(run)
    tables = _tables(run)
    arms = [_placed(run, tables, arm) for arm in parse_arms(forms, list(run.protocol.arms))]
    tables.write(arms)
    tables.write_locks()

    paths = folder / PROTOCOL_FILE, folder / SETTINGS_FILE
    earlier = {path: path.read_bytes() for path in paths if path.is_file()}
    protocol, settings = (tomlkit.parse(read_text(path, MAX_TOML_BYTES) if path in earlier else "") for path in paths)
    _merge(settings, tables.draft.places)
    _enter(protocol, run.protocol, arms)
    try:
        write_atomic(paths[0], (tomlkit.dumps(protocol) + tables.draft.text).encode())
        if settings:
            write_atomic(paths[1], tomlkit.dumps(settings).encode())
        inabilities(Run(run.folder, load_protocol(folder), load_settings(choice.settings, folder), run.record))
        freeze_protocol(folder, f"Added {listing(arm.name for arm in arms)}.", anew=False)
    except BaseException:
        for path in paths:
            write_atomic(path, earlier[path]) if path in earlier else path.unlink(missing_ok=True)
        raise
    tables.draft.write_secrets()
    return [arm.name for arm in arms]


def enlarge(choice: RunChoice, windows: int | Literal["all"] | None) -> int:
    """Returns the size to go on to. The protocol is amended only if that lies beyond its planned looks."""
    run = existing_run(choice)
    samples = {part: one for results in records_of(run).results for part, one in results.samples().items()}
    if not samples:
        raise InputError(f"{run.folder} has scored no windows of a text of its own. Next: {run.command('run')}")
    name, (size, planned, is_whole) = next(iter(samples.items()))
    wanted = MAX_COUNT if windows == "all" else windows or 2 * size
    if wanted <= size or (is_whole and size == planned):
        raise InputError(
            f"The study has {size} windows already" + ", which are all of its text" * (wanted > size) + "."
        )
    if wanted > planned and not is_whole:
        path = _own_folder(run) / PROTOCOL_FILE
        document = tomlkit.parse(read_text(path, MAX_TOML_BYTES))
        panel = _table(document, "panels", name)
        panel["windows"] = "all" if windows == "all" else wanted
        if goal := run.protocol.panels[name].goal:  # it is a default only while `windows` is left out
            panel["goal"] = goal
        write_atomic(path, tomlkit.dumps(document).encode())
        freeze_protocol(path.parent, f"Enlarged from {size} to {panel['windows']} windows.", anew=False)
    return wanted


def _own_folder(run: Run) -> Path:
    folder = run.bundle.folder
    if run.bundle.is_builtin:
        raise InputError(f"{folder.name} is built in, and cannot be amended. Write a protocol that extends it.")
    if folder.resolve() == (run.folder / layout.PROTOCOL).resolve():
        raise InputError(f"The protocol of {run.folder} is not where it was. Name its folder with --protocol.")
    return folder


def _tables(run: Run) -> ArmTables:
    sources = run.protocol.sources
    pinned = {key: one for key, one in sources.items() if isinstance(one, Pinned)}
    tables = ArmTables(Draft(run.bundle.folder), Builds(run.settings, pinned), None, sources)
    for key, source in sources.items():
        if isinstance(source, LocalSource) and is_gguf(path := source_path(run, key)):
            tables.files[path.resolve()] = key
    return tables


def _placed(run: Run, tables: ArmTables, arm: ArmSpec) -> ArmSpec:
    """A GGUF that names no adapter gets the engine and the build of the study's other GGUFs."""
    protocol = run.protocol
    like = next((one for one in protocol.arms.values() if engine_class(one.engine).model_format == "gguf"), None)
    model_file = next((path for path, key in tables.files.items() if key == MODEL), None)
    arm = with_weights_it_takes(arm, like.engine if like else LLAMA_SERVER, model_file)
    build = like.build if like and like.engine == arm.engine else None
    if build and arm.version is None and arm.folder is None:
        if pinned := tables.builds.by_key.get(build):
            arm = replace(arm, version=pinned.version)
        else:
            arm = replace(arm, folder=source_path(run, build))
            tables.folders[source_path(run, build).resolve()] = build
    return tables.builds.fitted(arm, needs_rows=False)


def _merge(document: _Toml, tables: dict[str, dict[str, Any]]) -> None:
    for name, entries in tables.items():
        for key, value in entries.items():
            _table(document, name)[key] = value


def _table(document: _Toml, *path: str) -> _Toml:
    for key in path:
        if key not in document:
            document[key] = tomlkit.table()
        document = document[key]
    return document


def _parts_of(protocol: Protocol, arm: ArmSpec) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The panels and blocks that it can do, each with its place in the file."""
    for name, panel in protocol.panels.items():
        if arm.gives_rows or panel.engine_top_k:
            yield name, ("panels", name)
    for name in (name for name in protocol.parts if name not in protocol.panels and arm.is_served):
        if name in protocol.blocks:
            yield name, ("blocks", name)
        else:
            yield name, ("generated" if name == GENERATED else f"block_{name}",)


def _enter(document: _Toml, protocol: Protocol, arms: Sequence[ArmSpec]) -> None:
    """Each is asked what the study has asked of its last candidate."""
    # A title that lists the arms would soon list the wrong ones.
    if (title := str(document.get("title", ""))).endswith(protocol.arms_in_words):
        document["title"] = title.removesuffix(protocol.arms_in_words) + ARMS_IN_TITLE
    members = {name: list(part.arms) for name, part in protocol.parts.items()}
    if "comparisons" not in document and protocol.comparisons:  # they are those of the protocol that it extends
        document["comparisons"] = [comparison.declared() for comparison in protocol.comparisons]
    models = [one for one in protocol.comparisons if one.candidate == protocol.comparisons[-1].candidate]
    for arm in arms:
        if not (parts := dict(_parts_of(protocol, arm))):
            raise InputError(f"Arm {arm.name} can do none of this study's panels and blocks.")
        for name, place in parts.items():
            members[name].append(arm.name)
            _table(document, *place)["arms"] = members[name]
        for model in models:
            if measures := [name for name in model.measures if name.rpartition(".")[0] in parts]:
                document["comparisons"].append(model.declared() | {"candidate": arm.name, "measures": measures})
