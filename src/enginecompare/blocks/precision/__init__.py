"""Block Q: capturing rows of logits, scoring them, and reading the scores."""
