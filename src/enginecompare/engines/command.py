"""Any command that serves the OpenAI chat API."""

from enginecompare.base.errors import InputError
from enginecompare.engines.adapter import HostNeed, Server
from enginecompare.engines.options import as_flags, filled
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine


class CommandEngine(PromptLogprobsEngine):
    def host_needs(self) -> list[HostNeed]:
        return [program_need(self.setup, program) for program in self.setup.arm.command[:1]]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if not setup.arm.command:
            raise InputError(
                f"Arm {setup.name} needs `command`: the program and its arguments, with {{port}} among them."
            )
        arguments = [*setup.arm.command, *as_flags(setup.settings(capture))]
        return ProcessServer(
            setup=setup, command=filled(arguments, port=setup.machine.port, model=setup.paths.get("model"))
        )
