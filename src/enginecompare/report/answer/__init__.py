"""The answer: what a run has found, on one screen."""
