"""Where a teacher's sketches outlast a run: in the cache, and in a file that is given away."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from enginecompare.base.console import progress, warn
from enginecompare.base.errors import InputError
from enginecompare.base.files import link_or_copy
from enginecompare.base.hashing import fingerprint, sha256_file
from enginecompare.base.jsonio import write_json
from enginecompare.base.text import capitalised
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.panel_state import PanelState
from enginecompare.blocks.precision.records import CapturedWindow
from enginecompare.blocks.precision.row_files import RowBlocks, RowRule
from enginecompare.blocks.precision.sketch import TOP, read_sketch, reduced, write_sketch
from enginecompare.blocks.precision.windows import describe_text
from enginecompare.engines.arms import arm_engine, what_it_does
from enginecompare.engines.external import given_url
from enginecompare.engines.identity import Identity
from enginecompare.layouts.reference_files import read_teacher_set
from enginecompare.prompts.prompt_set import load_tokenizer
from enginecompare.protocol.panels import TEACHER
from enginecompare.sources.fetching import locate
from enginecompare.sources.record import SOURCE
from enginecompare.sources.sketch_files import (
    INDEX,
    Shelf,
    ShelvedWindow,
    SketchIndex,
    spelling_sha256,
    window_key,
    write_sketch_file,
)


def cache_folder(state: PanelState) -> Path | None:
    """By all that decides the teacher's rows, whatever a study calls it and its sources."""
    run, arm = state.run, state.arm_of[TEACHER]
    if given_url((engine := arm_engine(run, arm)).setup) or (stamp := engine.build_stamp()) is None:
        return None
    declared, *sources = what_it_does(run, arm, capture=True)
    assert isinstance(declared, dict)
    # A path in a setting may lead to other bytes tomorrow.
    if "{path:" in json.dumps(declared):
        return None
    roles = ("model", "drafter", "image", "checkout", "build")
    unnamed = {key: key in roles or value for key, value in declared.items()}
    form = state.plan.vocab, TOP, state.spec.prefill_context
    return run.settings.cache_dir / "sketches" / fingerprint(unnamed, sources, stamp, run.record.hardware, form)[:32]


def _shelf(state: PanelState) -> Shelf | None:
    if state.spec.windows_from:
        source = locate(state.run, state.spec.windows_from)
        return Shelf.of_file(source.folder / next(iter(source.files)))
    folder = cache_folder(state)
    with suppress(InputError):  # it is only a cache
        return Shelf(folder, SketchIndex.read(folder / INDEX)) if folder else None
    return None


def take_from_shelf(state: PanelState, window_ids: Collection[str]) -> int:
    """Returns how many of these windows the teacher need not be run for."""
    if not window_ids or (shelf := _shelf(state)) is None:
        return 0
    record, index, taken = state.record(TEACHER), shelf.index, 0
    identity = Identity.model_validate(index.identity)
    if record.windows.keys() - window_ids and record.identity != identity:
        return 0
    for window in (window for window in state.load_windows() if window.id in window_ids):
        key, path = window_key(window), state.rows_path(TEACHER, window.id)
        earlier = state.rows_sha256(TEACHER, window.id)
        if key not in index.windows or earlier not in (None, index.windows[key].sha256):
            continue
        with nullcontext() if shelf.archive else suppress(InputError):
            shelf.copy(key, path)
            sketch, source = read_sketch(path, window, state.plan.vocab)
            stored = {"sha256": source.sha256, "bytes": path.stat().st_size, "dtype": "F32", "width": 2 * sketch.top}
            origin = {"fingerprint": state.fingerprint(TEACHER, window.id), "seconds": 0, "launch": None}
            record.windows[window.id] = CapturedWindow.model_validate(stored | origin | {"build": identity.digest})
            taken += 1
    if taken:
        state.set_engine(TEACHER, index.engine, identity)
    return taken


