import unittest

from larger import larger


class Larger(unittest.TestCase):
    def test_first(self):
        self.assertEqual(larger(9, 4), 9)

    def test_second(self):
        self.assertEqual(larger(-9, -4), -4)

    def test_equal(self):
        self.assertEqual(larger(3, 3), 3)
