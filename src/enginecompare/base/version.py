__version__ = "1.4.0"

# Raised when a change would give other summaries or findings for the same records. Code that changes asks
# `Records.analysis` which rule to apply, so that every earlier version can still be computed.
ANALYSIS_VERSION = 5
