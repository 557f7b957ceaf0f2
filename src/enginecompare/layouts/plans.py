"""Plans and registries: a panel's windows, serialised as the study's capture tools take them."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import Json, expecting_layout, read_json, read_object
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.layouts.window_names import labels_in_id, length_label

ROW_CONVENTION = "row r = distribution after tokens[0..r], predicting tokens[r+1]"
_REGISTRY_SCHEMA = "engine-compare.vllm-registry/1"
_DEFAULT_SCORED_ROWS = 4096


def _compact(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def plan_bytes(vocab: int, windows: Sequence[Window]) -> bytes:
    entries = [
        {"window_id": w.id, "tokens": w.tokens.tolist(), "tokens_sha256": w.sha256, "positions": w.rows.tolist()}
        for w in windows
    ]
    return _compact({"vocab": vocab, "windows": entries})


def registry_bytes(panel: str, vocab: int, windows: Sequence[Window]) -> bytes:
    head = {"schema": _REGISTRY_SCHEMA, "panel": panel, "vocab": vocab, "row_convention": ROW_CONVENTION}
    entries = [{"window_id": w.id, "tokens": w.tokens.tolist(), "rows": w.rows.tolist()} for w in windows]
    return _compact(head | {"windows": entries})


def labels_of(described: Json) -> Json:
    """The labels among the fields that `Window.describe` gives."""
    sizes = ("window_id", "n_tokens", "tokens_sha256", "first_row", "last_row", "n_rows")
    return {key: value for key, value in described.items() if key not in sizes}


def read_token_array(path: Path) -> Array:
    try:
        tokens: Array = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the token array {path}: {error}") from error
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1:
        raise InputError(f"{path} should hold one row of integers, not {tokens.dtype} {list(tokens.shape)}.")
    return tokens.astype(np.int64)


def read_plan(path: Path) -> tuple[int | None, list[Window]]:
    """The vocabulary, if stated, and the windows of a plan, a registry, an index of window files or a list."""
    content = read_json(path)
    with expecting_layout(path, "a plan, a registry or an index of windows"):
        entries = content["windows"] if isinstance(content, dict) else content
        meta = path.with_name(path.name.rsplit(".", 2)[0] + ".meta.json")
        described = read_object(meta)["windows"] if meta.is_file() else []
        labels = {entry["window_id"]: labels_of(entry) for entry in described}
        windows = [
            _indexed_window(path, entry) if "file" in entry else _listed_window(path, entry, labels)
            for entry in entries
        ]
        vocab = content.get("vocab") if isinstance(content, dict) else None
    require_distinct(windows, path)
    return vocab, windows


def require_distinct(windows: Sequence[Window], where: Path) -> None:
    seen: set[str] = set()
    for window in windows:
        if window.id in seen:
            raise InputError(f"{where} lists the window {window.id} twice.")
        seen.add(window.id)
    if not windows:
        raise InputError(f"{where} lists no window, so there is nothing to score.")


def _listed_window(path: Path, entry: Json, labels: dict[str, Json]) -> Window:
    in_array = "tokens" not in entry and "tokens_npy" in entry
    tokens = read_token_array(path.parent / entry["tokens_npy"]) if in_array else np.array(entry["tokens"])
    rows = entry.get("positions", entry.get("rows"))
    rows = last_rows(len(tokens), entry.get("n_score", _DEFAULT_SCORED_ROWS)) if rows is None else np.array(rows)
    stated = {key: entry[key] for key in ("doc_id", "doc_type", "length_bucket") if key in entry}
    defaults = {"length_bucket": length_label(len(tokens)), **labels_in_id(entry["window_id"])}
    window = Window(entry["window_id"], tokens, rows, defaults | labels.get(entry["window_id"], {}) | stated)
    if entry.get("tokens_sha256", window.sha256) != window.sha256:
        raise InputError(f"{path}: the tokens of window {window.id} do not have the hash that stands beside them.")
    return window


def _indexed_window(index: Path, entry: Json) -> Window:
    path = inside(index.absolute().parent.parent, entry["file"])
    path = path if path.is_file() else index.with_name(path.name)
    content = read_object(path)
    with expecting_layout(path, "a window file"):
        positions, tokens = content["rows"], np.array(content["tokens"])
        stated = content["window_id"], len(tokens), positions[0], positions[-1]
        if stated != (entry["window_id"], entry["length"], entry["first_row"], entry["last_row"]):
            raise InputError(f"{path} disagrees with {index} about its id, its length or its first and last rows.")
        labels = {"doc_id": entry["document"], "doc_type": content["kind"], "length_bucket": length_label(len(tokens))}
        return Window(entry["window_id"], tokens, np.array(positions) - 1, labels)
