"""Bootstraps and intervals."""
