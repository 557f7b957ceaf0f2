"""Any command that serves the OpenAI chat API."""

from collections.abc import Sequence

from enginecompare.base.errors import InputError
from enginecompare.engines.adapter import ArmSetup, HostNeed, Server
from enginecompare.engines.options import as_flags, filled, with_paths
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine


def command_server(setup: ArmSetup, command: Sequence[str], *, ready_route: str = "/v1/models") -> Server:
    """A local command, ready once the route answers. Its placeholders are filled in as an arm's are."""
    arguments = filled(
        (with_paths(setup.machine, word) for word in command), port=setup.machine.port, model=setup.paths.get("model")
    )
    return ProcessServer(setup=setup, command=arguments, ready_route=ready_route)


class CommandEngine(PromptLogprobsEngine):
    def host_needs(self) -> list[HostNeed]:
        setup = self.setup
        return [program_need(setup, with_paths(setup.machine, program)) for program in setup.arm.command[:1]]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if not setup.arm.command:
            raise InputError(
                f"Arm {setup.name} needs `command`: the program and its arguments, with {{port}} among them."
            )
        return command_server(setup, [*setup.arm.command, *as_flags(setup.settings(capture))])
