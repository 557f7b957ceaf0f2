"""The study's names for arms, lengths and windows, and its files of them: plans, registries and window files."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.jsonio import Json, expecting_layout, read_json, read_object
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.protocol.panels import pass_label

if TYPE_CHECKING:  # scoring need not load the means to download and tokenise
    from enginecompare.prompts.documents import Document


def size_label(length: int) -> str:
    """As in ids and paths: 032k."""
    return f"{length // 1024:03d}k" if length % 1024 == 0 else f"{length:04d}"


def length_label(length: int) -> str:
    """As in tables: 32K."""
    return f"{length // 1024}K" if length % 1024 == 0 else str(length)


def context_bucket(score_from: int) -> str:
    return "0-2K" if score_from <= 2048 else "2-8K" if score_from <= 8192 else "8-16K" if score_from < 16384 else "16K+"


def prefix_window_id(kind: str, document: str, length: int) -> str:
    return f"q2-{kind}-{document}-{size_label(length)}"


def labels_in_id(window_id: str) -> dict[str, str]:
    """A bare plan has no labels, but its windows must still be clustered by document."""
    parts = window_id.split("-")
    if parts[0] == "q2" and len(parts) >= 4:
        return {"doc_id": "-".join(parts[2:-1]), "doc_type": parts[1]}
    return {"doc_id": window_id, "doc_type": "text"}


def block_of(window_id: str) -> str:
    """The block of a reference's window: a kind of text, which gives the id its first letter."""
    return "E" if window_id == "legacy" else window_id[0].upper()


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


def tokenization(opening: Array) -> str:
    return f"raw text, add_special_tokens=False, no chat template, {'after a' if len(opening) else 'no'} BOS"


def window_file(window_id: str, document: "Document", opening: Array, tokens: Array, rows: Array) -> bytes:
    end = int(document.opening(len(tokens) - len(opening)).ends[-1])
    content = {
        "window_id": window_id,
        "kind": document.kind,
        "length": len(tokens),
        "tokens": tokens.tolist(),
        "rows": (rows + 1).tolist(),  # positions, under the study's name for them
        "source": {
            **document.origin,
            "document": document.id,
            "text_end_char": end,
            "text_sha256": sha256_bytes(document.text.head(end).encode()),
            "document_tokens": document.tokens,
        },
        "tokenization": tokenization(opening),
    }
    return (json.dumps(content, separators=(",", ":")) + "\n").encode()


def prefix_index(windows: Sequence[Window]) -> dict[str, object]:
    return {
        "rule": "Each window is the start of a document. first_row and last_row are positions of predicted tokens.",
        "windows": [
            {
                "window_id": window.id,
                "kind": window.labels["doc_type"],
                "length": len(window.tokens),
                "document": window.labels["doc_id"],
                "first_row": window.labels["first_position"],
                "last_row": window.labels["last_position"],
                "file": window.labels["source_file"],
            }
            for window in windows
        ],
    }


# `V-r2` is a second launch, and `V-r1b` a second pass of the first. A column of a CSV file has no hyphen.
_LAUNCH = re.compile(r"\b([A-Z]\d?)-?r(\d)(b?)\b")
_DRIFT = re.compile(r"(.+)-(?:drift|d\d)")


def own_label(text: str) -> str:
    """Also within a longer text, such as `KL20n(V-r1 || C-r1)`."""

    def respelt(match: re.Match[str]) -> str:
        return pass_label(match[1] + ("" if match[2] == "1" else match[2]), 2 if match[3] else 1)

    return _LAUNCH.sub(respelt, text)


def arm_in_path(name: str) -> str:
    """A pair file may name an arm by its per-row results, such as `<run>/q/pb-V1.rows.npz`."""
    return PurePosixPath(name).name.removesuffix(".rows.npz").partition("-")[2] if name.endswith(".rows.npz") else name


def drifting_arm(label: str) -> str | None:
    """The arm whose drift a label such as `V1-drift` or `V-d1` stands for."""
    return match[1] if (match := _DRIFT.fullmatch(label)) else None
