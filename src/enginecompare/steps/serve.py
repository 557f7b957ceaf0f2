"""`ec serve`: starting an arm's server, finding it again from a later process, and stopping it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import format_duration, note, warn
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json, read_object, schema_label, timestamp, write_json
from enginecompare.base.secrets import mask
from enginecompare.base.text import strip_colours
from enginecompare.engines.adapter import Server
from enginecompare.engines.http import port_is_taken
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate, source_record
from enginecompare.steps.arms import arm_engine, arm_fingerprint

_POLL_S = 0.25
_LOG_TAIL_LINES = 30


@dataclass(frozen=True)
class Launch:
    """A server of this run. Its state is kept in the data folder from the moment it is started."""

    server: Server
    state: Json

    @property
    def arm(self) -> str:
        return str(self.state["arm"])

    @property
    def handle(self) -> Json:
        return dict(self.state["handle"])

    def failure(self) -> MachineError | None:
        reason = self.server.failure(self.handle)
        return self.error(f"is down: {reason}") if reason else None

    def error(self, what: str) -> MachineError:
        lines = strip_colours(mask(self.server.log(self.handle))).splitlines()[-_LOG_TAIL_LINES:]
        tail = "\n".join(["", "The end of its log:", *(f"  {line[:400]}" for line in lines)]) if lines else ""
        return MachineError(f"The server of arm {self.arm} {what}.{tail}")


def _state_file(run: Run, arm: str) -> Path:
    return run.data / "servers" / f"{arm}.json"


def launches(run: Run) -> list[Launch]:
    """The servers that this run has started and not stopped, dead or alive."""
    found = []
    for path in sorted((run.data / "servers").glob("*.json")):
        state = read_object(path)
        if state["arm"] not in run.protocol.arms:
            raise InputError(
                f"The server of arm {state['arm']} was never stopped, and the arm is gone. End it, then delete {path}."
            )
        at_its_port = replace(run, settings=run.settings.model_copy(update={"port": state["port"]}))
        found.append(Launch(arm_engine(at_its_port, state["arm"]).server(state["capture"]), state))
    return found


def stop(run: Run, launch: Launch) -> None:
    launch.server.stop(launch.handle)
    _state_file(run, launch.arm).unlink(missing_ok=True)


def stop_leftovers(run: Run) -> None:
    """Stop what a killed step left running. What `ec serve` started is its user's to stop."""
    for launch in launches(run):
        if not launch.state["kept"]:
            note(f"Stopping the server of arm {launch.arm}, which an earlier ec left running")
            stop(run, launch)


def plan_serve(run: Run, arm: str, capture: bool) -> Json:
    engine = arm_engine(run, arm)
    if capture and not engine.captures_through_server:
        raise InputError(f"Arm {arm} is captured without a server: run `ec capture {arm}`.")
    capture = capture and engine.has_capture_mode
    pins = {
        role: source.declared("repo", "revision", "reference", "url", "tag", "commit", "quantisation")
        for role, source in engine.setup.sources.items()
    }
    head = {"arm": arm, "engine": engine.setup.arm.engine, "mode": "capture" if capture else "serve", "pins": pins}
    return head | {"plan": engine.server(capture).plan(), "expect": engine.setup.arm.expect}


def start(run: Run, arm: str, capture: bool, *, kept: bool) -> Launch:
    """The arm's server, ready: one that is already running as it should, or else a new one."""
    engine = arm_engine(run, arm)
    capture = capture and engine.has_capture_mode
    server = engine.server(capture)
    wanted = {"arm": arm, "capture": capture, "fingerprint": arm_fingerprint(run, arm, capture=capture)}
    if not server.launches:
        launch = Launch(server, wanted | {"handle": {}, "kept": True, "record": None, "pid": None})
        if error := launch.failure():
            raise error
        return launch

    for launch in launches(run):
        alive = launch.server.failure(launch.handle) is None
        if alive and launch.state.get("record") and all(launch.state[key] == value for key, value in wanted.items()):
            note(f"Using the server of arm {arm} that is running at {launch.server.endpoint.url}")
            return _remember(run, launch, kept=kept or launch.state["kept"])
        if alive and launch.state["kept"] and launch.state.get("record"):
            raise InputError(_why_unusable(run, launch, wanted))
        stop(run, launch)
    if port_is_taken(run.settings.port):
        raise MachineError(
            f"Port {run.settings.port} is taken, so arm {arm} cannot listen there. "
            "End what is using it, or choose another with --port or EC_PORT."
        )
    for key in engine.setup.arm.sources:
        locate(run, key)
    note(f"Starting arm {arm} ({engine.setup.arm.engine}{', capture mode' * capture}) at {server.endpoint.url}")
    started = time.monotonic()
    launch = Launch(server, wanted | {"port": run.settings.port, "handle": server.start()})
    try:
        _remember(run, launch, kept=False)
        _wait_until_ready(launch, engine.setup.arm.ready_timeout_s)
        return _record(run, launch, time.monotonic() - started, kept)
    except BaseException:
        stop(run, launch)
        raise


