import unittest

from splitbill import BillError, Group, UnknownMember, allocate, format_money, parse_money, settle, split_bill


class Money(unittest.TestCase):
    def test_error_classes(self):
        self.assertTrue(issubclass(BillError, ValueError) and issubclass(UnknownMember, BillError))

    def test_parse(self):
        self.assertEqual([parse_money(text) for text in ("7", "3.5", " $1,234.56 ", "-$0.05")], [700, 350, 123456, -5])

    def test_parse_is_exact(self):
        self.assertEqual(parse_money("123456789012345678.29"), 12345678901234567829)

    def test_malformed(self):
        for text in ("", ".5", "5.", "1.234", "12,34", "1234,567", "+5", "$-5", "1e3", "- 5"):
            self.assertRaises(BillError, parse_money, text)

    def test_format(self):
        self.assertEqual([format_money(cents) for cents in (0, -5, 123456700)], ["$0.00", "-$0.05", "$1,234,567.00"])


class Shares(unittest.TestCase):
    def test_largest_fraction(self):
        self.assertEqual(allocate(10, {"a": 4, "b": 2, "c": 1}), {"a": 6, "b": 3, "c": 1})
        self.assertEqual(allocate(100, {"a": 1, "b": 2}), {"a": 33, "b": 67})

    def test_ties_by_name(self):
        self.assertEqual(allocate(5, {"c": 1, "b": 1, "a": 1}), {"a": 2, "b": 2, "c": 1})

    def test_zero_weight(self):
        self.assertEqual(allocate(1, {"a": 0, "b": 1, "c": 1}), {"a": 0, "b": 1, "c": 0})

    def test_negative_total(self):
        self.assertEqual(allocate(-5, {"a": 1, "b": 1}), {"a": -3, "b": -2})

    def test_large_total(self):
        self.assertEqual(allocate(3 * 10**20 + 4, {"a": 1, "b": 2}), {"a": 10**20 + 1, "b": 2 * 10**20 + 3})

    def test_bad_weights(self):
        for weights in ({}, {"a": 0}, {"a": 2, "b": -1}):
            self.assertRaises(BillError, allocate, 5, weights)

    def test_items_are_divided_one_by_one(self):
        self.assertEqual(split_bill([(101, ["b", "a"]), (101, ["a", "b", "b"])]), {"a": 102, "b": 100})

    def test_tax_and_tip(self):
        self.assertEqual(split_bill([(3000, ["a"]), (1000, ["b"])], tax=400, tip_percent=20), {"a": 3900, "b": 1300})
        self.assertEqual(split_bill([(100, ["a", "b"])], tax=1, tip_percent=1), {"a": 51, "b": 51})

    def test_half_a_cent_rounds_up(self):
        self.assertEqual(split_bill([(25, ["a"])], tip_percent=10), {"a": 28})

    def test_bad_bills(self):
        for arguments in (([],), ([(5, [])],), ([(0, ["a"])],), ([(5, ["a"])], -1), ([(5, ["a"])], 0, -1)):
            self.assertRaises(BillError, split_bill, *arguments)


class Settling(unittest.TestCase):
    def test_nothing_to_settle(self):
        self.assertEqual((settle({}), settle({"a": 0})), ([], []))

    def test_unbalanced(self):
        self.assertRaises(BillError, settle, {"a": 1})

    def test_chooses_afresh(self):
        balances = {"a": -10, "b": -8, "c": 11, "d": 7}
        self.assertEqual(settle(balances), [("a", "c", 10), ("b", "d", 7), ("b", "c", 1)])
        self.assertEqual(balances["a"], -10)

    def test_ties_by_name(self):
        self.assertEqual(settle({"d": 5, "c": 5, "b": -5, "a": -5}), [("a", "c", 5), ("b", "d", 5)])


class Groups(unittest.TestCase):
    def setUp(self):
        self.group = Group(["a", "b", "c"])
        self.first = self.group.spend("c", 100)

    def test_members(self):
        self.assertRaises(BillError, Group, [])
        self.assertRaises(BillError, Group, ["a", "a"])
        self.assertRaises(BillError, self.group.join, "a")

    def test_balances_are_a_copy(self):
        self.group.balances().clear()
        self.assertEqual(self.group.suggest(), [("a", "c", 34), ("b", "c", 33)])
        self.assertEqual(self.group.balances(), {"a": -34, "b": -33, "c": 67})

    def test_weights_and_joining(self):
        self.group.join("d")
        self.group.spend("d", 30, {"a": 1, "c": 2})
        self.assertEqual(self.group.balances(), {"a": -44, "b": -33, "c": 47, "d": 30})

    def test_refusals_change_nothing(self):
        self.assertRaises(UnknownMember, self.group.spend, "a", 10, {"b": 1, "x": 1})
        self.assertRaises(BillError, self.group.spend, "a", 10, {})
        self.assertRaises(BillError, self.group.spend, "a", 0)
        self.assertRaises(BillError, self.group.pay, "a", "a", 5)
        self.assertEqual((self.first, self.group.pay("a", "c", 4)), (1, 2))
        self.assertEqual(self.group.balances(), {"a": -30, "b": -33, "c": 63})

    def test_undo(self):
        self.group.join("d")
        self.group.undo(self.first)
        self.assertEqual(self.group.balances(), dict.fromkeys("abcd", 0))
        self.assertRaises(BillError, self.group.undo, self.first)
        self.assertEqual(self.group.spend("a", 1), 2)

    def test_leave(self):
        self.assertRaises(BillError, self.group.leave, "b")
        self.group.pay("b", "c", 33)
        self.group.leave("b")
        self.assertRaises(UnknownMember, self.group.undo, self.first)
        self.assertEqual(self.group.balances(), {"a": -34, "c": 34})
