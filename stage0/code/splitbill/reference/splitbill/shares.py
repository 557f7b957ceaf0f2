from .errors import BillError


def allocate(total: int, weights: dict[str, int]) -> dict[str, int]:
    whole = sum(weights.values())
    if whole <= 0 or min(weights.values()) < 0:
        raise BillError("weights must not be negative, and one must be positive")
    if total < 0:
        return {name: -share for name, share in allocate(-total, weights).items()}
    shares = {name: total * weight // whole for name, weight in weights.items()}
    neediest = sorted(weights, key=lambda name: (-(total * weights[name] % whole), name))
    for name in neediest[: total - sum(shares.values())]:
        shares[name] += 1
    return shares


def split_bill(items: list[tuple[int, list[str]]], tax: int = 0, tip_percent: int = 0) -> dict[str, int]:
    if tax < 0 or tip_percent < 0 or any(price < 1 for price, _ in items):
        raise BillError("an amount is too low")
    subtotals: dict[str, int] = {}
    for price, names in items:
        for name, share in allocate(price, dict.fromkeys(names, 1)).items():
            subtotals[name] = subtotals.get(name, 0) + share
    tip = (sum(subtotals.values()) * tip_percent + 50) // 100
    return {name: subtotals[name] + extra for name, extra in allocate(tax + tip, subtotals).items()}
