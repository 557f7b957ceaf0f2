"""What would spoil a run, found before anything is downloaded or measured: by `ec doctor`, and by `ec run` itself."""

import re
from collections.abc import Iterable, Iterator, Sequence

from enginecompare.base.console import warn
from enginecompare.base.errors import EcError, InputError, MachineError
from enginecompare.base.files import format_bytes, free_bytes
from enginecompare.base.gpus import read_gpus
from enginecompare.base.text import counted, listing
from enginecompare.blocks.block import Unable
from enginecompare.blocks.registry import blocks_of, declared_blocks, inabilities, records_of
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.http import served_model
from enginecompare.engines.launch_record import twins_of
from enginecompare.engines.launches import launches
from enginecompare.engines.processes import EXTRA_REMEDY, extra_need, port_is_taken
from enginecompare.inspection.inspection import Check, Folder
from enginecompare.protocol.bundle import DEFAULT_PROTOCOL
from enginecompare.protocol.freeze import FREEZE_FILE
from enginecompare.protocol.sources import CondaSource, GgufSource, PinnedBuild, this_platform
from enginecompare.report.exports import page_files
from enginecompare.report.summary import Summary
from enginecompare.runs import layout
from enginecompare.runs.redaction import denied_words
from enginecompare.runs.redo import Redo
from enginecompare.runs.run import Run
from enginecompare.sources.builds import why_not_installed_here
from enginecompare.sources.convertible import why_not_convertible
from enginecompare.sources.fetching import is_fetched
from enginecompare.sources.gguf_conversion import CONVERTED_TYPES
from enginecompare.sources.places import is_local, model_path, quantiser
from enginecompare.verify.scan import check_content, private_in
from enginecompare.workflow.build_prompts import prompts_state
from enginecompare.workflow.fetch import FetchPlan
from enginecompare.workflow.status import protocol_flags


def unpublishable(run: Run) -> list[str]:
    """What the scan of `ec verify` would find in the run's copy of its protocol."""
    files, freeze = dict(run.bundle.files), run.bundle.folder / FREEZE_FILE
    files |= (
        {FREEZE_FILE: freeze.read_bytes()}
        if freeze.is_file()
        else {"the folder's name": run.bundle.folder.name.encode()}
    )
    return [
        f"{name}: {hit}"
        for name, data in files.items()
        for hit in private_in(name, data, run.settings.deny, is_typed=True)
    ]


def _refusal(problems: list[str], advice: str) -> InputError:
    head = "A run is made to be published, and this one would fail the scan of `ec verify`:"
    return InputError("\n  ".join([head, *problems[:20]]) + f"\n{advice}")


_PROTOCOL_ADVICE = "Reword it. Paths and URLs of this machine belong in ec.toml, under [paths] and [urls]."


def require_publishable_protocol(run: Run) -> None:
    if problems := unpublishable(run):
        raise _refusal(problems, _PROTOCOL_ADVICE)


def warn_of_unpublishable_protocol(run: Run) -> None:
    """A single step goes on: its user may never want to publish."""
    if problems := unpublishable(run):
        warn(str(_refusal(problems, _PROTOCOL_ADVICE)))


def require_publishable_run(run: Run) -> None:
    """Scan what the run holds so far, and the words with which ec itself will fill it."""
    check, folder = Check("content"), Folder.survey(run.folder)
    blocks = blocks_of(run.protocol)
    binaries = {name for name in folder.sizes if any(block.is_binary(name) for block in blocks)}
    check_content(check, folder, run.settings.deny, binaries, typed_folder=layout.PROTOCOL)
    if check.failures:
        raise _refusal(check.failures, "Remove or rename it, or start another run with --run.")
    if denied := denied_words(run.settings.deny):
        formats = (place.kind.model_json_schema() for block in blocks for place in (*block.records, *block.derived))
        fields = [
            " ".join(part.get("properties", ())) for one in formats for part in (one, *one.get("$defs", {}).values())
        ]
        pages = [data.decode() for data in page_files(Summary.of(records_of(run))).values()]
        if found := re.search(rf"\w*(?:{denied.pattern})\w*", " ".join([*fields, *pages]), re.IGNORECASE):
            raise _refusal([f"ec itself writes {found[0]!r}, which holds a word of `deny`"], "Make that word longer.")


