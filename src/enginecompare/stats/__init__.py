"""Measures, differences, intervals and verdicts."""
