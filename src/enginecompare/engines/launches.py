"""Starting an arm's server, finding it again from a later process, and stopping it."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import write_json
from enginecompare.base.secrets import mask
from enginecompare.base.text import strip_colours
from enginecompare.engines.adapter import Server
from enginecompare.engines.arms import arm_engine, arm_fingerprint, is_sized_otherwise
from enginecompare.engines.failures import WillNotStart
from enginecompare.engines.identity import Identity, LaunchRecord
from enginecompare.engines.launch_record import (
    ServerState,
    identity_at_start,
    numeric_url,
    planned_with,
    record_launch,
    record_meeting,
)
from enginecompare.engines.processes import claimed_port, port_is_taken
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate

_POLL_S = 0.25
_FIRST_POLL_S = 0.02
_LOG_TAIL_LINES = 30
_OTHER_PORTS = 3
_STARTING = ".starting"


class _PortLost(MachineError):
    """Another program took the port while the engine was loading."""


@dataclass(frozen=True)
class Launch:
    """A server of this run. Its state is kept in the data folder from the moment it is started."""

    server: Server
    state: ServerState

    @property
    def arm(self) -> str:
        return self.state.arm

    def identity(self, run: Run) -> Identity:
        record = run.read(self.state.record, LaunchRecord) if self.state.record else None
        return record.identity if record else Identity()

    def failure(self) -> MachineError | None:
        reason = self.server.failure(self.state.handle)
        return MachineError(self.is_down(reason)) if reason else None

    def is_down(self, reason: str) -> str:
        return self.with_log(f"The server of arm {self.arm} is down: {reason}")

    def with_log(self, message: str) -> str:
        """It names the log and shows none of it, since by now that may hold prompts."""
        log = f" Its log is {self.state.handle['log']}." if "log" in self.state.handle else ""
        return f"{message.removesuffix('.')}.{log}"

    def error(self, what: str) -> WillNotStart:
        """Of a start that failed."""
        lines = strip_colours(mask(self.server.log(self.state.handle), shortest=1)).splitlines()[-_LOG_TAIL_LINES:]
        tail = "\n".join(["", "The end of its log:", *(f"  {line[:400]}" for line in lines)]) if lines else ""
        return WillNotStart(f"The server of arm {self.arm} {what}.{tail}", f"its server {what}")


def _state_file(run: Run, arm: str) -> Path:
    return run.data / "servers" / f"{arm}.json"


def _at_port(run: Run, port: int | None) -> Run:
    return replace(run, settings=run.settings.model_copy(update={"port": port}))


def launches(run: Run) -> list[Launch]:
    """The servers that this run has started and not stopped, dead or alive."""
    started = []
    for path in sorted((run.data / "servers").glob("*.json")):
        state = ServerState.read(path)
        if state.arm not in run.protocol.arms and not state.made_up:
            raise InputError(
                f"The server of arm {state.arm} was never stopped, and the arm is gone. End it, then delete {path}."
            )
        started.append(Launch(_server_of(run, state), state))
    return started


def _server_of(run: Run, state: ServerState) -> Server:
    run = run.with_arm(state.arm, state.made_up) if state.made_up else run
    return arm_engine(_at_port(run, state.port), state.arm).server(state.capture)


def running_at(run: Run, url: str, label: str) -> Launch | None:
    """The server of this run that answers at a URL which is to be measured under a label."""
    for launch in launches(run):
        if launch.server.endpoint.url == numeric_url(url) and launch.server.failure(launch.state.handle) is None:
            if label != launch.arm and label in run.protocol.arms:
                raise InputError(f"{url} is the server of arm {launch.arm}, not of {label}.")
            return launch
    return None


def stop(run: Run, launch: Launch) -> None:
    launch.server.stop(launch.state.handle)
    _state_file(run, launch.arm).unlink(missing_ok=True)


def _stop_unrecorded(run: Run) -> None:
    for path in (run.data / "servers").glob(f"*{_STARTING}"):
        state = ServerState.read(path)
        if (state.arm in run.protocol.arms or state.made_up) and not _state_file(run, state.arm).exists():
            _server_of(run, state).stop_unrecorded()
        path.unlink()


def stop_leftovers(run: Run) -> None:
    """Stop what a killed step left running. What `ec serve` started is its user's to stop."""
    _stop_unrecorded(run)
    for launch in launches(run):
        if not launch.state.kept:
            note(f"Stopping the server of arm {launch.arm}, which an earlier ec left running")
            stop(run, launch)


def meet(run: Run, label: str, server: Server) -> Launch:
    """A server that somebody else runs, with a record of what it is now."""
    launch = Launch(server, ServerState(arm=label))
    if error := launch.failure():
        raise error
    record_meeting(run, server, launch.state)
    return launch


def start(run: Run, arm: str, capture: bool, *, kept: bool, beside: Collection[str] = ()) -> Launch:
    """The arm's server, ready: one that is running as it should, or else a new one. Only the arms `beside` run on."""
    engine = arm_engine(run, arm)
    capture = capture and engine.has_capture_mode
    if not engine.server(capture).launches:
        return meet(run, arm, arm_engine(run, arm, starts=True).server(capture))
    wanted = ServerState(arm=arm, capture=capture, fingerprint=arm_fingerprint(run, arm, capture=capture))
    if arm in run.made_up:
        wanted.made_up = engine.setup.arm
    if running := _adopt_or_stop(run, wanted, beside):
        note(f"Using the server of arm {arm} that is running at {running.server.endpoint.url}")
        running.state.kept |= kept
        _remember(run, running)
        return running

    for key in engine.setup.arm.sources:
        locate(run, key)
    # A port that was asked for, or that the arm's command spells out itself, is the only one.
    is_ours = any(launch.state.port == run.settings.port for launch in launches(run))
    can_move = is_ours or "port" not in run.settings.model_fields_set
    can_move &= planned_with(engine, capture, port=1) != planned_with(engine, capture, port=2)
    for wanted_port in (run.settings.port, *[0] * _OTHER_PORTS) if can_move else (run.settings.port,):
        try:
            with claimed_port(wanted_port) as port:
                if port:
                    return _launch(_at_port(run, port), wanted.model_copy(), kept)
        except _PortLost:
            if not can_move or not wanted_port:
                raise
    if is_ours:
        raise InputError(f"Arm {arm} can listen only on port {run.settings.port}, so no other arm can run beside it.")
    raise MachineError(
        f"Port {run.settings.port} is taken, so arm {arm} cannot listen there. "
        "End what is using it, or choose another with --port or EC_PORT."
    )


