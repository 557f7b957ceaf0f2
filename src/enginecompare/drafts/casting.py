"""From what was asked for to a study: which model it is of, what each arm can do, and who is the teacher."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from enginecompare.base.console import note
from enginecompare.base.errors import InputError
from enginecompare.base.text import resolve_name
from enginecompare.drafts.arm_forms import (
    LLAMA_SERVER,
    ArmSpec,
    checkpoint_name,
    parse_arms,
    safe_name,
    with_weights_it_takes,
)
from enginecompare.drafts.builds import Builds
from enginecompare.drafts.drafter import ON_A_GPU, PRESETS, Preset, Study, Wishes, is_quick
from enginecompare.drafts.model_facts import ModelFacts, examine_model
from enginecompare.engines.llama_cpp.build import Build
from enginecompare.sources.gguf_header import read_gguf

NO_TEACHER = "none"
_EXACT_CACHE = ("--cache-type-k", "f32", "--cache-type-v", "f32")


def cast(wishes: Wishes, builds: Builds) -> Study:
    if not wishes.arms:
        raise InputError("Name what to compare with --arm, as in: --arm Q8_0 --arm Q4_0")
    if sketch := next((arm for arm in wishes.arms if arm.kind == "sketch"), None):
        raise InputError(f"{sketch.value} is a sketch, and can only be the teacher. Give it with --teacher.")
    asked = _asked_teacher(wishes)
    everyone = list(dict.fromkeys([*filter(None, [asked]), *wishes.arms]))
    # Without --model, any checkpoint of the model has its tokenizer.
    named = wishes.model or next(
        (arm.value for arm in everyone if arm.kind in ("gguf", "checkpoint") and arm.value), None
    )
    if wishes.model is None and (needy := [arm.name for arm in everyone if arm.is_made_from_model or arm.names_model]):
        raise InputError(f"Arm {needy[0]} needs the model: give its Hub id, folder or .gguf file with --model.")
    model = examine_model(named) if named else None
    model_file = model.file if model else None
    has_bindings = find_spec("llama_cpp") and not Build.find(builds.machine, None)
    gguf_engine = "llama-cpp-python" if has_bindings and not model_file else LLAMA_SERVER

    def placed(arm: ArmSpec, *, teaches: bool = False) -> ArmSpec:
        arm = replace(arm, value="") if arm.kind == "checkpoint" and arm.value == named else arm
        needs_rows = arm.engine is None or (teaches and not arm.folder)
        return builds.fitted(with_weights_it_takes(arm, gguf_engine, model_file), needs_rows=needs_rows)

    arms = list(map(placed, wishes.arms))
    study = Study(replace(wishes, arms=arms), model, _fitted(wishes, model), list(arms))
    if any(arm.is_made_from_model for arm in everyone) and not study.has_weights:
        raise InputError(
            "Block Q's teacher, and arms that are made here, need --model: a .gguf file, or weights in .safetensors"
            " files."
        )
    can_teach = wishes.teacher is None and bool(wishes.model) and study.has_weights
    study.generates = _generates(study, has_teacher=bool(asked) or can_teach)
    if asked and asked.kind == "sketch" and study.generates:
        raise InputError(f"{asked.value} is a sketch, against which only arms that give full rows can be measured.")
    if asked:
        study.teacher = next((arm for arm in arms if arm.name == asked.name), None) or placed(asked)
        # For generated text, a server's top log-probs of a prompt will do.
        if not (study.teacher.gives_rows or (study.generates and study.teacher.is_served)):
            reason = f": {study.teacher.why_no_rows}" if study.teacher.why_no_rows else ""
            raise InputError(f"{asked.name} gives no full rows of logits, so it cannot be the teacher{reason}.")
    elif can_teach and (study.generates or any(arm.gives_rows for arm in arms)):
        study.teacher = _default_teacher(study, partial(placed, teaches=True))
    instead = "It is judged by the text that it generates, which takes far longer" if study.generates else None
    for arm in (arm for arm in arms if arm.engine == LLAMA_SERVER and not arm.gives_rows):
        note(f"{arm.name} gives no full rows: {arm.why_no_rows}. {instead or 'Its precision is not measured'}.")
    return study


def _generates(study: Study, has_teacher: bool) -> bool:
    """Whether Block Q is to have a panel of generated text. Unasked, it is for arms that give no rows."""
    wishes, is_possible = study.wishes, has_teacher and bool(study.model and study.model.has_chat_template)
    if wishes.generated or wishes.conditions:
        if not is_possible:
            raise InputError(
                "Generated text is scored by a teacher, through the model's chat template. Give --model with its"
                " weights and template, or its tokenizer and --teacher."
            )
        return True
    if not is_possible or all(arm.gives_rows for arm in study.served):
        return False
    if wishes.blocks:
        return "q" in map(str.casefold, wishes.blocks)
    if study.is_small or wishes.teacher or any(arm.gives_rows for arm in wishes.arms):
        return True
    note("To measure precision too, with the whole model on this machine as the teacher, add --blocks q,t.")
    return False


def seat_teacher(study: Study) -> None:
    """For a study with Block Q."""
    if study.teacher is None and sum(arm.gives_rows for arm in study.arms) < 2:
        raise InputError(
            "Block Q needs a teacher, or two arms that give rows. The teacher and arms that are made here need --model"
            " with weights, or --teacher."
        )
    if study.teacher and study.teacher not in study.arms:
        study.arms.insert(0, study.teacher)
    _require_one_vocabulary(study)
    _require_widest_teacher(study)


def _asked_teacher(wishes: Wishes) -> ArmSpec | None:
    names = {arm.name.casefold(): arm for arm in wishes.arms}
    if wishes.teacher is None or (wishes.teacher.casefold() == NO_TEACHER and NO_TEACHER not in names):
        return None
    if arm := names.get(wishes.teacher.casefold()):
        return arm
    try:
        teacher, *others = parse_arms([wishes.teacher])
    except InputError as error:
        arms = ", ".join(arm.name for arm in wishes.arms)
        raise InputError(
            f"--teacher takes one of the arms ({arms}), `none`, or the form of a new arm. {error}"
        ) from None
    if others:
        raise InputError(f"--teacher takes one arm, and {wishes.teacher} is {1 + len(others)}.")
    return _among(wishes.arms, teacher)


def _among(arms: list[ArmSpec], teacher: ArmSpec) -> ArmSpec:
    """The arm that is the same as the teacher, or else the teacher under a name that none has."""

    def nature(arm: ArmSpec) -> tuple[object, ...]:
        place = Path(arm.value).expanduser().resolve() if arm.kind == "gguf" else arm.value
        return arm.kind, place, arm.making, arm.arguments, arm.engine, arm.version, arm.folder

    is_taken = any(arm.name.casefold() == teacher.name.casefold() for arm in arms)
    renamed = replace(teacher, name=f"{teacher.name}-teacher") if is_taken else teacher
    return next((arm for arm in arms if nature(arm) == nature(teacher)), renamed)


def _default_teacher(study: Study, placed: Callable[[ArmSpec], ArmSpec]) -> ArmSpec:
    """The model itself: a GGUF as it is, and otherwise in float32. It needs no torch if no arm does."""
    assert study.model
    with_rows = [arm for arm in study.arms if arm.gives_rows]
    like = next((arm for arm in with_rows if arm.engine == LLAMA_SERVER), None)
    version, folder = (like.version, like.folder) if like else (None, None)
    on_its_build = partial(ArmSpec, engine=LLAMA_SERVER, version=version, folder=folder)
    if file := study.model.file:
        teacher = on_its_build(safe_name(checkpoint_name(file)), "gguf", str(file))
    elif all(arm.engine == LLAMA_SERVER for arm in with_rows) and (
        with_rows or not study.model.why_not_converted_here()
    ):
        teacher = on_its_build("F32", "quantisation", "F32", _EXACT_CACHE)
    else:
        teacher = ArmSpec("float32", "dtype", "float32")
    return _among(study.arms, placed(teacher))


def _require_one_vocabulary(study: Study) -> None:
    if study.model is None or study.model.file is None:
        return
    for arm in (arm for arm in study.arms if arm.kind == "gguf"):
        if (vocab := read_gguf(Path(arm.value).expanduser()).vocab) != (wanted := study.model.config["vocab_size"]):
            raise InputError(
                f"{arm.value} has a vocabulary of {vocab:,} tokens, and {study.model.file} one of {wanted:,}. They are"
                " different models, whose precision cannot be compared."
            )


def _require_widest_teacher(study: Study) -> None:
    """Otherwise the better file would lie further from it, and be called worse."""
    teacher, widest = study.teacher, max(study.arms, key=lambda arm: arm.file_facts.bits_per_weight or 0)
    own, most = teacher and teacher.file_facts.bits_per_weight, widest.file_facts.bits_per_weight or 0
    if teacher and own and most > 1.01 * own:
        raise InputError(
            f"{widest.name} has {most:.1f} bits per weight, and the teacher {teacher.name} only {own:.1f}. Make the"
            f" widest file the teacher, with --teacher {widest.name}, or do without one, with --teacher none."
        )


def _fitted(wishes: Wishes, model: ModelFacts | None) -> Preset:
    """Cut down to the model's context."""
    preset, context = PRESETS[resolve_name("size", wishes.size, PRESETS)], (model and model.context_tokens) or 2**20
    if (wishes.window_tokens or 0) > context:
        raise InputError(f"--window-tokens is {wishes.window_tokens:,}, and the model's context {context:,}.")
    if (longest := max((*wishes.recall, *wishes.lengths), default=0)) >= context:
        raise InputError(
            f"A prompt of {longest:,} tokens leaves no room for a reply in the model's context of {context:,}."
        )
    if is_quick(wishes.arms):
        preset = replace(preset, **ON_A_GPU[resolve_name("size", wishes.size, PRESETS)])
    lengths = tuple(length for length in preset.lengths if length + preset.max_tokens <= context) or (context // 2,)
    return replace(
        preset,
        window_tokens=wishes.window_tokens or min(preset.window_tokens, context),
        lengths=lengths,
        caps=tuple(dict.fromkeys(min(cap, context * 3 // 4) for cap in preset.caps)),
        generated_tokens=min(preset.generated_tokens, context // 2),
        max_tokens=min(preset.max_tokens, context // 2),
    )
