"""Measures, their differences and intervals, findings, and the one decision."""
