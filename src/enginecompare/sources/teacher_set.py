"""The layout in which a teacher's rows and tokens are scored."""

from collections.abc import Sequence
from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside, replacing
from enginecompare.base.hashing import sha256_file
from enginecompare.base.jsonio import Json, write_json
from enginecompare.protocol.sources import TeacherSetSource

MANIFEST = "dataset-manifest.json"
ARRAYS = "calibration/panel-v1/arrays"


def tokens_file(window_id: str) -> str:
    return f"{ARRAYS}/{window_id}.tokens.npy"


def manifest_entry(folder: Path, window_id: str, rows_file: str, document: str, domain: str) -> Json:
    return {
        "window_id": window_id,
        "path": rows_file,
        "token_ids_sha256": sha256_file(folder / tokens_file(window_id)),
        "document_id": document,
        "domain": domain,
    }


def write_teacher_manifest(folder: Path, model_revision: str, entries: Sequence[Json]) -> None:
    write_json(folder / MANIFEST, {"model_revision": model_revision, "logit_files": entries})


def lay_out_teacher(source: TeacherSetSource, download: Path, folder: Path) -> list[str]:
    names = [MANIFEST]

    def link(pattern: str, index: int, name: str) -> None:
        target = inside(download, pattern.replace("{index}", f"{index:04d}"))
        if not target.is_file():
            raise InputError(f"The source {source.of} has no file {target.relative_to(download)}.")
        with replacing(folder / name) as partial:
            partial.symlink_to(target.absolute())
        names.append(name)

    entries = []
    for index, window in enumerate(source.windows):
        rows_file = f"logits/window-{index:04d}.safetensors"
        link(source.logits, index, rows_file)
        link(source.tokens, index, tokens_file(window.id))
        entries.append(manifest_entry(folder, window.id, rows_file, window.document, window.domain))
    if source.mask:
        link(source.mask, 0, f"{ARRAYS}/{Path(source.mask).name}")
    write_teacher_manifest(folder, source.model_revision, entries)
    return names
