"""CuteAFD: its launcher, and its two ways to give rows."""
