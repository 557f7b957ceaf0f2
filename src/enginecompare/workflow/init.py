"""`ec init`: a short, commented protocol from one line."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, write_atomic
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import resolve_name
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, load_protocol
from enginecompare.drafts.arm_forms import ArmSpec, safe_name
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import Drafter, Study, Wishes
from enginecompare.drafts.model_facts import TOKENIZER_FILES, WEIGHT_FILES, ModelFacts, examine_model
from enginecompare.drafts.presets import MARGINS, PRESETS, Preset
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.schema import editor_schema
from enginecompare.runs.settings import SETTINGS_FILE
from enginecompare.sources.image_pins import pinned_reference

SCHEMA_FILE = "protocol.schema.json"


@dataclass(frozen=True)
class CostEstimate:
    seconds: int
    assumes: str
    row_bytes: int


@dataclass(frozen=True)
class Drafted:
    protocol: Path
    arms: list[str]
    blocks: list[str]
    size: str
    estimate: CostEstimate
    reach: list[str]
    """What its gates can decide, in sentences."""

    def cost_in_words(self) -> str:
        cost = self.estimate
        disk = (
            f"{format_bytes(cost.row_bytes)} of rows (far less with --discard-rows)"
            if cost.row_bytes
            else "next to no disk"
        )
        return f"Size {self.size}: roughly {format_duration(cost.seconds)} on {cost.assumes}, and {disk}."


def init(folder: Path, wishes: Wishes) -> Drafted:
    if taken := [name for name in (PROTOCOL_FILE, SETTINGS_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already. Edit it, or name another folder.")
    if not wishes.arms:
        raise InputError("Name what to compare with --arm, as in: --arm Q8_0 --arm Q4_0")
    if wishes.model is None and (needy := [arm.name for arm in wishes.arms if arm.gives_rows or arm.names_model]):
        raise InputError(f"Arm {needy[0]} needs the model: give its Hub id or folder with --model.")
    model = examine_model(wishes.model) if wishes.model else None
    study = Study(wishes, model, _fitted(PRESETS[resolve_name("size", wishes.size, PRESETS)], model), list(wishes.arms))
    drafters = _drafters(study)
    if any(arm.is_made_from_model for arm in wishes.arms):
        study.require_weights()
    if "q" in drafters:
        study.require_weights()
        study.teacher = next(
            (arm for arm in study.arms if arm.value == "float32"), ArmSpec("float32", "dtype", "float32")
        )
        study.arms = list(dict.fromkeys([study.teacher, *study.arms]))

    draft = _draft(folder, study, list(drafters.values()))
    _validate(draft)
    for name, key in draft.secrets.items():
        _write_secret(folder / draft.places["secret_files"][name], key)
    write_atomic(folder / PROTOCOL_FILE, draft.text.encode())
    write_json(folder / SCHEMA_FILE, editor_schema())
    if any(draft.places.values()):
        write_atomic(folder / SETTINGS_FILE, draft.settings().encode())
    seconds, row_bytes = map(sum, zip(*(drafter.cost(study) for drafter in drafters.values()), strict=True))
    estimate = CostEstimate(round(seconds), study.rates.assumes, row_bytes)
    arms, reach = [arm.name for arm in study.arms], [line for one in drafters.values() for line in one.reach(study)]
    return Drafted(folder / PROTOCOL_FILE, arms, list(drafters), wishes.size, estimate, reach)


def _validate(draft: Draft) -> None:
    """Somewhere else, so that a refusal leaves nothing that would stand in the way of the corrected command."""
    with TemporaryDirectory() as scratch:
        write_atomic(Path(scratch, PROTOCOL_FILE), draft.text.encode())
        try:
            load_protocol(Path(scratch))
        except InputError as error:
            problem = str(error).replace(f"{scratch}/", "")
            raise InputError(f"These flags give no valid protocol, so nothing was written.\n{problem}") from None


def _write_secret(path: Path, key: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomic(path.with_name(".gitignore"), b"*\n")
    write_atomic(path, key.encode())
    path.chmod(0o600)
    note(f"A protocol is published, so the key in that command went to {path}.")


def _drafters(study: Study) -> dict[str, Drafter]:
    """By block: those that were asked for, or else those that suit the arms."""
    known = {block.name: block.drafter for block in BUILT_IN_BLOCKS if block.drafter}
    asked = [resolve_name("block", name, known) for name in study.wishes.blocks]
    chosen: dict[str, Drafter] = {}
    for name, drafter in known.items():
        if name in asked or (not asked and drafter.is_default(study, is_alone=not chosen)):
            chosen[name] = drafter
    reads = {drafter.reads for drafter in chosen.values()}
    if study.wishes.text and "text" not in reads:
        raise InputError("--text is for Block Q, which this study lacks. Prompts go in with --prompts.")
    if study.wishes.prompts and "prompts" not in reads:
        raise InputError(
            "--prompts is for Blocks T and L, which this study lacks. Text for Block Q goes in with --text."
        )
    if study.wishes.load and "t" not in chosen:
        raise InputError("--rates is for Block T, which this study lacks.")
    return chosen


def _fitted(preset: Preset, model: ModelFacts | None) -> Preset:
    """Cut down to the model's context."""
    context = (model and model.context_tokens) or 2**20
    lengths = tuple(length for length in preset.lengths if length + preset.max_tokens <= context) or (context // 2,)
    caps = tuple(dict.fromkeys(min(cap, context * 3 // 4) for cap in preset.caps))
    return replace(
        preset,
        window_tokens=min(preset.window_tokens, context),
        lengths=lengths,
        caps=caps,
        max_tokens=min(preset.max_tokens, context // 2),
    )


def _draft(folder: Path, study: Study, drafters: list[Drafter]) -> Draft:
    names, model = [arm.name for arm in study.wishes.arms], study.model
    title = f"{names[1]} against {names[0]}" if len(names) == 2 else ", ".join(names)
    draft = Draft(folder, f"#:schema {SCHEMA_FILE}\n# Edit freely until the first `ec run`, which freezes it.\n")
    draft.keys(format=1, title=f"{model.repo}: {title}" if model else title, tokenizer="tokenizer" if model else None)
    _write_sources(draft, model, study.arms)
    _write_arms(draft, study.arms)
    first_with_prompts = next((drafter for drafter in drafters if drafter.reads == "prompts"), None)
    for drafter in drafters:
        if drafter is first_with_prompts:
            study.write_prompts(draft)
        drafter.write(draft, study)
    _write_comparisons(draft, study, drafters)
    return draft


def _write_sources(draft: Draft, model: ModelFacts | None, arms: list[ArmSpec]) -> None:
    if model:
        draft.section("What `ec fetch` brings or makes. The place of each local source is in ec.toml.")
        files = {"tokenizer": model.patterns(TOKENIZER_FILES)}
        if any(arm.is_made_from_model or arm.names_model for arm in arms):
            files["model"] = model.patterns(WEIGHT_FILES)
        for key, patterns in files.items():
            if model.folder:
                draft.local_source(key, model.folder, patterns)
            else:
                draft.table("sources", key, kind="hf-model", repo=model.repo, revision=model.revision, include=patterns)
    made = [arm.value for arm in arms if arm.kind == "quantisation"]
    for quantisation in dict.fromkeys(["F16", *made] if set(made) - {"F32"} else made):
        origin = "model" if quantisation in ("F16", "F32") else "gguf-F16"
        draft.table("sources", f"gguf-{quantisation}", kind="gguf", of=origin, quantisation=quantisation)
    for arm in arms:
        if arm.kind == "gguf":
            draft.local_source(f"file-{safe_name(arm.name)}", Path(arm.value))
        elif arm.kind == "image":
            draft.table("sources", f"image-{safe_name(arm.name)}", kind="image", reference=pinned_reference(arm.value))


def _write_arms(draft: Draft, arms: list[ArmSpec]) -> None:
    draft.section("The ways to run the model. Each takes its engine's own options under `settings`.")
    for arm in arms:
        table, weights = ("arms", arm.name), "model" if arm.names_model else None
        if arm.kind == "dtype":
            draft.table(*table, engine="transformers", model="model", settings={"dtype": arm.value})
        elif arm.gives_rows:
            source = f"gguf-{arm.value}" if arm.kind == "quantisation" else f"file-{safe_name(arm.name)}"
            draft.table(*table, engine="llama-cpp-python", model=source)
        elif arm.kind == "image":
            words = draft.without_secrets(arm.name, arm.arguments)
            draft.table(*table, engine="container", image=f"image-{safe_name(arm.name)}", model=weights, command=words)
        elif arm.kind == "command":
            command = draft.portable_command(f"command-{arm.name}", draft.without_secrets(arm.name, arm.arguments))
            draft.table(*table, engine="command", model=weights, command=command)
        else:
            draft.table(*table, engine="url")
            draft.places["urls"][arm.name] = arm.value


def _write_comparisons(draft: Draft, study: Study, drafters: list[Drafter]) -> None:
    baseline, *candidates = study.wishes.arms if len(study.wishes.arms) > 1 else study.arms
    draft.section(
        "The questions, declared before anything is measured. Each measure gets a verdict; `ec gate` applies the"
        " margins."
    )
    unit = "window" if draft.few_documents else None
    for candidate in candidates:
        if measures := [name for drafter in drafters for name in drafter.measures(study, baseline, candidate)]:
            draft.list_entry(
                "comparisons", baseline=baseline.name, candidate=candidate.name, measures=measures, unit=unit
            )
    shown = {"kl", "top1", "speed", "errors", *(["goodput"] if study.wishes.load else [])}
    draft.table("margins", **MARGINS.model_dump(include=shown))
