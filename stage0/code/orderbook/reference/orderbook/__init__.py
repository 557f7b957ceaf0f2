from .book import Book
from .errors import OrderError, UnknownOrder
from .records import Candle, Trade
from .reports import candles, positions, vwap

__all__ = ["Book", "Candle", "OrderError", "Trade", "UnknownOrder", "candles", "positions", "vwap"]