def warn_of_idle_settings(run: Run) -> None:
    """Of settings that change nothing, so that an arm would be compared with itself."""
    arms = run.protocol.used_arms
    for place, arm in enumerate(arms):
        if twins := [twin for capture in (False, True) for twin in twins_of(run, arm, capture) if twin in arms[:place]]:
            warn(f"Arms {twins[0]} and {arm} are served by the same command. `ec serve {arm} --dry-run` shows it.")
        declared = run.protocol.arms[arm]
        off = [name for name, value in declared.settings.items() if value is False]
        if off and declared.engine in ("command", "container"):
            warn(f"Arm {arm}: {listing(off)} = false only leaves the flag out. Give the program's own flag for off.")


def require_something_to_measure(run: Run, unable: Unable) -> None:
    if len(empty := list(empty_parts(run, unable))) == len(run.protocol.parts):
        raise InputError("\n  ".join(["This protocol has nothing that can be measured.", *empty]))


def empty_parts(run: Run, unable: Unable) -> Iterator[str]:
    """Each panel or block that is left with nothing to measure, in words."""
    for name, part in run.protocol.parts.items():
        if unable.get(name) and not part.can_do_with([arm for arm in part.arms if arm not in unable[name]]):
            reasons = "; ".join(f"{arm}: {reason}" for arm, reason in unable[name].items())
            yield f"{run.protocol.title_of(name)} is left with nothing to measure ({reasons})"


def engine_needs(run: Run, redo: Redo, unable: Unable) -> Iterator[tuple[str, HostNeed]]:
    """The packages, programs and secrets of the arms that have work left."""
    protocol = run.protocol
    arms = {arm for name, part in protocol.parts.items() for arm in part.measured_arms if arm not in unable[name]}
    if run.has(layout.RUN) and redo is not Redo.ALL:
        coverages = records_of(run).coverages
        arms &= {one.arm for one in coverages if not one.is_whole or redo.covers(failed=one.failed > 0)}
    for arm in (arm for arm in protocol.used_arms if arm in arms):
        yield from ((f"Arm {arm}", need) for need in arm_engine(run, arm, starts=True).host_needs())
        try:
            arm_engine(run, arm).check_settings()
        except InputError as error:
            raise run.bundle.error(("arms", arm), str(error)) from None


def _require(run: Run, needs: Iterable[tuple[str, HostNeed]]) -> None:
    """Each lack is named once, and each remedy after all that it would mend."""
    by_remedy: dict[str, dict[str, str]] = {}
    for who, need in needs:
        if need.is_certain and not need.met:
            by_remedy.setdefault(need.remedy, {}).setdefault(need.what, f"{who} needs {need.what}.")
    if not by_remedy:
        return
    lines = [" ".join([*lacks.values(), remedy]) for remedy, lacks in by_remedy.items()]
    if EXTRA_REMEDY in by_remedy and run.bundle.is_builtin:
        lines.append(f"Or run a comparison that needs no extra: ec run --protocol {DEFAULT_PROTOCOL}")
    raise MachineError("\n".join(lines))


def require_locks(run: Run) -> None:
    """A plan for which this platform has no engines is none."""
    for key in run.protocol.used_sources:
        source = run.protocol.sources[key]
        if isinstance(source, PinnedBuild) and not is_local(run, key) and (reason := why_not_installed_here(source)):
            raise MachineError(reason)


def source_needs(run: Run, keys: Sequence[str]) -> Iterator[tuple[str, HostNeed]]:
    """What it takes to install or make them, as far as can be told without the network."""
    for key in (key for key in keys if not is_local(run, key)):
        source, who = run.protocol.sources[key], f"The source {key}"
        if isinstance(source, PinnedBuild):
            reason = why_not_installed_here(source)
            yield who, HostNeed(f"a lock of {key} for {this_platform()}", not reason, reason or "", is_certain=True)
            if isinstance(source, CondaSource) and source.build and source.build.needs_cuda:
                remedy = "It was locked on a machine with one. Run `ec init` here for a lock of the CPU build."
                yield who, HostNeed(f"an NVIDIA GPU for {key}", bool(read_gpus()), remedy)
        if isinstance(source, GgufSource) and not model_path(run, key).is_file():
            if source.converter:
                yield who, extra_need("torch", "transformers")
            if source.quantisation not in CONVERTED_TYPES and not (run.protocol.llama_cpp or quantiser(run)):
                yield who, extra_need("llama_cpp")


