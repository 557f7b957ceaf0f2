"""The study's files of a pair panel's windows: one for each, and an index."""

import json
from collections.abc import Sequence

from enginecompare.base.hashing import sha256_bytes
from enginecompare.base.windows import Array, Window
from enginecompare.prompts.documents import Document


def tokenization(opening: Array) -> str:
    return f"raw text, add_special_tokens=False, no chat template, {'after a' if len(opening) else 'no'} BOS"


def window_file(window_id: str, document: Document, opening: Array, tokens: Array, rows: Array) -> bytes:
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
