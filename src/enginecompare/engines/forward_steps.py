"""How an in-process engine walks through a window."""

from collections.abc import Iterator

from enginecompare.base.windows import Array, Window


def forward_steps(window: Window, shape: str, chunk_tokens: int) -> Iterator[tuple[Array, Array]]:
    """The tokens of each forward pass, and the offsets among them whose rows are scored.

    In decode shape only what precedes the scored rows is prefilled; every scored row is a pass of its own.
    """
    prefilled = int(window.rows[0]) if shape == "decode" else len(window.tokens)
    starts = list(range(0, prefilled, chunk_tokens))
    stops = [min(start + chunk_tokens, prefilled) for start in starts]
    singles = range(prefilled, int(window.rows[-1]) + 1)
    for start, stop in [*zip(starts, stops, strict=True), *((row, row + 1) for row in singles)]:
        yield window.tokens[start:stop], window.rows[(window.rows >= start) & (window.rows < stop)] - start
