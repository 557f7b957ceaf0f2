"""The run folder: settings, artifacts, the door into it, and the manifest."""
