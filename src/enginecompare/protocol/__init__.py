"""The protocol as typed records, and its freeze."""
