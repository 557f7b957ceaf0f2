"""`ec build-prompts`: every panel's windows and every block's prompts."""

from collections.abc import Callable
from functools import cache, partial

from enginecompare.base.console import note, warn
from enginecompare.base.errors import InputError
from enginecompare.base.files import write_atomic
from enginecompare.base.hashing import fingerprint, sha256_bytes, sha256_file
from enginecompare.base.jsonio import Json, json_bytes
from enginecompare.base.text import counted, listing
from enginecompare.base.windows import Window
from enginecompare.precision.reference_files import read_reference_set
from enginecompare.precision.teacher_files import read_teacher_set
from enginecompare.prompts.chat_prompts import ChatPrompts
from enginecompare.prompts.documents import Library
from enginecompare.prompts.panel_windows import cut_prefix_windows, cut_windows, prefix_index, shared_row_counts
from enginecompare.prompts.plans import plan_bytes, registry_bytes
from enginecompare.prompts.prompt_set import load_tokenizer, prompts_folder
from enginecompare.protocol.panels import Panel
from enginecompare.runs import layout
from enginecompare.runs.run import Run
from enginecompare.sources.fetching import Fetched, is_fetched, locate
from enginecompare.steps.arms import inabilities

CACHE_PROBE_TEXT = "T/cache-probe.txt"
_PROBE_CHARACTERS_PER_TOKEN = 12
_WINDOW_KEYS = (
    "kind",
    "source",
    "folder",
    "documents",
    "lengths",
    "windows",
    "scored_rows",
    "bos",
    "tokens_sha256",
    "file_sha256",
)


def _fingerprint(run: Run) -> str:
    protocol = run.protocol
    material = {
        name: value
        for name, value in run.bundle.hashes.items()
        if name.rpartition("/")[2].lower() not in ("protocol.toml", "protocol.md")
    }
    return fingerprint(
        protocol.declared("tokenizer", "vocab", "pools", "documents", "tasks", "prompts"),
        protocol.sampling.thinking,
        {name: panel.declared(*_WINDOW_KEYS) for name, panel in protocol.panels.items()},
        protocol.block_t and protocol.block_t.declared("lengths", "contents", "cache_probe"),
        protocol.block_l and protocol.block_l.declared("contents"),
        run.inputs(*map(layout.source, protocol.prompt_sources)),
        material,
    )


def _unfetched(run: Run) -> list[str]:
    return [key for key in run.protocol.prompt_sources if not is_fetched(run, key)]


def prompts_state(run: Run) -> str:
    """`done`, `stale` or `to do`, by the records alone."""
    manifest = run.read(layout.PROMPTS, "prompts")
    if manifest is None:
        return "to do"
    return "done" if not _unfetched(run) and manifest["fingerprint"] == _fingerprint(run) else "stale"


def _next_commands(run: Run) -> str:
    """Only what the prompts need is fetched: measuring a server takes no weights."""
    missing = ",".join(_unfetched(run))
    return " && ".join(map(run.command, [*[f"fetch --only {missing}"] * bool(missing), "build-prompts"]))


def require_prompts(run: Run) -> None:
    if (state := prompts_state(run)) != "done":
        problem = "have not been built" if state == "to do" else "are older than the protocol or its sources"
        raise InputError(f"The prompts {problem}. Next: {_next_commands(run)}")


def build_prompts(run: Run) -> Json:
    if missing := _unfetched(run):
        raise InputError(f"The source {listing(missing)} has not been fetched. Next: {_next_commands(run)}")
    with run.step("build-prompts"):
        run.write(layout.UNABLE, "unable", {"unable": inabilities(run)}, {})
        if not _is_intact(run):
            _build(run)
    manifest = run.read(layout.PROMPTS, "prompts")
    assert manifest
    for message in manifest["warnings"]:
        warn(message)
    note("Prompts: " + ", ".join(f"{name} {count}" for name, count in manifest["counts"].items()))
    return {"counts": manifest["counts"], "sha256": fingerprint(manifest["files"]), "warnings": manifest["warnings"]}


def _is_intact(run: Run) -> bool:
    manifest = run.read(layout.PROMPTS, "prompts")
    if manifest is None or prompts_state(run) != "done":
        return False
    files = {prompts_folder(run) / name: value for name, value in manifest["files"].items()}
    files |= {run.folder / entry["path"]: entry["sha256"] for entry in manifest["provenance"]["inputs"]}
    return all(path.is_file() and sha256_file(path) == value for path, value in files.items())


