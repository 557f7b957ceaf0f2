"""Checks of a folder of results, which is never trusted."""