def _index(state: PanelState, windows: Sequence[Window]) -> SketchIndex:
    record = state.record(TEACHER)
    shelved = {window_key(window): ShelvedWindow(sha256=record.windows[window.id].sha256) for window in windows}
    identity = record.identity.as_json() if record.identity else {}
    return SketchIndex(vocab=state.plan.vocab, engine=record.engine or {}, identity=identity, windows=shelved)


def put_in_cache(state: PanelState, windows: Sequence[Window]) -> None:
    if (folder := cache_folder(state)) is None:
        return
    index, earlier = _index(state, windows), _shelf(state)
    if earlier and earlier.index.identity == index.identity:
        index.windows = earlier.index.windows | index.windows
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        for window in windows:
            link_or_copy(state.rows_path(TEACHER, window.id), folder / f"{window_key(window)}.safetensors")
        write_json(folder / INDEX, index)


def sketch_of_run(state: PanelState, out: Path, top: int) -> SketchIndex:
    """Write the sketch of a panel's teacher to one file, with what a stranger needs to know of it."""
    run, windows, arm = state.run, state.load_windows(), state.spec.teacher
    if not (arm and state.spec.kind == "teacher"):
        raise InputError(f"{capitalised(state.title)} has no teacher of its own with full rows.")
    files = {window: state.rows_path(TEACHER, window.id) for window in windows}
    if any(
        not path.is_file() or sha256_file(path) != state.rows_sha256(TEACHER, one.id) for one, path in files.items()
    ):
        raise InputError(
            f"The teacher's rows are not all in {run.data}. Next: {run.command('capture', arm, '--redo', 'all')}"
        )
    index, checkpoint = _index(state, windows), run.find(SOURCE, run.protocol.arms[arm].model)
    index.teacher, index.text = arm, describe_text(run, state.name)
    index.tokenizer = spelling_sha256(load_tokenizer(run).pieces(), windows)
    if checkpoint:
        index.model, index.checkpoint = checkpoint.description, checkpoint.facts
    if draw := state.plan.draw:
        index.draw = draw.model_copy(update={"is_whole": draw.is_whole and len(windows) == len(state.windows)})
    if not state.is_public:
        warn(_HOLDS_ITS_TEXT)
    return _written(out, index, files, None if state.spec.sketch else top)


def sketch_of_folder(teacher: Path, out: Path, top: int, vocab: int | None) -> SketchIndex:
    """The same for a teacher's full rows outside a run, which do not say what made them."""
    full = read_teacher_set(teacher)
    with RowBlocks([(TEACHER, full.files[full.windows[0].id])], full.windows[0], _RULE, vocab or full.vocab) as blocks:
        index = SketchIndex(
            vocab=blocks.vocab, engine={}, identity={}, windows={}, model=str(full.facts.model_revision)
        )
    warn(_HOLDS_ITS_TEXT)
    return _written(out, index, {window: full.files[window.id] for window in full.windows}, top)


_RULE = RowRule(superset=False)
_HOLDS_ITS_TEXT = "A sketch holds the tokens of its text. Give it only to those who may read that text."


def _written(out: Path, index: SketchIndex, files: Mapping[Window, Path], top: int | None) -> SketchIndex:
    """With `top`, the files hold full rows."""
    if out.exists():
        raise InputError(f"{out} exists already. Give --out the name of a new file.")
    index.longest, index.windows, sketches = max(len(window.tokens) for window in files), {}, {}
    with TemporaryDirectory() as scratch, progress("Writing the sketch", len(files)) as advance:
        for window, path in files.items():
            key = window_key(window)
            sketches[key] = Path(scratch, key) if top else path
            if top:
                with RowBlocks([(TEACHER, path)], window, _RULE, index.vocab) as blocks:
                    write_sketch(sketches[key], window, reduced(window, blocks.distributions(), index.vocab, top=top))
            labels = {name: str(window.labels.get(name, "")) for name in ("doc_id", "domain")} | {
                "window_id": window.id
            }
            index.windows[key] = ShelvedWindow.model_validate({"sha256": sha256_file(sketches[key]), **labels})
            advance(1)
        write_sketch_file(out, index, sketches)
    return index
