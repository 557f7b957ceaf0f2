"""Pinned downloads and the checkpoints derived from them."""
