class OrderError(ValueError):
    pass


class UnknownOrder(KeyError):
    pass
