"""Building a panel's windows into the prompt set, and reading them back."""

from dataclasses import replace

from enginecompare.base.errors import InputError
from enginecompare.base.hashing import sha256_bytes, sha256_file
from enginecompare.base.jsonio import json_bytes
from enginecompare.base.text import capitalised, counted, listing
from enginecompare.base.windows import Window
from enginecompare.blocks.precision.records import PANEL_PLAN, PanelPlan, PublishedRows, WindowRecord
from enginecompare.blocks.precision.windows import cut_prefix_windows, cut_windows, shared_row_counts
from enginecompare.layouts.plans import labels_of, plan_bytes, read_plan, registry_bytes
from enginecompare.layouts.reference_facts import ReferenceFacts
from enginecompare.layouts.reference_files import read_reference_set
from enginecompare.layouts.teacher_files import read_teacher_set
from enginecompare.layouts.window_files import prefix_index
from enginecompare.prompts.building import PromptBuild
from enginecompare.prompts.prompt_set import checked_file
from enginecompare.protocol.panels import Panel
from enginecompare.runs.artifacts import Input
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import Fetched

_TOKENS_FILE = "cuteafd-plan"


def build_panel(build: PromptBuild, name: str, panel: Panel) -> None:
    plan = PanelPlan(
        panel=name,
        kind=panel.kind,
        source=panel.source,
        vocab=0,
        reference=ReferenceFacts(),
        published={},
        errors=[],
        files={},
        windows=[],
    )
    files: dict[str, bytes] = {}
    heading = capitalised(build.protocol.title_of(name))
    documents = [document for key in panel.documents for document in build.library.documents(key)]
    if panel.source:
        windows = _read_published(plan, panel, build.locate(panel.source))
    elif panel.takes_prefixes:
        cut, plan.text = cut_prefix_windows(name, panel, documents)
        windows = list(cut)
        files = {str(window.labels["source_file"]): content for window, content in cut.items()}
        files[f"{name}/index.json"] = json_bytes(prefix_index(windows))
    else:
        windows, plan.text = cut_windows(heading, panel, documents)
        if panel.kind == "reference":
            plan.reference = ReferenceFacts(teacher=panel.teacher, top_k=panel.reference_top_k)

    plan.vocab = build.protocol.vocab or plan.vocab or build.tokenizer.size
    if not plan.vocab:
        raise InputError(f"The vocabulary of panel {name} is not known: set `vocab` or `tokenizer`.")
    if plan.reference.top_k:
        plan.reference.top_k = min(plan.reference.top_k, plan.vocab)
    _require_expected_tokens(name, panel, windows, plan.vocab)
    for kind, data in (
        (_TOKENS_FILE, plan_bytes(plan.vocab, windows)),
        ("vllm-registry", registry_bytes(name, plan.vocab, windows)),
    ):
        plan.files[kind] = Input(path=f"plans/{name}.{kind}.json", sha256=sha256_bytes(data))
        files[plan.files[kind].path] = data
    plan.windows = list(map(WindowRecord.of, windows))
    for window, shared in zip(plan.windows, shared_row_counts(windows), strict=True):
        window.shared_rows = shared

    build.files |= files
    build.records[PANEL_PLAN.path(name)] = plan
    build.counts[name] = counted(len(windows), "window")
    hashes = {file.rpartition("/")[2]: sha256_bytes(data) for file, data in files.items()}
    for file, expected in panel.file_sha256.items():
        if hashes.get(file) != expected:
            build.warnings.append(f"{file} does not have the hash that the protocol expects.")
    if isinstance(panel.windows, int) and not panel.takes_prefixes and len(windows) < panel.windows:
        build.warnings.append(
            f"{heading} asks for {panel.windows} windows, and its documents have text for {len(windows)}."
        )


def _read_published(plan: PanelPlan, panel: Panel, source: Fetched) -> list[Window]:
    rows = (read_teacher_set if panel.kind == "teacher" else read_reference_set)(source.folder / panel.folder)
    plan.vocab, plan.reference, plan.errors = rows.vocab or 0, rows.facts, rows.errors
    for window_id, path in rows.files.items():
        file = path.relative_to(source.folder).as_posix()
        plan.published[window_id] = PublishedRows(file=file, sha256=source.files.get(file) or sha256_file(path))
    return rows.windows


def _require_expected_tokens(name: str, panel: Panel, windows: list[Window], vocab: int) -> None:
    for window in windows:
        window.require_vocabulary(vocab)
    hashes = {window.id: window.sha256 for window in windows}
    if wrong := [window_id for window_id, value in panel.tokens_sha256.items() if hashes.get(window_id) != value]:
        raise InputError(
            f"In panel {name}, the tokens of {listing(wrong)} do not have the pinned hash: the tokenizer or the text "
            "is not the protocol's. To go on regardless, extend the protocol with "
            f'without = ["panels.{name}.tokens_sha256"].'
        )


def load_windows(run: Run, plan: PanelPlan) -> list[Window]:
    tokens = plan.files[_TOKENS_FILE]
    _, windows = read_plan(checked_file(run, tokens.path, tokens.sha256))
    described = zip(windows, plan.windows, strict=True)
    return [replace(window, labels=labels_of(record.as_json())) for window, record in described]
