"""A protocol's arms, placed on this machine."""

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.jsonio import Json
from enginecompare.engines.adapter import ArmSetup, Engine
from enginecompare.engines.registry import engine_class
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import source_record
from enginecompare.sources.places import model_path

# Room for a Block L prompt, or for a prompt whose length is only an estimate.
_PROMPT_ROOM_TOKENS = 2048
_NOT_MEASURED = ("like", "url", "expect", "ready_timeout_s")


def arm_engine(run: Run, name: str) -> Engine:
    protocol, arm = run.protocol, run.protocol.arms[name]
    roles = {role: key for role in ("model", "drafter", "checkout", "image") if (key := getattr(arm, role))}
    lengths, streams = (
        [max(panel.lengths, default=0) for panel in protocol.panels.values() if name in panel.captured_arms],
        [1],
    )
    if (block_t := protocol.block_t) and name in block_t.arms:
        probed = block_t.cache_probe.lengths if block_t.cache_probe else ()
        lengths.append(max((*block_t.lengths, *probed)) + block_t.max_tokens + _PROMPT_ROOM_TOKENS // 4)
        streams += block_t.levels
    if (block_l := protocol.block_l) and name in block_l.arms:
        lengths += [stage.cap + _PROMPT_ROOM_TOKENS for stage in block_l.stages.values()]
        streams += [stage.workers for stage in block_l.stages.values()]
    setup = ArmSetup(
        name=name,
        arm=arm,
        machine=run.settings,
        work=run.data / "engines" / name,
        paths={role: model_path(run, key) for role, key in roles.items() if role != "image"},
        sources={role: protocol.sources[key] for role, key in roles.items()},
        config=run.bundle.text(arm.config) if arm.config else None,
        context_tokens=max(2 * _PROMPT_ROOM_TOKENS, -(-max(lengths, default=0) // 256) * 256),
        streams=max(streams),
        gives_full_rows=any(
            name == panel.teacher or (name in panel.arms and not panel.engine_top_k)
            for panel in protocol.panels.values()
        ),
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
        return source_record(run, key)["identity"]
    return source.declared("repo", "revision", "include", "reference", "tag", "commit", "sha256", "archive_sha256")


def arm_inputs(run: Run, name: str) -> dict[str, str]:
    return run.inputs(*filter(run.has, map(layout.source, run.protocol.arms[name].sources)))


def inabilities(run: Run) -> Json:
    """For each panel and block, the arms that cannot do it and why. Every arm's settings are checked on the way."""
    protocol = run.protocol
    engines = {name: arm_engine(run, name) for name in protocol.used_arms}
    unable: Json = {}
    for name, panel in protocol.panels.items():
        if panel.teacher and (reason := engines[panel.teacher].cannot_capture(None)):
            raise run.bundle.error(("panels", name, "teacher"), f"Arm {panel.teacher} cannot be the teacher: {reason}.")
        unable[name] = {
            arm: reason for arm in panel.arms if (reason := engines[arm].cannot_capture(panel.engine_top_k))
        }
    for name, block in (("t", protocol.block_t), ("l", protocol.block_l)):
        if block:
            unable[name] = {arm: reason for arm in block.arms if (reason := engines[arm].cannot_serve())}
            for arm in set(block.arms) - set(unable[name]):
                engines[arm].server(capture=False).plan()
    return unable


def able_arms(run: Run, part: str, arms: tuple[str, ...] | list[str]) -> list[str]:
    """Those of `arms` that can do a panel, or the block `t` or `l`."""
    recorded = run.read(layout.UNABLE, "unable")
    unable = (recorded["unable"] if recorded else inabilities(run)).get(part, {})
    return [arm for arm in arms if arm not in unable]
