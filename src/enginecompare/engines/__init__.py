"""Adapters: how each engine is launched, gives rows of logits and speaks the chat API."""
