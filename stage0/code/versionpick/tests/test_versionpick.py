import unittest
from itertools import pairwise

from versionpick import Index, NoMatch, Range, RangeError, Version, VersionError


class Versions(unittest.TestCase):
    def ascending(self, texts):
        for low, high in pairwise(map(Version.parse, texts.split())):
            self.assertTrue(low < high and low <= high and high > low and high >= low and low != high)
            self.assertFalse(high < low)

    def test_error_classes(self):
        self.assertTrue(issubclass(VersionError, ValueError) and issubclass(RangeError, ValueError))
        self.assertTrue(issubclass(NoMatch, LookupError))

    def test_fields(self):
        v = Version.parse("1.20.3-rc.7.x-y+b.007")
        self.assertEqual((v.major, v.minor, v.patch, v.prerelease, v.build), (1, 20, 3, ("rc", 7, "x-y"), "b.007"))

    def test_text_comes_back(self):
        for text in ("0.0.0", "1.2.3-0", "1.2.3+a-b", "1.2.3-0a.1+01"):
            self.assertEqual(str(Version.parse(text)), text)

    def test_malformed(self):
        for text in ("", "1.2", "1.2.3.4", "v1.2.3", " 1.2.3", "1.2.3\n", "1.2.3-", "1.2.3-a..b", "1.2.3+"):
            self.assertRaises(VersionError, Version.parse, text)

    def test_leading_zeros(self):
        for text in ("01.2.3", "1.2.03", "1.2.3-rc.01"):
            self.assertRaises(VersionError, Version.parse, text)

    def test_numeric_order(self):
        self.ascending("0.9.9 1.2.9 1.2.10 1.10.0 10.0.0")

    def test_prerelease_order(self):
        self.ascending("1.0.0-9 1.0.0-10 1.0.0-Z 1.0.0-a 1.0.0-a.2 1.0.0-a.11 1.0.0-a.b 1.0.0 1.0.1-a")

    def test_build_is_ignored(self):
        self.assertEqual(len({Version.parse("1.0.0+a"), Version.parse("1.0.0+b"), Version.parse("1.0.0")}), 1)

    def test_bump(self):
        v = Version.parse("1.2.3+b")
        self.assertEqual([str(v.bump(part)) for part in ("major", "minor", "patch")], ["2.0.0", "1.3.0", "1.2.4"])
        self.assertRaises(VersionError, v.bump, "build")

    def test_bump_of_a_prerelease(self):
        v = Version.parse("1.2.0-rc.1")
        self.assertEqual([str(v.bump("patch")), str(v.bump("minor"))], ["1.2.0", "1.3.0"])


class Ranges(unittest.TestCase):
    def check(self, text, allowed, refused):
        found = [version for version in f"{allowed} {refused}".split() if Range.parse(text).allows(version)]
        self.assertEqual(found, allowed.split())

    def test_exact(self):
        self.check("1.2.3 || =2.0.0", "1.2.3 1.2.3+b 2.0.0", "1.2.4")
        self.assertIs(Range.parse("1.2.3").allows(Version.parse("1.2.3")), True)

    def test_comparisons(self):
        self.check(" >1.0.0  <=2.0.0 !=1.5.0 ", "1.0.1 2.0.0", "1.0.0 1.5.0 2.0.1")
        self.check(">=1.0.0 <2.0.0", "1.0.0", "0.9.0 2.0.0")

    def test_tilde(self):
        self.check("~1.2.3", "1.2.3 1.2.99", "1.2.2 1.3.0")

    def test_caret(self):
        self.check("^1.2.3", "1.2.3 1.9.0", "1.2.2 2.0.0")

    def test_caret_below_one(self):
        self.check("^0.2.3", "0.2.9", "0.3.0")
        self.check("^0.0.3-rc", "0.0.3-rc 0.0.3", "0.0.4")
        self.check("^0.0.0", "0.0.0", "0.0.1")

    def test_wildcards(self):
        self.check("*", "0.0.0 9.9.9", "1.0.0-rc")
        self.check("1.*||3.0.*", "1.0.0 1.9.9 3.0.5", "0.9.9 2.0.0 3.1.0")

    def test_prerelease_rule(self):
        self.check(">=1.0.0-beta", "1.0.0-rc 1.1.0", "1.0.0-alpha 1.1.0-rc")
        self.check("=1.0.0-a || <2.0.0", "1.0.0-a", "1.0.0-b 2.0.0-a")

    def test_malformed(self):
        for text in ("", "1.0.0 ||", ">= 1.0.0", "^1.2", ">1.*", "==1.0.0", "1.*.3"):
            self.assertRaises(RangeError, Range.parse, text)
        self.assertRaises(VersionError, Range.parse("*").allows, "1")


class Releases(unittest.TestCase):
    def setUp(self):
        self.index = Index()
        for version in ("1.10.0+x", "1.2.0", "2.0.0-rc.1", "0.9.0"):
            self.index.publish("a", version)

    def test_versions(self):
        self.assertEqual(self.index.versions("a"), ["0.9.0", "1.2.0", "1.10.0+x", "2.0.0-rc.1"])
        self.assertEqual(self.index.versions("A"), [])

    def test_duplicates(self):
        self.index.yank("a", "1.2.0")
        for version in ("1.10.0", "1.2.0"):
            self.assertRaises(VersionError, self.index.publish, "a", version)

    def test_best(self):
        self.assertEqual(self.index.best("a"), "1.10.0+x")
        self.assertEqual(self.index.best("a", "^1.0.0", "<1.5.0"), "1.2.0")
        self.assertEqual(self.index.best("a", ">=2.0.0-rc"), "2.0.0-rc.1")

    def test_best_errors(self):
        self.assertRaises(NoMatch, self.index.best, "a", "3.*")
        self.assertRaises(NoMatch, self.index.best, "b")
        self.assertRaises(RangeError, self.index.best, "b", "?")

    def test_yank(self):
        self.index.yank("a", "1.10.0")
        self.index.yank("a", "1.10.0")
        self.assertEqual(self.index.best("a"), "1.2.0")
        self.assertRaises(NoMatch, self.index.yank, "a", "5.0.0")

    def test_outdated(self):
        self.assertEqual(self.index.outdated({"a": "1.9.0", "b": "1.0.0"}), {"a": "1.10.0+x"})
        self.assertEqual(self.index.outdated({"a": "1.10.0"}), {})