def unconvertible(run: Run, keys: Sequence[str], *, may_download: bool) -> Iterator[tuple[str, str]]:
    """Each GGUF that is still to be made and cannot be, with the reason."""
    for key in keys:
        source = run.protocol.sources[key]
        if not isinstance(source, GgufSource) or is_local(run, key) or model_path(run, key).is_file():
            continue
        if reason := why_not_convertible(run, source, may_download=may_download):
            yield key, reason


def require_sources_can_be_made(run: Run, keys: Sequence[str], also: Iterable[tuple[str, HostNeed]] = ()) -> None:
    """It may download a model's configuration and tokenizer, and the converter, but no weights.

    What is lacking among `also` is named in the same error.
    """
    _require(run, [*also, *source_needs(run, keys)])
    for key, reason in unconvertible(run, keys, may_download=True):
        raise run.bundle.error(("sources", key), reason)


def examine_host(run: Run) -> list[HostNeed]:
    inabilities(run)
    engines = [arm_engine(run, name) for name in run.protocol.used_arms]
    needs = [*_gpus(run), *(need for engine in engines for need in engine.host_needs())]
    needs += [*_servers(run, engines), *_downloads(run), *_sources_to_make(run)]
    if problems := unpublishable(run):
        needs.append(HostNeed("a protocol that can be published", False, "; ".join(problems[:5])))
    has_prompts = prompts_state(run) == "done" and all(is_fetched(run, key) for key in run.protocol.used_sources)
    for block in declared_blocks(run.protocol):
        needs += block.host_needs(run, has_prompts)
    return list(dict.fromkeys(needs))


def _gpus(run: Run) -> Iterator[HostNeed]:
    protocol = run.protocol
    if not protocol.gpus:
        return
    gpus = read_gpus(own_pids=None if launches(run) else ())
    large = [gpu for gpu in gpus if (gpu.total_mib or 0) * 2**20 >= protocol.gpu_memory_gb * 1e9]
    cards = ", ".join(f"{gpu.name} ({format_bytes((gpu.total_mib or 0) * 2**20)})" for gpu in gpus) or "none"
    wanted = f"{counted(protocol.gpus, 'GPU')} of {protocol.gpu_memory_gb:g} GB or more"
    yield HostNeed(wanted, len(large) >= protocol.gpus, f"NVML finds: {cards}. Check the driver with `nvidia-smi`.")
    for gpu in gpus:
        others = ", ".join(f"a {process.kind} client with {process.used_mib} MiB" for process in gpu.foreign)
        yield HostNeed(
            f"nothing else on GPU {gpu.index}", not others, f"It has {others}. The full `nvidia-smi` names them."
        )


def _servers(run: Run, engines: list[Engine]) -> Iterator[HostNeed]:
    for engine in engines:
        if engine.cannot_serve():
            continue
        server, port = engine.server(capture=False), run.settings.port
        if server.launches:
            yield from server.file_needs()
            ours = any(launch.state.port == port for launch in launches(run))
            can_move = "port" not in run.settings.model_fields_set
            yield HostNeed(
                f"port {port}", can_move or ours or not port_is_taken(port), "End what listens there, or set EC_PORT."
            )
            continue
        try:
            served_model(server.endpoint)
            problem = server.failure({}) or ""  # a model that is named is not asked for
        except EcError as error:
            problem = str(error)
        yield HostNeed(f"the server of arm {engine.setup.name}", not problem, problem)


def _sources_to_make(run: Run) -> Iterator[HostNeed]:
    keys = run.protocol.used_sources
    yield from (need for _, need in source_needs(run, keys))
    for key, reason in unconvertible(run, keys, may_download=False):
        yield HostNeed(f"a way to make {key}", False, reason)


def _downloads(run: Run) -> Iterator[HostNeed]:
    plan = FetchPlan.of(run)
    missing, fetching = plan.missing, run.command("fetch", *protocol_flags(run))
    yield HostNeed(
        counted(len(plan.sources), "source"), not missing, f"Missing: {listing(missing, 20)}. Next: {fetching}"
    )
    for folder, needed, remedy in plan.space_needed(run):
        if needed:
            free = free_bytes(folder)
            yield HostNeed(
                f"{format_bytes(needed)} for downloads in {folder}",
                needed < free,
                f"{format_bytes(free)} is free. {remedy}",
            )
    if unknown := [key for key in plan.unknown_sizes if key in missing]:
        remedy = "No size is stated, so none was checked. `ec fetch` asks the Hub for its sizes before it downloads."
        yield HostNeed(f"disk for {listing(unknown, 20)}", False, remedy)
