"""Arms that differ in nothing but their name once their settings are spelt out, so that one is compared with itself."""

from dataclasses import replace

from enginecompare.base.errors import InputError
from enginecompare.engines.arms import arm_engine
from enginecompare.runs.run import Run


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
        return (
            [arm.declared("engine", "served_model", "shape"), arm.sources, server.plan()] if server.launches else None
        )
    except InputError:  # it has no server
        return None
