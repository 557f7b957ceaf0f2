"""SGLang: its server, and rows from its native API."""
