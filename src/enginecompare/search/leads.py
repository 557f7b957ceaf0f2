"""What either search arrives at, and the command with which a stranger would see the same."""

import shlex
from dataclasses import dataclass, field, replace

from enginecompare.base.text import ec_command
from enginecompare.changes.record import origin_key, teachers_of
from enginecompare.engines.arms import arm_engine
from enginecompare.engines.external import given_url
from enginecompare.engines.options import as_flags
from enginecompare.protocol.sources import GgufSource, HubSource, PinnedBuild
from enginecompare.runs.run import Run
from enginecompare.search.records import CauseKind
from enginecompare.search.trials import Variant
from enginecompare.sources.places import model_path


@dataclass(frozen=True)
class Lead:
    """A suspect, before its variants are measured on fresh text."""

    worse: Variant
    better: Variant
    kind: CauseKind
    names: list[str]
    text: str
    remedy: str
    shown: tuple[Variant, Variant] | None = None
    """A good and a bad arm that reproduce it. By default they are the run's own."""


@dataclass
class Outcome:
    worse: Variant
    better: Variant
    """The whole gap lies between these two."""
    leads: list[Lead] = field(default_factory=list)
    groups: dict[tuple[str, ...], Variant] = field(default_factory=dict)
    """For the map: some tensors, and the variant that takes only those from the arm."""


def with_override(variant: Variant, key: str, value: object) -> Variant | None:
    """With a flag in place of a header's key, if its engine has such a flag."""
    arm = variant.arm
    if arm.engine != "llama-server" or value is None or "override-kv" in arm.settings:
        return None
    spelt = f"{value:.6g}" if isinstance(value, float) else str(value).lower()
    settings = arm.settings | {"override-kv": f"{key}={type(value).__name__}:{spelt}"}
    return replace(variant, arm=arm.model_copy(update={"settings": settings}))


def _weights(run: Run, key: str | None) -> str:
    source = run.protocol.sources.get(key or "")
    if isinstance(source, GgufSource) and source.is_plain:
        return source.quantisation
    if isinstance(source, HubSource) and not model_path(run, key or "").is_file():
        return f"{source.repo}@{source.revision}"
    return str(model_path(run, key)) if key else ""


def _form(run: Run, variant: Variant) -> str:
    """As `ec init` takes an arm."""
    setup = arm_engine(variant.placed(run, variant.arm.like or ""), variant.arm.like or "").setup
    arm, build = setup.arm, setup.sources.get("build")
    if url := given_url(setup):
        return url
    if arm.engine == "command":
        return f"command:{shlex.join(arm.command)}"
    version = build.version if isinstance(build, PinnedBuild) else setup.paths.get("build")
    settings = {name: str(value).lower() if value is False else value for name, value in arm.settings.items()}
    flags = shlex.join([*arm.command[1:], *as_flags(settings)])
    return f"{arm.engine}{f'@{version}' * bool(version)}:{_weights(run, arm.model)} {flags}".strip()


def reproduction(run: Run, good: Variant, bad: Variant) -> str:
    """It names paths and URLs of this machine, and so is never stored."""
    protocol = run.protocol
    teacher = next((protocol.arms[name] for name in teachers_of(protocol)), good.arm)
    model = _weights(run, origin_key(protocol, teacher.model))
    arms = ["--arm", f"good={_form(run, good)}", "--arm", f"bad={_form(run, bad)}"]
    return f"{ec_command('init', 'repro', '--model', model, *arms, '--blocks', 'q')} && ec run --protocol repro"
