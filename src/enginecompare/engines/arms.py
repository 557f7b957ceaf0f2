"""A protocol's arms, placed on this machine."""

import math

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.engines.adapter import ArmSetup, Engine
from enginecompare.engines.registry import engine_class
from enginecompare.protocol.part import Load
from enginecompare.protocol.tasks import PROMPT_ROOM_TOKENS
from enginecompare.runs.artifacts import Artifact, Place
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import is_fetched, source_record
from enginecompare.sources.places import model_path
from enginecompare.sources.record import SOURCE

_NOT_MEASURED = ("like", "url", "expect", "ready_timeout_s")


def arm_engine(run: Run, name: str) -> Engine:
    protocol, arm = run.protocol, run.protocol.arms[name]
    roles = {role: key for role in ("model", "drafter", "checkout", "image") if (key := getattr(arm, role))}
    loads = [Load(), *(part.load(name) for part in protocol.parts.values() if name in part.measured_arms)]
    longest = max(load.tokens for load in loads)
    setup = ArmSetup(
        name=name,
        arm=arm,
        machine=run.settings,
        work=run.data / "engines" / name,
        paths={role: model_path(run, key) for role, key in roles.items() if role != "image"},
        sources={role: protocol.sources[key] for role, key in roles.items()},
        config=run.bundle.text(arm.config) if arm.config else None,
        context_tokens=max(2 * PROMPT_ROOM_TOKENS, 256 * math.ceil(longest / 256)),
        streams=max(load.streams for load in loads),
        gives_full_rows=any(load.full_rows for load in loads),
    )
    try:
        adapter = engine_class(arm.engine)
    except InputError as error:
        raise run.bundle.error(("arms", name, "engine"), str(error)) from None
    try:
        return adapter(setup)
    except InputError as error:
        raise run.bundle.error(("arms", name), str(error)) from None


def arm_fingerprint(run: Run, name: str, *, capture: bool) -> str:
    """Of all that decides what an arm does. Its name counts: two arms may differ only in what is installed."""
    arm = run.protocol.arms[name]
    left_out = (*_NOT_MEASURED, *(() if capture else ("capture_settings", "shape")))
    declared = {key: value for key, value in arm.declared().items() if key not in left_out}
    identities = [_identity(run, key) for key in arm.sources]
    return fingerprint(name, declared, identities, arm.config and run.bundle.hashes[arm.config])


def _identity(run: Run, key: str) -> object:
    """A pin names its content, fetched here or not. What is local or derived is known only by its hashes."""
    source = run.protocol.sources[key]
    if source.kind in ("local", "gguf"):
        return source_record(run, key).identity
    return source.pinned_content()


def arm_inputs(run: Run, name: str) -> dict[str, str]:
    return run.inputs(*filter(run.has, map(SOURCE.path, run.protocol.arms[name].sources)))


class Inabilities(Artifact):
    """The arms that cannot do a panel or a block."""

    format_name = "unable"

    unable: dict[str, dict[str, str]]
    """By panel or block and then by arm: the reason."""


UNABLE = Place("unable.json", Inabilities)


def able_arms(run: Run, part: str) -> list[str]:
    """The arms that a panel or block declares, less those that `ec build-prompts` found unable."""
    recorded = run.find(UNABLE)
    unable = recorded.unable.get(part, {}) if recorded else {}
    return [arm for arm in run.protocol.parts[part].arms if arm not in unable]


def awaits_sources(run: Run, label: str) -> bool:
    arm = run.protocol.arms.get(label)  # a server that is given by URL is no arm
    return arm is not None and not all(is_fetched(run, key) for key in arm.sources)


def reason_not_served(engine: Engine) -> str | None:
    """Why an arm has no server, if it has none. One that has is planned, so that a wrong setting shows now."""
    if (reason := engine.cannot_serve()) is None:
        engine.server(capture=False).plan()
    return reason
