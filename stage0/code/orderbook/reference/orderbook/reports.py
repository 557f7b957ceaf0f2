from fractions import Fraction

from .errors import OrderError
from .records import Candle, Trade


def _volume(trades: list[Trade]) -> int:
    return sum(trade.quantity for trade in trades)


def vwap(trades: list[Trade]) -> Fraction | None:
    return Fraction(sum(trade.price * trade.quantity for trade in trades), _volume(trades)) if trades else None


def candles(trades: list[Trade], size: int) -> list[Candle]:
    if size < 1:
        raise OrderError("size is below 1")
    result = []
    for start in range(0, len(trades), size):
        group = trades[start : start + size]
        prices = [trade.price for trade in group]
        result.append(Candle(prices[0], max(prices), min(prices), prices[-1], _volume(group)))
    return result


def positions(trades: list[Trade]) -> dict[str, tuple[int, int]]:
    held: dict[str, tuple[int, int]] = {}
    for trade in trades:
        for owner, gained in ((trade.buyer, trade.quantity), (trade.seller, -trade.quantity)):
            units, cash = held.get(owner, (0, 0))
            held[owner] = units + gained, cash - gained * trade.price
    return held
