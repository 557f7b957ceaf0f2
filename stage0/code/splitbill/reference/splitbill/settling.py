from .errors import BillError


def settle(balances: dict[str, int]) -> list[tuple[str, str, int]]:
    if sum(balances.values()):
        raise BillError("the balances do not add up to 0")
    left = dict(sorted(balances.items()))
    payments = []
    while any(left.values()):
        debtor, creditor = min(left, key=left.get), max(left, key=left.get)
        amount = min(-left[debtor], left[creditor])
        left[debtor] += amount
        left[creditor] -= amount
        payments.append((debtor, creditor, amount))
    return payments
