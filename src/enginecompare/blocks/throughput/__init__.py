"""Block T: a grid of timed requests, and the rates that follow from it."""
