"""Starting an arm's server, finding it again from a later process, and stopping it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import format_duration, note, warn
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import timestamp, write_json
from enginecompare.base.secrets import mask
from enginecompare.base.text import strip_colours
from enginecompare.engines.adapter import Server
from enginecompare.engines.arms import arm_engine, arm_fingerprint
from enginecompare.engines.http import port_is_taken
from enginecompare.engines.launch_record import LAUNCH, LaunchPlan, LaunchRecord, ServerState, Unexpected
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate, source_record

_POLL_S = 0.25
_LOG_TAIL_LINES = 30


@dataclass(frozen=True)
class Launch:
    """A server of this run. Its state is kept in the data folder from the moment it is started."""

    server: Server
    state: ServerState

    @property
    def arm(self) -> str:
        return self.state.arm

    def failure(self) -> MachineError | None:
        reason = self.server.failure(self.state.handle)
        return self.error(f"is down: {reason}") if reason else None

    def error(self, what: str) -> MachineError:
        lines = strip_colours(mask(self.server.log(self.state.handle))).splitlines()[-_LOG_TAIL_LINES:]
        tail = "\n".join(["", "The end of its log:", *(f"  {line[:400]}" for line in lines)]) if lines else ""
        return MachineError(f"The server of arm {self.arm} {what}.{tail}")


def _state_file(run: Run, arm: str) -> Path:
    return run.data / "servers" / f"{arm}.json"


def launches(run: Run) -> list[Launch]:
    """The servers that this run has started and not stopped, dead or alive."""
    started = []
    for path in sorted((run.data / "servers").glob("*.json")):
        state = ServerState.read(path)
        if state.arm not in run.protocol.arms:
            raise InputError(
                f"The server of arm {state.arm} was never stopped, and the arm is gone. End it, then delete {path}."
            )
        at_its_port = replace(run, settings=run.settings.model_copy(update={"port": state.port}))
        started.append(Launch(arm_engine(at_its_port, state.arm).server(state.capture), state))
    return started


def stop(run: Run, launch: Launch) -> None:
    launch.server.stop(launch.state.handle)
    _state_file(run, launch.arm).unlink(missing_ok=True)


def stop_leftovers(run: Run) -> None:
    """Stop what a killed step left running. What `ec serve` started is its user's to stop."""
    for launch in launches(run):
        if not launch.state.kept:
            note(f"Stopping the server of arm {launch.arm}, which an earlier ec left running")
            stop(run, launch)


def plan_serve(run: Run, arm: str, capture: bool) -> LaunchPlan:
    engine = arm_engine(run, arm)
    if capture and not engine.captures_through_server:
        raise InputError(f"Arm {arm} is captured without a server: run `ec capture {arm}`.")
    capture = capture and engine.has_capture_mode
    return LaunchPlan(
        arm=arm,
        engine=engine.setup.arm.engine,
        mode="capture" if capture else "serve",
        pins={role: source.pins() for role, source in engine.setup.sources.items()},
        plan=engine.server(capture).plan(),
        expect=engine.setup.arm.expect,
    )