def _why_unusable(run: Run, launch: Launch, wanted: Json) -> str:
    if launch.arm != wanted["arm"]:
        reason = "is running, and two engines would disturb each other"
    elif launch.state["capture"] != wanted["capture"]:
        reason = (
            "is in capture mode, whose timings would be wrong" if launch.state["capture"] else "is not in capture mode"
        )
    else:
        reason = "was started before its settings were amended"
    return f"The server of arm {launch.arm} {reason}. Next: {run.command(f'serve {launch.arm} --stop')}"


def _remember(run: Run, launch: Launch, **changes: object) -> Launch:
    state = {"schema": schema_label("server"), **launch.state, **changes}
    write_json(_state_file(run, launch.arm), state)
    return Launch(launch.server, state)


def _wait_until_ready(launch: Launch, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while True:
        if reason := launch.server.failure(launch.handle):
            raise launch.error(f"died before it was ready: {reason}")
        if launch.server.is_ready(launch.handle):
            return
        if time.monotonic() > deadline:
            raise launch.error(f"was not ready after {timeout_s:g} s (ready_timeout_s), and has been stopped")
        time.sleep(_POLL_S)


def _record(run: Run, launch: Launch, ready_s: float, kept: bool) -> Launch:
    arm = run.protocol.arms[launch.arm]
    observed = launch.server.observe(launch.handle)
    pid = observed.pop("pid", launch.handle.get("process", {}).get("pid"))
    handle = launch.handle | observed.pop("handle", {})
    resolved = observed.get("settings", {})
    differences = observed.pop("differences", []) + [
        {"key": key, "declared": value, "found": resolved.get(key)}
        for key, value in arm.expect.items()
        if str(resolved.get(key)) != str(value)
    ]
    for difference in differences:
        warn(
            f"Arm {launch.arm} runs with {difference['key']} = {difference['found']}, not the declared"
            f" {difference['declared']}."
        )
    name = next(name for number in range(1, 10**6) if not run.has(name := layout.launch(launch.arm, number)))
    record = plan_serve(run, launch.arm, launch.state["capture"]) | {
        "started": timestamp(),
        "ready_s": ready_s,
        "sources": {key: source_record(run, key)["identity"] for key in arm.sources},
        "observed": observed,
        "differences": differences,
    }
    run.write(name, "launch", record, {})
    note(f"Arm {launch.arm} is ready after {format_duration(ready_s)}")
    return _remember(run, launch, record=name, pid=pid, handle=handle, kept=kept)


@contextmanager
def serving(run: Run, arm: str, *, capture: bool = False) -> Iterator[Launch]:
    """The arm's server for the length of a step. One that `ec serve` started is left, or put back, as it was."""
    displaced = None
    if capture and arm_engine(run, arm).has_capture_mode:
        normal = (
            launch
            for launch in launches(run)
            if launch.arm == arm and launch.state["kept"] and not launch.state["capture"]
        )
        if displaced := next(normal, None):
            stop(run, displaced)
    try:
        launch = start(run, arm, capture, kept=False)
        try:
            yield launch
        finally:
            if not launch.state["kept"]:
                stop(run, launch)
    except KeyboardInterrupt:
        displaced = None
        raise
    finally:
        if displaced:
            note(f"Restoring the normal server of arm {arm}")
            start(run, arm, False, kept=True)


def serve(run: Run, arm: str, capture: bool) -> Json:
    plan = plan_serve(run, arm, capture)
    with run.step("serve"):
        launch = start(run, arm, capture, kept=True)
    return {"arm": arm, "mode": plan["mode"], "url": launch.server.endpoint.url, "record": launch.state["record"]}


def stop_arm(run: Run, arm: str | None) -> Json:
    chosen = [launch for launch in launches(run) if arm in (None, launch.arm)]
    for launch in chosen:
        stop(run, launch)
    return {"stopped": [launch.arm for launch in chosen]}
