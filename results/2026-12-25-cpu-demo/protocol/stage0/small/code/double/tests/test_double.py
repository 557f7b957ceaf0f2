import unittest

from double import double


class Double(unittest.TestCase):
    def test_positive(self):
        self.assertEqual(double(7), 14)

    def test_zero(self):
        self.assertEqual(double(0), 0)

    def test_negative_fraction(self):
        self.assertEqual(double(-1.5), -3)
