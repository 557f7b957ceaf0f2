class VersionError(ValueError):
    pass


class RangeError(ValueError):
    pass


class NoMatch(LookupError):
    pass
