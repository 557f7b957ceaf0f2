from dataclasses import dataclass

from .errors import OrderError, UnknownOrder
from .records import Trade

_SIGNS = {"buy": 1, "sell": -1}


@dataclass
class _Order:
    id: str
    owner: str
    side: str
    quantity: int
    price: int | None


def _require_positive(*values: object) -> None:
    if any(value is not None and (type(value) is not int or value < 1) for value in values):
        raise OrderError("not a positive integer")


class Book:
    def __init__(self) -> None:
        self.trades: list[Trade] = []
        self._resting: dict[str, _Order] = {}  # oldest first
        self._used: set[str] = set()

    def _queue(self, side: str) -> list[_Order]:
        if side not in _SIGNS:
            raise OrderError(f"unknown side: {side!r}")
        orders = [order for order in self._resting.values() if order.side == side]
        return sorted(orders, key=lambda order: -_SIGNS[side] * order.price)

    def _met_by(self, order: _Order) -> list[_Order]:
        queue = self._queue("sell" if order.side == "buy" else "buy")
        return [other for other in queue if not order.price or _SIGNS[order.side] * (order.price - other.price) >= 0]

    def _match(self, order: _Order, rest: bool) -> list[Trade]:
        trades = []
        for other in self._met_by(order):
            if not order.quantity:
                break
            if other.owner != order.owner:
                quantity = min(order.quantity, other.quantity)
                buy, sell = (order, other) if order.side == "buy" else (other, order)
                trades.append(Trade(buy.id, sell.id, buy.owner, sell.owner, other.price, quantity))
                order.quantity -= quantity
                other.quantity -= quantity
            if other.owner == order.owner or not other.quantity:
                del self._resting[other.id]
        if rest and order.quantity and order.price:
            self._resting[order.id] = order
        self.trades += trades
        return trades

    def _find(self, order_id: str) -> _Order:
        if order_id not in self._resting:
            raise UnknownOrder(order_id)
        return self._resting[order_id]

    def submit(
        self, order_id: str, owner: str, side: str, quantity: int, price: int | None = None, policy: str = "rest"
    ) -> list[Trade]:
        _require_positive(quantity or 0, price)
        if side not in _SIGNS or policy not in ("rest", "ioc", "fok", "post") or order_id in self._used:
            raise OrderError("unknown side or policy, or a used id")
        order = _Order(order_id, owner, side, quantity, price)
        met = self._met_by(order)
        if policy == "post" and (met or price is None):
            raise OrderError("the order would not rest")
        self._used.add(order_id)
        if policy == "fok" and sum(other.quantity for other in met if other.owner != owner) < quantity:
            return []
        return self._match(order, rest=policy in ("rest", "post"))

    def cancel(self, order_id: str) -> int:
        return self._resting.pop(self._find(order_id).id).quantity

    def amend(self, order_id: str, quantity: int | None = None, price: int | None = None) -> list[Trade]:
        order = self._find(order_id)
        _require_positive(quantity, price)
        quantity, price = quantity or order.quantity, price or order.price
        keeps_place = price == order.price and quantity <= order.quantity
        order.quantity, order.price = quantity, price
        return [] if keeps_place else self._match(self._resting.pop(order_id), rest=True)

    def remaining(self, order_id: str) -> int:
        return self._resting[order_id].quantity if order_id in self._resting else 0

    def best(self, side: str) -> int | None:
        return next((order.price for order in self._queue(side)), None)

    def spread(self) -> int | None:
        buy, sell = self.best("buy"), self.best("sell")
        return sell - buy if buy and sell else None

    def depth(self, side: str, levels: int | None = None) -> list[tuple[int, int]]:
        totals: dict[int, int] = {}
        for order in self._queue(side):
            totals[order.price] = totals.get(order.price, 0) + order.quantity
        return list(totals.items())[:levels]
