"""vLLM and the study's fork of it, with the plugin that gives their full rows."""
