class CronError(ValueError):
    pass


class NeverFires(CronError):
    pass


class UnknownJob(KeyError):
    pass
