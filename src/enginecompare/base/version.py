__version__ = "1.4.0"

# Raised when a change would give other summaries or findings for the same records. Code that changes asks `Records`
# which rule to apply, so that the analysis of every release can still be computed.
ANALYSIS_VERSION = 5
FIRST_ANALYSIS = 1
RELEASED_ANALYSES = (FIRST_ANALYSIS, ANALYSIS_VERSION)
