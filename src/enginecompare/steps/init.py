"""`ec init`: a short, commented protocol from one line."""

from dataclasses import dataclass, replace
from pathlib import Path

from enginecompare.audit.differences import MIN_CLUSTERS
from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, write_atomic
from enginecompare.base.jsonio import Json, write_json
from enginecompare.base.text import read_bytes, resolve_name
from enginecompare.prompts.records import MAX_RECORD_FILE_BYTES, read_records
from enginecompare.protocol.bundle import DEFAULT_PROTOCOL, PROTOCOL_FILE, find_protocol, load_bundle
from enginecompare.protocol.schema import editor_schema
from enginecompare.runs.settings import SETTINGS_FILE
from enginecompare.sources.image_pins import pinned_reference
from enginecompare.sources.patterns import visible_files
from enginecompare.steps.init_arms import ArmSpec, safe_name
from enginecompare.steps.init_draft import Draft, toml_value
from enginecompare.steps.init_model import TOKENIZER_FILES, WEIGHT_FILES, ModelFacts, examine_model
from enginecompare.steps.init_presets import PRESETS, Preset, estimate

SCHEMA_FILE = "protocol.schema.json"
_DEFAULT_PROMPTS = "stage0/small/throughput.toml"


@dataclass(frozen=True, kw_only=True)
class Wishes:
    arms: list[ArmSpec]
    model: str | None = None
    text: Path | None = None
    prompts: Path | None = None
    text_field: str | None = None
    size: str = "small"
    blocks: tuple[str, ...] = ()