def _build(run: Run) -> None:
    protocol = run.protocol
    tokenizer, find = load_tokenizer(run), cache(partial(locate, run))
    library = Library(protocol, tokenizer, find)
    files: dict[str, bytes] = {}
    records: dict[str, tuple[str, Json]] = {}
    details: Json = {"counts": {}, "warnings": []}

    for name, panel in protocol.panels.items():
        meta = _build_panel(name, panel, protocol.vocab, tokenizer.size, library, find, files)
        records[layout.panel_plan(name)] = "panel-plan", meta
        details["counts"][name] = counted(len(meta["windows"]), "window")
        details["warnings"] += meta.pop("warnings")
    if protocol.block_t or protocol.block_l:
        chat = ChatPrompts(run.bundle, tokenizer, library, find, files)
        indexes = {
            "t": protocol.block_t and chat.build_throughput(protocol.block_t),
            "l": protocol.block_l and chat.build_long_output(protocol.block_l),
        }
        for block, index in indexes.items():
            if index:
                records[layout.prompt_index(block)] = "prompt-index", index
                details["counts"][f"Block {block.upper()}"] = counted(
                    len(index.get("cells") or index["prompts"]), "prompt"
                )
        details |= {"selection": chat.selection, "warnings": details["warnings"] + chat.warnings}
    if protocol.block_t and (probe := protocol.block_t.cache_probe):
        files[CACHE_PROBE_TEXT] = (
            library.joined(probe.document).text[: _PROBE_CHARACTERS_PER_TOKEN * max(probe.lengths)].encode()
        )

    for name, data in files.items():
        write_atomic(prompts_folder(run) / name, data)
    for name, (schema, content) in records.items():
        run.write(name, schema, content, {})
    hashes = {name: sha256_bytes(data) for name, data in sorted(files.items())}
    manifest = {"fingerprint": _fingerprint(run), **details, "pools": library.pool_facts, "files": hashes}
    run.write(layout.PROMPTS, "prompts", manifest, run.inputs(*map(layout.source, protocol.prompt_sources), *records))


def _build_panel(
    name: str,
    panel: Panel,
    vocab: int | None,
    tokenizer_size: int,
    library: Library,
    find: Callable[[str], Fetched],
    files: dict[str, bytes],
) -> Json:
    own: dict[str, bytes] = {}
    reference: Json = {"teacher": panel.teacher, "top_k": panel.reference_top_k} if panel.kind == "reference" else {}
    published: Json = {}
    errors: list[str] = []
    documents = [document for key in panel.documents for document in library.documents(key)]
    if panel.source:
        source = find(panel.source)
        folder = source.folder / panel.folder
        found = read_teacher_set(folder) if panel.kind == "teacher" else read_reference_set(folder)
        windows, vocab, reference, errors = (
            found.windows,
            vocab or found.vocab,
            found.facts,
            getattr(found, "errors", []),
        )
        names = {window_id: path.relative_to(source.folder).as_posix() for window_id, path in found.files.items()}
        published = {
            window_id: {"file": file, "sha256": source.files.get(file) or sha256_file(source.folder / file)}
            for window_id, file in names.items()
        }
    elif panel.kind == "pair":
        cut = cut_prefix_windows(name, panel, documents)
        windows = [window for window, _ in cut]
        own = {window.labels["source_file"]: content for window, content in cut}
        own[f"{name}/index.json"] = json_bytes(prefix_index(windows))
    else:
        windows = cut_windows(name, panel, documents)
    vocab = vocab or tokenizer_size
    if not vocab:
        raise InputError(f"The vocabulary of panel {name} is not known: set `vocab` or `tokenizer`.")
    _require_expected_tokens(name, panel, windows, vocab)

    plans = {
        "cuteafd-plan": (f"plans/{name}.cuteafd-plan.json", plan_bytes(vocab, windows)),
        "vllm-registry": (f"plans/{name}.vllm-registry.json", registry_bytes(name, vocab, windows)),
    }
    own |= dict(plans.values())
    files |= own
    hashes = {file.rpartition("/")[2]: sha256_bytes(data) for file, data in own.items()}
    warnings = [
        f"{file} does not have the hash that the protocol expects."
        for file, value in panel.file_sha256.items()
        if hashes.get(file) != value
    ]
    if panel.windows and panel.kind != "pair" and len(windows) < panel.windows:
        warnings.append(
            f"Panel {name} asks for {panel.windows} windows, and its documents have text for {len(windows)}."
        )
    shared = shared_row_counts(windows)
    return {
        "panel": name,
        "kind": panel.kind,
        "source": panel.source,
        "vocab": vocab,
        "reference": reference | ({"top_k": min(reference["top_k"], vocab)} if "top_k" in reference else {}),
        "published": published,
        "errors": errors,
        "files": {kind: {"path": path, "sha256": sha256_bytes(data)} for kind, (path, data) in plans.items()},
        "windows": [window.describe() | {"shared_rows": count} for window, count in zip(windows, shared, strict=True)],
        "warnings": warnings,
    }


def _require_expected_tokens(name: str, panel: Panel, windows: list[Window], vocab: int) -> None:
    for window in windows:
        window.require_vocabulary(vocab)
    found = {window.id: window.sha256 for window in windows}
    if wrong := [window_id for window_id, value in panel.tokens_sha256.items() if found.get(window_id) != value]:
        raise InputError(
            f"In panel {name}, the tokens of {listing(wrong)} do not have the pinned hash: the tokenizer or the text "
            "is not the protocol's. To go on regardless, extend the protocol with "
            f'without = ["panels.{name}.tokens_sha256"].'
        )
