"""Which engines are up. A job says what it needs of one, and gets a session with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, cast

from enginecompare.base.console import hushed
from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.client.connection import Connection, connect
from enginecompare.client.targets import Target
from enginecompare.engines.adapter import Endpoint, Scorer
from enginecompare.engines.arms import arm_engine, in_shape
from enginecompare.engines.external import ExternalServer
from enginecompare.engines.failures import ArmFailed, WillNotStart
from enginecompare.engines.identity import Identity
from enginecompare.engines.launches import Launch, meet, running_at, serving
from enginecompare.runs.redaction import short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate

SessionT = TypeVar("SessionT")


class Use(NamedTuple):
    """One way to have an arm running."""

    arm: str
    capture: bool = False


class Need(ABC, Generic[SessionT]):
    @property
    @abstractmethod
    def label(self) -> str:
        """The arm, or the name of a server that is given by URL."""

    @abstractmethod
    def use(self, run: Run) -> Use: ...

    @abstractmethod
    def reach(self, run: Run, beside: Collection[str]) -> AbstractContextManager[Launch | None]:
        """Its server, if it takes one. The arms `beside` may be running too."""

    @abstractmethod
    def open(self, run: Run, launch: Launch | None, earlier: SessionT | None) -> AbstractContextManager[SessionT]:
        """`earlier` is the session of its last launch in this step."""


@dataclass(frozen=True)
class ForRequests(Need[Connection]):
    """A server to send requests to."""

    target: Target
    extra_body: Json = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.target.label

    def use(self, run: Run) -> Use:
        arm = self.label
        return Use(arm, self.target.capture and arm in run.protocol.arms and arm_engine(run, arm).has_capture_mode)

    def reach(self, run: Run, beside: Collection[str]) -> AbstractContextManager[Launch]:
        target = self.target
        if target.base_url is None:
            return serving(run, target.label, capture=target.capture, beside=beside)
        endpoint = Endpoint.at(target.base_url, run.settings.api_key(target.label), target.model)
        ours = running_at(run, endpoint.url, target.label)
        if ours and ours.state.capture and not target.capture:
            raise InputError(f"{endpoint.url} is arm {ours.arm} in capture mode, whose timings would be wrong.")
        return nullcontext(ours or meet(run, target.label, ExternalServer(endpoint)))

    def open(self, run: Run, launch: Launch | None, earlier: Connection | None) -> AbstractContextManager[Connection]:
        assert launch
        return nullcontext(connect(run, self.target, launch, self.extra_body, earlier))


@dataclass(frozen=True)
class OpenScorer:
    scorer: Scorer
    launch: Launch | None
    facts: Json
    """The scorer's own, as they may be published."""
    identity: Identity

    @property
    def launch_record(self) -> str | None:
        return self.launch.state.record if self.launch else None


@dataclass(frozen=True)
class ForRows(Need[OpenScorer]):
    """An arm that gives rows: loaded in this process, launched, or met at its URL."""

    arm: str
    endpoint: Endpoint | None = None
    """A server to use in place of launching one."""
    shape: str | None = None

    @property
    def label(self) -> str:
        return self.arm

    def use(self, run: Run) -> Use:
        """An engine without a capture mode gives rows from the server that it is timed on."""
        engine = arm_engine(run, self.arm)
        return Use(self.arm, engine.has_capture_mode or not engine.captures_through_server)

    def reach(self, run: Run, beside: Collection[str]) -> AbstractContextManager[Launch | None]:
        arm, endpoint = self.arm, self.endpoint
        if not arm_engine(run, arm).captures_through_server:
            if endpoint:
                raise InputError(f"Arm {arm} is captured in this process, so --base-url does not apply.")
            for key in run.protocol.arms[arm].sources:
                locate(run, key)
            return nullcontext()
        if endpoint is None:
            return serving(run, arm, capture=True, beside=beside)
        return nullcontext(running_at(run, endpoint.url, arm) or meet(run, arm, ExternalServer(endpoint)))

    @contextmanager
    def open(self, run: Run, launch: Launch | None, earlier: OpenScorer | None) -> Iterator[OpenScorer]:
        engine = in_shape(arm_engine(run, self.arm, starts=True), self.shape)
        with ExitStack() as stack:
            try:
                scorer = stack.enter_context(
                    engine.scorer(self.endpoint or (launch.server.endpoint if launch else None))
                )
            except MachineError as error:
                if launch or isinstance(error, ArmFailed):
                    raise
                raise WillNotStart(str(error), "its model could not be loaded") from error
            facts = run.redactor.apply(scorer.facts())
            if launch:
                identity = launch.identity(run).adding(model=facts.get("model"))
            else:
                identity = Identity.stated_in(facts).adding(settings=short_hash(facts.get("settings")))
            yield OpenScorer(scorer, launch, facts, identity)


@dataclass
class _Running:
    launch: Launch | None
    ending: ExitStack
    """Stops it."""
    need: Need[Any] | None = None
    session: Any = None
    closing: ExitStack = field(default_factory=ExitStack)
    """Closes only the session."""

    @property
    def is_ours(self) -> bool:
        """Whether it takes this machine's memory. A server that somebody else runs is in nobody's way."""
        return self.launch is None or self.launch.server.launches

    @property
    def can_serve_again(self) -> bool:
        return self.launch is not None and self.is_ours and self.launch.failure() is None


class Engines:
    """A server stays up for as long as the next job needs it too."""

    def __init__(self) -> None:
        self._running: dict[Use, _Running] = {}
        self._earlier: dict[Use, Any] = {}

    def session(self, run: Run, need: Need[SessionT], *, beside: Collection[str] = ()) -> SessionT:
        """Every other engine of ours is stopped first, but for those of the arms `beside`."""
        use = need.use(run)
        self.stop(keep=lambda other: other == use or other.arm in beside)
        running, earlier = self._running.get(use), self._earlier.get(use)
        if running and running.need != need:
            running.closing.close()
            running.need = None
        if running and running.need is None and not running.can_serve_again:
            self.release(use)
            running = None
        with hushed() if earlier else nullcontext():  # it has said what it had to say
            if running is None:
                ending = ExitStack()
                running = self._running[use] = _Running(ending.enter_context(need.reach(run, beside)), ending)
                ending.push(running.closing)
            if running.need is None:
                running.session = running.closing.enter_context(need.open(run, running.launch, earlier))
                running.need = need
                if running.launch:  # a model in this process must not be kept alive
                    self._earlier[use] = running.session
        return cast(SessionT, running.session)

    def why_down(self, use: Use) -> MachineError | None:
        launch = self._running[use].launch if use in self._running else None
        return launch.failure() if launch and launch.server.launches else None

    def release(self, use: Use) -> None:
        if running := self._running.pop(use, None):
            running.ending.close()

    def stop(self, keep: Callable[[Use], bool] = lambda _: False) -> None:
        """Those that are ours."""
        for use in [use for use, running in self._running.items() if running.is_ours and not keep(use)]:
            self.release(use)

    def end_step(self) -> None:
        """Only a launched server outlasts it."""
        self._earlier.clear()
        for use, running in list(self._running.items()):
            running.closing.close()
            running.need = running.session = None
            if not (running.launch and running.is_ours):
                self.release(use)

    def close(self, *failure: Any) -> None:
        """`failure` is as `__exit__` gets it: after Ctrl-C, no displaced server is started again."""
        self._earlier.clear()
        with ExitStack() as stack:
            while self._running:
                stack.callback(self._running.popitem()[1].ending.__exit__, *failure)
