class BillError(ValueError):
    pass


class UnknownMember(BillError):
    pass
