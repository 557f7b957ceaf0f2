import unittest
from fractions import Fraction

from orderbook import Book, Candle, OrderError, Trade, UnknownOrder, candles, positions, vwap

SELLS = [(101, 10), (103, 5)]


class Matching(unittest.TestCase):
    def setUp(self):
        self.book = Book()
        self.book.submit("s3", "cy", "sell", 5, 103)
        self.book.submit("s2", "al", "sell", 5, 101)
        self.book.submit("s1", "bo", "sell", 5, 101)
        self.book.submit("b1", "di", "buy", 4, 98)
        self.book.submit("b2", "ed", "buy", 4, 99)

    def buy(self, quantity, price=None, policy="rest", owner="zo", order_id="x"):
        trades = self.book.submit(order_id, owner, "buy", quantity, price, policy)
        return [(trade.sell_id, trade.price, trade.quantity) for trade in trades]

    def test_error_classes(self):
        self.assertTrue(issubclass(OrderError, ValueError) and issubclass(UnknownOrder, KeyError))

    def test_empty_book(self):
        book = Book()
        self.assertEqual((book.best("buy"), book.spread(), book.depth("sell"), book.trades), (None, None, [], []))

    def test_best_and_spread(self):
        self.assertEqual((self.book.best("buy"), self.book.best("sell"), self.book.spread()), (99, 101, 2))
        self.assertRaises(OrderError, self.book.best, "bid")

    def test_depth(self):
        self.assertEqual(self.book.depth("sell"), SELLS)
        self.assertEqual((self.book.depth("buy", 1), self.book.depth("buy", 0)), ([(99, 4)], []))

    def test_price_then_time(self):
        self.assertEqual(self.buy(12, 105), [("s2", 101, 5), ("s1", 101, 5), ("s3", 103, 2)])

    def test_selling(self):
        trades = self.book.submit("x", "zo", "sell", 5, 98)
        self.assertEqual(trades, [Trade("b2", "x", "ed", "zo", 99, 4), Trade("b1", "x", "di", "zo", 98, 1)])
        self.assertEqual(self.book.trades, trades)

    def test_remainder_rests(self):
        self.buy(12, 101)
        self.assertEqual((self.book.remaining("x"), self.book.remaining("s1"), self.book.best("buy")), (2, 0, 101))

    def test_partial_fill_keeps_its_place(self):
        self.buy(2, 101)
        self.assertEqual(self.buy(4, 101, order_id="y"), [("s2", 101, 3), ("s1", 101, 1)])

    def test_market_order_never_rests(self):
        self.assertEqual((len(self.buy(99)), self.book.remaining("x"), self.book.spread()), (3, 0, None))

    def test_ioc(self):
        self.assertEqual((len(self.buy(12, 101, "ioc")), self.book.remaining("x")), (2, 0))

    def test_fok(self):
        self.assertEqual((self.buy(11, 101, "fok"), self.book.depth("sell")), ([], SELLS))
        self.assertEqual(len(self.buy(10, 101, "fok", order_id="y")), 2)

    def test_fok_does_not_count_own_orders(self):
        self.assertEqual((self.buy(6, 101, "fok", "al"), self.book.depth("sell")), ([], SELLS))

    def test_post(self):
        self.assertRaises(OrderError, self.buy, 1, 101, "post")
        self.assertRaises(OrderError, Book().submit, "x", "zo", "buy", 1, policy="post")
        self.assertEqual((self.buy(1, 100, "post"), self.book.best("buy")), ([], 100))

    def test_own_order_is_cancelled(self):
        self.assertEqual((self.buy(2, 101, owner="al"), self.book.remaining("s2")), ([("s1", 101, 2)], 0))

    def test_own_order_that_is_not_reached_stays(self):
        self.assertEqual((self.buy(5, 101, owner="bo"), self.book.remaining("s1")), ([("s2", 101, 5)], 5))

    def test_invalid_orders(self):
        for arguments in ((0, 100), (True, 100), (1.0, 100), (1, 0), (1, -5), (1, 100, "day")):
            self.assertRaises(OrderError, self.buy, *arguments)
        self.assertRaises(OrderError, self.book.submit, "x", "zo", "hold", 1, 100)
        self.assertEqual(self.buy(1, 100), [])

    def test_ids_are_used_once(self):
        self.buy(99, 101, "fok")
        self.book.cancel("b1")
        for order_id in ("x", "b1", "b2"):
            self.assertRaises(OrderError, self.buy, 1, 50, order_id=order_id)

    def test_cancel(self):
        self.buy(2, 101)
        self.assertEqual(self.book.cancel("s2"), 3)
        self.assertRaises(UnknownOrder, self.book.cancel, "s2")

    def test_smaller_order_keeps_its_place(self):
        self.assertEqual(self.book.amend("s2", quantity=1, price=101), [])
        self.assertEqual(self.buy(2), [("s2", 101, 1), ("s1", 101, 1)])

    def test_larger_order_loses_its_place(self):
        self.book.amend("s2", quantity=6)
        self.assertEqual(self.buy(1), [("s1", 101, 1)])

    def test_amended_price_trades(self):
        self.assertEqual(self.book.amend("b1", price=102), [Trade("b1", "s2", "di", "al", 101, 4)])

    def test_amend_errors(self):
        self.assertRaises(UnknownOrder, self.book.amend, "nobody", 1)
        self.assertRaises(OrderError, self.book.amend, "s2", 1, 0)
        self.assertEqual(self.book.remaining("s2"), 5)


class Reports(unittest.TestCase):
    def setUp(self):
        self.trades = [
            Trade("b", "s", "al", "bo", price, quantity) for price, quantity in ((10, 1), (14, 2), (9, 3), (11, 1))
        ]

    def test_vwap(self):
        self.assertEqual((vwap(self.trades), vwap([])), (Fraction(76, 7), None))

    def test_candles(self):
        self.assertEqual(candles(self.trades, 3), [Candle(10, 14, 9, 9, 6), Candle(11, 11, 11, 11, 1)])
        self.assertRaises(OrderError, candles, [], 0)

    def test_positions(self):
        self.assertEqual(positions(self.trades), {"al": (7, -76), "bo": (-7, 76)})
        self.assertEqual(positions([self.trades[0], Trade("c", "d", "bo", "al", 10, 1)]), {"al": (0, 0), "bo": (0, 0)})
