__version__ = "2.0.0"

# Raised when the same records would give another summary, so that an earlier ec knows that it cannot check one.
ANALYSIS_VERSION = 6
