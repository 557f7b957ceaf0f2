"""`ec doctor`: whether this host can run a protocol, found out before anything is started."""

from collections.abc import Iterator

from enginecompare.base.errors import EcError
from enginecompare.base.files import format_bytes, free_bytes
from enginecompare.base.gpus import read_gpus
from enginecompare.base.text import counted, listing
from enginecompare.blocks.registry import declared_blocks, inabilities
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.http import served_model
from enginecompare.engines.launches import launches
from enginecompare.engines.ports import port_is_taken
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import is_fetched
from enginecompare.workflow.build_prompts import prompts_state
from enginecompare.workflow.fetch import FetchPlan
from enginecompare.workflow.preflight import source_needs, unconvertible, unpublishable
from enginecompare.workflow.status import protocol_flags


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
