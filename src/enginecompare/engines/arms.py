"""A protocol's arms, placed on this machine. An adapter is imported on first use; other packages add theirs."""

import math
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.hashing import fingerprint
from enginecompare.base.text import unknown_name
from enginecompare.engines.adapter import ArmSetup, Engine
from enginecompare.engines.identity import Identity
from enginecompare.engines.options import with_paths
from enginecompare.protocol.fields import Scalar
from enginecompare.protocol.model import Protocol
from enginecompare.protocol.part import Load
from enginecompare.protocol.secrets import with_secrets
from enginecompare.protocol.tasks import PROMPT_ROOM_TOKENS
from enginecompare.runs.artifacts import Artifact, RecordPath
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import is_fetched, source_record
from enginecompare.sources.places import model_path, source_path
from enginecompare.sources.record import SOURCE, SourceFacts

ENTRY_POINT_GROUP = "enginecompare.engines"

_BUILT_IN = {
    "command": "processes:CommandEngine",
    "container": "containers:ContainerEngine",
    "cuteafd": "cuteafd.launcher:CuteAfdEngine",
    "llama-cpp-python": "llama_cpp.bindings:LlamaCppPythonEngine",
    "llama-server": "llama_cpp.server:LlamaServerEngine",
    "ollama": "ollama.server:OllamaEngine",
    "sglang": "sglang.server:SglangEngine",
    "sketch": "external:SketchEngine",
    "transformers": "hf_transformers:TransformersEngine",
    "url": "external:UrlEngine",
    "vllm": "vllm.upstream:VllmEngine",
    "vllm-fork": "vllm.fork:VllmForkEngine",
}


def _adapters() -> dict[str, EntryPoint]:
    added = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return added | {
        name: EntryPoint(name, f"{__package__}.{place}", ENTRY_POINT_GROUP) for name, place in _BUILT_IN.items()
    }


def adapter_names() -> list[str]:
    return sorted(_adapters())


def is_built_in(engine: str) -> bool:
    return engine.lower() in _BUILT_IN


@cache  # reading the entry points opens a file of every installed package
def engine_class(name: str) -> type[Engine]:
    table = _adapters()
    if name.lower() not in table and name not in table:
        raise InputError(unknown_name("engine", name, sorted(table)))
    entry = table.get(name) or table[name.lower()]
    try:
        adapter = entry.load()
    except (ImportError, AttributeError) as error:
        raise MachineError(f"The adapter {name} ({entry.value}) cannot be imported: {error}") from error
    if not (isinstance(adapter, type) and issubclass(adapter, Engine)):
        raise MachineError(f"The adapter {name} ({entry.value}) is not a subclass of enginecompare.Engine.")
    return adapter


_NOT_MEASURED = ("like", "url", "expect", "ready_timeout_s")
_KNOWN_BY_HASH = ("local", "gguf")
_MAY_NAME_SECRETS = ("command", "env", "settings", "capture_settings")
_MAY_NAME_PATHS = ("settings", "capture_settings")


def arm_load(protocol: Protocol, name: str) -> Load:
    """The most that any panel or block asks of an arm, with room to spare in its context."""
    loads = [Load(), *(part.load(name) for part in protocol.parts.values() if name in part.measured_arms)]
    longest = max(max(load.tokens, load.reply_tokens and load.reply_tokens + protocol.longest_prompt) for load in loads)
    tokens = max(2 * PROMPT_ROOM_TOKENS, 256 * math.ceil(longest / 256))
    return Load(tokens, max(load.streams for load in loads), any(load.full_rows for load in loads))


def is_sized_otherwise(protocol: Protocol, label: str, identity: Identity) -> bool:
    """Whether an amendment has changed the streams or the context for which a server was launched."""
    load = arm_load(protocol, label)
    return identity.streams not in (None, load.streams) or identity.context_tokens not in (None, load.tokens)


def _placed(run: Run, settings: dict[str, Scalar]) -> dict[str, Scalar]:
    return {name: with_paths(run.settings, one) if isinstance(one, str) else one for name, one in settings.items()}


def arm_engine(run: Run, name: str, *, starts: bool = False) -> Engine:
    """Only an engine that `starts` is told the secrets that its arm names, so that no plan or record can show them."""
    protocol, arm = run.protocol, run.protocol.arms[name]
    load = arm_load(protocol, arm.like if arm.like and name in run.made_up else name)
    config = run.bundle.text(arm.config) if arm.config else None
    if starts:
        secret = partial(run.settings.secret, arm=name)
        arm = arm.model_copy(update={key: with_secrets(getattr(arm, key), secret) for key in _MAY_NAME_SECRETS})
        config = with_secrets(config, secret)
    arm = arm.model_copy(update={key: _placed(run, getattr(arm, key)) for key in _MAY_NAME_PATHS if getattr(arm, key)})
    roles = {role: key for role in ("model", "drafter", "checkout", "build", "image") if (key := getattr(arm, role))}
    try:
        adapter = engine_class(arm.engine)
    except InputError as error:
        raise run.bundle.error(("arms", name, "engine"), str(error)) from None
    paths = {role: source_path(run, key) for role, key in roles.items() if role in ("checkout", "build")}
    for role in roles.keys() & {"model", "drafter"}:
        paths[role] = model_path(run, roles[role], wants_gguf=adapter.model_format == "gguf")
    setup = ArmSetup(
        name=name,
        arm=arm,
        machine=run.settings,
        work=run.data / "engines" / name,
        paths=paths,
        sources={role: protocol.sources[key] for role, key in roles.items()},
        config=config,
        context_tokens=load.tokens,
        streams=load.streams,
        fits_context=protocol.format > 1,
        gives_full_rows=load.full_rows,
    )
    try:
        engine = adapter(setup)
        if starts:  # a stored run that has such keys still opens
            engine.refuse_ignored_keys()
    except InputError as error:
        raise run.bundle.error(("arms", name), str(error)) from None
    return engine


