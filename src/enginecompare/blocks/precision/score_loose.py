"""`ec score` on loose files, with no run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from enginecompare.base.console import note, progress, warn
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import listing, resolve_name
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_figures import validate_arm
from enginecompare.blocks.precision.records import WindowRecord, WindowScores
from enginecompare.blocks.precision.result_files import Scored, write_panel
from enginecompare.blocks.precision.scored_panel import MEAN_OF, ScoredPanel, Series, default_bootstrap
from enginecompare.blocks.precision.top_files import stored_top_k
from enginecompare.layouts.fidelity import read_cli_score
from enginecompare.layouts.plans import read_plan
from enginecompare.layouts.positions import PANEL_NAMES
from enginecompare.layouts.reference_files import (
    find_rows,
    is_quick_tier,
    read_reference_set,
    read_teacher_set,
)
from enginecompare.layouts.row_sources import ReferenceFacts, RowSet
from enginecompare.protocol.fields import NAME
from enginecompare.protocol.model import with_default_pairs
from enginecompare.protocol.panels import TEACHER, PanelKind, pass_label
from enginecompare.runs import layout
from enginecompare.runs.artifacts import Artifact, Inputs, Provenance
from enginecompare.runs.redaction import Redactor
from enginecompare.sources.sketch_files import Shelf, window_key


@dataclass(frozen=True, kw_only=True)
class LooseRows:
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
    redactor: Redactor

    def write(self, name: str, record: Artifact, inputs: Inputs) -> None:
        record.provenance = Provenance.of(None, inputs)
        write_json(self.folder / name, self.redactor.apply(record.as_json()))


def score_loose(loose: LooseRows, out: Path, jobs: int) -> Scored:
    if not (loose.kind == "reference" and loose.source.is_file()):
        return _score(loose, None, out, jobs)
    shelf = Shelf.of_file(loose.source)
    with TemporaryDirectory() as scratch:
        windows, facts = shelf.windows(), ReferenceFacts(teacher=shelf.index.teacher)
        sketch = RowSet(windows, {one.id: Path(scratch, one.id) for one in windows}, shelf.index.vocab, facts, [])
        for window in windows:
            shelf.copy(window_key(window), sketch.files[window.id])
        return _score(replace(loose, kind="teacher", source=Path(scratch)), sketch, out, jobs)


def _score(loose: LooseRows, sketch: RowSet | None, out: Path, jobs: int) -> Scored:
    from enginecompare.blocks.precision.scoring import WindowScorer, in_parallel

    if (out / layout.RUN).exists() or out.is_file():
        raise InputError(f"{out} is a run or a file. Give --out a folder of its own.")
    folders = _labelled_folders(loose)
    source = sketch or _read_source(loose)
    windows, vocab = source.windows, loose.vocab or source.vocab
    files = {label: find_rows(label, folder, windows) for label, folder in folders.items()}
    for label, folder in folders.items():
        if unplanned := sorted(path.name for path in set(folder.glob("*.safetensors")) - set(files[label].values())):
            warn(f"Arm {label}: not in the plan, and so not scored: {listing(unplanned)}.")
    windows = _common_windows(loose, windows, files)
    top_k = _top_k(loose.top_k, files, windows)
    repeats = {arm: [pass_label(arm, 2)] for arm in loose.repeats}
    pairs = _pairs(loose, list(folders), repeats)
    if loose.kind == "pair":
        series = [
            Series(*pair) for pair in dict.fromkeys([*pairs, *((arm, later[0]) for arm, later in repeats.items())])
        ]
    else:
        series, files[TEACHER] = [Series(TEACHER, label) for label in folders], source.files
    if sketch and (top_k or vocab != source.vocab):
        raise InputError(f"A sketch takes full rows, over its own vocabulary of {source.vocab}.")
    scorer = WindowScorer(loose.kind, vocab, top_k, sketch is not None)
    cli_scores = {resolve_name("arm", arm, folders): read_cli_score(path) for arm, path in loose.cli_records.items()}
    out.mkdir(parents=True, exist_ok=True)

    def score(window: Window) -> dict[Series, WindowScores]:
        here = {label: paths[window.id] for label, paths in files.items() if window.id in paths}
        return scorer.score(window, [one for one in series if one.second in here], here)

    results = []
    with progress("Scoring", len(windows)) as advance:
        for scores in in_parallel(score, windows, jobs):
            results.append(scores)
            advance(1)
    head = PANEL_NAMES[loose.kind], loose.kind, top_k, default_bootstrap(loose.kind)
    source.facts.vocab = vocab
    records = [WindowRecord.of(window).noting_opening(window) for window in windows]
    panel = ScoredPanel(*head, records, source.facts, pairs, repeats, source.errors)
    roots = folders | {TEACHER: loose.source}
    for one in series:
        scored = [(window, scores[one]) for window, scores in zip(windows, results, strict=True) if one in scores]
        panel.add(
            one, scored, lambda label, w: f"<rows:{label}>/{files[label][w.id].relative_to(roots[label]).as_posix()}"
        )
    validations = [validate_arm(panel, arm, score, same_dump=loose.same_dump) for arm, score in cli_scores.items()]
    written = write_panel(panel, _Folder(out, Redactor({})), lambda path: PurePosixPath(path).name, {}, validations)
    if earlier := sorted({path.name for path in out.glob(f"{panel.name}-*")} - set(written.files)):
        warn(f"{out} still holds files of an earlier scoring, which are no part of this one: {listing(earlier)}.")
    return written


def _labelled_folders(loose: LooseRows) -> dict[str, Path]:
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
        if not NAME.fullmatch(label) or label in (TEACHER, "tails"):
            raise InputError(
                f"An arm cannot be named {label!r}: use letters, digits and . _ -, and neither `teacher` nor `tails`."
            )
    return folders


def _read_source(loose: LooseRows) -> RowSet:
    if loose.kind == "pair":
        vocab, windows = read_plan(loose.source)
        return RowSet(windows, {}, vocab, ReferenceFacts(), [])
    return (read_teacher_set if loose.kind == "teacher" else read_reference_set)(loose.source)


def _common_windows(loose: LooseRows, windows: list[Window], files: Mapping[str, dict[str, Path]]) -> list[Window]:
    if loose.kind == "reference" and any(map(is_quick_tier, files.values())):
        quick = next(paths for paths in files.values() if is_quick_tier(paths))
        note(f"Note: an arm is a dump of the quick tier, so only its {len(quick)} windows are scored.")
        windows = [window for window in windows if window.id in quick]
    for label, paths in files.items():
        missing = [window.id for window in windows if window.id not in paths]
        if missing and (label in loose.arms or loose.kind != "pair"):
            raise InputError(
                f"Arm {label} lacks window {listing(missing)}. Means over different windows cannot be compared."
            )
    return windows


def _top_k(asked: int | None, files: Mapping[str, dict[str, Path]], windows: list[Window]) -> int | None:
    if asked:
        return asked
    sizes = {
        label: stored_top_k(label, paths[window.id], window)
        for label, paths in files.items()
        for window in windows
        if window.id in paths
    }
    if len(set(sizes.values())) > 1:
        kinds = ", ".join(f"{label}: {f'top {size}' if size else 'full rows'}" for label, size in sizes.items())
        least = min(filter(None, sizes.values()))
        raise InputError(
            f"The arms would get different kinds of KL ({kinds}). Cut them all alike with --top-k {least}."
        )
    return next(iter(sizes.values()))


def _pairs(loose: LooseRows, labels: list[str], repeats: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    def side(text: str) -> str:
        if loose.kind == "pair":
            return resolve_name("arm", text, loose.arms)
        return MEAN_OF.join(resolve_name("arm", part, labels) for part in text.split(MEAN_OF))

    pairs = [(side(first), side(second)) for first, second in loose.pairs]
    if same := [first for first, second in pairs if first == second]:
        raise InputError(f"The pair {same[0]},{same[0]} compares an arm with itself.")
    if loose.kind == "pair":
        pairs = list(dict.fromkeys(pairs)) or with_default_pairs(list(loose.arms))
        if unpaired := [arm for arm in loose.arms if not any(arm in pair for pair in pairs)]:
            raise InputError(f"Arm {unpaired[0]} is in no pair, so it would not be scored. Add a --pair, or drop it.")
        return pairs
    return list(dict.fromkeys(pairs + [(arm, later[0]) for arm, later in repeats.items()]))
