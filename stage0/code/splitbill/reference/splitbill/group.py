from .errors import BillError, UnknownMember
from .settling import settle
from .shares import allocate


class Group:
    def __init__(self, members: list[str]) -> None:
        self._balances = dict.fromkeys(members, 0)
        if not members or len(self._balances) != len(members):
            raise BillError("members must be given, and distinct")
        self._entries: dict[int, dict[str, int]] = {}
        self._last_id = 0

    def _require(self, *names: str) -> None:
        for name in names:
            if name not in self._balances:
                raise UnknownMember(name)

    def join(self, name: str) -> None:
        if name in self._balances:
            raise BillError(f"{name} is a member")
        self._balances[name] = 0

    def leave(self, name: str) -> None:
        self._require(name)
        if self._balances[name]:
            raise BillError(f"{name} has a balance")
        del self._balances[name]

    def spend(self, payer: str, amount: int, weights: dict[str, int] | None = None) -> int:
        weights = dict.fromkeys(self._balances, 1) if weights is None else weights
        self._require(payer, *weights)
        if amount < 1:
            raise BillError("the amount is below 1")
        changes = allocate(-amount, weights)
        changes[payer] = changes.get(payer, 0) + amount
        for name, change in changes.items():
            self._balances[name] += change
        self._last_id += 1
        self._entries[self._last_id] = {name: change for name, change in changes.items() if change}
        return self._last_id

    def pay(self, sender: str, receiver: str, amount: int) -> int:
        self._require(sender, receiver)
        if sender == receiver:
            raise BillError("a payment to oneself")
        return self.spend(sender, amount, {receiver: 1})

    def undo(self, entry_id: int) -> None:
        if entry_id not in self._entries:
            raise BillError(f"no entry {entry_id}")
        self._require(*self._entries[entry_id])
        for name, change in self._entries.pop(entry_id).items():
            self._balances[name] -= change

    def balances(self) -> dict[str, int]:
        return dict(self._balances)

    def suggest(self) -> list[tuple[str, str, int]]:
        return settle(self._balances)
