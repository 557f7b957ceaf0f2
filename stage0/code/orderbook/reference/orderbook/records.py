from typing import NamedTuple


class Trade(NamedTuple):
    buy_id: str
    sell_id: str
    buyer: str
    seller: str
    price: int
    quantity: int


class Candle(NamedTuple):
    open: int
    high: int
    low: int
    close: int
    volume: int
