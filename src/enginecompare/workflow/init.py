"""`ec init`: a short, commented protocol from one line."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from enginecompare.base.console import format_duration, note
from enginecompare.base.errors import InputError
from enginecompare.base.files import format_bytes, write_atomic
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import resolve_name
from enginecompare.blocks.registry import BUILT_IN_BLOCKS, load_protocol
from enginecompare.drafts.arm_tables import ArmTables
from enginecompare.drafts.builds import Builds
from enginecompare.drafts.casting import cast, seat_teacher
from enginecompare.drafts.draft import Draft
from enginecompare.drafts.drafter import MARGINS, Drafter, Study, Wishes
from enginecompare.drafts.paths import paths_between
from enginecompare.engines.llama_cpp.build import Build
from enginecompare.protocol.bundle import PROTOCOL_FILE
from enginecompare.protocol.model import ARMS_IN_TITLE, Pair, editor_schema
from enginecompare.runs.settings import SETTINGS_FILE, load_settings
from enginecompare.sources.places import program_path
from enginecompare.sources.releases import PACKAGE

SCHEMA_FILE = "protocol.schema.json"
_DRAFTERS = {block.drafter: block.letter for block in BUILT_IN_BLOCKS if block.drafter}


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
    understood: list[str]
    """What was read of the user's files, and what is done with it."""

    def cost_in_words(self) -> str:
        cost = self.estimate
        disk = f"up to {format_bytes(cost.row_bytes)} of" if cost.row_bytes else "next to no"
        return f"Size {self.size}: roughly {format_duration(cost.seconds)} on {cost.assumes}, and {disk} disk."


