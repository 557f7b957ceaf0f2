"""Prose has no pass mark: its length is set against the length asked for."""

from enginecompare.base.jsonio import Json


def check_prose(final_text: str, required_words: int | None) -> Json:
    words = len(final_text.split())
    ratio = round(words / required_words, 4) if required_words else None
    return {"status": "finished", "words": words, "required_words": required_words, "ratio": ratio}
