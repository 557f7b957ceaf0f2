"""Writing down what a ready server is: what it was started with, and what it turns out to be."""

from dataclasses import replace

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, timestamp
from enginecompare.base.text import listing
from enginecompare.base.urls import shown_url
from enginecompare.engines.adapter import LOOPBACK, Engine, Server
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.identity import Identity
from enginecompare.engines.launch_record import LAUNCH, LaunchPlan, LaunchRecord, ServerState, Unexpected
from enginecompare.engines.self_description import self_description
from enginecompare.engines.twins import twins_of
from enginecompare.runs.door import Door, short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import source_record
from enginecompare.sources.known_hashes import known_sha256


def plan_serve(run: Run, arm: str, capture: bool) -> LaunchPlan:
    engine = arm_engine(run, arm)
    if capture and not engine.captures_through_server:
        raise InputError(f"Arm {arm} is captured without a server. Next: {run.command('capture', arm)}")
    capture = capture and engine.has_capture_mode
    return LaunchPlan(
        arm=arm,
        engine=engine.setup.arm.engine,
        mode="capture" if capture else "serve",
        pins={role: source.pins() for role, source in engine.setup.sources.items()},
        plan=engine.server(capture).plan(),
        expect=engine.setup.arm.expect,
    )


def planned_with(engine: Engine, capture: bool, *, port: int = 1, **changes: int) -> Json:
    """What the engine would start on another port, and with other sizes."""
    machine = engine.setup.machine.model_copy(update={"port": port})
    return type(engine)(replace(engine.setup, machine=machine, **changes)).server(capture).plan()  # type: ignore[arg-type]


def identity_at_start(run: Run, arm: str, capture: bool) -> Identity:
    """What is known before the server runs. Its files are hashed now, since they may be replaced while it loads."""
    engine = arm_engine(run, arm)
    setup, plan = engine.setup, planned_with(engine, capture)
    sizes = {"streams": setup.streams, "context_tokens": setup.context_tokens}
    used = {name: size for name, size in sizes.items() if planned_with(engine, capture, **{name: 2 * size}) != plan}
    # In the plan, such a path is only its name.
    named = run.protocol.arms[arm].declared("command", "settings", *(["capture_settings"] if capture else []))
    paths = {name: str(path) for name, path in run.settings.paths.items() if f"{{path:{name}}}" in str(named)}
    files = [known_sha256(path, run.settings.cache_dir) for path in engine.server(capture).program_files()]
    settings = short_hash(run.door.apply(plan), paths)
    return Identity().adding(program=short_hash(files) if files else None, settings=settings, **used)


def numeric_url(url: str) -> str:
    return url.replace("://localhost:", f"://{LOOPBACK}:")


def address_of(url: str, door: Door) -> str:
    url = numeric_url(url)
    shown = door.foreign(shown_url(url))
    return shown if shown == url else f"{shown}#{short_hash(url)}"


def record_launch(run: Run, server: Server, state: ServerState, at_start: Identity, ready_s: float) -> None:
    arm, observed = run.protocol.arms[state.arm], server.observe(state.handle)
    state.pid = observed.pop("pid", state.handle.get("process", {}).get("pid"))
    state.handle |= observed.pop("handle", {})
    settings = observed.get("settings", {})
    differences = [Unexpected.model_validate(difference) for difference in observed.pop("differences", [])]
    differences += [
        Unexpected(key=key, declared=value, found=settings.get(key))
        for key, value in arm.expect.items()
        if str(settings.get(key)) != str(value)
    ]
    for one in differences:
        warn(f"Arm {state.arm} runs with {one.key} = {one.found}, not the declared {one.declared}.")
    stated = Identity.stated_in(run.door.apply(observed))
    record = LaunchRecord(
        **dict(plan_serve(run, state.arm, state.capture)),
        started=timestamp(),
        ready_s=ready_s,
        sources={key: source_record(run, key).identity for key in arm.sources},
        observed=observed,
        differences=differences,
        identity=_described(run, server, at_start.adding(version=stated.version, build=stated.build)),
    )
    if twins := twins_of(run, state.arm, state.capture):
        record.twins = twins
        warn(f"Arm {state.arm} is started with the same command as {listing(twins)}.")
    _write(run, record, state)


def record_meeting(run: Run, server: Server, state: ServerState) -> None:
    """Of a server that somebody else runs."""
    identity = _described(run, server, Identity(address=address_of(server.endpoint.url, run.door)))
    record = LaunchRecord(
        arm=state.arm,
        engine="url",
        mode="serve",
        pins={},
        plan=server.plan(),
        expect={},
        started=timestamp(),
        ready_s=0.0,
        sources={},
        observed={"version": identity.version} if identity.version else {},
        differences=[],
        identity=identity,
    )
    _write(run, record, state)


def _described(run: Run, server: Server, identity: Identity) -> Identity:
    says = self_description(server.endpoint, run.door)
    version = identity.version or says.get("version") or says.get("build_info")
    return identity.adding(says=says or None, version=version and str(version))


def _write(run: Run, record: LaunchRecord, state: ServerState) -> None:
    state.record = next(name for number in range(1, 10**6) if not run.has(name := LAUNCH.path(state.arm, number)))
    run.write(state.record, record, {})
