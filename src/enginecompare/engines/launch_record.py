"""What a ready server is: what it was started with, what it says of itself, and how to find it again."""

from dataclasses import replace
from typing import Any

from enginecompare.base.console import warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, timestamp
from enginecompare.base.stored import Format
from enginecompare.base.urls import shown_url
from enginecompare.engines.adapter import LOOPBACK, Endpoint, Engine, Server
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.http import listed_models, only_model, optional_json
from enginecompare.engines.identity import LAUNCH, Identity, LaunchPlan, LaunchRecord, Unexpected
from enginecompare.engines.ollama.api import model_hash, ollama_version, show
from enginecompare.engines.sglang.info import server_info
from enginecompare.protocol.model import Arm
from enginecompare.runs.redaction import Redactor, short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import source_record
from enginecompare.sources.known_hashes import known_sha256


class ServerState(Format):
    """A server that has been started and not stopped."""

    format_name = "server"

    arm: str
    capture: bool = False
    fingerprint: str = ""
    port: int | None = None
    handle: Json = {}
    """The adapter's own means to find it again."""
    kept: bool = True
    """Whether it outlives the step that uses it."""
    record: str | None = None
    """Its launch record, once it is ready."""
    pid: int | None = None
    made_up: Arm | None = None
    """The arm itself, if a search made it up and so no protocol has it."""


def twins_of(run: Run, arm: str, capture: bool) -> list[str]:
    """Of the arms that are measured beside this one, through a server in this mode."""
    protocol, engine = run.protocol, arm_engine(run, arm)
    gives_rows = engine.captures_through_server and engine.has_capture_mode == capture
    parts = [part for name, part in protocol.parts.items() if (gives_rows if name in protocol.panels else not capture)]
    beside = {other for part in parts if arm in part.measured_arms for other in part.measured_arms}
    launch_of = {name: declared.relaunch_of or name for name, declared in protocol.arms.items()}
    others = [name for name in protocol.arms if name in beside and launch_of[name] != launch_of[arm]]
    own = _nameless(run, arm, capture) if others else None
    return [name for name in others if own and _nameless(run, name, capture) == own]


def _nameless(run: Run, name: str, capture: bool) -> list[object] | None:
    arm = run.protocol.arms[name]
    try:
        engine = arm_engine(run, name)
        server = type(engine)(replace(engine.setup, name="arm", work=run.data)).server(capture)
        # A drafter counts only where the plan names it.
        declared = arm.declared("engine", "served_model", "shape", "model", "image", "checkout", "build")
        return [declared, server.plan()] if server.launches else None
    except InputError:  # it has no server
        return None


OLLAMA_VERSION = "ollama"
"""Only an Ollama has this among its fields."""
_OF_A_MODEL = ("root", "max_model_len", "meta.n_params", "meta.size", "meta.n_vocab", "meta.n_ctx_train", "meta.n_embd")
_PROPERTIES = ("build_info", "model_path", "total_slots", "default_generation_settings.n_ctx")


def _at(document: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def self_description(endpoint: Endpoint, redactor: Redactor) -> dict[str, str | int]:
    entries = listed_models(optional_json(endpoint, "/v1/models"))
    model = (
        next((one for one in entries if one["id"] == endpoint.model), None) if endpoint.model else only_model(entries)
    )
    properties = optional_json(endpoint, "/props")
    template = _at(properties, "chat_template")
    found = {
        "version": _at(optional_json(endpoint, "/version"), "version"),
        **{name.rpartition(".")[2]: _at(model, name) for name in _OF_A_MODEL},
        **{name.rpartition(".")[2]: _at(properties, name) for name in _PROPERTIES},
        "chat_template": template and short_hash(template),
    }
    if _at(model, "owned_by") == "sglang":
        found["version"] = server_info(endpoint).get("version")
    elif not any(found.values()) and (version := ollama_version(endpoint)):
        name = endpoint.model or _at(model, "id")
        found = {"version": version, OLLAMA_VERSION: version, "model_hash": name and model_hash(show(endpoint, name))}
    return {
        name: value if isinstance(value, int) else redactor.name(value)
        for name, value in found.items()
        if value and isinstance(value, int | str)
    }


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
    settings = short_hash(run.redactor.apply(plan), paths)
    return Identity().adding(program=short_hash(files) if files else None, settings=settings, **used)


def numeric_url(url: str) -> str:
    return url.replace("://localhost:", f"://{LOOPBACK}:")


def address_of(url: str, redactor: Redactor) -> str:
    url = numeric_url(url)
    shown = redactor.foreign(shown_url(url))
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
    stated = Identity.stated_in(run.redactor.apply(observed))
    record = LaunchRecord(
        **dict(plan_serve(run, state.arm, state.capture)),
        started=timestamp(),
        ready_s=ready_s,
        sources={key: source_record(run, key).identity for key in arm.sources},
        observed=observed,
        differences=differences,
        identity=_described(
            run, server, at_start.adding(version=stated.version, build=stated.build, libraries=stated.libraries)
        ),
    )
    if twins := twins_of(run, state.arm, state.capture):
        record.twins = twins

    _write(run, record, state)


def record_meeting(run: Run, server: Server, state: ServerState) -> None:
    """Of a server that somebody else runs."""
    identity = _described(run, server, Identity(address=address_of(server.endpoint.url, run.redactor)))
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
    says = self_description(server.endpoint, run.redactor)
    version = identity.version or says.get("version") or says.get("build_info")
    return identity.adding(says=says or None, version=version and str(version))


def _write(run: Run, record: LaunchRecord, state: ServerState) -> None:
    state.record = next(name for number in range(1, 10**6) if not run.has(name := LAUNCH.path(state.arm, number)))
    run.write(state.record, record, {})