def in_shape(engine: Engine, shape: str | None) -> Engine:
    setup = engine.setup
    return type(engine)(replace(setup, arm=setup.arm.model_copy(update={"shape": shape}))) if shape else engine


def what_it_does(run: Run, name: str, *, capture: bool) -> list[object]:
    """All that the protocol and the sources decide of an arm."""
    arm = run.protocol.arms[name]
    left_out = (*_NOT_MEASURED, *(() if capture else ("capture_settings", "shape")))
    declared = {key: value for key, value in arm.declared().items() if key not in left_out}
    return [declared, [_identity(run, key) for key in arm.sources], arm.config and run.bundle.hashes[arm.config]]


def arm_fingerprint(run: Run, name: str, *, capture: bool) -> str:
    """Its name counts: two arms may differ only in what is installed."""
    return fingerprint(name, *what_it_does(run, name, capture=capture))


def _identity(run: Run, key: str) -> object:
    """A pin names its content, fetched here or not. What is local or derived is known only by its hashes."""
    source = run.protocol.sources[key]
    if source.kind in _KNOWN_BY_HASH:
        record = run.find(SOURCE, key)
        return record and record.identity
    return source.pinned_content()


def arm_inputs(run: Run, name: str) -> dict[str, str]:
    return run.inputs(*filter(run.has, map(SOURCE.path, run.protocol.arms[name].sources)))


class Inabilities(Artifact):
    """The arms that cannot do a panel or a block."""

    format_name = "unable"

    unable: dict[str, dict[str, str]]
    """For each panel or block, this gives the arms that cannot do it, each with the reason."""


UNABLE = RecordPath("unable.json", Inabilities)


def able_arms(run: Run, part: str) -> list[str]:
    """The arms that a panel or block declares, less those that `ec build-prompts` found unable."""
    recorded = run.find(UNABLE)
    unable = recorded.unable.get(part, {}) if recorded else {}
    return [arm for arm in run.protocol.parts[part].arms if arm not in unable]


def arms_left_out(run: Run) -> list[str]:
    """Those that were found unable, in words."""
    recorded = run.find(UNABLE)
    return [
        f"{arm} is left out of {run.protocol.title_of(name)}, since {reason}"
        for name, part in run.protocol.parts.items()
        for arm, reason in (recorded.unable.get(name, {}) if recorded else {}).items()
    ]


def awaits_sources(run: Run, label: str) -> bool:
    arm = run.protocol.arms.get(label)  # a server that is given by URL is no arm
    return arm is not None and not all(is_fetched(run, key) for key in arm.sources)


def require_sources(run: Run, label: str) -> None:
    """Those whose content an arm's fingerprint holds."""
    for key in run.protocol.arms[label].sources if label in run.protocol.arms else ():
        if run.protocol.sources[key].kind in _KNOWN_BY_HASH:
            source_record(run, key)


def reason_not_served(engine: Engine) -> str | None:
    """Why an arm has no server, if it has none. One that has is planned, so that a wrong setting shows now."""
    if (reason := engine.cannot_serve()) is None:
        engine.server(capture=False).plan()
    return reason


def is_launched(protocol: Protocol, arm: str) -> bool:
    return protocol.arms[arm].engine != "url"


# Half precision with a few wider tensors has a little more, and the widest quantisation 8.5.
UNQUANTISED_BITS = 15
_UNPACKED_TYPES = {"F16", "BF16", "F32", "F64", "I64", "BOOL"}


def is_quantised(facts: SourceFacts) -> bool:
    """Where weights are packed into integers, as by GPTQ, their bits cannot be counted."""
    if facts.bits_per_weight:
        return facts.bits_per_weight < UNQUANTISED_BITS
    return not _UNPACKED_TYPES.issuperset(facts.tensor_types or ())


def has_right_teacher(run: Run, part: str) -> bool:
    """Whether to lie further from a panel's teacher is to be worse. A quantised one may be as far off as its arms."""
    spec = run.protocol.parts[part]
    teacher = run.protocol.arms.get(getattr(spec, "teacher", None) or "")
    checkpoint = run.find(SOURCE, teacher.model) if teacher and teacher.model else None
    return getattr(spec, "teacher_is_right", True) and not (checkpoint and is_quantised(checkpoint.facts))
