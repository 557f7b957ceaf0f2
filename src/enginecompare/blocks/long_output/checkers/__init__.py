"""Judges of replies: maths, JSON, prose and sandboxed code."""
