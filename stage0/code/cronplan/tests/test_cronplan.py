import unittest
from datetime import datetime

from cronplan import CronError, NeverFires, Planner, Schedule, UnknownJob, parse_field


def at(hour, minute=0, second=0):
    """On Wednesday, 1 May 2024."""
    return datetime(2024, 5, 1, hour, minute, second)


class Fields(unittest.TestCase):
    def test_error_classes(self):
        self.assertTrue(issubclass(CronError, ValueError) and issubclass(NeverFires, CronError))
        self.assertTrue(issubclass(UnknownJob, KeyError))

    def test_star(self):
        self.assertEqual(parse_field("*", "month"), list(range(1, 13)))

    def test_list_is_sorted_and_distinct(self):
        self.assertEqual(parse_field("30,05,4-6", "minute"), [4, 5, 6, 30])

    def test_steps_begin_at_the_first_value(self):
        self.assertEqual(parse_field("*/10", "day"), [1, 11, 21, 31])
        self.assertEqual(parse_field("3-12/4,20-22/99", "hour"), [3, 7, 11, 20])

    def test_open_step(self):
        self.assertEqual(parse_field("50/4", "minute"), [50, 54, 58])

    def test_names(self):
        self.assertEqual(parse_field("JAN,oct-Dec", "month"), [1, 10, 11, 12])
        self.assertEqual(parse_field("mon-3", "weekday"), [1, 2, 3])

    def test_seven_is_sunday(self):
        self.assertEqual(parse_field("5-7,0", "weekday"), [0, 5, 6])
        self.assertEqual(parse_field("1/3", "weekday"), [0, 1, 4])

    def test_malformed(self):
        for text in ("", "1,", "5-1", "*/0", "*/2/2", "+1", "-1", "1, 2", "jan", "1-2-3", "1_0"):
            self.assertRaises(CronError, parse_field, text, "minute")

    def test_bounds(self):
        for text, kind in (("60", "minute"), ("24", "hour"), ("0", "day"), ("8", "weekday"), ("1", "year")):
            self.assertRaises(CronError, parse_field, text, kind)


class Schedules(unittest.TestCase):
    def days(self, expression):
        return [when.day for when in Schedule(expression).between(at(0), datetime(2024, 5, 15))]

    def test_malformed(self):
        for text in ("", "* * * *", "* * * * * *", "@DAILY", "61 * * * *"):
            self.assertRaises(CronError, Schedule, text)

    def test_aliases(self):
        found = [
            Schedule(f" @{name} ").next_after(at(9)) for name in ("hourly", "daily", "weekly", "monthly", "yearly")
        ]
        self.assertEqual(
            found, [at(10), datetime(2024, 5, 2), datetime(2024, 5, 5), datetime(2024, 6, 1), datetime(2025, 1, 1)]
        )

    def test_matches(self):
        schedule = Schedule("30 9 * may wed")
        self.assertTrue(schedule.matches(at(9, 30, 59)))
        self.assertFalse(schedule.matches(at(9, 31)) or schedule.matches(datetime(2024, 6, 5, 9, 30)))

    def test_one_restricted_day_field(self):
        self.assertEqual(self.days("0 0 * * 1"), [6, 13])
        self.assertEqual(self.days("0 0 9 * *"), [9])

    def test_two_restricted_day_fields(self):
        self.assertEqual(self.days("0 0 9 * 1"), [6, 9, 13])
        self.assertEqual(self.days("0 0 */10 * 1"), [1, 6, 11, 13])

    def test_next_is_strictly_later(self):
        self.assertEqual(Schedule("*/15 * * * *").next_after(at(9, 15)), at(9, 30))
        self.assertEqual(Schedule("*/15 * * * *").next_after(at(9, 14, 59)), at(9, 15))

    def test_leap_day(self):
        self.assertEqual(Schedule("0 0 29 2 *").next_after(datetime(2096, 3, 1)), datetime(2104, 2, 29))

    def test_never(self):
        self.assertRaises(NeverFires, Schedule("0 0 30 2 *").next_after, at(0))
        self.assertEqual(self.days("0 0 30 2 *"), [])

    def test_between_is_half_open(self):
        hourly = Schedule("@hourly")
        self.assertEqual(hourly.between(at(9), at(11)), [at(9), at(10)])
        self.assertEqual(hourly.between(at(9, 0, 30), at(11, 0, 30)), [at(10), at(11)])
        self.assertEqual(hourly.between(at(11), at(9)), [])


class Planning(unittest.TestCase):
    def setUp(self):
        self.planner = Planner(at(9))
        self.planner.add("m", "@hourly")

    def test_advance(self):
        self.assertEqual(self.planner.advance(at(11)), [(at(10), "m"), (at(11), "m")])
        self.assertEqual((self.planner.now, self.planner.advance(at(11))), (at(11), []))

    def test_order(self):
        self.planner.add("a", "@hourly")
        self.planner.add("z", "@hourly", priority=2)
        self.planner.add("early", "30 * * * *", priority=-1)
        self.assertEqual([name for _, name in self.planner.advance(at(10))], ["early", "z", "a", "m"])

    def test_without_catching_up(self):
        self.planner.add("b", "*/20 * * * *", catch_up=False)
        self.assertEqual(self.planner.advance(at(10, 30)), [(at(10), "m"), (at(10, 20), "b")])

    def test_pause(self):
        self.planner.pause("m")
        self.assertEqual((self.planner.peek(), self.planner.advance(at(11))), (None, []))
        self.planner.resume("m")
        self.assertEqual(self.planner.advance(at(12)), [(at(12), "m")])

    def test_refusals_change_nothing(self):
        self.assertRaises(CronError, self.planner.add, "m", "* * * * *")
        self.assertRaises(CronError, self.planner.add, "b", "?")
        self.assertRaises(CronError, self.planner.advance, at(8))
        self.assertEqual(self.planner.advance(at(10)), [(at(10), "m")])

    def test_remove(self):
        self.planner.remove("m")
        for method in (self.planner.remove, self.planner.pause, self.planner.resume):
            self.assertRaises(UnknownJob, method, "m")

    def test_peek(self):
        self.planner.add("never", "0 0 31 4 *")
        self.planner.add("z", "0 10 * * *", priority=1)
        self.assertEqual((self.planner.peek(), self.planner.now), ((at(10), "z"), at(9)))
