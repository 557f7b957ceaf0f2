"""enginecompare."""
