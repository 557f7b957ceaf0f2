"""What differs in how two arms are run."""

import re
from collections.abc import Iterator

from enginecompare.changes.change import Change
from enginecompare.engines.llama_cpp.flags import Flags
from enginecompare.protocol.model import Arm

OPAQUE = ("url", "command", "container")
"""The engines of which ec does not know what they do."""
_TAKE_A_URL = ("llama-server", "ollama", "sglang")
EVERYTHING = Change(kind="everything", name="anything, since ec cannot see inside")
_DEFAULT = "the default"
_PREFIXES = r"^(-+|llama[-_]arg[-_]|ollama[-_])"


def _settings(arm: Arm) -> dict[str, str]:
    """By name, however each is given."""
    flags = [(one.spelling, one.value) for one in Flags.of(arm.command[1:], {}).given if one.spelling.startswith("-")]
    own = [*arm.env.items(), *flags, *arm.settings.items(), *arm.declared("drafter", "gpus", "config").items()]
    settings: dict[str, list[str]] = {}
    for name, value in own:
        text = "on" if value is None or value is True else "off" if value is False else str(value)
        settings.setdefault(re.sub(_PREFIXES, "", name.lower()).replace("_", "-"), []).append(text)
    return {name: ",".join(values) for name, values in settings.items()}


def is_opaque(arm: Arm) -> bool:
    """An arm of a known engine that has no weights is a server whose URL only this machine's settings hold."""
    return arm.engine in OPAQUE or arm.url is not None or (arm.model is None and arm.engine in _TAKE_A_URL)


def run_changes(first: Arm | None, second: Arm) -> Iterator[Change]:
    """Without a first, the second is held against the model, which has no engine and no settings."""
    if is_opaque(second) or (first and is_opaque(first)):
        yield EVERYTHING
        return
    for key in ("engine", "build", "image", "checkout") if first else ():
        before, after = (getattr(arm, key) or "this machine's" for arm in (first, second))
        if before != after:
            yield Change(kind="build", name=f"the {key}", first=before, second=after)
            if key == "engine":
                break
    programs = {*first.command[:1], *second.command[:1]} if first else set()
    if first and first.engine == second.engine and len(programs) > 1:
        yield Change(kind="build", name="the program", first=first.command[0], second=second.command[0])
    ours, theirs = _settings(first) if first else {}, _settings(second)
    for name in ours | theirs:
        before, after = ours.get(name, _DEFAULT), theirs.get(name, _DEFAULT)
        change = Change(kind="setting", name=name, first=before, second=after)
        # Two engines name their settings otherwise, so one that is unknown is a part of the change of engine.
        is_of_the_engine = first and first.engine != second.engine and set(change.paths) >= set(EVERYTHING.paths)
        if before != after and not is_of_the_engine:
            yield change
