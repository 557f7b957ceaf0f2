"""Searches, which make up each arm from the last result: for the cause of a loss, and for the best mix of types."""
