"""Ollama: a private server of it, and what can be asked of any."""
