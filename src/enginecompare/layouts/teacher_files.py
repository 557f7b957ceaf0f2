"""A teacher's folder: rows, token arrays and a manifest."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import expecting_layout, read_object
from enginecompare.base.windows import Window, last_rows
from enginecompare.layouts.plans import read_token_array, require_distinct
from enginecompare.layouts.reference_facts import ReferenceFacts, RowSet
from enginecompare.sources import teacher_set


def read_teacher_set(folder: Path) -> RowSet:
    path = folder / teacher_set.MANIFEST
    manifest = read_object(path)
    windows, files = [], {}
    with expecting_layout(path, "a teacher's manifest"):
        for entry in manifest["logit_files"]:
            window_id, array = entry["window_id"], inside(folder, teacher_set.tokens_file(entry["window_id"]))
            tokens = read_token_array(array)
            if entry.get("token_ids_sha256", actual := sha256_file(array)) != actual:
                raise InputError(f"{array} does not have the hash that {path} gives for window {window_id}.")
            labels = {
                "teacher_file": entry["path"],
                "doc_id": str(entry.get("document_id", window_id)),
                "domain": str(entry.get("domain", "text")),
            }
            windows.append(Window(window_id, tokens, last_rows(len(tokens), entry.get("scored_rows")), labels))
            files[window_id] = inside(folder, entry["path"])
        facts = ReferenceFacts(model_revision=manifest.get("model_revision"), manifest_sha256=sha256_file(path))
    require_distinct(windows, path)
    for mask in sorted((folder / teacher_set.ARRAYS).glob("causal-mask-*.npy")):
        if not np.all(np.load(mask, allow_pickle=False) == 1):
            raise InputError(f"{mask} masks some positions out, but every position is scored.")
        facts.masks = facts.masks | {mask.name: sha256_file(mask)}
    return RowSet(windows, files, manifest.get("vocab_size"), facts, [])


def describe_captured_teacher(folder: Path, windows: Sequence[Window], model: str) -> None:
    """Put tokens and a manifest beside captured rows, so that they can also be scored as loose files."""
    entries = []
    for window in windows:
        array = io.BytesIO()
        np.save(array, window.tokens.astype("<i4"))
        write_atomic(folder / teacher_set.tokens_file(window.id), array.getvalue())
        labels = str(window.labels["doc_id"]), str(window.labels["domain"])
        entry = teacher_set.manifest_entry(folder, window.id, f"{window.id}.safetensors", *labels)
        entries.append(entry | {"scored_rows": len(window.rows)})
    teacher_set.write_teacher_manifest(folder, model, entries)
