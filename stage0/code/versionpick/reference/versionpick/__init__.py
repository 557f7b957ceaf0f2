from .errors import NoMatch, RangeError, VersionError
from .index import Index
from .ranges import Range
from .version import Version

__all__ = ["Index", "NoMatch", "Range", "RangeError", "Version", "VersionError"]
