"""CuteAFD's dump layout: a folder with a file for each row, found through its manifest."""

from pathlib import Path

from enginecompare.base.errors import InputError
from enginecompare.base.files import inside
from enginecompare.base.jsonio import MAX_JSON_BYTES, expecting_layout, parse_json
from enginecompare.base.tensors import Header, read_header
from enginecompare.base.text import read_text

DUMP_MANIFEST = "manifest.jsonl"


def dump_files(folder: Path) -> tuple[int, dict[int, Path]]:
    """The vocabulary, and the file of each row in rising order. The manifest counts positions: row + 1."""
    manifest = folder / DUMP_MANIFEST
    files: dict[int, Path] = {}
    sizes = set()
    for number, line in enumerate(read_text(manifest, MAX_JSON_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{manifest}, line {number}"
        with expecting_layout(where, "a dump entry"):
            entry = parse_json(line, where)
            if (entry["tensor"], entry["dtype"], entry["byte_order"]) != ("log_probs", "F32", "little"):
                raise InputError(f"{where}: only little-endian F32 log_probs can be read.")
            if (row := int(entry["position"]) - 1) in files:
                raise InputError(f"{where}: position {row + 1} (row {row}) is there twice.")
            files[row] = inside(folder, entry["file"])
            sizes.add(int(entry["vocab_size"]))
    if len(sizes) != 1:
        raise InputError(f"{manifest} lists {'rows of different sizes' if sizes else 'no row'}.")
    return sizes.pop(), dict(sorted(files.items()))


def dump_row_header(path: Path, vocab: int) -> Header:
    header = read_header(path)
    tensor = header.tensors.get("log_probs")
    if tensor is None or (tensor.dtype, tensor.shape) != ("F32", (vocab,)):
        raise InputError(f"{path} does not hold `log_probs` as F32 [{vocab}].")
    return header
