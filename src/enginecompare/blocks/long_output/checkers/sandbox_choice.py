"""Finding a sandbox that works on this machine."""

from collections.abc import Callable

from enginecompare.base.errors import MachineError
from enginecompare.blocks.long_output.checkers.bubblewrap import Bubblewrap
from enginecompare.blocks.long_output.checkers.container import ContainerSandbox
from enginecompare.blocks.long_output.checkers.hidden_tests import run_suite
from enginecompare.blocks.long_output.checkers.sandbox import DEFAULT_LIMITS, Sandbox

_HINT = (
    "Install bubblewrap (`sudo apt-get install bubblewrap`) and allow it user namespaces: on Ubuntu 24.04, AppArmor "
    "refuses them until bwrap has a profile. Or give Docker the protocol's sandbox image."
)


def find_sandbox(sandbox_image: str | None) -> Sandbox | str:
    """The first sandbox in which the test runner starts, or the reason why there is none."""
    finders: list[Callable[[], Sandbox]] = [Bubblewrap.find, lambda: ContainerSandbox.find(sandbox_image)]
    problems = []
    for find in finders:
        try:
            sandbox = find()
            run_suite(sandbox, {}, {}, DEFAULT_LIMITS)
        except MachineError as error:
            problems.append(str(error))
        else:
            return sandbox
    return f"No sandbox works, so no reply code is run: {'; '.join(problems)}. {_HINT}"
