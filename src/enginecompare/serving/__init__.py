"""Blocks T and L: the streaming client, its receipts and their analysis."""
