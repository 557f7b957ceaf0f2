"""Token windows and prompts, built the same to the byte every time."""
