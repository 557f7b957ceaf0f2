"""Prose has no pass mark: its length is set against the length asked for."""

from enginecompare.blocks.long_output.checkers.reply_check import Details


def check_prose(final_text: str, required_words: int | None) -> Details:
    words = len(final_text.split())
    ratio = round(words / required_words, 4) if required_words else None
    return {"status": "finished", "words": words, "required_words": required_words, "ratio": ratio}
