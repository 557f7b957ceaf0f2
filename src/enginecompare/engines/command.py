"""Any command that serves the OpenAI chat API."""

from enginecompare.base.errors import InputError
from enginecompare.engines.adapter import Server
from enginecompare.engines.options import as_flags, filled
from enginecompare.engines.processes import ProcessServer
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine


class CommandEngine(PromptLogprobsEngine):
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
