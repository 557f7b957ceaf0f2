"""Folders of rows: a teacher's, a compact reference, and those that some capture tool wrote."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, write_atomic
from enginecompare.base.hashing import fingerprint, sha256_file
from enginecompare.base.jsonio import Json, expecting_layout, read_object, write_json
from enginecompare.base.tensors import read_header
from enginecompare.base.windows import Array, Window, last_rows
from enginecompare.layouts.plans import context_bucket, read_token_array, require_distinct
from enginecompare.layouts.row_sources import ReferenceFacts, RowFile, RowSet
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


MANIFEST = "manifest.json"
_SCHEMAS = ("cuteafd.fidelity.dataset/1", "engine-compare.reference/1")


@dataclass(frozen=True)
class ReferenceRows:
    ids: Array
    logprobs: Array
    """[rows, k + 1], renormalised, with the tail last."""
    next_token_logprob: Array
    generated: Array


def read_reference_set(folder: Path) -> RowSet:
    manifest, listed = read_object(folder / MANIFEST), read_object(folder / "windows.json")
    if manifest.get("schema") not in _SCHEMAS:
        raise InputError(f"{folder / MANIFEST} has schema {manifest.get('schema')}, not one of {', '.join(_SCHEMAS)}.")
    with expecting_layout(folder, "a reference"):
        _check_set(folder, manifest, listed)
        entries = {entry["window"]: entry for entry in manifest["files"]}
        windows, files, errors = [], {}, []
        for entry in listed["windows"]:
            window, file = _window(entry), entries[entry["id"]]
            window.require_vocabulary(manifest["vocab"])
            files[window.id] = path = inside(folder, file["path"])
            if not path.is_file() or (path.stat().st_size, sha256_file(path)) != (file["bytes"], file["sha256"]):
                raise InputError(f"{path} is missing, or lacks the size and hash that its manifest gives.")
            if file["shape"] != [len(window.rows), manifest["top_k"]]:
                raise InputError(
                    f"{path} is listed as {file['shape']}, but window {window.id} scores {len(window.rows)} rows."
                )
            roles = np.array(entry["roles"])[window.rows + 1] == "gen"
            if not np.array_equal(roles, read_reference_rows(path, window, manifest["vocab"]).generated):
                raise InputError(f"The roles in {path} are not those of windows.json.")
            if entry["bucket"] != (bucket := context_bucket(entry["score_from"])):
                errors.append(f"Window {window.id} is labelled {entry['bucket']}, but its score_from lies in {bucket}.")
            windows.append(window)
        expect = manifest.get("expect") or {}
        facts = ReferenceFacts(
            set_sha256=manifest["set_sha256"],
            manifest_sha256=sha256_file(folder / MANIFEST),
            top_k=manifest["top_k"],
            expect=expect,
            paired_bar=manifest.get("paired_bar") or expect.get("paired_bar") or {},
            qualified=manifest["schema"] == _SCHEMAS[0],
        )
    require_distinct(windows, folder / "windows.json")
    return RowSet(windows, files, manifest["vocab"], facts, errors)


def _check_set(folder: Path, manifest: Json, listed: Json) -> None:
    if manifest["kind"] != f"reference-top{manifest['top_k']}-plus-tail":
        raise InputError(f"{folder / MANIFEST} is of kind {manifest['kind']}, with top_k {manifest['top_k']}.")
    files = {"windows": listed}
    if manifest["schema"] == _SCHEMAS[0]:
        files["qualification"] = read_object(folder / "qualification.json")
        if files["qualification"]["qualifies"] is not True:
            raise InputError(f"The reference in {folder} does not qualify, by its own qualification.json.")
    for name, content in files.items():
        if (
            sha256_file(folder / f"{name}.json") != manifest[f"{name}_sha256"]
            or content["set_sha256"] != manifest["set_sha256"]
        ):
            raise InputError(f"{folder / name}.json does not belong to the manifest beside it: the hashes differ.")


def _window(entry: Json) -> Window:
    tokens, score_from, roles = np.array(entry["tokens"]), entry["score_from"], entry["roles"]
    if len(roles) != len(tokens) or not set(roles) <= {"gen", "ctx"}:
        raise InputError(f"Window {entry['id']} needs one role, gen or ctx, for each token.")
    labels = {
        "doc_id": entry.get("document", entry["id"]),
        "score_from": score_from,
        "block": entry["block"],
        "bucket": entry["bucket"],
        "gen_rows": roles[score_from:].count("gen"),
    }
    return Window(entry["id"], tokens, np.arange(score_from - 1, len(tokens) - 1), labels)


def read_reference_rows(path: Path, window: Window, vocab: int) -> ReferenceRows:
    from safetensors.numpy import load_file
    from scipy.special import logsumexp

    read_header(path)  # for its clearer errors
    with expecting_layout(path, "a reference window"), np.errstate(all="ignore"):
        tensors = load_file(path)
        ids = tensors["top_ids"].astype(np.int64)
        cells = np.column_stack([tensors["top_log_probs"].astype(np.float64), tensors["tail_log_mass"]])
        cells -= logsumexp(cells, axis=1, keepdims=True)
        actual = tensors["next_token_log_prob"].astype(np.float64)
        if ids.shape != (len(window.rows), cells.shape[1] - 1):
            raise InputError(
                f"{path} holds {list(ids.shape)} ids for {len(window.rows)} rows of {cells.shape[1] - 1} log-probs."
            )
        faults = {
            "its position is not the planned one": tensors["positions"] != window.rows + 1,
            "its next token is not the planned one": tensors["next_token_ids"] != window.next_tokens,
            "an id is there twice": (np.diff(np.sort(ids), axis=1) == 0).any(axis=1),
            "an id lies outside the vocabulary": ((ids < 0) | (ids >= vocab)).any(axis=1),
            "it holds NaN, +inf or nothing but -inf": np.isnan(cells).any(axis=1),
            "its log-probs do not fall": (np.diff(cells[:, :-1], axis=1) > 0).any(axis=1),
            "next_token_log_prob is not a log-prob": ~(actual <= 0),
        }
        generated = tensors["roles"] == 1
    for problem, where in faults.items():
        if where.any():
            raise InputError(f"The reference {path}, window {window.id}, row {window.rows[where.argmax()]}: {problem}.")
    return ReferenceRows(ids, cells, actual, generated)


def write_reference_manifest(
    folder: Path, windows: Sequence[Window], files: Mapping[str, RowFile], vocab: int, model: str
) -> None:
    """Complete a folder of reference files, which are given by window."""
    set_sha256 = fingerprint([(window.id, window.sha256, int(window.rows[0])) for window in windows])
    listed = []
    for window in windows:
        score_from = int(window.rows[0]) + 1
        listed.append(
            {
                "id": window.id,
                "document": window.labels["doc_id"],
                "block": window.labels.get("block", window.labels.get("domain")),
                "bucket": context_bucket(score_from),
                "score_from": score_from,
                "tokens": window.tokens.tolist(),
                "roles": ["ctx"] * score_from + ["gen"] * len(window.rows),
            }
        )
    write_json(folder / "windows.json", {"set_sha256": set_sha256, "windows": listed})
    top_k = files[windows[0].id].width
    entries = [
        {"window": w.id, "path": f"{w.id}.safetensors", "shape": [len(w.rows), top_k]}
        | {"sha256": files[w.id].sha256, "bytes": files[w.id].bytes}
        for w in windows
    ]
    head = {
        "schema": _SCHEMAS[1],
        "kind": f"reference-top{top_k}-plus-tail",
        "top_k": top_k,
        "checkpoint": model,
        "vocab": vocab,
    }
    hashes = {"set_sha256": set_sha256, "windows_sha256": sha256_file(folder / "windows.json")}
    write_json(folder / MANIFEST, head | hashes | {"files": entries})


_QUICK_TIER = ("legacy", "a00", "a04", "a08", "a20", "c00", "d00", "e00")
_STANDARD_DECODE = """
    a00 a01 a04 a05 a08 a09 a10 a12 a17 a19 a21 a24 a25 b01 b02 b06 b07 b08 b10
    c01 c04 c06 c08 c09 d01 d02 d04 e00 e02 e05 e06 e07
