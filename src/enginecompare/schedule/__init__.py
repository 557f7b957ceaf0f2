"""The scheduler, and what a block tells it."""
