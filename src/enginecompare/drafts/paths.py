"""Which paths the changes between a study's arms call for."""

from contextlib import suppress
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.gpus import has_gpu
from enginecompare.changes.arms import run_changes
from enginecompare.changes.change import SAMPLER_DEFAULTS, Change, EnginePath, is_among, paths_of
from enginecompare.changes.checkpoints import header_changes, traits_of
from enginecompare.drafts.arm_forms import ArmSpec, declared_keys
from enginecompare.drafts.drafter import Study
from enginecompare.engines.arms import is_built_in
from enginecompare.protocol.model import Arm


def _declared(arm: ArmSpec) -> Arm:
    keys = {key: value for key, value in declared_keys(arm, arm.arguments).items() if value}
    build = arm.build or (arm.folder and str(arm.folder))
    model = None if arm.kind == "url" else arm.value
    return Arm.model_validate({"engine": arm.engine, **keys}).model_copy(update={"build": build, "model": model})


def _of_headers(*arms: ArmSpec) -> list[Change]:
    with suppress(InputError):  # a model that is still to be fetched or made
        if all(arm.kind in ("gguf", "checkpoint") and arm.value for arm in arms):
            return header_changes(*(traits_of(Path(arm.value).expanduser()) for arm in arms))
    return []


def paths_between(study: Study, baseline: ArmSpec, candidate: ArmSpec) -> list[EnginePath]:
    """Beyond prefill, which every panel exercises. A file's own tokenizer and template are tried in any case."""
    is_model = baseline == study.teacher
    changes = list(run_changes(None if is_model else _declared(baseline), _declared(candidate)))
    if not is_built_in(candidate.engine or ""):
        changes = [change for change in changes if change.kind != "setting"]
    if candidate.engine != "ollama":  # ec's requests override these, so there is nothing to exercise
        changes = [change for change in changes if not is_among(change.name, SAMPLER_DEFAULTS)]
    if is_model:
        changes = [change for change in changes if change.paths != ("prefill", "decoding")]
    is_sweep = is_model and baseline.precision != candidate.precision
    paths = paths_of([*changes, *([] if is_sweep else _of_headers(baseline, candidate))])
    # Of a server that may differ in anything, a long context is tried only where it is soon done.
    is_too_slow = any(change.kind == "everything" for change in changes) and not has_gpu()
    return [path for path in paths if path != "prefill" and not (path == "long" and is_too_slow)]