def init(folder: Path, wishes: Wishes) -> Drafted:
    if taken := [name for name in (PROTOCOL_FILE, SETTINGS_FILE) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already. Edit it, or name another folder.")
    builds = Builds(load_settings({}))
    study = cast(wishes, builds)
    drafters = _drafters(study)
    if any(drafter.has_teacher for drafter in drafters):
        seat_teacher(study)
        drafters = _with_paths(study, drafters)

    draft = _draft(folder, builds, study, list(drafters))
    _validate(draft)
    draft.write_secrets()
    write_atomic(folder / PROTOCOL_FILE, draft.text.encode())
    write_json(folder / SCHEMA_FILE, editor_schema())
    if any(draft.places.values()):
        write_atomic(folder / SETTINGS_FILE, draft.settings().encode())
    seconds, row_bytes = map(sum, zip(*(drafter.cost(study) for drafter in drafters), strict=True))
    estimate = CostEstimate(round(seconds), study.rates.assumes, row_bytes)
    understood = [
        *(study.own_prompts.in_words() if study.own_prompts else ()),
        *(line for one in drafters for line in one.sends(study)),
    ]
    arms, reach = [arm.name for arm in study.arms], [line for one in drafters for line in one.reach(study)]
    return Drafted(
        folder / PROTOCOL_FILE, arms, list(dict.fromkeys(drafters.values())), wishes.size, estimate, reach, understood
    )


def _with_paths(study: Study, drafters: dict[Drafter, str]) -> dict[Drafter, str]:
    """Work out what the changes between the arms call for. That may take a drafter more."""
    pairs = (pair for one in drafters if one.has_teacher for pair in one.pairs(study) if one.measures(study, *pair))
    study.paths = {pair: paths_between(study, *pair) for pair in pairs}
    return {one: letter for one, letter in _DRAFTERS.items() if one in drafters or one.is_called_for(study)}


def _validate(draft: Draft) -> None:
    """Somewhere else, so that a refusal leaves nothing that would stand in the way of the corrected command."""
    with TemporaryDirectory() as scratch:
        write_atomic(Path(scratch, PROTOCOL_FILE), draft.text.encode())
        try:
            load_protocol(Path(scratch))
        except InputError as error:
            problem = str(error).replace(f"{scratch}/", "")
            raise InputError(f"These flags give no valid protocol, so nothing was written.\n{problem}") from None


def _drafters(study: Study) -> dict[Drafter, str]:
    """Each with its block: those that were asked for, or else those that suit the arms."""
    wishes = study.wishes
    asked = [resolve_name("block", name, dict.fromkeys(_DRAFTERS.values())) for name in wishes.blocks]
    chosen: dict[Drafter, str] = {}
    for drafter, letter in _DRAFTERS.items():
        is_alone = not any(one.reads == "text" for one in chosen)
        if (letter in asked and drafter.suits(study)) if asked else drafter.is_default(study, is_alone):
            chosen[drafter] = letter
    if not chosen:
        raise InputError("These arms can do none of the blocks that were asked for.")
    reads, has_q = {drafter.reads for drafter in chosen}, "q" in chosen.values()
    if (wishes.teacher or study.generates) and not has_q:
        raise InputError("The teacher and generated text are those of Block Q, which this study lacks.")
    lacking = "arms that give rows, and here only the teacher does" if has_q else "Block Q, which this study lacks"
    if wishes.text and "text" not in reads:
        raise InputError(f"--text is for {lacking}. Prompts go in with --prompts.")
    of_windows = wishes.windows or wishes.window_tokens or wishes.whole_text or wishes.like_llama_perplexity
    if (wishes.max_size or wishes.exact_rows) and not ("text" in reads and (study.teacher or wishes.exact_rows)):
        raise InputError("--max-size and --exact-rows are for files that give rows, and the first needs a teacher.")
    if of_windows and "text" not in reads:
        raise InputError(f"Windows are for {lacking}.")
    if study.wishes.prompts and "prompts" not in reads:
        raise InputError(
            "--prompts is for Blocks T and L, which this study lacks. Text for Block Q goes in with --text."
        )
    for flag, value, letter in (
        ("--rates", wishes.load, "t"),
        ("--lengths", wishes.lengths, "t"),
        ("--recall", wishes.recall, "l"),
    ):
        if value and letter not in chosen.values():
            raise InputError(f"{flag} is for Block {letter.upper()}, which this study lacks.")
    if (wishes.answer_field or wishes.check or wishes.split) and not wishes.prompts:
        raise InputError("--answer-field, --check and --split say how to read --prompts, which is not given.")
    if study.is_graded and "l" not in chosen.values():
        note(f"{wishes.prompts} has answers, but only Block L grades them, and this study lacks it.")
    return chosen


def _draft(folder: Path, builds: Builds, study: Study, drafters: list[Drafter]) -> Draft:
    draft, model = Draft(folder), study.model
    tables = ArmTables(draft, builds, model)
    draft.section("What `ec fetch` brings or makes. The place of each local source is in ec.toml.")
    tokenizer = tables.tokenizer() if model else None
    tables.write(study.arms)
    first_with_prompts = next((drafter for drafter in drafters if drafter.reads_prompts(study)), None)
    for drafter in drafters:
        if drafter is first_with_prompts:
            study.write_prompts(draft)
        drafter.write(draft, study)
    _write_comparisons(draft, study, drafters)
    draft.open_with(
        f"#:schema {SCHEMA_FILE}\n# Edit freely until the first `ec run`, which freezes it.\n",
        format=2,
        title=f"{model.repo}: {ARMS_IN_TITLE}" if model else ARMS_IN_TITLE,
        tokenizer=tokenizer,
        llama_cpp=_llama_cpp(tables, study),
        max_size=study.wishes.max_size,
    )
    tables.write_locks()
    return draft


def _llama_cpp(tables: ArmTables, study: Study) -> str | None:
    """A build to pin for reading the GGUF's tokenizer and for quantising, unless this machine has one."""
    reads_gguf = study.model and study.model.file
    quantises = any(
        arm.kind == "quantisation" and (arm.engine != "llama-cpp-python" or any(arm.making)) for arm in study.arms
    )
    builds = tables.builds
    if not (reads_gguf or quantises):
        return None
    if not any(source.package == PACKAGE for source in builds.by_key.values()):
        for folder, key in [(None, None), *tables.folders.items()]:
            build = Build.find(builds.machine, folder)
            if build and build.library and (not quantises or program_path(builds.machine, folder, "llama-quantize")):
                return key
    return builds.pin(PACKAGE, "")


def _write_comparisons(draft: Draft, study: Study, drafters: list[Drafter]) -> None:
    draft.section(
        "The questions, declared before anything is measured. Each measure gets a verdict; `ec gate` applies the"
        " margins."
    )
    declared: dict[Pair, list[str]] = {}
    for drafter in drafters:
        for first, second in drafter.pairs(study):
            if measures := drafter.measures(study, first, second):
                declared.setdefault((first.name, second.name), []).extend(measures)
    for (first_name, second_name), measures in declared.items():
        draft.list_entry("comparisons", baseline=first_name, candidate=second_name, measures=measures)
    shown = {"kl", "speed", "errors"} if declared else set()
    shown |= {"goodput"} if study.wishes.load else set()
    shown |= {"passed"} if study.is_graded or study.wishes.recall else set()
    if margins := MARGINS.model_dump(include=shown) | dict(study.wishes.margins):
        draft.table("margins", **margins)
    else:
        draft.section(
            "There are none: files of different sizes are ranked. To have one picked, set `max_size` at the top."
        )
