"""Errors, files, hashes and the console: what every other layer stands on."""
