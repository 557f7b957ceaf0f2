"""The failures a user can meet, each with its exit status."""


class EcError(Exception):
    """Something went wrong that the message explains: what, where, and what to do next."""

    exit_status = 1


class CheckFailed(EcError):
    """A check, a gate or a request failed."""

    exit_status = 1


class InputError(EcError):
    """A file, flag or protocol is not what it has to be."""

    exit_status = 2


class MachineError(EcError):
    """The machine or an engine failed."""

    exit_status = 3


def missing_extra(feature: str, package: str) -> MachineError:
    return MachineError(
        f"{feature} needs {package}, which comes with the cpu extra. "
        "Install it from the checkout with `tools/install`, or with `pip install '.[cpu]'`."
    )


INCONCLUSIVE_STATUS = 4
"""Nothing has failed, and yet the result cannot be taken as a pass."""