def _adopt_or_stop(run: Run, wanted: ServerState, beside: Collection[str]) -> Launch | None:
    _stop_unrecorded(run)
    for launch in (launch for launch in launches(run) if launch.arm not in beside):
        is_ready = launch.state.record and launch.server.failure(launch.state.handle) is None
        hindrance = _hindrance(run, launch, wanted) if is_ready else None
        if is_ready and not hindrance:
            return launch
        if is_ready and launch.state.kept:
            stopping = run.command("serve", launch.arm, "--stop")
            raise InputError(f"The server of arm {launch.arm} {hindrance}. Next: {stopping}")
        stop(run, launch)
    return None


def _launch(run: Run, state: ServerState, kept: bool) -> Launch:
    engine = arm_engine(run, state.arm)
    launch, arm = Launch(engine.server(state.capture), state), engine.setup.arm
    mode = ", capture mode" if state.capture else ""
    note(f"Starting arm {state.arm} ({arm.engine}{mode}) at {launch.server.endpoint.url}")
    identity, started = identity_at_start(run, state.arm, state.capture), time.monotonic()
    state.port, state.kept = run.settings.port, False
    write_json(starting := _state_file(run, state.arm).with_suffix(_STARTING), state)
    try:
        state.handle = arm_engine(run, state.arm, starts=True).server(state.capture).start()
    except MachineError as error:
        starting.unlink()
        raise WillNotStart(str(error), "its launch was refused") from error
    try:
        _remember(run, launch)
        starting.unlink()
        _wait_until_ready(run, launch, arm.ready_timeout_s)
        ready_s = time.monotonic() - started
        try:
            record_launch(run, launch.server, state, identity, ready_s)
        except MachineError as error:
            raise WillNotStart(str(error), "its server is not the declared one") from error
        note(f"Arm {state.arm} is ready after {format_duration(ready_s)}")
        state.kept = kept
        _remember(run, launch)
    except BaseException:
        stop(run, launch)
        raise
    return launch


def _hindrance(run: Run, launch: Launch, wanted: ServerState) -> str | None:
    """Why a running server is not the wanted one."""
    running = launch.state
    if running.arm != wanted.arm:
        return "is running, and two engines would disturb each other"
    if running.capture != wanted.capture:
        return "is in capture mode, whose timings would be wrong" if running.capture else "is not in capture mode"
    if running.fingerprint != wanted.fingerprint or is_sized_otherwise(run.protocol, running.arm, launch.identity(run)):
        return "was started before its settings were amended"
    return None


def _remember(run: Run, launch: Launch) -> None:
    write_json(_state_file(run, launch.arm), launch.state)


def _wait_until_ready(run: Run, launch: Launch, timeout_s: float) -> None:
    server, handle, port = launch.server, launch.state.handle, launch.state.port
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_POLL_S
    while True:
        saved = dict(handle)
        is_ready = server.failure(handle) is None and server.is_ready(handle)
        if handle != saved:
            _remember(run, launch)
        stranger = server.stranger(handle) if is_ready else None
        if reason := server.failure(handle):
            error = launch.error(f"died before it was ready: {reason}")
            raise _PortLost(str(error)) if port and port_is_taken(port) else error
        if stranger:
            raise _PortLost(
                f"Port {port} is answered by {stranger}, which arm {launch.arm} did not start. End it, or choose"
                " another port with --port or EC_PORT."
            )
        if is_ready:
            return
        if time.monotonic() > deadline:
            raise launch.error(f"was not ready after {timeout_s:g} s (ready_timeout_s), and has been stopped")
        time.sleep(pause_s)
        pause_s = min(_POLL_S, 1.3 * pause_s)


@contextmanager
def _displacing(run: Run, displaced: list[Launch]) -> Iterator[None]:
    """Stop servers that `ec serve` started, and start them again afterwards."""
    for launch in displaced:
        stop(run, launch)
    try:
        yield
    except KeyboardInterrupt:
        displaced = []
        raise
    finally:
        for launch in displaced:
            note(f"Restoring the {'' if launch.state.capture else 'normal '}server of arm {launch.arm}")
            start(run, launch.arm, launch.state.capture, kept=True)


@contextmanager
def without_kept_servers(run: Run) -> Iterator[None]:
    """For a step whose launches must all be new."""
    stop_leftovers(run)
    with _displacing(run, launches(run)):
        yield


@contextmanager
def serving(run: Run, arm: str, *, capture: bool = False, beside: Collection[str] = ()) -> Iterator[Launch]:
    """The arm's server for as long as it is needed. One that `ec serve` started is left, or put back, as it was."""
    displaced = []
    if capture and arm_engine(run, arm).has_capture_mode:
        displaced = [one for one in launches(run) if one.arm == arm and one.state.kept and not one.state.capture]
    with _displacing(run, displaced):
        launch = start(run, arm, capture, kept=False, beside=beside)
        try:
            yield launch
        finally:
            if not launch.state.kept:
                stop(run, launch)
