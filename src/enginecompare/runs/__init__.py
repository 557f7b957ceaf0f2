"""The run folder: settings, artifacts, placeholders and the manifest."""
