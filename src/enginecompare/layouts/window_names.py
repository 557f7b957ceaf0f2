"""The study's names for lengths, windows and buckets of context."""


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
