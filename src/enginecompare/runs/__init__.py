"""The run folder: settings, artifacts, redaction, and the manifest."""
