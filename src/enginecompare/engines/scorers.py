"""Getting an arm ready to give rows: loaded in this process, launched, or met at its URL."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import Endpoint, Engine, Scorer
from enginecompare.engines.external import ExternalServer
from enginecompare.engines.identity import Identity
from enginecompare.engines.launches import Launch, meet, running_at, serving
from enginecompare.engines.unstarted import WillNotStart
from enginecompare.runs.door import short_hash
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import locate


@contextmanager
def open_scorer(run: Run, engine: Engine, endpoint: Endpoint | None = None) -> Iterator[tuple[Scorer, Launch | None]]:
    """`endpoint` is a server to use in place of launching one."""
    arm = engine.setup.name
    if not engine.captures_through_server:
        if endpoint:
            raise InputError(f"Arm {arm} is captured in this process, so --base-url does not apply.")
        for key in engine.setup.arm.sources:
            locate(run, key)
        with ExitStack() as stack:
            try:
                scorer = stack.enter_context(engine.scorer(None))
            except MachineError as error:
                raise WillNotStart(str(error), "its model could not be loaded") from error
            yield scorer, None
        return
    with _reach(run, arm, endpoint) as launch, engine.scorer(endpoint or launch.server.endpoint) as scorer:
        try:
            yield scorer, launch
        except MachineError as error:
            raise launch.failure() or error from error


def _reach(run: Run, arm: str, endpoint: Endpoint | None) -> AbstractContextManager[Launch]:
    if endpoint is None:
        return serving(run, arm, capture=True)
    return nullcontext(running_at(run, endpoint.url, arm) or meet(run, arm, ExternalServer(endpoint)))


def scorer_identity(run: Run, facts: Json, launch: Launch | None) -> Identity:
    """`facts` are the scorer's own, and have passed the run's door."""
    if launch:
        return launch.identity(run).adding(model=facts.get("model"))
    return Identity.stated_in(facts).adding(settings=short_hash(facts.get("settings")))
