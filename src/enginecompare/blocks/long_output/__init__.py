"""Block L: long replies in stages, and whether they end, loop or pass their check."""
