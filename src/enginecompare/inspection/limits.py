"""Bounds on what a small file could otherwise make the recomputation allocate."""

from enginecompare.base.errors import InputError

MAX_ENTRIES = 256
MAX_REQUESTS = 5_000_000
MAX_DRAWS = 200_000_000


def require_within(where: str, what: str, amount: float, limit: int) -> None:
    if not 0 <= amount <= limit:
        raise InputError(f"{where}: {amount:,} {what}; the limit of ec verify is {limit:,}.")
