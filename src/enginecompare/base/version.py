__version__ = "1.0.0"

# Raised when a change to scores, summaries or findings would give other figures for the same records.
ANALYSIS_VERSION = 1