""".split()  # noqa: SIM905


def _dump_leaves(folder: Path, ids: Sequence[str]) -> dict[str, Path]:
    """The fidelity tool names a window's folder by its place in the tier's list, and by nothing else."""
    if (folder / "window-decode-000").is_dir() or (folder / "window-prefill-000").is_dir():
        lists = {"window-decode": _STANDARD_DECODE, "window-prefill": sorted(set(ids) - set(_STANDARD_DECODE))}
    elif len(list(folder.glob("window-[0-9][0-9][0-9]"))) == len(_QUICK_TIER) < len(ids) and set(_QUICK_TIER) <= set(
        ids
    ):
        lists = {"window": list(_QUICK_TIER)}
    else:
        lists = {"window": list(ids)}
    return {id_: folder / f"{prefix}-{index:03d}" for prefix, order in lists.items() for index, id_ in enumerate(order)}


def is_quick_tier(files: dict[str, Path]) -> bool:
    return set(files) == set(_QUICK_TIER) and all(path.is_dir() for path in files.values())


def find_rows(label: str, folder: Path, windows: Sequence[Window]) -> dict[str, Path]:
    """The file or dump of each window that the folder holds."""
    if not folder.is_dir():
        raise InputError(f"Arm {label}: {folder} is not a folder.")
    leaves = _dump_leaves(folder, [window.id for window in windows])
    by_window = {}
    for index, window in enumerate(windows):
        places = folder / f"{window.id}.safetensors", folder / f"window-{index:04d}.safetensors", leaves.get(window.id)
        if path := next((place for place in places if place and place.exists()), None):
            by_window[window.id] = path
    if not by_window:
        raise InputError(
            f"Arm {label}: {folder} holds no rows of any planned window, such as {windows[0].id}.safetensors."
        )
    return by_window
