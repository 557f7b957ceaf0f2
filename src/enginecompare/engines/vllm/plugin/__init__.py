"""A vLLM plugin that copies out the logits of registered prompts.

This package is copied beside vLLM under another name. So its imports are relative, and it may use only the standard
library, numpy, torch and vLLM itself.
"""