def init(folder: Path, wishes: Wishes) -> Json:
    if taken := [name for name in (PROTOCOL_FILE, SETTINGS_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already. Edit it, or name another folder.")
    if not wishes.arms:
        raise InputError("Name what to compare with --arm, as in: --arm Q8_0 --arm Q4_0")
    if wishes.model is None and (
        needy := [arm.name for arm in wishes.arms if arm.gives_rows or "{model}" in " ".join(arm.arguments)]
    ):
        raise InputError(f"Arm {needy[0]} needs the model: give its Hub id or folder with --model.")
    model = examine_model(wishes.model) if wishes.model else None
    blocks = _blocks(wishes, model)
    preset = _fitted(PRESETS[resolve_name("size", wishes.size, PRESETS)], model)
    arms = _with_teacher(wishes.arms) if "q" in blocks else wishes.arms

    draft = Draft(folder)
    names = (
        " against ".join(arm.name for arm in reversed(wishes.arms))
        if len(wishes.arms) == 2
        else ", ".join(arm.name for arm in wishes.arms)
    )
    draft.lines = [f"#:schema {SCHEMA_FILE}", "# Edit freely until the first `ec run`, which freezes it.", "format = 1"]
    draft.lines += [
        f"title = {toml_value(f'{model.repo}: {names}' if model else names)}",
        *['tokenizer = "tokenizer"'] * bool(model),
    ]
    _write_sources(draft, model, arms)
    _write_arms(draft, arms)
    served = [arm for arm in wishes.arms if not (arm.kind == "dtype" and model and not model.has_chat_template)]
    if wishes.text and "q" not in blocks:
        raise InputError("--text is for Block Q, which this study lacks. Prompts go in with --prompts.")
    if "q" in blocks:
        _write_documents(draft, wishes)
        _write_panel(draft, arms, preset)
    if wishes.prompts and blocks == "q":
        raise InputError(
            "--prompts is for Blocks T and L, which this study lacks. Text for Block Q goes in with --text."
        )
    if blocks != "q":
        _write_blocks(draft, wishes, blocks, [arm.name for arm in served or wishes.arms], preset)
    _write_comparisons(draft, wishes.arms, arms, blocks, served or wishes.arms)

    write_atomic(folder / PROTOCOL_FILE, "\n".join([*draft.lines, ""]).encode())
    write_json(folder / SCHEMA_FILE, editor_schema())
    if any(draft.places.values()):
        write_atomic(folder / SETTINGS_FILE, draft.settings().encode())
    load_bundle(folder)
    captured, weights = (
        sum(arm.gives_rows for arm in arms),
        model.weights if model and any(a.gives_rows for a in arms) else None,
    )
    cost = estimate(preset, blocks, captured, len(served), weights, model.config.get("vocab_size", 0) if model else 0)
    return {
        "protocol": str(folder / PROTOCOL_FILE),
        "arms": [arm.name for arm in arms],
        "blocks": list(blocks),
        "size": wishes.size,
        "estimate": cost,
    }


def describe_estimate(made: Json) -> str:
    cost = made["estimate"]
    disk = (
        f"{format_bytes(cost['row_bytes'])} of rows (far less with --discard-rows)"
        if cost["row_bytes"]
        else "next to no disk"
    )
    return f"Size {made['size']}: roughly {format_duration(cost['seconds'])} on {cost['assumes']}, and {disk}."


def _blocks(wishes: Wishes, model: ModelFacts | None) -> str:
    has_weights = bool(model and model.patterns(WEIGHT_FILES[:1]))
    if wishes.blocks:
        blocks = "".join(resolve_name("block", name, "qtl") for name in wishes.blocks)
    else:
        blocks = "q" * (has_weights and any(arm.gives_rows for arm in wishes.arms))
        blocks += "t" * (model is None or model.has_chat_template or not blocks)
        if model and "t" not in blocks:
            note(f"{model.repo} has no chat template, so only its precision is measured.")
    if not has_weights and ("q" in blocks or any(arm.kind in ("dtype", "quantisation") for arm in wishes.arms)):
        raise InputError(
            "Block Q's teacher, and arms that are made here, need --model with weights in .safetensors files."
        )
    return blocks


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


def _is_teacher(arm: ArmSpec) -> bool:
    return (arm.kind, arm.value) == ("dtype", "float32")


def _with_teacher(arms: list[ArmSpec]) -> list[ArmSpec]:
    return arms if any(map(_is_teacher, arms)) else [ArmSpec("float32", "dtype", "float32"), *arms]


def _write_sources(draft: Draft, model: ModelFacts | None, arms: list[ArmSpec]) -> None:
    if model:
        draft.section("What `ec fetch` brings or makes. The place of each local source is in ec.toml.")
        needs_weights = any(
            arm.kind in ("dtype", "quantisation") or "{model}" in " ".join(arm.arguments) for arm in arms
        )
        for key, patterns in [("tokenizer", TOKENIZER_FILES), *[("model", WEIGHT_FILES)] * needs_weights]:
            if model.folder:
                draft.local_source(key, model.folder, model.patterns(patterns))
            else:
                draft.table(
                    f"sources.{key}",
                    kind="hf-model",
                    repo=model.repo,
                    revision=model.revision,
                    include=model.patterns(patterns),
                )
    made = [arm.value for arm in arms if arm.kind == "quantisation"]
    for quantisation in dict.fromkeys(["F16"] * bool(set(made) - {"F32"}) + made):
        origin = "model" if quantisation in ("F16", "F32") else "gguf-F16"
        draft.table(f"sources.gguf-{quantisation}", kind="gguf", of=origin, quantisation=quantisation)
    for arm in arms:
        if arm.kind == "gguf":
            draft.local_source(f"file-{safe_name(arm.name)}", Path(arm.value))
        elif arm.kind == "image":
            draft.table(f"sources.image-{safe_name(arm.name)}", kind="image", reference=pinned_reference(arm.value))


def _key(name: str) -> str:
    return toml_value(name) if "." in name else name


def _write_arms(draft: Draft, arms: list[ArmSpec]) -> None:
    draft.section("The ways to run the model. Each takes its engine's own options under `settings`.")
    for arm in arms:
        table, weights = f"arms.{_key(arm.name)}", "model" if "{model}" in " ".join(arm.arguments) else None
        if arm.kind == "dtype":
            draft.table(table, engine="transformers", model="model", settings={"dtype": arm.value})
        elif arm.gives_rows:
            source = f"gguf-{arm.value}" if arm.kind == "quantisation" else f"file-{safe_name(arm.name)}"
            draft.table(table, engine="llama-cpp-python", model=source)
        elif arm.kind == "image":
            draft.table(
                table, engine="container", image=f"image-{safe_name(arm.name)}", model=weights, command=arm.arguments
            )
        elif arm.kind == "command":
            command = draft.portable_command(f"command-{arm.name}", arm.arguments)
            draft.table(table, engine="command", model=weights, command=command)
        else:
            draft.table(table, engine="url")
            draft.places["urls"][arm.name] = arm.value


def _texts_in(path: Path, text_field: str | None) -> list[str]:
    """Reads every file now, so that a fault in one shows before anything is written."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = [path / name for name in visible_files(path)] if path.is_dir() else [path]
    records = [
        r for file in files for r in read_records(str(file), read_bytes(file, MAX_RECORD_FILE_BYTES), text_field)
    ]
    if not (texts := [text for record in records if (text := record.text(text_field).strip())]):
        raise InputError(f"{path} holds no text.")
    return texts


def _write_documents(draft: Draft, wishes: Wishes) -> None:
    if wishes.text:
        draft.few_documents = len(_texts_in(wishes.text, wishes.text_field)) < MIN_CLUSTERS
        if draft.few_documents:
            note(
                f"{wishes.text} holds fewer than four documents, so intervals are by window and speak for this text"
                " only."
            )
        draft.section("Your text: a document for each file, or for each record of a JSON Lines or CSV file.")
        draft.local_source("text", wishes.text)
        draft.table("documents.text", source="text", field=wishes.text_field)
        return
    draft.section(
        "Public-domain prose and code. Your own text would say more about your own use: see `ec init --text`."
    )
    draft.table(
        "sources.text",
        **load_bundle(find_protocol(DEFAULT_PROTOCOL)).protocol.sources["docutils"].model_dump(exclude_defaults=True),
    )
    draft.table("documents.text", source="text", skip_chars=4096)


def _write_panel(draft: Draft, arms: list[ArmSpec], preset: Preset) -> None:
    teacher = next(filter(_is_teacher, arms)).name
    others = [arm.name for arm in arms if arm.name != teacher] or [teacher]
    draft.section(
        "Block Q: each arm's next-token distributions against the teacher's. Add `passes = { ARM = 2 }` for a noise"
        " floor."
    )
    draft.table(
        "panels.pa",
        kind="teacher",
        teacher=teacher,
        arms=others,
        documents=["text"],
        lengths=[preset.window_tokens],
        windows=preset.windows,
    )


def _write_blocks(draft: Draft, wishes: Wishes, blocks: str, arms: list[str], preset: Preset) -> None:
    draft.section("The prompts of Blocks T and L.")
    if wishes.prompts:
        texts = _texts_in(wishes.prompts, wishes.text_field)[: preset.prompts]
        draft.local_source("prompts", wishes.prompts)
        draft.table("tasks.prompts", source="prompts", field=wishes.text_field, take=len(texts))
        # Room for the longest prompt with its frame, at a cautious three bytes a token.
        longest = 128 * (2 + max(len(text.encode()) for text in texts) // (3 * 128))
        preset = replace(preset, lengths=tuple(dict.fromkeys(max(length, longest) for length in preset.lengths)))
    else:
        draft.table("tasks.prompts", file=_DEFAULT_PROMPTS, take=preset.prompts)
    if "t" in blocks:
        draft.section(
            "Block T: prompts are filled up to each length, and sent at each level of concurrency.\nThe drift repeat"
            " shows how much the machine itself wanders."
        )
        draft.table(
            "block_t",
            arms=arms,
            lengths=preset.lengths,
            levels=preset.levels,
            replicates=preset.replicates,
            max_tokens=preset.max_tokens,
            contents={"prompts": {"tasks": ["prompts"]}},
            warmup={"length": preset.lengths[0], "content": "prompts"},
            drift={"lengths": preset.lengths[:1], "replicates": 2},
        )
    if "l" in blocks:
        draft.section("Block L: long replies, in stages.")
        window = min(4096, preset.caps[0] // 2)
        draft.table(
            "block_l",
            arms=arms,
            contents={"prompts": {"tasks": ["prompts"]}},
            stages={
                f"L{number}": {"cap": cap, "replicates": preset.long_replicates}
                for number, cap in enumerate(preset.caps, 1)
            },
            analysis={"window": window, "ngram": min(50, window // 8), "rate_bucket": window // 2},
        )


def _write_comparisons(
    draft: Draft, chosen: list[ArmSpec], arms: list[ArmSpec], blocks: str, served: list[ArmSpec]
) -> None:
    baseline, *candidates = chosen if len(chosen) > 1 else arms
    draft.section(
        "The questions, declared before anything is measured. Each measure gets a verdict; `ec gate` applies the"
        " margins."
    )
    for candidate in candidates:
        measures = ["pa.kl", "pa.top1"] * ("q" in blocks and baseline.gives_rows and candidate.gives_rows)
        if baseline in served and candidate in served:
            measures += ["t.decode", "t.ttft"] * ("t" in blocks) + ["l.loops"] * ("l" in blocks)
        if measures:
            unit = "window" if draft.few_documents else None
            draft.table("[comparisons]", baseline=baseline.name, candidate=candidate.name, measures=measures, unit=unit)
    # The smallest grid has 20 requests, and no failure among so few rules out a rate of 13%, not of 10%.
    draft.table("margins", kl=0.005, top1=0.02, speed=0.1, errors=0.15)
