"""Any command that serves the OpenAI chat API."""

import re
from collections.abc import Sequence

from enginecompare.base.errors import InputError
from enginecompare.engines.adapter import ArmSetup, HostNeed, Server
from enginecompare.engines.options import as_flags, filled
from enginecompare.engines.processes import ProcessServer, program_need
from enginecompare.engines.prompt_logprobs import PromptLogprobsEngine
from enginecompare.runs.settings import SETTINGS_FILE


def _with_paths(setup: ArmSetup, command: Sequence[str]) -> list[str]:
    """A protocol is published, so it names this machine's paths as `{path:NAME}`."""

    def place(match: re.Match[str]) -> str:
        if match[1] not in setup.machine.paths:
            raise InputError(f'Say where {match[0]} is: put `{match[1]} = "PATH"` under [paths] in {SETTINGS_FILE}.')
        return str(setup.machine.paths[match[1]])

    return [re.sub(r"\{path:([\w.-]+)\}", place, word) for word in command]


def command_server(setup: ArmSetup, command: Sequence[str], *, ready_route: str = "/v1/models") -> Server:
    """A local command, ready once the route answers. Its placeholders are filled in as an arm's are."""
    arguments = filled(_with_paths(setup, command), port=setup.machine.port, model=setup.paths.get("model"))
    return ProcessServer(setup=setup, command=arguments, ready_route=ready_route)


class CommandEngine(PromptLogprobsEngine):
    def host_needs(self) -> list[HostNeed]:
        return [program_need(self.setup, program) for program in _with_paths(self.setup, self.setup.arm.command[:1])]

    def server(self, capture: bool) -> Server:
        setup = self.setup
        if not setup.arm.command:
            raise InputError(
                f"Arm {setup.name} needs `command`: the program and its arguments, with {{port}} among them."
            )
        return command_server(setup, [*setup.arm.command, *as_flags(setup.settings(capture))])