def start(run: Run, arm: str, capture: bool, *, kept: bool) -> Launch:
    """The arm's server, ready: one that is already running as it should, or else a new one."""
    engine = arm_engine(run, arm)
    capture = capture and engine.has_capture_mode
    server = engine.server(capture)
    wanted = ServerState(arm=arm, capture=capture, fingerprint=arm_fingerprint(run, arm, capture=capture))
    if not server.launches:
        launch = Launch(server, wanted)
        if error := launch.failure():
            raise error
        return launch

    for launch in launches(run):
        is_ready = launch.state.record and launch.server.failure(launch.state.handle) is None
        hindrance = _hindrance(launch.state, wanted)
        if is_ready and not hindrance:
            note(f"Using the server of arm {arm} that is running at {launch.server.endpoint.url}")
            launch.state.kept |= kept
            _remember(run, launch)
            return launch
        if is_ready and launch.state.kept:
            stopping = run.command(f"serve {launch.arm} --stop")
            raise InputError(f"The server of arm {launch.arm} {hindrance}. Next: {stopping}")
        stop(run, launch)
    if port_is_taken(run.settings.port):
        raise MachineError(
            f"Port {run.settings.port} is taken, so arm {arm} cannot listen there. "
            "End what is using it, or choose another with --port or EC_PORT."
        )
    for key in engine.setup.arm.sources:
        locate(run, key)

    mode = ", capture mode" if capture else ""
    note(f"Starting arm {arm} ({engine.setup.arm.engine}{mode}) at {server.endpoint.url}")
    started, launch = time.monotonic(), Launch(server, wanted)
    wanted.port, wanted.kept, wanted.handle = run.settings.port, False, server.start()
    try:
        _remember(run, launch)
        _wait_until_ready(launch, engine.setup.arm.ready_timeout_s)
        _record(run, launch, time.monotonic() - started)
        launch.state.kept = kept
        _remember(run, launch)
    except BaseException:
        stop(run, launch)
        raise
    return launch


def _hindrance(running: ServerState, wanted: ServerState) -> str | None:
    """Why a running server is not the wanted one."""
    if running.arm != wanted.arm:
        return "is running, and two engines would disturb each other"
    if running.capture != wanted.capture:
        return "is in capture mode, whose timings would be wrong" if running.capture else "is not in capture mode"
    return "was started before its settings were amended" if running.fingerprint != wanted.fingerprint else None


def _remember(run: Run, launch: Launch) -> None:
    write_json(_state_file(run, launch.arm), launch.state)


def _wait_until_ready(launch: Launch, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while True:
        if reason := launch.server.failure(launch.state.handle):
            raise launch.error(f"died before it was ready: {reason}")
        if launch.server.is_ready(launch.state.handle):
            return
        if time.monotonic() > deadline:
            raise launch.error(f"was not ready after {timeout_s:g} s (ready_timeout_s), and has been stopped")
        time.sleep(_POLL_S)


def _record(run: Run, launch: Launch, ready_s: float) -> None:
    arm, state = run.protocol.arms[launch.arm], launch.state
    observed = launch.server.observe(state.handle)
    state.pid = observed.pop("pid", state.handle.get("process", {}).get("pid"))
    state.handle = state.handle | observed.pop("handle", {})
    settings = observed.get("settings", {})
    differences = [Unexpected.model_validate(difference) for difference in observed.pop("differences", [])]
    differences += [
        Unexpected(key=key, declared=value, found=settings.get(key))
        for key, value in arm.expect.items()
        if str(settings.get(key)) != str(value)
    ]
    for one in differences:
        warn(f"Arm {launch.arm} runs with {one.key} = {one.found}, not the declared {one.declared}.")
    record = LaunchRecord(
        **dict(plan_serve(run, launch.arm, state.capture)),
        started=timestamp(),
        ready_s=ready_s,
        sources={key: source_record(run, key).identity for key in arm.sources},
        observed=observed,
        differences=differences,
    )
    state.record = next(name for number in range(1, 10**6) if not run.has(name := LAUNCH.path(launch.arm, number)))
    run.write(state.record, record, {})
    note(f"Arm {launch.arm} is ready after {format_duration(ready_s)}")


@contextmanager
def serving(run: Run, arm: str, *, capture: bool = False) -> Iterator[Launch]:
    """The arm's server for the length of a step. One that `ec serve` started is left, or put back, as it was."""
    displaced = None
    if capture and arm_engine(run, arm).has_capture_mode:
        normal = (
            launch for launch in launches(run) if launch.arm == arm and launch.state.kept and not launch.state.capture
        )
        if displaced := next(normal, None):
            stop(run, displaced)
    try:
        launch = start(run, arm, capture, kept=False)
        try:
            yield launch
        finally:
            if not launch.state.kept:
                stop(run, launch)
    except KeyboardInterrupt:
        displaced = None
        raise
    finally:
        if displaced:
            note(f"Restoring the normal server of arm {arm}")
            start(run, arm, False, kept=True)
