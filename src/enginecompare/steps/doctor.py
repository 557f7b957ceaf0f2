"""`ec doctor`: whether this host can run a protocol, found out before anything is started."""

from collections.abc import Iterator

from enginecompare.base.errors import EcError
from enginecompare.base.files import format_bytes, free_bytes
from enginecompare.base.gpus import read_gpus
from enginecompare.base.text import counted, listing
from enginecompare.checkers.judge import find_sandbox
from enginecompare.engines.adapter import Engine, HostNeed
from enginecompare.engines.http import port_is_taken, served_model
from enginecompare.runs.run import Run
from enginecompare.serving.reply_judging import sandbox_image
from enginecompare.sources.fetching import is_fetched
from enginecompare.steps.arms import arm_engine, inabilities
from enginecompare.steps.build_prompts import prompts_state
from enginecompare.steps.capture_plan import describe_passes, plan_pass
from enginecompare.steps.fetch import download_space, plan_fetch
from enginecompare.steps.panel_state import PanelState
from enginecompare.steps.redo import Redo
from enginecompare.steps.run_all import capture_order
from enginecompare.steps.serve import launches


def examine_host(run: Run) -> list[HostNeed]:
    inabilities(run)
    engines = [arm_engine(run, name) for name in run.protocol.used_arms]
    own = [need for engine in engines for need in engine.host_needs()]
    return list(
        dict.fromkeys([*_gpus(run), *own, *_servers(run, engines), *_downloads(run), *_rows(run), *_sandbox(run)])
    )


def _gpus(run: Run) -> Iterator[HostNeed]:
    protocol = run.protocol
    if not protocol.gpus:
        return
    gpus = read_gpus(own_pids=None if launches(run) else ())
    large = [gpu for gpu in gpus if (gpu["total_mib"] or 0) * 2**20 >= protocol.gpu_memory_gb * 1e9]
    found = ", ".join(f"{gpu['name']} ({format_bytes((gpu['total_mib'] or 0) * 2**20)})" for gpu in gpus) or "none"
    wanted = f"{counted(protocol.gpus, 'GPU')} of {protocol.gpu_memory_gb:g} GB or more"
    yield HostNeed(wanted, len(large) >= protocol.gpus, f"NVML finds: {found}. Check the driver with `nvidia-smi`.")
    for gpu in gpus:
        others = ", ".join(f"a {process['kind']} client with {process['used_mib']} MiB" for process in gpu["foreign"])
        yield HostNeed(
            f"nothing else on GPU {gpu['index']}", not others, f"It has {others}. The full `nvidia-smi` names them."
        )


def _servers(run: Run, engines: list[Engine]) -> Iterator[HostNeed]:
    for engine in engines:
        if engine.cannot_serve():
            continue
        server, port = engine.server(capture=False), run.settings.port
        if server.launches:
            ours = any(launch.state["port"] == port for launch in launches(run))
            yield HostNeed(f"port {port}", ours or not port_is_taken(port), "End what listens there, or set EC_PORT.")
            continue
        try:
            served_model(server.endpoint)
            problem = ""
        except EcError as error:
            problem = str(error)
        yield HostNeed(f"the server of arm {engine.setup.name}", not problem, problem)


def _downloads(run: Run) -> Iterator[HostNeed]:
    plan = plan_fetch(run)
    missing = [source["key"] for source in plan["sources"] if not source["present"]]
    yield HostNeed(
        counted(len(plan["sources"]), "source"), not missing, f"Missing: {listing(missing, 20)}. Run `ec fetch`."
    )
    for folder, needed, remedy in download_space(run, plan):
        if needed:
            free = free_bytes(folder)
            yield HostNeed(
                f"{format_bytes(needed)} for downloads in {folder}",
                needed < free,
                f"{format_bytes(free)} is free. {remedy}",
            )


def _rows(run: Run) -> Iterator[HostNeed]:
    if not run.protocol.panels:
        return
    if prompts_state(run) != "done" or not all(is_fetched(run, key) for key in run.protocol.used_sources):
        free = format_bytes(free_bytes(run.data))
        yield HostNeed(f"disk for rows: {free} is free; the need is known after `ec build-prompts`", True, "")
        return
    groups = capture_order(run, [PanelState(run, name) for name in run.protocol.panels])
    passes = [plan_pass(state, label, Redo.STALE) for group in groups for state, label in group]
    kept, discarding = (describe_passes(run, passes, discard) for discard in (False, True))
    what = (
        f"{format_bytes(kept['peak_bytes'])} for rows, or {format_bytes(discarding['peak_bytes'])} with --discard-rows"
    )
    remedy = f"{format_bytes(kept['free_bytes'])} is free. Free more, or point EC_DATA_DIR at another disk."
    yield HostNeed(what, discarding["peak_bytes"] < kept["free_bytes"], remedy)


def _sandbox(run: Run) -> Iterator[HostNeed]:
    block = run.protocol.block_l
    tasks = [
        run.protocol.tasks[name] for content in (block.contents.values() if block else ()) for name in content.tasks
    ]
    if any(spec.check == "code" for spec in tasks):
        found = find_sandbox(sandbox_image(run.protocol))
        yield HostNeed("a sandbox for reply code", not isinstance(found, str), found if isinstance(found, str) else "")
