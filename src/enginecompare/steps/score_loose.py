"""`ec score` on loose files, with no run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from enginecompare.base.console import note, progress, warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import Json, write_json
from enginecompare.base.text import listing, resolve_name
from enginecompare.base.windows import Window
from enginecompare.precision.arm_folders import find_rows, is_quick_tier
from enginecompare.precision.cli_records import read_cli_score, validate_against_cli
from enginecompare.precision.columns import WindowScores
from enginecompare.precision.reference_files import read_reference_set, write_reference_manifest, write_reference_rows
from enginecompare.precision.row_files import RowBlocks, RowRule
from enginecompare.precision.scored_panel import MEAN_OF, TEACHER, ScoredPanel, Series, default_bootstrap
from enginecompare.precision.teacher_files import read_teacher_set
from enginecompare.precision.top_files import stored_top_k
from enginecompare.prompts.plans import read_plan
from enginecompare.protocol.panels import PanelKind, pass_label
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Inputs, artifact, provenance
from enginecompare.runs.private import Placeholders
from enginecompare.steps.panel_output import Scored, write_panel

_PANEL_NAMES = {"teacher": "pa", "reference": "pb", "pair": "q2"}


@dataclass(frozen=True, kw_only=True)
class LooseFiles:
    kind: PanelKind
    source: Path
    """The teacher's folder, the reference's folder or the plan."""
    arms: Mapping[str, Path]
    pairs: Sequence[tuple[str, str]] = ()
    repeats: Mapping[str, Path] = field(default_factory=dict)
    """By arm: the folder of a second pass."""
    cli_records: Mapping[str, Path] = field(default_factory=dict)
    same_dump: bool = True
    vocab: int | None = None
    top_k: int | None = None


@dataclass
class _Folder:
    folder: Path
    placeholders: Placeholders

    def write(self, name: str, schema: str, body: Json, inputs: Inputs) -> None:
        write_json(self.folder / name, self.placeholders.apply(artifact(schema, body, provenance(None, inputs))))


def score_loose(loose: LooseFiles, out: Path, jobs: int) -> Scored:
    from enginecompare.precision.scoring import WindowScorer, in_parallel

    if (out / layout.RUN).exists() or out.is_file():
        raise InputError(f"{out} is a run or a file. Give --out a folder of its own.")
    folders = _labelled_folders(loose)
    windows, teacher_files, vocab, facts, errors = _read_source(loose)
    files = {label: find_rows(label, folder, windows) for label, folder in folders.items()}
    for label, folder in folders.items():
        if unplanned := sorted(path.name for path in set(folder.glob("*.safetensors")) - set(files[label].values())):
            warn(f"Arm {label}: not in the plan, and so not scored: {listing(unplanned)}.")
    windows = _common_windows(loose, windows, files)
    top_k = _top_k(loose.top_k, files, windows)
    repeats = {arm: [pass_label(arm, 2)] for arm in loose.repeats}
    pairs = _pairs(loose, list(folders), repeats)
    if loose.kind == "pair":
        series = [Series(*pair) for pair in dict.fromkeys([*pairs, *((arm, own[0]) for arm, own in repeats.items())])]
    else:
        series, files[TEACHER] = [Series(TEACHER, label) for label in folders], teacher_files
    scorer = WindowScorer(loose.kind, vocab, top_k)
    cli_scores = {resolve_name("arm", arm, folders): read_cli_score(path) for arm, path in loose.cli_records.items()}
    out.mkdir(parents=True, exist_ok=True)

    def score(window: Window) -> dict[Series, WindowScores]:
        here = {label: own[window.id] for label, own in files.items() if window.id in own}
        return scorer.score(window, [one for one in series if one.second in here], here)

    results = []
    with progress("Scoring", len(windows)) as advance:
        for scores in in_parallel(score, windows, jobs):
            results.append(scores)
            advance(1)
    head = _PANEL_NAMES[loose.kind], loose.kind, top_k, default_bootstrap(loose.kind)
    panel = ScoredPanel(
        *head, [window.describe() for window in windows], facts | {"vocab": vocab}, pairs, repeats, errors
    )
    roots = folders | {TEACHER: loose.source}
    for one in series:
        scored = [(window, scores[one]) for window, scores in zip(windows, results, strict=True) if one in scores]
        panel.add(
            one, scored, lambda label, w: f"<rows:{label}>/{files[label][w.id].relative_to(roots[label]).as_posix()}"
        )
    validations = [validate_against_cli(panel, arm, own, same_dump=loose.same_dump) for arm, own in cli_scores.items()]
    written = write_panel(panel, _Folder(out, Placeholders({})), str, {}, validations)
    if earlier := sorted({path.name for path in out.glob(f"{panel.name}-*")} - set(written.files)):
        warn(f"{out} still holds files of an earlier scoring, which are no part of this one: {listing(earlier)}.")
    return written


def _labelled_folders(loose: LooseFiles) -> dict[str, Path]:
    if len(loose.arms) < (2 if loose.kind == "pair" else 1):
        raise InputError(
            f"There is nothing to score: give {'two arms' if loose.kind == 'pair' else 'an arm'} with --arm NAME=DIR."
        )
    if loose.cli_records and loose.kind != "reference":
        raise InputError("--cli-records goes with --reference.")
    folders = dict(loose.arms)
    for arm, folder in loose.repeats.items():
        if arm not in loose.arms or pass_label(arm, 2) in folders:
            raise InputError(f"--repeat {arm}=DIR needs an arm {arm}, and no arm named {pass_label(arm, 2)}.")
        folders[pass_label(arm, 2)] = folder
    for label in folders:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", label) or label in (TEACHER, "tails"):
            raise InputError(
                f"An arm cannot be named {label!r}: use letters, digits and . _ -, and neither `teacher` nor `tails`."
            )
    return folders


def _read_source(loose: LooseFiles) -> tuple[list[Window], dict[str, Path], int | None, Json, list[str]]:
    if loose.kind == "pair":
        vocab, windows = read_plan(loose.source)
        return windows, {}, loose.vocab or vocab, {}, []
    if loose.kind == "teacher":
        teacher = read_teacher_set(loose.source)
        return teacher.windows, teacher.files, loose.vocab or teacher.vocab, teacher.facts, []
    reference = read_reference_set(loose.source)
    return reference.windows, reference.files, loose.vocab or reference.vocab, reference.facts, reference.errors


def _common_windows(loose: LooseFiles, windows: list[Window], files: Mapping[str, dict[str, Path]]) -> list[Window]:
    if loose.kind == "reference" and any(map(is_quick_tier, files.values())):
        quick = next(own for own in files.values() if is_quick_tier(own))
        note(f"Note: an arm is a dump of the quick tier, so only its {len(quick)} windows are scored.")
        windows = [window for window in windows if window.id in quick]
    for label, own in files.items():
        missing = [window.id for window in windows if window.id not in own]
        if missing and (label in loose.arms or loose.kind != "pair"):
            raise InputError(
                f"Arm {label} lacks window {listing(missing)}. Means over different windows cannot be compared."
            )
    return windows


def _top_k(asked: int | None, files: Mapping[str, dict[str, Path]], windows: list[Window]) -> int | None:
    if asked:
        return asked
    sizes = {
        label: stored_top_k(label, own[window.id], window)
        for label, own in files.items()
        for window in windows
        if window.id in own
    }
    if len(set(sizes.values())) > 1:
        kinds = ", ".join(f"{label}: {f'top {size}' if size else 'full rows'}" for label, size in sizes.items())
        least = min(filter(None, sizes.values()))
        raise InputError(
            f"The arms would get different kinds of KL ({kinds}). Cut them all alike with --top-k {least}."
        )
    return next(iter(sizes.values()))


def _pairs(loose: LooseFiles, labels: list[str], repeats: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    def side(text: str) -> str:
        if loose.kind == "pair":
            return resolve_name("arm", text, loose.arms)
        return MEAN_OF.join(resolve_name("arm", part, labels) for part in text.split(MEAN_OF))

    pairs = [(side(first), side(second)) for first, second in loose.pairs]
    if same := [first for first, second in pairs if first == second]:
        raise InputError(f"The pair {same[0]},{same[0]} compares an arm with itself.")
    if loose.kind == "pair":
        pairs = list(dict.fromkeys(pairs)) or [(labels[0], arm) for arm in list(loose.arms)[1:]]
        if unpaired := [arm for arm in loose.arms if not any(arm in pair for pair in pairs)]:
            raise InputError(f"Arm {unpaired[0]} is in no pair, so it would not be scored. Add a --pair, or drop it.")
        return pairs
    return list(dict.fromkeys(pairs + [(arm, own[0]) for arm, own in repeats.items()]))


def make_reference(teacher: Path, out: Path, top_k: int, vocab: int | None) -> Json:
    """Cut a teacher's full rows down to a reference of top-k log-probs plus a tail."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Give --out a new folder.")
    found, files, width = read_teacher_set(teacher), {}, 0
    with progress("Making the reference", len(found.windows)) as advance:
        for window in found.windows:
            with RowBlocks(
                [(TEACHER, found.files[window.id])], window, RowRule(superset=False), vocab or found.vocab
            ) as blocks:
                width, rows = blocks.vocab, blocks.distributions()
                files[window.id] = write_reference_rows(out / f"{window.id}.safetensors", window, rows, top_k, width)
            advance(1)
    write_reference_manifest(out, found.windows, files, width, str(found.facts["model_revision"]))
    return {
        "reference": str(out),
        "windows": len(files),
        "teacher_bytes": sum(path.stat().st_size for path in found.files.values()),
        "reference_bytes": sum(file["bytes"] for file in files.values()),
    }
